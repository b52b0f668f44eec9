"""`capture` and `Graph`: what is recorded, what is kept alive, what is refused, and what a failure leaves behind."""

import asyncio
import contextlib
import copy
import gc
import pickle
import threading
import warnings
import weakref

import numpy as np
import pytest
from cuda.bindings import driver
from support import (
    PATIENCE,
    PER_THREAD_STREAM,
    UNKNOWN,
    call,
    current_context,
    eventually,
    in_thread,
    on_new_thread,
    raw_stream,
    run_script,
    stalled,
)

import cudaly
from cudaly import CaptureError, ClosedError, CudaError, Event, InvalidDeviceError, Stream
from cudaly._driver import nvrtc
from cudaly.kernels import In, Out, i32, kernel

N = 8
START = np.arange(N, dtype=np.int32)

# target += factor * source, with a thread for each element. As PTX, it needs no NVRTC.
PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry accumulate(.param .s32 factor, .param .u64 source, .param .u64 target) {
  .reg .b32 %r<5>;
  .reg .b64 %rd<4>;
  ld.param.s32 %r0, [factor];
  ld.param.u64 %rd0, [source];
  ld.param.u64 %rd1, [target];
  mov.u32 %r1, %tid.x;
  mul.wide.u32 %rd2, %r1, 4;
  add.s64 %rd0, %rd0, %rd2;
  add.s64 %rd1, %rd1, %rd2;
  ld.s32 %r2, [%rd0];
  ld.s32 %r3, [%rd1];
  mad.lo.s32 %r4, %r0, %r2, %r3;
  st.s32 [%rd1], %r4;
  ret;
}
"""


def new_kernel():
    @kernel(PTX)
    def accumulate(factor: i32, source: In[np.int32], target: Out[np.int32]) -> None: ...

    return accumulate


accumulate = new_kernel()


def add(source, target, factor=1, stream=None):
    accumulate.configure(1, source.size, stream=stream)(factor, source, target)


def zeros(**where):
    return cudaly.zeros(N, np.int32, **where)


def holds(array, expected):
    np.testing.assert_array_equal(array.to_numpy(), np.broadcast_to(expected, array.shape))
    return True


def is_captured(stream):
    return call("cuStreamIsCapturing", stream.handle) != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def is_usable(stream):
    array = zeros(stream=stream)
    array.fill(7, stream=stream)
    stream.synchronize(timeout=PATIENCE)
    return holds(array, 7)


def overwrite_free_memory():
    litter = [cudaly.full(N, -1, np.int32) for _ in range(20)]
    cudaly.synchronize(timeout=PATIENCE)
    return litter


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Spares the many collections here the objects of pytest and the imports."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def x():
    return cudaly.to_device(START)


@pytest.fixture
def y():
    return zeros()


# What is recorded


def test_nothing_runs_until_a_replay_and_then_once_for_each(x, y):
    with cudaly.capture() as graph:
        add(x, y)
    assert holds(y, 0)
    for count in (1, 2, 3):
        graph.replay()
        assert holds(y, count * START)


def test_a_replay_reads_the_values_of_its_own_time(x, y):
    with cudaly.capture() as graph:
        y.copy_from(x)
        add(x, y, 2)
    x.fill(5)
    graph.replay()
    assert holds(y, 15)


def test_an_empty_graph_replays(y):
    with cudaly.capture() as graph:
        cudaly.empty(0).fill(1)
    graph.replay()
    assert holds(y, 0)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("index", [np.s_[...], np.s_[1:, 1:3], np.s_[::-1, ::2]], ids=["whole", "rows", "scattered"])
def test_fills(dtype, index):
    array, expected = cudaly.zeros((3, 4), dtype), np.zeros((3, 4), dtype)
    with cudaly.capture() as graph:
        array[index].fill(3)
    assert holds(array, expected)
    graph.replay()
    expected[index] = 3
    assert holds(array, expected)


def test_copies_that_need_a_kernel_or_a_temporary():
    values = np.arange(12, dtype=np.int32).reshape(3, 4)
    array = cudaly.zeros((3, 4), np.int32)
    with cudaly.capture() as graph:
        transposed, cast = array.mT.contiguous(), array.astype(np.float64)
        array[1:].copy_from(array[:-1])
    array.copy_from(values)
    graph.replay()
    assert holds(transposed, values.T)
    assert holds(cast, values)
    assert holds(array, values[[0, 0, 1]])


def test_pinned_memory_is_copied_anew_by_each_replay():
    given, result = cudaly.pinned_empty(N, np.int32), cudaly.pinned_empty(N, np.int32)
    stream = Stream()
    with cudaly.capture() as graph:
        array, total = cudaly.to_device(given), zeros()
        add(array, total, 2)
        total.copy_to(result)
    for value in (1, 2):
        given[:] = value
        graph.replay(stream)
        stream.synchronize(timeout=PATIENCE)
        assert result.tolist() == [2 * value] * N


def test_an_allocation_keeps_its_address_and_is_set_afresh_by_each_replay(x):
    with cudaly.capture() as graph:
        result = cudaly.full(N, 10, np.int32)
        add(x, result)
    for _ in range(2):
        graph.replay()
        assert holds(result, START + 10)


def test_dropped_temporaries_serve_later_ones_even_on_another_stream(x, y):
    streams, addresses = [Stream(), Stream()], set()
    with cudaly.capture() as graph:
        for turn in range(6):
            with streams[turn % 2]:
                temporary = cudaly.full(N, turn, np.int32)
                add(temporary, y)
                addresses.add(temporary.ptr)
                del temporary
    graph.replay()
    assert holds(y, sum(range(6)))
    assert len(addresses) == 1


def test_a_view_keeps_its_memory_from_being_reused():
    with cudaly.capture() as graph:
        view = cudaly.full(N, 1, np.int32)[2:]
        other = cudaly.full(N, 2, np.int32)
    graph.replay()
    assert holds(view, 1)
    assert holds(other, 2)


def test_allocations_count_against_their_pool():
    pool = cudaly.MemoryPool()
    with cudaly.capture() as graph:
        zeros()  # a spare block, though not of this pool
        zeros(pool=pool)
    assert pool.stats().allocated >= START.nbytes
    graph.close()
    assert pool.stats().allocated == 0


def test_a_wait_brings_out_what_a_replay_printed(capfd):
    if not nvrtc.is_available():
        pytest.skip("needs NVRTC")

    @kernel('__global__ void greet() { printf("hello\\n"); }')
    def greet() -> None: ...

    with cudaly.capture() as graph:
        greet[1, 1]()
    stream = Stream()
    graph.replay(stream)
    assert eventually(stream.query)
    stream.synchronize()
    assert capfd.readouterr().out == "hello\n"


# Streams


def test_the_default_stream_is_replaced_for_the_block():
    before = cudaly.current_stream(), current_context()
    with cudaly.capture():
        assert cudaly.current_stream() != before[0]
        assert is_captured(cudaly.current_stream())
    assert (cudaly.current_stream(), current_context()) == before


def test_the_current_stream_is_the_one_captured():
    with Stream() as stream:
        with cudaly.capture():
            assert cudaly.current_stream() == stream
            assert is_captured(stream)
        assert not is_captured(stream)


@on_new_thread
def test_a_graph_works_whatever_device_is_current(last_device):
    array = zeros(device=last_device)
    with cudaly.capture(Stream(last_device)) as graph:
        assert cudaly.current_device() == last_device
        array.fill(3)
    graph.replay()
    assert holds(array, 3)
    assert (graph.device, current_context()) == (last_device, 0)


@contextlib.contextmanager
def stream_of_kind(kind):
    if kind == "borrowed":
        with raw_stream() as handle:
            yield Stream.from_external(handle)
            cudaly.synchronize(timeout=PATIENCE)
    elif kind == "per-thread":
        yield Stream.from_external(PER_THREAD_STREAM, 0)
    else:
        yield Stream(blocking=kind == "blocking")


KINDS = ["plain", "blocking", "borrowed", "per-thread"]


@pytest.mark.parametrize("role", ["origin", "branch"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_stream(kind, role, x, y):
    with stream_of_kind(kind) as stream:
        add(x, y, stream=stream)
        with cudaly.capture(stream if role == "origin" else None) as graph:
            temporary = zeros(stream=stream)
            add(x, temporary, 2, stream)
            add(temporary, y)
        assert holds(y, START)
        graph.replay(stream)
        assert holds(y, 3 * START)
        assert is_usable(stream)


@pytest.mark.parametrize("fork", ["wait_stream", "event", "drawn in"])
@pytest.mark.parametrize("join", ["wait_stream", "by memory"])
def test_a_fork_and_a_join(fork, join, x, y):
    main, side, left, right = Stream(), Stream(), zeros(), zeros()
    with cudaly.capture(main) as graph:
        add(x, x)
        if fork == "wait_stream":
            side.wait_stream(main)
        elif fork == "event":
            side.wait_event(main.record_event())
        add(x, left)
        add(x, right, 10, side)
        if join == "wait_stream":
            main.wait_stream(side)
        add(left, y)
        add(right, y)
    assert holds(right, 0)
    graph.replay()
    assert holds(y, 22 * START)
    assert is_usable(side)


def test_a_branch_that_is_never_joined_or_is_closed_still_counts(x, y):
    with cudaly.capture() as graph:
        side = Stream()
        add(x, y, stream=side)
        side.close()
    graph.replay()
    assert holds(y, START)


def test_an_event_of_a_capture_serves_again_once_it_is_recorded_anew():
    stream, event = Stream(), Event()
    with cudaly.capture(stream):
        event.record()
    for use in (event.query, event.synchronize, event.wait):
        with pytest.raises(CaptureError, match="Record it again"):
            use()
    event.record(stream)
    event.synchronize(timeout=PATIENCE)
    assert event.query()


# Ordering


@pytest.mark.parametrize("writer_is_captured", [False, True])
def test_a_replay_waits_for_earlier_writes_and_reads(writer_is_captured, x, y):
    writer, reader, player, seen = Stream(), Stream(), Stream(), zeros()
    accumulate[1, N](0, x, y)  # loading a kernel may wait for a stalled stream
    with stalled(writer), stalled(reader):
        x.fill(4, stream=writer)
        seen.copy_from(y, stream=reader)
        with cudaly.capture(writer if writer_is_captured else None) as graph:
            add(x, y)
        graph.replay(player)
        assert not player.query()
    assert holds(y, 4)
    assert holds(seen, 0)


def test_later_writes_and_reads_wait_for_a_replay(x, y):
    player, writer, reader, seen = Stream(), Stream(), Stream(), zeros()
    with cudaly.capture() as graph:
        add(x, y)
    with stalled(player):
        graph.replay(player)
        x.fill(-1, stream=writer)
        seen.copy_from(y, stream=reader)
        assert not writer.query()
        assert not reader.query()
    assert holds(seen, START)


@pytest.mark.parametrize("seed", range(20))
def test_a_replay_counts_as_using_exactly_what_its_slices_do(seed):
    random = np.random.default_rng(seed)
    array, other = cudaly.zeros(32, np.uint8), cudaly.zeros(32, np.uint8)
    written, touched = set(), set()
    with cudaly.capture() as graph:
        for _ in range(12):
            start = random.integers(32)
            part = slice(start, start + random.integers(1, 12), random.choice([1, 1, 2]))
            touched.update(range(32)[part])
            if random.random() < 0.4:
                written.update(range(32)[part])
                array[part].fill(1)
            else:
                other[part].copy_from(array[part])

    def elements(regions):
        ours = [region for region in regions if region.memory is array._view.memory]
        return {region.ptr - array.ptr + at * region.strides[0] for region in ours for at in range(region.size)}

    executable = graph._executable
    assert elements(executable.regions[executable.reads :]) == written
    assert elements(executable.regions) == touched


def test_a_replay_leaves_out_the_uses_that_others_cover(x, y):
    with cudaly.capture() as graph:
        for at in range(N):
            y[at:].copy_from(x[at:])
            y[:at].fill(1)
    assert [(region.ptr, region.size) for region in graph._executable.regions] == [(x.ptr, N), (y.ptr, N)]


def test_a_replay_does_not_hold_up_other_readers(x, y):
    player, reader, seen = Stream(), Stream(), zeros()
    with cudaly.capture() as graph:
        add(x, y)
    with stalled(player):
        graph.replay(player)
        seen.copy_from(x, stream=reader)
        reader.synchronize(timeout=PATIENCE)
    assert holds(seen, START)


def test_replays_from_many_threads_take_turns(x, y):
    with cudaly.capture() as graph:
        temporary = zeros()
        add(x, temporary)
        add(temporary, y)
    threads = [threading.Thread(target=lambda: [graph.replay(Stream()) for _ in range(3)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert holds(y, 9 * START)


# Lifetimes


@pytest.mark.parametrize("ending", ["dropped", "closed"])
def test_a_graph_outlives_its_arrays_temporaries_and_kernels(ending, y):
    own, source, pinned = new_kernel(), cudaly.to_device(START), cudaly.pinned_empty(N, np.int32)
    pinned[:] = 100
    with cudaly.capture() as graph:
        temporary = cudaly.to_device(pinned)
        own[1, N](1, source, temporary)
        own[1, N](1, temporary, y)
    if ending == "closed":
        source.close()
        temporary.close()
    del own, source, temporary, pinned
    gc.collect()
    cudaly.empty_cache()
    litter = overwrite_free_memory(), cudaly.pinned_empty(N, np.int32)
    litter[1][:] = -1
    graph.replay()
    assert holds(y, START + 100)


def test_a_graph_holds_another_librarys_array_until_it_is_closed(x, y):
    class Foreign:
        __cuda_array_interface__ = x.__cuda_array_interface__ | {"stream": None}

    cudaly.synchronize(timeout=PATIENCE)
    foreign = Foreign()
    reference = weakref.ref(foreign)
    with cudaly.capture() as graph:
        add(cudaly.asarray(foreign), y)
    del foreign
    graph.replay()
    assert holds(y, START)
    assert reference() is not None
    graph.close()
    cudaly.synchronize(timeout=PATIENCE)
    cudaly.empty_cache()
    assert eventually(lambda: reference() is None, 2)


def test_a_queued_replay_survives_close(y):
    source, player = cudaly.to_device(START), Stream()
    with cudaly.capture() as graph:
        add(source, y)
    with stalled(player):
        graph.replay(player)
        del source
        graph.close()
        litter = [cudaly.full(N, -1, np.int32, stream=Stream()) for _ in range(4)]
    assert holds(y, START)
    assert holds(litter[0], -1)


def test_a_result_outlives_its_graph():
    with cudaly.capture() as graph:
        result = cudaly.full(N, 6, np.int32)
    graph.replay()
    graph.close()
    overwrite_free_memory()
    assert holds(result, 6)


def test_close_frees_everything_without_the_collector(cudaly_machine, x, y):
    add(x, y)
    before = cudaly_machine.live()
    with cudaly.capture() as graph:
        add(zeros(), y)
    assert cudaly_machine.live().graphs == before.graphs + 1
    graph.close()
    cudaly.synchronize()
    after = cudaly_machine.live()
    assert (after.graphs, after.allocations) == (before.graphs, before.allocations)


def test_use_after_close():
    with cudaly.capture() as graph:
        assert not graph.closed
    stream = Stream()
    stream.close()
    with pytest.raises(ClosedError):
        graph.replay(stream)
    with pytest.raises(ClosedError), cudaly.capture(stream):
        pass
    graph.close()
    graph.close()
    assert graph.closed
    with pytest.raises(ClosedError, match="closed"):
        graph.replay()


@pytest.mark.cudaly_devices(2)
def test_a_replay_on_another_device_is_refused():
    with cudaly.capture() as graph:
        pass
    with pytest.raises(InvalidDeviceError, match=r"cuda:0.*cuda:1"):
        graph.replay(Stream(1))


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy, lambda graph: type(graph)()])
def test_only_a_capture_makes_a_graph(duplicate):
    with cudaly.capture() as graph:
        pass
    with pytest.raises(TypeError, match="Graph"):
        duplicate(graph)


# Illegal calls


async def awaiting(awaitable):
    await awaitable


def enter(block):
    with block:
        pass


def timed():
    with cudaly.timer() as timer:
        pass
    return timer.milliseconds


class Scene:
    """What exists before a capture."""

    def __init__(self, array):
        self.array = array
        self.outside = Stream()
        self.earlier = self.outside.record_event()
        with cudaly.capture() as self.finished:
            array.fill(-1)
        self.graph = None


ILLEGAL = {
    "to_numpy": (r"to_numpy\(\)", lambda scene: scene.array.to_numpy()),
    "to_numpy elsewhere": (r"to_numpy\(\)", lambda scene: scene.array.to_numpy(stream=scene.outside)),
    "to_numpy_async": ("to_numpy", lambda scene: asyncio.run(awaiting(scene.array.to_numpy_async()))),
    "to_device": (r"to_device\(\)", lambda scene: cudaly.to_device(START)),
    "copy_from": (r"copy_from\(\)", lambda scene: scene.array.copy_from(START)),
    "copy_to": (r"copy_to\(\)", lambda scene: scene.array.copy_to(START.copy())),
    "Stream.query": ("query", lambda scene: cudaly.current_stream().query()),
    "Stream.synchronize": ("synchronize", lambda scene: cudaly.current_stream().synchronize()),
    "await stream": ("await", lambda scene: asyncio.run(awaiting(cudaly.current_stream()))),
    "when_done": ("when_done", lambda scene: cudaly.current_stream().when_done(int)),
    "synchronize": ("synchronize cuda:0", lambda scene: cudaly.synchronize()),
    "Device.synchronize": ("synchronize cuda:0", lambda scene: cudaly.Device(0).synchronize(timeout=1)),
    "Event.query": ("query", lambda scene: cudaly.current_stream().record_event().query()),
    "Event.synchronize": ("synchronize", lambda scene: cudaly.current_stream().record_event().synchronize()),
    "await event": ("wait for", lambda scene: asyncio.run(awaiting(cudaly.current_stream().record_event()))),
    "timer": ("time", lambda scene: timed()),
    "wait for an earlier event": ("not captured", lambda scene: scene.earlier.wait()),
    "wait for another stream": ("not captured", lambda scene: cudaly.current_stream().wait_stream(scene.outside)),
    "work on the default stream": ("default", lambda scene: scene.array.fill(-1, stream=cudaly.default_stream())),
    "the default stream waits": ("default", lambda scene: cudaly.default_stream().wait_stream(cudaly.current_stream())),
    "nested capture": ("nested", lambda scene: enter(cudaly.capture())),
    "nested capture elsewhere": ("nested", lambda scene: enter(cudaly.capture(scene.outside))),
    "replay": (r"replay\(\)", lambda scene: scene.finished.replay()),
    "own replay": (r"replay\(\)", lambda scene: scene.graph.replay()),
    "own close": (r"close\(\)", lambda scene: scene.graph.close()),
}


@pytest.mark.parametrize(("name", "illegal"), ILLEGAL.values(), ids=ILLEGAL)
def test_an_illegal_call_is_named_and_the_capture_goes_on(name, illegal, x, y):
    scene, stream = Scene(x), Stream()
    with cudaly.capture(stream) as scene.graph:
        add(x, y)
        with pytest.raises(CaptureError, match=name) as caught:
            illegal(scene)
        assert caught.value.code is None, "the driver saw the call"
        assert cudaly.current_stream() == stream
        add(x, y)
    del caught
    scene.graph.replay()
    assert holds(y, 2 * START)


@pytest.mark.cudaly_devices(2)
def test_work_on_another_device_is_refused(y):
    far, stream = zeros(device=1), Stream(1)
    with cudaly.capture() as graph:
        for work in (lambda: far.fill(1), lambda: far.fill(1, stream=stream), lambda: zeros(device=1)):
            with pytest.raises(CaptureError, match="cuda:1"):
                work()
        y.fill(2)
    graph.replay()
    assert holds(y, 2)
    assert holds(far, 0)


@pytest.mark.cudaly_devices(2)
def test_a_copy_between_devices_on_the_captured_stream(x, y):
    with cudaly.capture() as graph:
        far = x.to(1)
        y.copy_from(far, stream=cudaly.current_stream())
    x.fill(2)
    graph.replay()
    assert holds(far, 2)
    assert holds(y, 2)


HARMLESS = {
    "empty_cache": lambda scene: cudaly.empty_cache(),
    "memory_stats": lambda scene: (cudaly.memory_stats(), cudaly.reset_peak_memory_stats()),
    "memory_info": lambda scene: cudaly.Device(0).memory_info(),
    "pinned_empty": lambda scene: cudaly.pinned_empty(1 << 10),
    "a pool": lambda scene: cudaly.MemoryPool().close(),
    "an earlier event": lambda scene: scene.earlier.synchronize(),
    "another stream": lambda scene: scene.outside.synchronize(),
    "closing another graph": lambda scene: scene.finished.close(),
    "export and import": lambda scene: cudaly.asarray(Exported(scene.array)),
    "DLPack": lambda scene: scene.array.__dlpack__(stream=cudaly.current_stream().handle),
}


class Exported:
    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("harmless", HARMLESS.values(), ids=HARMLESS)
def test_a_call_that_queues_nothing_does_no_harm(harmless, blocking, x, y):
    scene = Scene(x)
    with cudaly.capture(Stream(blocking=blocking)) as graph:
        add(x, y)
        harmless(scene)
        add(x, y)
    graph.replay()
    assert holds(y, 2 * START)


def test_a_stream_that_another_library_captures_is_refused():
    stream = Stream()
    call("cuStreamBeginCapture", stream.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        with pytest.raises(CaptureError, match="another library"), cudaly.capture(stream):
            pass
    finally:
        call("cuGraphDestroy", call("cuStreamEndCapture", stream.handle))
    assert is_usable(stream)


# Failures


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_ends_the_capture_and_nothing_runs(error, x, y):
    main, side, before = Stream(), Stream(blocking=True), cudaly.current_stream()
    with pytest.raises(error), cudaly.capture(main) as graph:
        add(x, y)
        add(zeros(), y, stream=side)
        raise error
    assert cudaly.current_stream() == before
    assert all(is_usable(stream) for stream in (main, side, before))
    assert holds(y, 0)
    with pytest.raises(ClosedError, match="failed"):
        graph.replay()


@pytest.mark.parametrize("then", ["ends", "works on", "raises"])
def test_a_capture_that_another_library_spoils(then, x, y):
    main, side = Stream(), Stream()
    with pytest.raises(KeyError if then == "raises" else CaptureError), cudaly.capture(main) as graph:
        add(x, y, stream=side)
        assert driver.cuStreamSynchronize(main.handle) != (driver.CUresult.CUDA_SUCCESS,)
        if then == "works on":
            add(x, y)
        elif then == "raises":
            raise KeyError
    assert graph.closed
    assert all(is_usable(stream) for stream in (main, side))
    with cudaly.capture(main) as graph:
        add(x, y)
    graph.replay()
    assert holds(y, START)


def test_running_out_of_memory_leaves_the_capture_intact(y):
    with cudaly.capture() as graph:
        with pytest.raises(cudaly.OutOfMemoryError):
            cudaly.empty(2 * cudaly.Device(0).total_memory, np.uint8)
        y.fill(1)
    graph.replay()
    assert holds(y, 1)


def test_each_driver_call_fails_in_turn(cudaly_machine, x, y):
    main, side = Stream(), Stream()

    def capture_and_replay():
        with cudaly.capture(main) as graph:
            temporary = zeros()
            add(x, temporary, stream=side)
            y.copy_from(temporary)
        graph.replay(side)

    def fails():
        """The failure is raised, or warned of if it hit the clean-up."""
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                capture_and_replay()
            except CudaError as error:
                return error.code == UNKNOWN
        return any("CUDA_ERROR_UNKNOWN" in str(warning.message) for warning in warned)

    def settle():
        capture_and_replay()
        cudaly.synchronize()

    settle()
    before = cudaly_machine.calls.copy()
    capture_and_replay()
    made = cudaly_machine.calls - before
    assert {"cuStreamBeginCapture", "cuStreamEndCapture", "cuGraphLaunch"} <= set(made)
    for entry_point, count in made.items():
        for skipped in range(count):
            case = f"call {skipped + 1} of {entry_point}"
            settle()
            cudaly_machine.fail(entry_point, UNKNOWN, after=skipped)
            assert fails(), case
            assert cudaly.current_stream() == cudaly.default_stream(), case
            assert not is_captured(main) and not is_captured(side), case
    settle()  # the plugin then looks for leaks
    assert holds(y, START)


def test_a_stream_that_failed_to_join_joins_at_the_next_try(cudaly_machine, x, y):
    side = Stream()
    with cudaly.capture() as graph:
        cudaly_machine.fail("cuStreamWaitEvent", UNKNOWN)
        with pytest.raises(CudaError, match="UNKNOWN"):
            add(x, y, stream=side)
        add(x, y, stream=side)
    assert holds(y, 0)
    graph.replay()
    assert holds(y, START)


def test_the_first_allocation_and_kernel_loads_of_a_process_in_a_capture():
    source = f"""
        import numpy as np
        import cudaly
        from cudaly.kernels import In, Out, i32, kernel

        @kernel({PTX!r})
        def accumulate(factor: i32, source: In[np.int32], target: Out[np.int32]) -> None: ...

        with cudaly.capture() as graph:
            x, y = cudaly.full(2, 3, np.int32), cudaly.zeros(2, np.int32)
            accumulate[1, 2](2, x, y)
            result = y.astype(np.float64)
        graph.replay()
        print(result.to_numpy())
    """
    assert run_script(source) == "[6. 6.]"


# Other threads, tasks and the collector


def test_another_thread_works_and_captures_meanwhile(x, y):
    def work():
        array = cudaly.to_device(START)
        with Stream() as stream:
            with cudaly.capture() as own:
                add(x, array)
            own.replay()
            stream.when_done(int).result(PATIENCE)
        cudaly.empty_cache()
        return array.to_numpy().tolist()

    with cudaly.capture() as graph:
        add(x, y)
        assert in_thread(work) == (2 * START).tolist()
        add(x, y)
    graph.replay()
    assert holds(y, 2 * START)


def test_another_thread_sees_what_a_captured_stream_wrote_before(x, y):
    stream = Stream()
    x.fill(9, stream=stream)
    with cudaly.capture(stream) as graph:
        add(x, y)
        assert in_thread(holds, x, 9)
    graph.replay()
    assert holds(y, 9)


INTRUSIONS = {
    "work": lambda stream, array: array.fill(-1, stream=stream),
    "allocation": lambda stream, array: zeros(stream=stream),
    "event": lambda stream, array: stream.record_event(),
    "wait_stream": lambda stream, array: Stream().wait_stream(stream),
    "synchronize": lambda stream, array: stream.synchronize(),
    "capture": lambda stream, array: enter(cudaly.capture(stream)),
    "device": lambda stream, array: cudaly.synchronize(timeout=0.01),
    "default stream": lambda stream, array: array.fill(-1),
    "default stream's wait": lambda stream, array: cudaly.default_stream().synchronize(),
    "default stream's event": lambda stream, array: Event().record(),
}


@pytest.mark.parametrize("intrusion", INTRUSIONS.values(), ids=INTRUSIONS)
def test_another_thread_is_kept_off_a_captured_blocking_stream(intrusion, x, y):
    stream = Stream(blocking=True)
    with cudaly.capture(stream) as graph:
        with pytest.raises(CaptureError):
            in_thread(intrusion, stream, x)
        add(x, y)
    graph.replay()
    assert holds(y, START)


def test_another_tasks_work_is_not_captured(x, y):
    async def capturing():
        with cudaly.capture() as graph:
            await asyncio.sleep(0)
            add(x, y)
        return graph

    async def working():
        x.fill(3)

    async def both():
        return await asyncio.gather(capturing(), working())

    graph, _ = asyncio.run(both())
    assert holds(x, 3)
    assert holds(y, 0)
    graph.replay()
    assert holds(y, 3)


@pytest.mark.parametrize("collector", [gc.collect, lambda: in_thread(gc.collect)], ids=["here", "on another thread"])
@pytest.mark.parametrize("kind", KINDS)
def test_garbage_is_collected_during_a_capture(kind, collector, x, y):
    with stream_of_kind(kind) as stream:
        with cudaly.capture() as old:
            add(x, zeros())
        old.replay(stream)
        shared, own = zeros(stream=Stream()), new_kernel()
        own.configure(1, N, stream=stream)(1, x, shared)
        cycle = [old, shared, own, zeros(), zeros(stream=stream), cudaly.pinned_empty(N), stream.record_event()]
        cycle.append(cycle)
        del old, shared, own
        with cudaly.capture(stream) as graph:
            add(x, y)
            del cycle
            collector()
            add(x, y)
        graph.replay()
        assert holds(y, 2 * START)


@pytest.mark.parametrize("export", [Exported, lambda array: array.__dlpack__(stream=-1)], ids=["interface", "DLPack"])
def test_an_exported_array_is_dropped_during_a_capture(export, x, y):
    """Its free must wait for the whole device, and such a wait would spoil the capture."""

    def work():
        cudaly.empty_cache()
        return is_usable(Stream())

    lent = [zeros() for _ in range(40)]
    for array in lent:
        export(array)
    del array, lent[20:]
    with cudaly.capture() as graph:
        lent.clear()
        add(zeros(), y)
        assert in_thread(work)
        add(x, y)
    graph.replay()
    assert holds(y, START)


def test_threads_that_inherit_the_block_are_captured(x):
    targets = [zeros() for _ in range(4)]

    def work(target):
        with Stream():
            for _ in range(10):
                temporary = zeros()
                add(x, temporary)
                add(temporary, target)

    async def capturing():
        with cudaly.capture() as graph:
            await asyncio.gather(*[asyncio.to_thread(work, target) for target in targets])
        return graph

    graph = asyncio.run(capturing())
    assert all(holds(target, 0) for target in targets)
    graph.replay()
    assert all(holds(target, 10 * START) for target in targets)


@pytest.mark.parametrize("members", [("__cuda_array_interface__",), ("__dlpack__", "__dlpack_device__")])
def test_another_librarys_array_is_imported_outside_the_capture(members, x, y):
    producer = Stream()
    x.fill(7, stream=producer)
    foreign = type("Foreign", (), {name: property(lambda _, name=name: getattr(x, name)) for name in members})()
    with cudaly.capture() as graph:
        y.copy_from(foreign)
    graph.replay()
    assert holds(y, 7)
