"""Driver calls on streams and events that are off the hot path."""

import ctypes

from cudaly._driver.loader import call, create, cuda

IPC_HANDLE_BYTES = 64
NON_BLOCKING = 1  # a stream's flag


def stream_context(subject: object, stream: int) -> int:
    return int(call(subject, cuda.cuStreamGetCtx, stream)[0])


def is_blocking(subject: object, stream: int) -> bool:
    return not call(subject, cuda.cuStreamGetFlags, stream)[0] & NON_BLOCKING


def stream_priority(subject: object, stream: int) -> int:
    return call(subject, cuda.cuStreamGetPriority, stream)[0]


def stream_id(subject: object, stream: int) -> int:
    return int(call(subject, cuda.cuStreamGetId, stream)[0])


def stream_synchronize(subject: object, stream: int) -> None:
    call(subject, cuda.cuStreamSynchronize, stream)


# The field that holds a handle's bytes is missing from some versions of the bindings, so these two use its address.
def event_export(subject: object, event: int) -> bytes:
    (handle,) = call(subject, cuda.cuIpcGetEventHandle, event)
    return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES)


def event_import(subject: object, exported: bytes) -> int:
    handle = cuda.CUipcEventHandle()
    ctypes.memmove(handle.getPtr(), exported, IPC_HANDLE_BYTES)
    return create(subject, cuda.cuIpcOpenEventHandle, handle)
