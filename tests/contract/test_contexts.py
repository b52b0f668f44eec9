"""Devices, contexts, and which calls need one to be current."""

import ctypes
import time

import numpy as np
import pytest
from cuda.bindings import driver as cu
from sim.memory_support import (
    MIB,
    address,
    allocate,
    create_pool,
    filled,
    pinned,
)
from sim.support import (
    BLOCKING,
    LEGACY,
    PER_THREAD,
    current,
    eventually,
    is_done,
    is_idle,
    launch,
    new_event,
    new_stream,
    ok,
    on_new_thread,
    own_context,
    recorded,
    stalled,
    status,
)

pytestmark = pytest.mark.usefixtures("context")


Attribute = cu.CUdevice_attribute


def text(buffer):
    return buffer.partition(b"\0")[0]


def test_init_can_be_repeated_and_takes_no_flags():
    assert status(cu.cuInit(0)) == "SUCCESS"
    assert status(cu.cuInit(1)) == "INVALID_VALUE"


def test_errors_have_names_and_descriptions():
    for code in cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY, cu.CUresult.CUDA_ERROR_UNKNOWN:
        assert ok(cu.cuGetErrorName(code)).decode() == code.name
    assert ok(cu.cuGetErrorString(cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)) == b"out of memory"
    assert ok(cu.cuGetErrorString(cu.CUresult.CUDA_ERROR_INVALID_DEVICE)) == b"invalid device ordinal"


def test_ordinals_out_of_range_are_refused():
    count = ok(cu.cuDeviceGetCount())
    assert int(ok(cu.cuDeviceGet(count - 1))) == count - 1
    assert status(cu.cuDeviceGet(count)) == status(cu.cuDeviceGet(-1)) == "INVALID_DEVICE"


def test_a_name_is_cut_to_the_buffer():
    assert text(ok(cu.cuDeviceGetName(5, 0))) == text(ok(cu.cuDeviceGetName(256, 0)))[:4]


def test_devices_are_told_apart_by_uuid_and_bus():
    devices = range(ok(cu.cuDeviceGetCount()))
    assert len({ok(cu.cuDeviceGetUuid(device)).bytes[:4] for device in devices}) == len(devices)
    for device in devices:
        bus_id = text(ok(cu.cuDeviceGetPCIBusId(16, device)))
        for form in bus_id, bus_id.lower(), bus_id.partition(b":")[2], bus_id.partition(b".")[0]:
            assert int(ok(cu.cuDeviceGetByPCIBusId(form))) == device
        bus = ok(cu.cuDeviceGetAttribute(Attribute.CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device))
        assert bus == int(bus_id.split(b":")[1], 16)
    assert status(cu.cuDeviceGetByPCIBusId(b"fffe:ff:1f.0")) == "INVALID_DEVICE"


def test_only_the_second_form_gives_a_mig_instance_s_uuid():
    def uuid(version):
        buffer = ctypes.create_string_buffer(16)
        entry_point, _ = ok(cu.cuGetProcAddress(b"cuDeviceGetUuid", version, 0))
        assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)(int(entry_point))(buffer, 0) == 0
        return buffer.raw

    assert uuid(11040) == ok(getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid)(0)).bytes
    assert (uuid(9020) != uuid(11040)) == (b"MIG" in text(ok(cu.cuDeviceGetName(256, 0))))


def test_attributes_and_memory():
    assert ok(cu.cuDeviceGetAttribute(Attribute.CU_DEVICE_ATTRIBUTE_WARP_SIZE, 0)) == 32
    assert ok(cu.cuDeviceGetAttribute(Attribute.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 0)) == 2**31 - 1
    assert status(cu.cuDeviceGetAttribute(Attribute.CU_DEVICE_ATTRIBUTE_WARP_SIZE, 999)) == "INVALID_DEVICE"
    free, total = ok(cu.cuMemGetInfo())
    assert 0 < free <= total == ok(cu.cuDeviceTotalMem(0))


def test_retaining_a_primary_context_does_not_make_it_current(context):
    primary = ok(cu.cuDevicePrimaryCtxRetain(0))
    assert current() == context != int(primary)
    assert ok(cu.cuDevicePrimaryCtxGetState(0))[1] == 1
    ok(cu.cuDevicePrimaryCtxRelease(0))


def test_each_thread_has_its_own_stack(context):
    with own_context() as other:

        def walk():
            seen = [current()]
            for call, argument in [
                (cu.cuCtxSetCurrent, 0),
                (cu.cuCtxSetCurrent, context),
                (cu.cuCtxPushCurrent, context),
                (cu.cuCtxSetCurrent, other),
                (cu.cuCtxSetCurrent, 0),  # pops
            ]:
                ok(call(argument))
                seen.append(current())
            return seen, int(ok(cu.cuCtxPopCurrent())), current()

        assert on_new_thread(walk) == ([0, 0, context, context, other, context], context, 0)
        assert current() == other
    assert current() == context


@pytest.mark.assumed
def test_popping_an_empty_stack():
    assert on_new_thread(lambda: status(cu.cuCtxPopCurrent())) == "INVALID_CONTEXT"


@pytest.mark.cudaly_expect("invalid-handle")
def test_a_context_destroyed_elsewhere_says_so():
    with own_context() as doomed:
        on_new_thread(lambda: ok(cu.cuCtxDestroy(doomed)))
        outcome = status(cu.cuStreamCreate(0))
        ok(cu.cuCtxPopCurrent())
        assert outcome == "CONTEXT_IS_DESTROYED"


def test_a_context_wait_covers_every_stream():
    streams, ran = [LEGACY, new_stream(BLOCKING), new_stream()], set()
    for stream in streams:
        launch(stream, lambda stream=stream: (time.sleep(0.005), ran.add(stream)))
    ok(cu.cuCtxSynchronize())
    assert ran == set(streams)


def test_an_event_can_stand_for_a_whole_context(context):
    if ok(cu.cuDriverGetVersion()) < 12050:
        pytest.skip("needs a 12.5 driver")
    event = new_event()
    with stalled(new_stream()):
        ok(cu.cuCtxRecordEvent(context, event))
        assert not is_done(event)
        assert is_idle(new_stream())
    assert eventually(lambda: is_done(event))


@pytest.mark.parametrize(
    "call",
    [
        cu.cuCtxGetDevice,
        cu.cuCtxSynchronize,
        cu.cuCtxGetStreamPriorityRange,
        cu.cuMemGetInfo,
        lambda: cu.cuStreamCreate(0),
        lambda: cu.cuEventCreate(0),
        lambda: cu.cuStreamGetCtx(LEGACY),
        lambda: cu.cuStreamGetCtx(PER_THREAD),
        lambda: cu.cuMemAllocAsync(8, 0),
    ],
)
def test_calls_that_need_a_context(call):
    assert on_new_thread(lambda: status(call())) == "INVALID_CONTEXT"


@pytest.mark.assumed
def test_calls_that_seem_to_need_a_context():
    pointer, host = filled(8, 1), np.zeros(8, "u1")
    calls = {
        "cuMemAlloc": [8],
        "cuMemHostAlloc": [8, 0],
        "cuMemHostRegister": [address(host), 8, 0],
        "cuMemcpyDtoH": [host, pointer, 8],
        "cuMemsetD8": [pointer, 0, 8],
        "cuStreamQuery": [PER_THREAD],
        "cuStreamSynchronize": [0],
    }
    outcomes = on_new_thread(lambda: {name: status(getattr(cu, name)(*values)) for name, values in calls.items()})
    assert outcomes == dict.fromkeys(calls, "INVALID_CONTEXT")


def test_awaiting_a_stream_and_reading_a_pool_need_no_context(pool):
    stream = new_stream()
    pool.allocate(MIB, stream)
    outcome, used = on_new_thread(lambda: (status(cu.cuStreamSynchronize(stream)), pool["USED_MEM_CURRENT"]))
    assert outcome == "SUCCESS" and used >= MIB


@pytest.mark.assumed
def test_calls_that_seem_to_need_no_context(pool):
    stream, event = new_stream(), new_event()
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    calls = {
        "cuDeviceTotalMem": [0],
        "cuDevicePrimaryCtxGetState": [0],
        "cuMemPoolTrimTo": [pool.handle, 0],
        "cuMemPoolSetAttribute": [pool.handle, threshold, cu.cuuint64_t(0)],
        "cuStreamGetCtx": [stream],
        "cuStreamGetFlags": [stream],
        "cuStreamQuery": [stream],
        "cuStreamDestroy": [stream],
        "cuEventSynchronize": [event],
        "cuEventQuery": [event],
        "cuEventDestroy": [event],
        "cuMemFree": [allocate(8)],
    }
    outcomes = on_new_thread(lambda: {name: status(getattr(cu, name)(*values)) for name, values in calls.items()})
    assert outcomes == dict.fromkeys(calls, "SUCCESS")
    on_new_thread(lambda: ok(cu.cuMemPoolDestroy(ok(create_pool()))))


@pytest.mark.cudaly_devices(2)
def test_waits_and_copies_work_while_another_device_is_current():
    first, second, pointer, host = new_stream(), new_stream(), filled(4, 7), pinned(4)
    event = recorded(first)
    with own_context(1):
        ok(cu.cuStreamWaitEvent(second, event, 0))
        ok(cu.cuMemcpyDtoHAsync(host, pointer, 4, second))
        ok(cu.cuEventSynchronize(event))
        assert is_done(event)
    ok(cu.cuStreamSynchronize(second))
    assert host.tolist() == [7] * 4


def test_each_context_keeps_its_own_limits_and_cache_preference():
    heap, shared = cu.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE, cu.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED
    ok(cu.cuCtxSetLimit(heap, 32 * MIB))
    ok(cu.cuCtxSetCacheConfig(shared))
    assert (ok(cu.cuCtxGetLimit(heap)), ok(cu.cuCtxGetCacheConfig())) == (32 * MIB, shared)
    with own_context():
        assert ok(cu.cuCtxGetLimit(heap)) == 8 * MIB
