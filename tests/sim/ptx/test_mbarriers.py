"""`cuda::barrier`, `cuda::pipeline` and tiles of several warps, as libcu++ and cooperative groups compile them."""

import numpy as np
import pytest
from sim.ptx.bare_host import BareHost, compiled

SOURCE = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda/barrier>
#include <cuda/pipeline>
namespace cg = cooperative_groups;

// Only the barrier keeps the upper half of a block behind the lower half.
extern "C" __global__ void handoff(int* data) {
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    int i = threadIdx.x;
    data += 128 * blockIdx.x;
    if (i == 0) init(&barrier, 128);
    __syncthreads();
    for (int round = 0; round < 3; round++) {
        if (i >= 64) { barrier.arrive_and_wait(); data[i] += data[i - 64]; }
        else { for (int j = 0; j < 20; j++) atomicAdd(data + i, 1); (void)barrier.arrive(); }
        __syncthreads();
    }
    if (i >= 64) return barrier.arrive_and_drop();
    barrier.arrive_and_wait();
    barrier.arrive_and_wait();
}

extern "C" __global__ void reverse(int* data) {
    __shared__ int staged[128];
    __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
    auto block = cg::this_thread_block();
    auto pipeline = cuda::make_pipeline(block, &state);
    data += 128 * blockIdx.x;
    for (int round = 0; round < 5; round++) {
        pipeline.producer_acquire();
        cuda::memcpy_async(block, staged, data, sizeof staged, pipeline);
        pipeline.producer_commit();
        pipeline.consumer_wait();
        data[threadIdx.x] = staged[127 - threadIdx.x];
        pipeline.consumer_release();
        block.sync();
    }
}

// Aligned copies are bulk copies, whose bytes the barrier counts.
extern "C" __global__ void bulk(int* data) {
    __shared__ alignas(16) int staged[128];
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    int i = threadIdx.x;
    data += 128 * blockIdx.x;
    if (i == 0) init(&barrier, 128);
    __syncthreads();
    for (int round = 0; round < 3; round++) {
        if (i % 64 == 5) cuda::memcpy_async(staged + i - 5, data + 69 - i, cuda::aligned_size_t<16>(256), barrier);
        barrier.arrive_and_wait();
        data[i] = staged[i] + 1;
        __syncthreads();
    }
}

// All threads have arrived long before the copy starts.
extern "C" __global__ void late(int* data) {
    __shared__ alignas(16) int staged[64];
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    __shared__ int arrived;
    data += 128 * blockIdx.x;
    if (threadIdx.x == 0) init(&barrier, 128), arrived = 0;
    __syncthreads();
    auto token = cuda::device::barrier_arrive_tx(barrier, 1, 2);
    if (threadIdx.x == 0) {
        for (int j = 0; j < 100; j++) if (atomicAdd(&arrived, 1) < 0) return;
        cuda::device::memcpy_async_tx(staged, data, cuda::aligned_size_t<16>(256), barrier);
    }
    barrier.wait(cuda::std::move(token));
    if (threadIdx.x == 127) asm volatile(
        "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
        :: "l"(data + 64), "r"((int)__cvta_generic_to_shared(staged)) : "memory");
}

extern "C" __global__ void tiles(int* data) {
    data += 128 * blockIdx.x + threadIdx.x;
    *data = cg::reduce(cg::tiled_partition<64>(cg::this_thread_block()), *data, cg::plus<int>());
}"""
START = np.arange(256, dtype=np.int32).reshape(2, 2, 64)
EXPECTED = {
    "handoff": np.stack([START[:, 0] + 60, START[:, 1] + 3 * START[:, 0] + 120], 1),
    "reverse": START[:, ::-1, ::-1],
    "bulk": START[:, ::-1] + 3,
    "late": START[:, [0, 0]],
    "tiles": START.sum(2, keepdims=True).repeat(64, 2),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_threads_wait_for_each_other(name):
    data = START.copy()
    BareHost().run(compiled(SOURCE, "-arch=compute_90"), 2, 128, data, name=name)
    np.testing.assert_array_equal(data, EXPECTED[name])
