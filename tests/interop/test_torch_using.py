"""`using` orders the real torch's work."""

import asyncio
import contextlib

import numpy as np
import pytest
from interop.exchange import VALUES, N, delay
from numpy.testing import assert_array_equal
from support import PATIENCE, stalled

import cudaly
from cudaly import Stream, using

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("this torch cannot use CUDA", allow_module_level=True)


def tensors(*arrays):
    made = [torch.from_numpy(each).cuda() for each in arrays]
    torch.cuda.synchronize()
    return made


def read(tensor):
    with using(reads=[tensor]):
        return tensor.cpu().numpy()


def test_two_torch_streams_are_ordered_with_no_array_of_ours():
    source, x, y, z = tensors(VALUES, 0 * VALUES, 0 * VALUES, 0 * VALUES)
    producer, first, second = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.stream(producer):
        delay(producer.cuda_stream)
        x.copy_(source)
        with using(reads=[x], writes=[y], stream=first):
            assert torch.cuda.current_stream() == first
            delay(first.cuda_stream)
            y.copy_(x)
        assert torch.cuda.current_stream() == producer
    with using(reads=[y], writes=[z], stream=second):
        z.copy_(y)
    assert_array_equal(read(z), VALUES)


def test_readers_and_disjoint_writers_overlap():
    x, y = tensors(VALUES, np.zeros((2, N), np.float32))
    slow, quick = Stream(), Stream()
    with stalled(slow):
        for row, stream in zip(y, (slow, quick), strict=True):
            with using(reads=[x], writes=[row], stream=stream):
                row.copy_(x)
        quick.synchronize(timeout=PATIENCE)
    assert_array_equal(read(y), [VALUES, VALUES])


def test_a_dropped_tensor_is_not_reused_until_the_work_has_ended():
    x, y = tensors(VALUES, 0 * VALUES)
    side, address = Stream(), x.data_ptr()
    with stalled(side):
        with using(reads=[x], writes=[y], stream=side):
            y.copy_(x)
        del x
        assert address not in [each.data_ptr() for each in [torch.empty(N, device="cuda") for _ in range(8)]]
    assert_array_equal(read(y), VALUES)


UNUSUAL = {
    "parameter": torch.nn.Parameter,
    "conjugated": lambda x: x.view(torch.complex64).conj(),
    "negated": lambda x: x.view(torch.complex64).conj().imag,
    "strided": lambda x: x.view(16, 16).T[::2],
    "expanded": lambda x: x.expand(3, N),
    "bfloat16": lambda x: x.view(torch.bfloat16),
    "float8": lambda x: x.view(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("view", UNUSUAL.values(), ids=UNUSUAL)
def test_any_view_of_a_tensor_stands_for_its_bytes(view):
    x, y = tensors(VALUES, 0 * VALUES)
    with using(reads=[x], writes=[view(y)], stream=Stream()) as stream:
        delay(stream.handle, 20_000)
        y.copy_(x)
    assert_array_equal(read(y), VALUES)


def test_other_tasks_get_their_stream_back_after_an_await():
    before = torch.cuda.current_stream()

    async def main():
        with using(stream=Stream()):
            await asyncio.sleep(0)
            assert torch.cuda.current_stream() == before

    with pytest.raises(RuntimeError, match="awaited"):
        asyncio.run(main())


@pytest.mark.spoils_process
def test_torchs_work_joins_our_capture():
    x, y = tensors(0 * VALUES, 0 * VALUES)
    with cudaly.capture() as graph, using(reads=[x], writes=[y]):
        y.copy_(x)
    with contextlib.closing(graph):
        for values in (VALUES, -VALUES):
            cudaly.asarray(x).copy_from(values, stream=Stream())
            graph.replay()
            assert_array_equal(read(y), values)


@pytest.mark.spoils_process
@pytest.mark.parametrize("which", [lambda: None, Stream, torch.cuda.current_stream], ids=["current", "ours", "theirs"])
@pytest.mark.parametrize("has_tensors", [False, True])
def test_it_is_refused_in_torchs_capture_which_survives(which, has_tensors):
    x, y = tensors(VALUES, 0 * VALUES)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(cudaly.CaptureError), using(reads=[x] * has_tensors, stream=which()):
            pytest.fail("the body ran")
        y.copy_(x)
    with using(reads=[x], writes=[y]):
        graph.replay()
    assert_array_equal(read(y), VALUES)
