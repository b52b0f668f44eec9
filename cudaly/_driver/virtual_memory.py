"""Driver calls on virtual memory that a file descriptor can share."""

from __future__ import annotations

from cudaly._driver.loader import call, commit, create, cuda


def granularity(subject: object, index: int) -> int:
    smallest = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return call(subject, cuda.cuMemGetAllocationGranularity, _properties(index), smallest)[0]


def create_physical(subject: object, index: int, nbytes: int) -> int:
    return create(subject, cuda.cuMemCreate, nbytes, _properties(index), 0)


def export_physical(subject: object, handle: int) -> int:
    """A new descriptor, which keeps the memory alive."""
    return create(subject, cuda.cuMemExportToShareableHandle, handle, _by_descriptor(), 0)


def import_physical(subject: object, descriptor: int) -> int:
    return create(subject, cuda.cuMemImportFromShareableHandle, descriptor, _by_descriptor())


def release_physical(subject: object, handle: int) -> None:
    commit(subject, cuda.cuMemRelease, handle)


def reserve_addresses(subject: object, nbytes: int, alignment: int) -> int:
    return create(subject, cuda.cuMemAddressReserve, nbytes, alignment, 0, 0)


def free_addresses(subject: object, pointer: int, nbytes: int) -> None:
    commit(subject, cuda.cuMemAddressFree, pointer, nbytes)


def map_physical(subject: object, pointer: int, nbytes: int, handle: int) -> None:
    commit(subject, cuda.cuMemMap, pointer, nbytes, 0, handle, 0)


def unmap(subject: object, pointer: int, nbytes: int) -> None:
    commit(subject, cuda.cuMemUnmap, pointer, nbytes)


def set_access(subject: object, pointer: int, nbytes: int, index: int, writable: bool) -> None:
    access, flags = cuda.CUmemAccessDesc(), cuda.CUmemAccess_flags
    access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = index
    access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    call(subject, cuda.cuMemSetAccess, pointer, nbytes, [access], 1)


def _by_descriptor() -> cuda.CUmemAllocationHandleType:
    return cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _properties(index: int) -> cuda.CUmemAllocationProp:
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _by_descriptor()
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    return properties
