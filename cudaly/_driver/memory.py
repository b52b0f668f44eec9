"""Driver calls on memory that are off the hot path. Those that need a context expect it to be current."""

from cudaly._driver import loader
from cudaly._driver.loader import call, commit, create, cuda

EVERYWHERE = 1 | 2
"""The flags PORTABLE and DEVICEMAP for pinned memory: every context may copy it, and use it in kernels."""

READ_ONLY = 8
"""A flag for `host_register`, needed for memory that is mapped read-only."""


def allocate(subject: object, nbytes: int) -> int:
    return create(subject, cuda.cuMemAlloc, nbytes)


def free(subject: object, pointer: int) -> None:
    commit(subject, cuda.cuMemFree, pointer)


def host_allocate(subject: object, nbytes: int) -> int:
    return create(subject, cuda.cuMemHostAlloc, nbytes, EVERYWHERE)


def host_free(subject: object, pointer: int) -> None:
    call(subject, cuda.cuMemFreeHost, pointer)


def host_register(subject: object, pointer: int, nbytes: int, flags: int = EVERYWHERE) -> None:
    commit(subject, cuda.cuMemHostRegister, pointer, nbytes, flags)


def host_unregister(subject: object, pointer: int) -> None:
    call(subject, cuda.cuMemHostUnregister, pointer)


def pool_create(subject: object, index: int, address_space: int) -> int:
    """Create a pool on a device. With an `address_space` of 0 the driver reserves a very large one."""
    properties = cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    if loader.version() >= (12, 2):  # before that the field is reserved
        properties.maxSize = address_space
    return create(subject, cuda.cuMemPoolCreate, properties)


def default_pool(subject: object, index: int) -> int:
    return int(call(subject, cuda.cuDeviceGetDefaultMemPool, index)[0])


def pool_destroy(subject: object, pool: int) -> None:
    commit(subject, cuda.cuMemPoolDestroy, pool)


def pool_keep_freed_memory(subject: object, pool: int) -> None:
    """By default a pool releases its unused memory at every synchronization."""
    threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call(subject, cuda.cuMemPoolSetAttribute, pool, threshold, cuda.cuuint64_t(2**64 - 1))


def pool_trim(subject: object, pool: int) -> None:
    call(subject, cuda.cuMemPoolTrimTo, pool, 0)


def pool_reserved(subject: object, pool: int) -> tuple[int, int]:
    """The bytes that back a pool: now, and at the peak."""
    attributes = cuda.CUmemPool_attribute
    (now,) = call(subject, cuda.cuMemPoolGetAttribute, pool, attributes.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    (peak,) = call(subject, cuda.cuMemPoolGetAttribute, pool, attributes.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
    return int(now), max(int(now), int(peak))


def pool_reset_peak(subject: object, pool: int) -> None:
    peak = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    call(subject, cuda.cuMemPoolSetAttribute, pool, peak, cuda.cuuint64_t(0))


def pool_set_access(subject: object, pool: int, index: int, is_open: bool) -> None:
    """Say whether a device may read and write a pool's present and future allocations."""
    access, flags = cuda.CUmemAccessDesc(), cuda.CUmemAccess_flags
    access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = index
    access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if is_open else flags.CU_MEM_ACCESS_FLAGS_PROT_NONE
    call(subject, cuda.cuMemPoolSetAccess, pool, [access], 1)


def pool_is_open_to(subject: object, pool: int, index: int) -> bool:
    location = cuda.CUmemLocation()
    location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = index
    (flags,) = call(subject, cuda.cuMemPoolGetAccess, pool, location)
    return flags == cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE


def copy(subject: object, target: int, source: int, nbytes: int, stream: int) -> None:
    call(subject, cuda.cuMemcpyAsync, target, source, nbytes, stream)


def memset(subject: object, target: int, value: int, size: int, count: int, stream: int) -> None:
    """Write `count` elements of `size` bytes: 1, 2 or 4. `target` must be a multiple of `size`."""
    function = cuda.cuMemsetD8Async if size == 1 else cuda.cuMemsetD16Async if size == 2 else cuda.cuMemsetD32Async
    call(subject, function, target, value, count, stream)


def memset_2d(
    subject: object, target: int, pitch: int, value: int, size: int, count: int, rows: int, stream: int
) -> None:
    """`memset` for each of `rows` rows. `pitch` too must be a multiple of `size`."""
    function = (
        cuda.cuMemsetD2D8Async if size == 1 else cuda.cuMemsetD2D16Async if size == 2 else cuda.cuMemsetD2D32Async
    )
    call(subject, function, target, pitch, value, count, rows, stream)


def end_of_mapping(subject: object, pointer: int) -> int:
    start, nbytes = call(subject, cuda.cuMemGetAddressRange, pointer)
    return int(start) + nbytes
