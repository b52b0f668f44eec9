"""A whole step makes no more driver calls than the same step written by hand over cuda-python."""

import asyncio
import contextlib

import numpy as np
import pytest
from cuda.bindings import driver
from support import call, counting_calls, primary_context, pushed

import cudaly

pytestmark = pytest.mark.no_gpu

NBYTES = 1024
UNTIMED, NON_BLOCKING = 2, 1
# These read or set the calling thread's state, or ask whether another library is capturing. None reaches the GPU.
ASIDE = ("cuCtxGetCurrent", "cuThreadExchangeStreamCaptureMode", "cuStreamIsCapturing")


def count(step):
    """The calls of a step in a running loop. A wait counts once, however often it polls."""
    for _ in range(3):
        step()
    with counting_calls() as calls:
        step()
    calls["cuEventQuery"] = min(calls["cuEventQuery"], 1)
    return {name: times for name, times in calls.items() if times and name not in ASIDE}


@pytest.fixture
def new():
    """Makes one of the driver's objects on a device, and frees it after the test."""
    kinds = {
        "stream": ("cuStreamCreate", [NON_BLOCKING], "cuStreamDestroy"),
        "event": ("cuEventCreate", [UNTIMED], "cuEventDestroy"),
        "pinned": ("cuMemHostAlloc", [NBYTES, 1], "cuMemFreeHost"),
        "memory": ("cuMemAlloc", [4 * NBYTES], "cuMemFree"),
    }

    def make(kind, device=0):
        create, arguments, destroy = kinds[kind]
        with pushed(primary_context(device)):
            made = int(call(create, *arguments))
            if kind == "memory":
                call("cuMemsetD8Async", made, 0, 4 * NBYTES, 0)
                call("cuCtxSynchronize")
        stack.callback(call, destroy, made)
        return made

    with cudaly.Device(0), contextlib.ExitStack() as stack:
        yield make
        for device in cudaly.devices()[:2]:
            device.synchronize()


def assert_no_more(ours, by_hand):
    ours, by_hand = count(ours), count(by_hand)
    assert 0 < sum(ours.values()) <= sum(by_hand.values()), (ours, by_hand)


def pinned_ones():
    array = cudaly.pinned_empty(NBYTES, np.uint8)
    array[:] = 1
    return array


@pytest.mark.parametrize("main_stream", [cudaly.default_stream, cudaly.Stream])
def test_prefetching_into_a_new_array(new, main_stream):
    pinned, result, side, main = pinned_ones(), cudaly.empty(NBYTES, np.uint8), cudaly.Stream(), main_stream()
    raw_pinned, raw_result, raw_side, raw_main, ready = map(new, ["pinned", "memory", "stream", "stream", "event"])

    def ours():
        result.copy_from(cudaly.to_device(pinned, stream=side), stream=main)

    def by_hand():
        batch = call("cuMemAllocAsync", NBYTES, raw_side)
        call("cuMemcpyAsync", batch, raw_pinned, NBYTES, raw_side)
        call("cuEventRecord", ready, raw_side)
        call("cuStreamWaitEvent", raw_main, ready, 0)
        call("cuMemcpyAsync", raw_result, batch, NBYTES, raw_main)
        call("cuMemFreeAsync", batch, raw_main)

    assert_no_more(ours, by_hand)
    assert result.to_numpy().all()


@pytest.mark.parametrize("main_stream", [cudaly.default_stream, cudaly.Stream])
def test_prefetching_into_the_same_array(new, main_stream):
    pinned, side, main = pinned_ones(), cudaly.Stream(), main_stream()
    batch, result = (cudaly.empty(NBYTES, np.uint8) for _ in range(2))
    raw_pinned, raw_batch, raw_result = map(new, ["pinned", "memory", "memory"])
    raw_side, raw_main, ready, used = map(new, ["stream", "stream", "event", "event"])

    def ours():
        batch.copy_from(pinned, stream=side)
        result.copy_from(batch, stream=main)

    def by_hand():
        call("cuStreamWaitEvent", raw_side, used, 0)
        call("cuMemcpyAsync", raw_batch, raw_pinned, NBYTES, raw_side)
        call("cuEventRecord", ready, raw_side)
        call("cuStreamWaitEvent", raw_main, ready, 0)
        call("cuMemcpyAsync", raw_result, raw_batch, NBYTES, raw_main)
        call("cuEventRecord", used, raw_main)

    assert_no_more(ours, by_hand)
    assert result.to_numpy().all()


def test_a_request_under_asyncio(new):
    question, answer, stream = pinned_ones(), cudaly.pinned_empty(NBYTES, np.uint8), cudaly.Stream()
    raw_question, raw_answer, raw_stream, done = map(new, ["pinned", "pinned", "stream", "event"])

    async def ours():
        await cudaly.to_device(question, stream=stream).copy(stream=stream).to_numpy_async(answer, stream=stream)

    async def by_hand():
        given, result = (call("cuMemAllocAsync", NBYTES, raw_stream) for _ in range(2))
        for target, source in [(given, raw_question), (result, given), (raw_answer, result)]:
            call("cuMemcpyAsync", target, source, NBYTES, raw_stream)
        for each in (given, result):
            call("cuMemFreeAsync", each, raw_stream)
        call("cuEventRecord", done, raw_stream)
        while driver.cuEventQuery(done)[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
            await asyncio.sleep(0)

    def without_switches(request):
        """The poller's thread sets its own context."""
        return {name: times for name, times in count(lambda: asyncio.run(request())).items() if "cuCtx" not in name}

    assert 0 < sum(without_switches(ours).values()) <= sum(without_switches(by_hand).values())
    assert answer.all()


@pytest.mark.cudaly_devices(2)
def test_a_halo_exchange(new):
    grids = [cudaly.full((4, NBYTES), device + 1, np.uint8, device=device) for device in range(2)]
    interiors, streams = [grid[1:3].copy() for grid in grids], [cudaly.Stream(device) for device in range(2)]
    contexts = [primary_context(device) for device in range(2)]
    raw_grids, raw_interiors, raw_streams, computed, fetched = (
        [new(kind, device) for device in range(2)] for kind in ["memory", "memory", "stream", "event", "event"]
    )

    def ours():
        for own in range(2):
            grids[own][1:3].copy_from(interiors[own], stream=streams[own])
        grids[0][3].copy_from(grids[1][1], stream=streams[0])
        grids[1][0].copy_from(grids[0][2], stream=streams[1])

    def by_hand():
        for own, other in [(0, 1), (1, 0)]:
            with pushed(contexts[own]):
                call("cuStreamWaitEvent", raw_streams[own], fetched[other], 0)
                call("cuMemcpyAsync", raw_grids[own] + NBYTES, raw_interiors[own], 2 * NBYTES, raw_streams[own])
                call("cuEventRecord", computed[own], raw_streams[own])
        for own, other, to, origin in [(0, 1, 3, 1), (1, 0, 0, 2)]:
            with pushed(contexts[own]):
                call("cuStreamWaitEvent", raw_streams[own], computed[other], 0)
                ends = raw_grids[own] + to * NBYTES, contexts[own], raw_grids[other] + origin * NBYTES, contexts[other]
                call("cuMemcpyPeerAsync", *ends, NBYTES, raw_streams[own])
                call("cuEventRecord", fetched[own], raw_streams[own])

    assert_no_more(ours, by_hand)
    assert (grids[0][3].to_numpy() == 2).all() and (grids[1][0].to_numpy() == 1).all()
