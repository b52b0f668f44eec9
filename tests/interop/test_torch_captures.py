"""cudaly does no harm to a capture of the real torch, and takes torch's tensors into its own."""

import contextlib
import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from interop.exchange import VALUES, N, add_one, delay
from numpy.testing import assert_array_equal
from support import PATIENCE, eventually, in_thread

import cudaly
from cudaly import Stream

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("this torch cannot use CUDA", allow_module_level=True)

pytestmark = pytest.mark.spoils_process  # torch does not recover from a broken capture

every_mode = pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
LARGE = 1 << 24  # elements: more than any cache holds by chance


def tensor_of(values):
    return torch.from_numpy(values).cuda()


def assign(tensor, values):
    tensor.copy_(torch.from_numpy(values))
    torch.cuda.synchronize()


@contextlib.contextmanager
def torch_capturing(mode):
    """Runs its body between two copies that torch captures, and then holds the graph to having both."""
    source, middle, target = tensor_of(-VALUES), tensor_of(0 * VALUES), tensor_of(0 * VALUES)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        middle.copy_(source)
        yield middle
        target.copy_(middle)
    assert not target.cpu().numpy().any(), "captured work ran before a replay"
    assign(source, VALUES)
    graph.replay()
    assert_array_equal(target.cpu().numpy(), VALUES)


# Each of these prepares before the capture, yields, acts during it, yields, and checks after it.


def frees(stream):
    arrays = [cudaly.zeros(N, stream=stream), cudaly.zeros(LARGE, stream=stream)]
    before = cudaly.memory_stats().allocated
    yield
    arrays.append(arrays)  # so that the collector frees them
    del arrays
    gc.collect()
    yield
    assert cudaly.memory_stats().allocated < before


def frees_what_two_streams_use(stream):
    array, other = cudaly.zeros(N, stream=stream), Stream()
    yield
    delay(other.handle, 10_000)
    array[:4].fill(1, stream=other)
    array[4:].fill(2, stream=stream)
    del array
    later = cudaly.full(N, 3, np.float32, stream=stream)
    yield
    assert (later.to_numpy() == 3).all()


def frees_an_export(stream):
    """The consumer's stream is foreign, so the memory is kept until housekeeping knows that it is idle."""
    tensor = torch.from_dlpack(cudaly.zeros(N, stream=stream))
    yield
    del tensor
    later = [cudaly.full(N, value, np.float32, stream=stream) for value in range(4)]
    yield
    assert [array.to_numpy()[0] for array in later] == [0, 1, 2, 3]


def allocates(stream):
    cudaly.empty_cache()
    yield
    array = cudaly.full(LARGE, 7, np.int32, stream=stream)
    yield
    assert array[-2:].to_numpy().tolist() == [7, 7]


def polls(stream):
    done = threading.Event()
    yield
    delay(stream.handle, 10_000)
    event = stream.record_event()
    stream.when_done(done.set)
    assert eventually(event.query)
    assert eventually(stream.query)
    assert done.wait(PATIENCE)
    yield


def uploads(stream):
    values = np.arange(LARGE, dtype=np.int32)
    cudaly.empty_cache()
    yield
    small, large = cudaly.to_device(VALUES, stream=stream), cudaly.to_device(values, stream=stream)
    yield
    assert_array_equal(small.to_numpy(), VALUES)
    assert (large.to_numpy() == values).all()


def drops_pinned_arrays(stream):
    idle, in_use = cudaly.pinned_empty(N, np.float32), cudaly.pinned_empty(N, np.float32)
    in_use[:] = VALUES
    yield
    array = cudaly.to_device(in_use, stream=stream)
    del idle, in_use
    cudaly.pinned_empty(LARGE, np.uint8)
    assert eventually(stream.query)
    yield
    assert_array_equal(array.to_numpy(), VALUES)


@every_mode
@pytest.mark.parametrize("make_stream", [cudaly.default_stream, Stream])
@pytest.mark.parametrize(
    "run", [next, lambda steps: in_thread(on_device, next, steps)], ids=["same thread", "other thread"]
)
@pytest.mark.parametrize(
    "action", [frees, frees_what_two_streams_use, frees_an_export, allocates, polls, uploads, drops_pinned_arrays]
)
def test_their_capture_survives_while_cudaly(action, run, make_stream, mode):
    steps = action(make_stream())
    next(steps)
    with torch_capturing(mode):
        run(steps)
    next(steps, None)


def on_device(function, *arguments):
    with cudaly.device(0):
        return function(*arguments)


WORK = {
    "fill": lambda scene: scene.target.fill(1, stream=scene.stream),
    "copy": lambda scene: scene.target.copy_from(scene.source, stream=scene.stream),
    "upload": lambda scene: scene.target.copy_from(-VALUES, stream=scene.stream),
    "allocation": lambda scene: cudaly.zeros(N, stream=scene.stream),
    "launch": lambda scene: add_one.configure(1, N, stream=scene.stream)(scene.source, scene.target),
}


@every_mode
@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("is_shared", [False, True], ids=["named", "shared"])
def test_work_on_the_stream_that_they_capture_is_refused_beforehand(work, is_shared, mode):
    scene = SimpleNamespace(source=cudaly.to_device(VALUES), target=cudaly.empty(N, np.float32))
    add_one[1, N](scene.source, scene.target)
    with torch_capturing(mode):
        theirs = torch.cuda.current_stream()
        scene.stream = None if is_shared else theirs
        with cudaly.share_stream(theirs) if is_shared else contextlib.nullcontext(), pytest.raises(cudaly.CaptureError):
            WORK[work](scene)
    assert_array_equal(scene.target.to_numpy(), VALUES + 1)


@every_mode
@pytest.mark.parametrize("is_shared", [False, True], ids=["on our stream", "on theirs"])
def test_a_tensor_is_imported_in_their_capture(is_shared, mode):
    with (
        torch_capturing(mode) as tensor,
        cudaly.share_stream(torch.cuda.current_stream()) if is_shared else contextlib.nullcontext(),
    ):
        array = cudaly.asarray(tensor)
    assert array.ptr == tensor.data_ptr()
    assert_array_equal(array.to_numpy(), VALUES)


@pytest.mark.parametrize("make_stream", [Stream, lambda: torch.cuda.Stream()], ids=["our stream", "their stream"])
@pytest.mark.parametrize("is_argument", [False, True], ids=["by asarray", "as an argument"])
def test_a_tensor_is_imported_in_our_capture_of_a_shared_stream(is_argument, make_stream):
    source, middle, target = tensor_of(0 * VALUES), tensor_of(0 * VALUES), cudaly.zeros(N, np.float32)
    stream = make_stream()
    cudaly.synchronize()
    with cudaly.share_stream(stream), cudaly.capture() as graph:
        middle.copy_(source)  # torch's work is captured too
        add_one[1, N](middle if is_argument else cudaly.asarray(middle), target)
    with contextlib.closing(graph):
        assert not target.to_numpy().any(), "captured work ran before a replay"
        for values in (VALUES, -VALUES):
            assign(source, values)
            graph.replay()
            assert_array_equal(target.to_numpy(), values + 1)
