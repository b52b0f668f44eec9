"""What the simulator makes of managed memory, beyond the driver's rules."""

import numpy as np
import pytest
from cuda.bindings import driver as cu
from sim.kernel_support import built, kernel_of, launch, loaded
from sim.memory_support import address, managed
from sim.support import new_stream, ok, own_context, status

pytestmark = pytest.mark.usefixtures("context")


@pytest.mark.cudaly_expect("race")
def test_two_streams_race_on_managed_memory(cudaly_machine):
    pointer, before = address(managed(8)), len(cudaly_machine.problems())
    with loaded() as library:
        launch(kernel_of(library, "store"), 1, pointer, stream=new_stream())
        ok(cu.cuMemsetD8Async(pointer + 4, 0, 4, new_stream()))
        assert len(cudaly_machine.problems()) == before
        ok(cu.cuMemsetD8Async(pointer, 0, 4, new_stream()))
    assert [problem.kind for problem in cudaly_machine.problems()[before:]] == ["race"]


def test_managed_memory_is_live_but_takes_none_of_a_device(cudaly_machine):
    before, free = cudaly_machine.live(), ok(cu.cuMemGetInfo())
    pointer = address(managed(1000))
    assert (cudaly_machine.live() != before, ok(cu.cuMemGetInfo())) == (True, free)
    assert status(cu.cuMemFreeHost(pointer)) == "INVALID_VALUE"
    ok(cu.cuMemFree(pointer))
    assert cudaly_machine.live() == before
    assert status(cu.cuMemAllocManaged(1 << 60, 1)) == "OUT_OF_MEMORY"


def test_a_managed_variable_outlives_the_context_that_first_used_it(context):
    source = '__managed__ int count; extern "C" __global__ void k(int* seen) { *seen = ++count; }'
    seen = managed(4)
    with built(source) as (kernel, _):
        with own_context(1):
            launch(kernel, address(seen))
            ok(cu.cuCtxSynchronize())
            ok(cu.cuCtxPushCurrent(context))
            launch(kernel, address(seen))
            ok(cu.cuCtxPopCurrent())
        launch(kernel, address(seen))
    assert seen.view(np.int32)[0] == 3
