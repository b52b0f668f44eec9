"""The driver calls behind the commonest operations. The benchmarks time them, and this keeps them few."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import counting_calls

import cudaly
from cudaly import Stream

RELAXING = "cuThreadExchangeStreamCaptureMode"  # around each call that could spoil another thread's capture
ASKING = {"cuStreamIsCapturing": 1}  # on a stream that another library could capture, such as the default one

CASES = {
    "switch": (lambda w: enter_and_leave(cudaly.Device(1)), {"cuCtxSetCurrent": 2}),
    "stream block": (lambda w: enter_and_leave(w.stream), {"cuCtxSetCurrent": 1}),
    "record": (lambda w: w.event.record(w.stream), {"cuEventRecord": 1}),
    "new event": (lambda w: w.stream.record_event(), {"cuEventCreate": 1, "cuEventRecord": 1, "cuEventDestroy": 1}),
    "wait_stream": (lambda w: w.other.wait_stream(w.stream), {"cuEventRecord": 1, "cuStreamWaitEvent": 1}),
    "idle stream": (lambda w: w.other.synchronize(), {"cuStreamQuery": 1, RELAXING: 2}),
    "allocate": (
        lambda w: cudaly.empty((2, 3, 4)),
        {"cuMemAllocFromPoolAsync": 1, "cuMemFreeAsync": 1, "cuStreamIsCapturing": 2, RELAXING: 4},
    ),
    "copy": (lambda w: w.target.copy_from(w.source), {"cuMemcpyAsync": 1} | ASKING),
    "copy on our own stream": (lambda w: w.target.copy_from(w.source, stream=w.stream), {"cuMemcpyAsync": 1}),
    "zero": (lambda w: w.target.fill(0), {"cuMemsetD8Async": 1} | ASKING),
    "fill transposed": (lambda w: w.target.T.fill(1.5), {"cuMemsetD32Async": 1} | ASKING),
    "upload": (
        lambda w: w.target.copy_from(np.ones((4, 8), "f")),
        {"cuPointerGetAttributes": 1, "cuMemcpyAsync": 1} | ASKING,
    ),
    "views": (lambda w: w.target.mT[1:].reshape(7, 4, 1), {}),
}


def enter_and_leave(block):
    with block:
        pass


@pytest.fixture
def world(cudaly_machine):
    with cudaly.Device(0):
        stream, other = Stream(), Stream()
        source, target = cudaly.zeros((4, 8)), cudaly.zeros((4, 8))
        made = SimpleNamespace(stream=stream, other=other, event=stream.record_event(), source=source, target=target)
        yield made
        for each in vars(made).values():
            each.close()


@pytest.mark.parametrize(("action", "expected"), CASES.values(), ids=CASES)
def test_a_repeated_operation_makes_only_these_calls(action, expected, world):
    action(world)
    with counting_calls() as calls:
        action(world)
    del calls["cuCtxGetCurrent"]
    assert calls == expected


def test_copies_hold_no_array_once_they_are_queued(world):
    views = world.source._view, world.target._view
    before = [sys.getrefcount(view) for view in views]
    for _ in range(3):
        world.target.copy_from(world.source)
        world.source.copy_from(world.target)
    assert [sys.getrefcount(view) for view in views] == before
