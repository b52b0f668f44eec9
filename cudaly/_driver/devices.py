"""Driver calls on devices and contexts that are off the hot path."""

import functools
import re

from cudaly._driver import loader, status
from cudaly._driver.loader import call, cuda
from cudaly.errors import CudaError

_TEXT_BYTES = 256


def label(index: int) -> str:
    return f"cuda:{index}"


def index_in(text: str) -> int | None:
    """The device whose `label` ends a text."""
    found = re.search(r"cuda:(\d+)$", text)
    return int(found[1]) if found else None


def name(index: int) -> str:
    return _text(call(label(index), cuda.cuDeviceGetName, _TEXT_BYTES, index)[0])


def uuid(index: int) -> str:
    """Under MIG, the instance's UUID. CUDA 12's bindings return that only from `_v2`, a name that later ones lack."""
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)
    return _uuid_text(call(label(index), get_uuid, index)[0].bytes)


def gpu_uuid(index: int) -> str:
    """The whole GPU's UUID, under MIG too. It needs the entry point's first version, which newer bindings lack."""
    import ctypes

    buffer = ctypes.create_string_buffer(16)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
    if code := prototype(loader.address_of("cuDeviceGetUuid", 9020))(buffer, index):
        raise status.failure(code, "cuDeviceGetUuid", label(index))
    return _uuid_text(buffer.raw)


def _uuid_text(raw: bytes) -> str:
    digits = raw.hex()
    return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def pci_bus_id(index: int) -> str:
    return _text(call(label(index), cuda.cuDeviceGetPCIBusId, _TEXT_BYTES, index)[0])


def total_memory(index: int) -> int:
    return call(label(index), cuda.cuDeviceTotalMem, index)[0]


def attribute(index: int, which: int) -> int:
    return call(label(index), cuda.cuDeviceGetAttribute, cuda.CUdevice_attribute(which), index)[0]


def can_access_peer(index: int, peer: int) -> bool:
    return bool(call(label(index), cuda.cuDeviceCanAccessPeer, index, peer)[0])


def retain_primary_context(index: int) -> int:
    return int(call(label(index), cuda.cuDevicePrimaryCtxRetain, index)[0])


def has_primary_context(index: int) -> bool:
    return bool(call(label(index), cuda.cuDevicePrimaryCtxGetState, index)[1])


def memory_info(subject: object) -> tuple[int, int]:
    """The free and total bytes of the current context's device."""
    return call(subject, cuda.cuMemGetInfo)


def enable_peer_access(subject: object, peer_context: int) -> None:
    """Let the current context reach the memory of `peer_context`."""
    try:
        call(subject, cuda.cuCtxEnablePeerAccess, peer_context, 0)
    except CudaError as error:
        if error.code != status.PEER_ACCESS_ALREADY_ENABLED:
            raise


@functools.cache
def can_record_context() -> bool:
    return loader.version() >= loader.INTRODUCED["cuCtxRecordEvent"]


def synchronize_context(subject: object) -> None:
    call(subject, cuda.cuCtxSynchronize)


def _text(padded: bytes) -> str:
    return padded.partition(b"\0")[0].decode("ascii", "replace")


def current_context() -> int:
    return int(call(status.CURRENT_CONTEXT, cuda.cuCtxGetCurrent)[0])


def restore_context(context: int) -> None:
    if current_context() != context:
        call(status.CURRENT_CONTEXT, cuda.cuCtxSetCurrent, context)
