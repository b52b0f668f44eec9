"""How the simulator presents itself to clients: handles, symbols, statuses and attributes."""

import ctypes

import pytest
from cuda.bindings import driver as cu
from sim.support import (
    LEGACY,
    PER_THREAD,
    new_event,
    new_stream,
    ok,
    status,
)

pytestmark = pytest.mark.usefixtures("cudaly_machine", "context")


@pytest.mark.cudaly_expect("invalid-handle")
def test_stale_and_made_up_handles_are_refused():
    stream, event = new_stream(), new_event()
    assert status(cu.cuStreamQuery(event)) == status(cu.cuEventQuery(stream)) == "INVALID_HANDLE"
    ok(cu.cuStreamDestroy(stream))
    ok(cu.cuEventDestroy(event))
    for result in cu.cuStreamDestroy(stream), cu.cuStreamDestroy(LEGACY), cu.cuEventDestroy(event), cu.cuEventQuery(0):
        assert status(result) == "INVALID_HANDLE"
    assert status(cu.cuCtxSetCurrent(12345)) == "INVALID_CONTEXT"
    assert status(cu.cuIpcOpenEventHandle(cu.CUipcEventHandle())) == "INVALID_HANDLE"


def test_every_status_and_attribute_of_the_bindings_is_known():
    for code in cu.CUresult:
        assert ok(cu.cuGetErrorName(code)).decode() == code.name
    for attribute in cu.CUdevice_attribute:
        if attribute.name != "CU_DEVICE_ATTRIBUTE_MAX":
            ok(cu.cuDeviceGetAttribute(attribute, 0))


def test_a_client_can_link_by_symbol(cudaly_machine, context):
    library, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert (library.cuCtxGetCurrent(ctypes.byref(handle)), handle.value) == (0, context)
    assert library.cuCtxGetCurrent(None) == 1
    assert library.cuGetExportTable(ctypes.byref(handle), None) == 801
    assert library.cuIpcOpenMemHandle(ctypes.byref(handle)) == 801  # numba.cuda.is_available() looks it up
    with cudaly_machine.hold(PER_THREAD):
        address = ok(cu.cuGetProcAddress(b"cuStreamQuery", 7000, 2))[0]
        on_thread = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address)
        assert on_thread(0) == library.cuStreamQuery_ptsz(None) == 600


def test_stream_0_follows_the_form_of_the_entry_point():
    library, identifier = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    for form, meaning in (library.cuStreamGetId, LEGACY), (library.cuStreamGetId_ptsz, PER_THREAD):
        assert form(None, ctypes.byref(identifier)) == 0
        assert identifier.value == ok(cu.cuStreamGetId(meaning))
