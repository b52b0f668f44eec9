"""`malloc`, `free` and the device runtime's grid barrier."""

import random

import numpy as np
import pytest
from sim.ptx.bare_host import BareHost, build

from cudaly.sim._base.status import Status
from cudaly.sim._ptx import Fault, Heap


def test_each_thread_builds_a_list_and_frees_it():
    body = """Node* list = nullptr;
        for (int n = 1; n <= i % 7; n++) list = new Node{n, list};
        int* total = i % 2 ? out + i : new int(0);
        while (Node* node = list) { atomicAdd(total, node->value); list = node->next; delete node; }
        out[i] = *total; if (i % 2 == 0) delete total; free(list);"""
    out = np.zeros(200, np.int32)
    host = BareHost().run(build("int* out", body, "struct Node { int value; Node* next; };"), 2, 100, out)
    assert out.tolist() == [sum(range(i % 7 + 1)) for i in range(200)]
    assert host.heap.allocate(8 << 20, 0)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("p[i == 3 ? 5 : 4] = 1;", Status.ILLEGAL_ADDRESS, "write of 4 bytes .* not within memory from malloc"),
        ("if (i == 3) free((void*)p); *out = *p;", Status.ILLEGAL_ADDRESS, "read of 4 bytes .* has been freed"),
        ("free((void*)p); if (i == 3) free((void*)(p + *out));", Status.LAUNCH_FAILED, "already free"),
        ("if (i == 3) free(out);", Status.LAUNCH_FAILED, "did not come from malloc"),
    ],
)
def test_misuse_of_the_heap_is_a_fault(body, status, words):
    text = build("int* out", "volatile int* p = (int*)malloc(20);" + body, options="-arch=compute_90 -G")
    with pytest.raises(Fault, match=rf"thread \(3, .*{words}") as caught:
        BareHost().run(text, 1, 8, np.zeros(1, np.int32))
    assert caught.value.status == status


def test_blocks_never_overlap_and_the_heap_stays_near_its_limit():
    heap, blocks, generator = Heap(1 << 21), {}, random.Random(0)
    for _ in range(3000):
        size, fill = generator.choice([0, 1, 16, 1000, 70_000]), generator.randrange(256)
        if address := heap.allocate(size, fill):
            blocks[address] = size, fill
            continue
        assert sum(size + 16 for size, _ in blocks.values()) + size > 1 << 21
        for address in generator.sample(sorted(blocks), len(blocks) // 2):
            size, fill = blocks.pop(address)
            assert (heap.data[address % (1 << 48) :][:size] == fill).all()
            assert heap.free(address)
    assert 1 << 21 <= len(heap.data) <= 1 << 22


def sync_grid(before_sync, **options):
    declarations = """extern "C" __device__ unsigned long long cudaCGGetIntrinsicHandle(cudaCGScope);
        extern "C" __device__ cudaError_t cudaCGSynchronize(unsigned long long, unsigned);"""
    body = f"""{before_sync}; if (blockIdx.x == 2) for (int j = 0; j < 30; j++) atomicAdd(data + i, 1);
        int status = cudaCGSynchronize(cudaCGGetIntrinsicHandle(cudaCGScopeGrid), 0);
        if (blockIdx.x == 0) data[i] = data[i + 8] + status;"""
    data = np.zeros(12, np.int32)
    BareHost().run(build("int* data", body, declarations, "-arch=compute_90 -rdc=true"), 3, 4, data, **options)
    return data.tolist()


def test_the_device_runtime_synchronizes_a_cooperative_grid():
    assert sync_grid("if (t == 3) return", cooperative=True) == [30, 30, 30, 0, 0, 0, 0, 0, 30, 30, 30, 0]
    with pytest.raises(Fault, match="deadlock"):
        sync_grid("if (blockIdx.x == 1) return", cooperative=True)
    with pytest.raises(Fault, match="traps unless the launch is cooperative"):
        sync_grid("if (t == 3) return")
