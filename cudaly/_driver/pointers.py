"""What the driver knows of an address. Every copy to or from the host, and every import, asks."""

from cudaly._driver import calls, loader, memory, status
from cudaly.errors import CudaError

_HOST_MEMORY = 1  # the driver's kinds of memory above this are on a device

# The driver's pointer attributes.
_CONTEXT = 1
_DEVICE_POINTER = 3
_BUFFER_ID = 7
_DEVICE_ORDINAL = 9
_RANGE_START = 11
_RANGE_SIZE = 12
_MEMPOOL_HANDLE = 17


def device_of_pointer(pointer: int) -> int | None:
    """The index of the device that holds an address, or `None` for host memory, pinned or not."""
    kind, index = _ask_about(pointer, _DEVICE_ORDINAL)
    return index if kind > _HOST_MEMORY else None


def pinned_buffer(pointer: int) -> int | None:
    """The driver's id of the pinned buffer that holds a host address, or `None`. A context is current."""
    kind, buffer = _ask_started_driver(pointer, _BUFFER_ID)
    return buffer if kind == _HOST_MEMORY else None


def is_mapped(pointer: int) -> bool:
    """Whether the current context's kernels know a pinned host address by the same number."""
    return _ask_about(pointer, _DEVICE_POINTER)[1] == pointer


def pool_of(pointer: int) -> int:
    """The pool that holds a device address, or 0."""
    return _ask_about(pointer, _MEMPOOL_HANDLE)[1]


def address_range(pointer: int) -> tuple[int, int]:
    """The start and end of the allocation that holds an address. For virtual memory, that is the whole reservation."""
    start = _ask_about(pointer, _RANGE_START)[1]
    return start, start + _ask_about(pointer, _RANGE_SIZE)[1]


def first_unmapped(start: int, end: int) -> int | None:
    """The first device address in a range with no memory behind it. Virtual memory can have several mappings."""
    while start < end:
        try:
            start = memory.end_of_mapping(f"the pointer {start:#x}", start)
        except CudaError as error:
            if error.code not in (status.NOT_FOUND, status.INVALID_VALUE):
                raise
            return start
    return None


def has_context(pointer: int) -> bool:
    """False for pool memory, and for memory that was mapped with `cuMemMap`."""
    return _ask_about(pointer, _CONTEXT)[1] != 0


def _ask_about(pointer: int, attribute: int) -> tuple[int, int]:
    """A pointer's kind of memory and one more attribute. The kind is 0 if the driver does not know it."""
    loader.start()
    return _ask_started_driver(pointer, attribute)


def _ask_started_driver(pointer: int, attribute: int) -> tuple[int, int]:
    try:
        return calls.pointer_attribute("a pointer", pointer, attribute)
    except CudaError as error:
        if error.code not in (status.INVALID_CONTEXT, status.NOT_SUPPORTED):  # these also mean "unknown"
            raise
        return 0, 0
