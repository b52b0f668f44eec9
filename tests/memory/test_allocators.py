"""`set_allocator`: arrays from the device's default pool, and from a double of torch's allocator."""

import sys

import numpy as np
import pytest
from cuda.bindings import driver
from memory.support import MIB, allocated, mebibytes, ready, values
from memory.test_random_programs import KINDS, Program, check_programs
from memory.torch_double import make_torch
from support import call, counting_calls, eventually, finish_all_work, in_thread, raw_stream, run_script, stalled

import cudaly
from cudaly import OutOfMemoryError, Stream, set_allocator
from cudaly._driver import memory, pointers

ATTRIBUTES = driver.CUmemPool_attribute


def default_pool(index=0):
    return int(call("cuDeviceGetDefaultMemPool", index))


def attribute(name):
    return int(call("cuMemPoolGetAttribute", default_pool(), getattr(ATTRIBUTES, f"CU_MEMPOOL_ATTR_{name}")))


def close_default_pools():
    for owner in cudaly.devices():
        for user in cudaly.devices():
            if user != owner and memory.pool_is_open_to(owner, default_pool(owner.index), user.index):
                memory.pool_set_access(owner, default_pool(owner.index), user.index, False)


@pytest.fixture(autouse=True)
def torch(monkeypatch):
    double = make_torch()
    monkeypatch.setitem(sys.modules, "torch", double)
    yield double
    set_allocator("own")
    finish_all_work()
    cudaly.empty_cache()
    assert eventually(lambda: not double.cuda.taken)
    double.cuda.empty_cache()
    close_default_pools()


@pytest.fixture(params=["driver", "torch"])
def source(request):
    set_allocator(request.param)
    return request.param


@pytest.fixture
def cache(torch):
    set_allocator("torch")
    return torch.cuda


def source_of(array):
    if array.ptr in sys.modules["torch"].cuda.taken:
        return "torch"
    return "driver" if pointers.pool_of(array.ptr) == default_pool(array.get_device()) else "own"


def test_arrays_of_every_source_live_together_and_each_goes_back(clean, torch):
    names, arrays, used = ["own", "driver", "torch"] * 2, [], attribute("USED_MEM_CURRENT")
    for value, name in enumerate(names):
        set_allocator(name)
        arrays.append(in_thread(cudaly.full, 8, value, np.int32))
    assert [source_of(array) for array in arrays] == names
    assert [values(array) for array in arrays] == [{value} for value in range(6)]
    assert allocated() == 6 * 32
    arrays.clear()
    assert (allocated(), torch.cuda.taken, attribute("USED_MEM_CURRENT")) == (0, {}, used)


@pytest.mark.parametrize(("kinds", "devices"), [(KINDS[:3], 1), (KINDS, 3)], ids=["one device", "every kind"])
def test_random_programs(source, kinds, devices):
    check_programs(kinds, devices, examples=8)


def test_random_programs_that_change_the_source(monkeypatch):
    def switch(program):
        set_allocator(program.chance.choice(["own", "driver", "torch"]))
        make(program)

    make = Program.make
    monkeypatch.setattr(Program, "make", switch)
    check_programs(KINDS[:3], 2, examples=10)


def test_a_named_pool_and_its_limit_are_unaffected(source, pool):
    array = mebibytes(40, pool=pool)
    assert source_of(array) == "own"
    with pytest.raises(OutOfMemoryError, match="limit"):
        mebibytes(40, pool=pool)


def test_statistics_count_what_cudaly_has_taken(clean, source):
    array = mebibytes(3)
    assert cudaly.memory_stats() == (3 * MIB,) * 4
    del array
    assert cudaly.memory_stats() == (0, 3 * MIB, 0, 3 * MIB)
    cudaly.reset_peak_memory_stats()
    assert cudaly.memory_stats() == (0, 0, 0, 0)


@pytest.mark.parametrize("blocking", [False, True])
def test_a_graph_keeps_its_memory(source, blocking):
    given, result = ready(1), ready(0)
    with cudaly.capture(Stream(0, blocking=blocking)) as graph:
        scratch = cudaly.empty(8, np.int32)
        scratch.copy_from(given)
        result.copy_from(scratch)
    assert source_of(scratch) == ("own" if blocking and source == "torch" else source)
    del scratch
    later = ready(5)
    given.fill(2)
    graph.replay()
    assert (values(result), values(later)) == ({2}, {5})


def test_graphed(source):
    @cudaly.graphed
    def copied(array):
        result = cudaly.empty(8, np.int32)
        result.copy_from(array)
        return result

    array = ready()
    for value in range(4):
        array.fill(value)
        assert values(copied(array)) == {value}


@pytest.mark.cudaly_devices(2)
def test_copies_between_devices(source, a):
    here, there = ready(1), ready(2, device=1)
    assert values(here.to(1)) == {1}
    with cudaly.capture(a) as graph:
        here.copy_from(there)
    graph.replay()
    assert values(here) == {2}


def test_the_default_pool_keeps_its_settings_its_peak_and_its_place(clean):
    threshold = attribute("RELEASE_THRESHOLD")
    set_allocator("driver")
    mebibytes(4)
    cudaly.empty_cache()
    cudaly.reset_peak_memory_stats()
    assert attribute("RESERVED_MEM_CURRENT") < 4 * MIB <= attribute("RESERVED_MEM_HIGH")
    set_allocator("own")
    assert (attribute("RELEASE_THRESHOLD"), int(call("cuDeviceGetMemPool", 0))) == (threshold, default_pool())


def test_a_default_pool_that_another_library_opened_gets_no_peer_copy(cudaly_machine):
    set_allocator("driver")
    here, there = ready(1), ready(2, device=1)
    close_default_pools()
    with counting_calls() as closed:
        here.copy_from(there)
    memory.pool_set_access(here, default_pool(0), 1, True)
    with counting_calls() as opened:
        here.copy_from(there)
    assert (closed["cuMemcpyPeerAsync"], opened["cuMemcpyPeerAsync"], values(here)) == (1, 0, {2})


def test_expandable_segments_are_copied_with_peer_copies_alone(cudaly_machine, cache, a, monkeypatch):
    monkeypatch.setattr(pointers, "has_context", lambda pointer: False)  # the simulator has no cuMemMap
    here, there = ready(1), ready(2, device=1)
    with pytest.raises(cudaly.CaptureError, match="another library"), cudaly.capture(a):
        here.copy_from(there)
    here.copy_from(there)
    assert values(here) == {2}


def test_every_stream_shares_the_cache_of_the_default_stream(cache, earlier):
    array = cudaly.full(8, 1, np.int32, stream=earlier)
    assert cache.taken == {array.ptr: (0, 0, 512)}


def test_a_stream_waits_for_the_earlier_work_on_a_cached_block(cache, a):
    pointer = ready().ptr
    with stalled(cudaly.default_stream(0)):
        array = cudaly.full(8, 3, np.int32, stream=a)
        assert array.ptr == pointer
        assert not a.query()
    assert values(array, a) == {3}


def test_a_block_goes_back_at_once_if_the_default_stream_follows_its_uses(cache, a):
    with stalled(a):
        array = cudaly.full(8, 3, np.int32, stream=a)
        array.fill(4)
        del array
        assert not cache.taken


def test_otherwise_it_goes_back_after_them_with_no_call_and_holds_nothing_up(cache, earlier, b):
    array = ready()
    with stalled(b):
        array[:4].fill(1, stream=b)
        array[4:].fill(1, stream=earlier)
        del array
        cudaly.default_stream(0).synchronize(timeout=5)
        assert len(cache.taken) == 1
    assert eventually(lambda: not cache.taken)


def test_running_out_reclaims_garbage_and_blocks_in_use(clean, cache, a):
    cache.limit = 3 * MIB
    cycle = [cudaly.zeros(2 * MIB, np.uint8, stream=a)]
    cycle.append(cycle)
    del cycle
    array = mebibytes(2)
    with pytest.raises(OutOfMemoryError, match="torch's allocator has refused"):
        mebibytes(2)
    assert allocated() == array.nbytes


def test_empty_cache_and_running_out_elsewhere_release_the_cache(cache, pool):
    mebibytes(1)
    cudaly.empty_cache()
    assert eventually(lambda: not cache.cached)
    mebibytes(1)
    with pytest.raises(OutOfMemoryError):
        mebibytes(65, pool=pool)
    assert cache.cached  # a pool's own limit is no reason
    with pytest.raises(OutOfMemoryError):
        mebibytes(1 << 22, pool=cudaly.MemoryPool())
    assert eventually(lambda: not cache.cached)


def test_allocating_and_freeing_leave_another_librarys_global_capture_valid(source, a):
    with raw_stream() as handle:
        call("cuStreamBeginCapture", handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        try:
            assert source_of(in_thread(lambda: cudaly.zeros(8, stream=a))) == source
        finally:
            call("cuGraphDestroy", call("cuStreamEndCapture", handle))


def test_torchs_asynchronous_backend_is_the_default_pool(torch):
    torch.cuda.backend = "cudaMallocAsync"
    set_allocator("torch")
    assert source_of(ready()) == "driver"


def test_a_refused_choice_changes_nothing(torch, monkeypatch):
    set_allocator("driver")
    with pytest.raises(ValueError, match='"own", "driver" or "torch"'):
        set_allocator("cupy")
    with pytest.raises(TypeError, match="not None"):
        set_allocator(None)
    torch.cuda.is_available = lambda: False
    with pytest.raises(RuntimeError, match="finds none"):
        set_allocator("torch")
    torch.version.cuda = None
    with pytest.raises(ImportError, match="CUDA build"):
        set_allocator("torch")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        with pytest.raises(ImportError, match="could not be imported"):
            set_allocator("torch")
    assert source_of(ready()) == "driver"


def test_blocks_are_left_alone_in_a_forked_child_and_at_exit():
    script = """
        import os, sys, warnings
        from memory.torch_double import make_torch
        import cudaly

        warnings.simplefilter("ignore", DeprecationWarning)
        torch = sys.modules["torch"] = make_torch()
        cudaly.set_allocator("torch")
        stream = cudaly.Stream()
        kept, dropped = cudaly.zeros(8, stream=stream), cudaly.zeros(8)
        if not os.fork():
            del dropped
            os._exit(len(torch.cuda.taken))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        cudaly.zeros(8, stream=stream)
    """
    assert run_script(script) == "2"
