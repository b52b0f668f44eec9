"""Tensor maps that the driver makes, and the boxes that kernels copy by them."""

import ctypes

import numpy as np
import pytest
from cuda.bindings import driver as cu
from sim.ptx.bare_host import BareHost, compiled
from sim.support import status

from cudaly.sim._ptx import Fault

pytestmark = pytest.mark.usefixtures("context")

# Loads a box of 8 by 8 floats, shows its bytes in shared memory, and stores it elsewhere in the tensor.
SOURCE = """
#include <cuda/ptx>
namespace ptx = cuda::ptx;
struct alignas(64) Map { char bytes[128]; };
extern "C" __global__ void k(float* tensor, float* staged, const __grid_constant__ Map map) {
    __shared__ alignas(1024) float box[64];
    __shared__ cuda::std::uint64_t barrier;
    if (threadIdx.x == 9) {
        ptx::mbarrier_init(&barrier, 1);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier, sizeof box);
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, box, &map, {-4, 1}, &barrier);
    }
    __syncthreads();
    while (!ptx::mbarrier_try_wait_parity(&barrier, 0)) {}
    staged[threadIdx.x] = box[threadIdx.x];
    if (threadIdx.x == 0) ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, {4, 4}, box);
}"""
FIRST_ALLOCATION = 1 << 36


def encode(address=FIRST_ALLOCATION, shape=(10, 7), stride=48, box=(8, 8), step=1, swizzle=0, fill=0, element=7):
    return cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType(element),
        2,
        address,
        [*map(cu.cuuint64_t, shape)],
        [cu.cuuint64_t(stride)],
        [*map(cu.cuuint32_t, box)],
        [cu.cuuint32_t(1), cu.cuuint32_t(step)],
        cu.CUtensorMapInterleave(0),
        cu.CUtensorMapSwizzle(swizzle),
        cu.CUtensorMapL2promotion(0),
        cu.CUtensorMapFloatOOBfill(fill),
    )


def run(tensor, **options):
    _, tensor_map = encode(**options)
    staged, data = np.zeros((8, 8), "f4"), np.void(ctypes.string_at(tensor_map.getPtr(), 128))
    return staged, BareHost().run(compiled(SOURCE, "-arch=compute_90"), 1, 64, tensor, staged, data)


@pytest.mark.parametrize(("swizzle", "fill"), [(0, 0), (1, 1)])
def test_a_box_is_filled_and_cut_at_the_edges_of_its_tensor(swizzle, fill):
    tensor = np.arange(84, dtype="f4").reshape(7, 12)
    expected, box = tensor.copy(), np.full((8, 8), np.nan if fill else 0)
    box[:6, 4:] = tensor[1:, :4]
    expected[4:, 4:10] = box[:3, :6]
    staged, host = run(tensor, swizzle=swizzle, fill=fill)
    np.testing.assert_array_equal(tensor, expected)
    np.testing.assert_array_equal(staged, np.vstack([box[:4], np.roll(box[4:], 4 * swizzle, 1)]))
    assert host.ranges[0, False] == [(48 * row, 48 * row + 16) for row in range(1, 7)]


def test_a_map_that_is_larger_than_its_memory_faults():
    with pytest.raises(Fault, match=r"thread \(9, 0, 0\).*`cp.async.bulk.tensor.*out of bounds"):
        run(np.zeros((6, 12), "f4"))


@pytest.mark.parametrize(
    "options",
    [
        {"address": 8},
        {"shape": (0, 1)},
        {"stride": 40},
        {"box": (2, 8)},
        {"box": (8, 257)},
        {"box": (16, 8), "swizzle": 1},
        {"element": 3, "fill": 1},
    ],
    ids=str,
)
def test_bad_maps_are_refused(options):
    assert status(encode(**options)) == "INVALID_VALUE"


@pytest.mark.parametrize(("options", "cause"), [({"step": 2}, "element strides"), ({"swizzle": 3}, "shorter than")])
def test_what_is_not_simulated_is_named(options, cause, capsys):
    assert status(encode(**options)) == "NOT_SUPPORTED"
    assert cause in capsys.readouterr().err
