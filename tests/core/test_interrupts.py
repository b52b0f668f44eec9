"""Ctrl-C at any point of an operation is raised, and leaves no open capture, stray context or leak."""

import _thread
import gc
import os
import sys

import numpy as np
import pytest
from cuda.bindings.driver import CUstreamCaptureMode
from support import call, current_context, eventually

import cudaly
from cudaly._core.sync.stream_handle import known_timelines
from cudaly.kernels import Out, kernel

PACKAGE = os.path.dirname(cudaly.__file__) + os.sep
SIMULATOR, DRIVER = PACKAGE + "sim" + os.sep, PACKAGE + "_driver" + os.sep
GLOBAL = CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


@kernel("__global__ void seven(float* out) { *out = 7; }")
def seven(out: Out[np.float32]) -> None: ...


class Things:
    """On a device that is not the current one, so that each call has a context to put back."""

    def __init__(self, device):
        self.device = device
        self.stream, self.other = cudaly.Stream(device), cudaly.Stream(device)
        self.array, self.spare = cudaly.zeros(4, device=device), cudaly.zeros(4, device=device)
        self.host, self.pinned = np.ones(4, np.float32), cudaly.pinned_empty(4)
        with cudaly.capture(self.stream) as self.graph:
            self.array.fill(1)


def streams(t):
    stream = cudaly.Stream(t.device)
    stream.wait_stream(t.stream)
    stream.synchronize()


def events(t):
    with cudaly.timer(t.stream) as timer:
        event = t.stream.record_event()
        t.other.wait_event(event)
    event.synchronize()
    assert timer.milliseconds >= 0


def scopes(t):
    with cudaly.device(t.device), t.stream, t.stream, cudaly.stream(t.other):
        cudaly.set_stream(t.stream)


def allocation(t):
    cudaly.empty(4, device=t.device)
    cudaly.zeros(4, device=t.device)


def allocation_on_two_streams(t):
    array = cudaly.empty(4, device=t.device)
    array[:2].fill(1, stream=t.stream)
    array[2:].fill(1, stream=t.other)


def foreign_work(t):
    with cudaly.using(reads=[t.array], writes=[t.spare], stream=t.stream):
        t.spare.fill(1, stream=t.other)


def copies(t):
    t.spare.copy_from(t.array, stream=t.other)
    t.array.to(0)


def uploads(t):
    t.array.copy_from(t.host, stream=t.stream)


def downloads(t):
    t.array.to_numpy()


def pinned_arrays(t):
    t.array.copy_to(cudaly.pinned_empty(4))


def pin(t):
    with cudaly.pin(t.host):
        t.array.copy_from(t.host)


def pools(t):
    with cudaly.MemoryPool(t.device) as pool:
        cudaly.empty(4, pool=pool)
        pool.trim()


def exchange(t):
    class Producer:
        __dlpack__, __dlpack_device__ = t.array.__dlpack__, t.array.__dlpack_device__

    cudaly.asarray(Producer()).fill(1)


def array_interface(t):
    class Producer:
        __cuda_array_interface__ = t.array.__cuda_array_interface__

    cudaly.asarray(Producer())


def pointers(t):
    cudaly.from_pointer(t.array.ptr, 4, np.float32).fill(1)


def items(t):
    t.array[:] = [2]
    t.array[0].item()


def kernels(t):
    seven.configure(1, 1, stream=t.other)(t.array)


def capture(t):
    with cudaly.capture(t.stream):
        cudaly.empty(4).fill(1, stream=t.other)


def replay(t):
    t.graph.replay(t.other)


def shared_pool(t):
    with cudaly.MemoryPool(t.device) as pool, cudaly.capture(t.stream, pool=pool) as graph:
        cudaly.zeros(4)
    graph.replay()


def all_reduce(t):
    cudaly.all_reduce([t.array, cudaly.zeros(4, device=0)])


def tracing(t):
    with cudaly.trace_memory():
        cudaly.zeros(4, device=t.device)


def publish(t):
    with cudaly.ipc.publish(t.array) as shared:
        shared.open()


def channel(t):
    sender, receiver = cudaly.ipc.channel(4, np.float32, device=t.device)
    with sender.slot() as out:
        out.fill(1)
    with receiver.take():
        pass


def callbacks(t):
    t.stream.when_done(int).result(10)


OPERATIONS = [
    foreign_work,
    *(streams, events, scopes, allocation, allocation_on_two_streams, copies, uploads, downloads, pinned_arrays, pin),
    *(pools, exchange, array_interface, pointers, items, kernels, capture, replay, callbacks),
    *(shared_pool, all_reduce, tracing, publish, channel),
]


def ctrl_c():
    raise KeyboardInterrupt


def capture_mode():
    return call("cuThreadExchangeStreamCaptureMode", GLOBAL)


def is_in(frame, folder):
    return frame.f_code.co_filename.startswith(folder)


def stack_of(frame):
    frames = []
    while frame.f_code is not Sweep.interrupt_once.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames


class Sweep:
    """Interrupts an operation at one place after another: as each Python function starts, or in each driver call."""

    def __init__(self, in_driver):
        self.in_driver = in_driver
        self.place = None
        self._passed = 0
        self._tried = set()

    def interrupt_once(self, operation, things):
        """Whether the program got the interrupt. `place` is `None` if none was left."""
        self.place, self._count = None, 0
        try:
            try:
                sys.setprofile(self._look)
                operation(things)
            finally:
                sys.setprofile(None)  # also where Python looks for an interrupt that a finalizer has passed on
        except KeyboardInterrupt:
            return True
        return False

    def _look(self, frame, event, argument):
        if event != "call" or not is_in(frame, PACKAGE) or is_in(frame, SIMULATOR) != self.in_driver:
            return
        if self.in_driver and frame.f_code.co_name != "dispatch":
            return
        if not self.in_driver and is_in(frame.f_back, SIMULATOR):  # a helper that both share, in a driver call
            return
        self._count += 1
        if self._count > self._passed and self._is_new(stack := stack_of(frame)):
            self._passed = self._count
            self.place = " < ".join(f"{each.f_code.co_name}:{each.f_lineno}" for each in stack)
            sys.setprofile(None)
            # The simulator holds a signal back until its call returns, as a real driver does.
            _thread.interrupt_main() if self.in_driver else ctrl_c()

    def _is_new(self, stack):
        """The driver's layer is the same for every caller, so each way through it is tried under only one."""
        ways = {
            tuple((each.f_code, each.f_lasti) for each in stack if is_in(each, DRIVER) == is_below)
            for is_below in (False, True)
        }
        is_new = self.in_driver or not ways <= self._tried
        self._tried |= ways
        return is_new


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.__name__)
@pytest.mark.parametrize("place", ["python", "driver"])
def test_ctrl_c_at_each_call(cudaly_machine, last_device, monkeypatch, operation, place):
    swallowed = []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: swallowed.append(repr(unraisable.exc_value)))
    things, sweep = Things(last_device), Sweep(in_driver=place == "driver")

    def holdings():
        gc.collect()
        cudaly.synchronize(last_device)  # which a capture that is open would refuse
        cudaly.empty_cache()
        users = sum(timeline.users for timeline in known_timelines())
        return cudaly_machine.live(), cudaly.memory_stats(last_device).allocated, cudaly.current_stream(), users

    operation(things)
    gc.freeze()  # so that each collection is quick
    try:
        context, before = current_context(), holdings()
        while (has_arrived := sweep.interrupt_once(operation, things)) or sweep.place:
            is_stray = current_context() != context or capture_mode() != GLOBAL
            if not eventually(lambda: holdings() == before, 2) or not has_arrived or swallowed or is_stray:
                pytest.fail(f"At {sweep.place}: {has_arrived=}, {swallowed=}, {is_stray=}, {before=}, {holdings()=}")
    finally:
        gc.unfreeze()


@pytest.mark.parametrize(
    ("operation", "fragile"),
    [
        (lambda t: cudaly.current_stream().when_done(int), "Condition.__exit__"),
        (pin, "WeakSet.__init__.<locals>._remove"),
    ],
)
def test_the_caller_runs_no_library_code_that_ctrl_c_would_spoil(last_device, operation, fragile):
    """The first would be left locked, and the second, a callback for a dropped thread, would swallow the interrupt."""
    things, ran = Things(last_device), set()
    operation(things)
    callers = ("_Poller.add", "unpin_retired", "Backlog.work_off")

    def look(frame, event, argument):
        if event == "call" and frame.f_back.f_code.co_qualname in callers:
            ran.add(frame.f_code.co_qualname)

    sys.setprofile(look)
    try:
        for _ in range(3):
            operation(things)
    finally:
        sys.setprofile(None)
    assert ran
    assert fragile not in ran


@pytest.mark.parametrize("place", ["python", "driver"])
def test_ctrl_c_in_an_allocation_from_the_default_pool(cudaly_machine, last_device, monkeypatch, place):
    cudaly.set_allocator("driver")
    try:
        test_ctrl_c_at_each_call(cudaly_machine, last_device, monkeypatch, allocation, place)
    finally:
        cudaly.set_allocator("own")
