"""`trace_memory`."""

import asyncio
import copy
import sys
import weakref

import numpy as np
from memory.support import MIB, allocated
from support import in_thread, raised, stalled

import cudaly


def here():
    return sys._getframe(1).f_lineno


def holders(allocations):
    return [(each.nbytes, each.held_by) for each in allocations]


def test_it_names_the_line_of_each_allocation_made_inside(last_device):
    earlier = cudaly.zeros(1)
    with cudaly.trace_memory() as trace:
        small, line = cudaly.to_device([1.0], last_device)[0], here()
        large = in_thread(lambda: copy.deepcopy(earlier.astype(np.complex128)))
    later = cudaly.zeros(1)
    assert trace.live() == [(16, 0, __file__, line + 1, "array"), (8, last_device, __file__, line, "array")]
    del small, large
    assert trace.live() == [] and later.size


def test_a_request_that_runs_as_a_task_has_the_line_of_its_call():
    with cudaly.trace_memory() as trace:
        array, line = asyncio.run(cudaly.empty_async(1)), here()
    assert trace.live() == [(array.nbytes, 0, __file__, line, "array")]


def test_each_kind_of_holder(a):
    with cudaly.trace_memory() as trace:
        exported, captured = cudaly.zeros(4), cudaly.zeros(3)
        capsule = exported.__dlpack__()
        with cudaly.capture() as graph:
            cudaly.zeros(2).copy_to(captured[:2])
        assert holders(trace.live()) == [(16, "array"), (12, "array"), (8, "graph")]
        exported.close()
        del captured
        with stalled(a):
            cudaly.zeros(1, stream=a)
            assert holders(trace.live()) == [(16, "export"), (12, "graph"), (8, "graph"), (4, "stream")]
        del capsule
        graph.close()
        cudaly.synchronize()
        assert trace.live() == []


def test_the_peak_is_as_it_was_then():
    with cudaly.trace_memory() as outer:
        first = cudaly.zeros(100)
        capsule = first.__dlpack__()
        with cudaly.trace_memory() as inner:
            del first
            second = cudaly.zeros(50)
            kept = second.__dlpack__()
            del second, capsule
            for _ in range(3):
                cudaly.zeros(20)
    assert holders(outer.at_peak()) == [(400, "export"), (200, "array")]
    assert holders(inner.at_peak()) == [(200, "export"), (80, "array")] and kept


def test_it_keeps_nothing_alive_and_does_not_grow():
    before = allocated(0)
    with cudaly.trace_memory() as trace:
        array = cudaly.zeros(4, stream=cudaly.Stream())
        alive = weakref.ref(array)
        for _ in range(600):
            array[1:]
        assert len(array._view.memory.record.holds) <= 2
        del array
        assert alive() is None and allocated(0) == before
    cudaly.synchronize()
    assert trace.live() == []


def test_running_out_names_the_lines_that_hold_the_most(pool):
    def run_out():
        return str(raised(cudaly.empty, 65 * MIB, np.uint8, pool=pool))

    with cudaly.trace_memory():
        few, line = cudaly.empty(3 * MIB, np.uint8), here()
        many = [cudaly.empty(MIB, np.uint8) for _ in range(4)]
        assert run_out().splitlines()[1:] == [
            f"  {__file__}:{line + 1}: {len(many) * MIB} bytes (4.0 MiB)",
            f"  {__file__}:{line}: {few.size} bytes (3.0 MiB)",
        ]
    assert __file__ not in run_out()
