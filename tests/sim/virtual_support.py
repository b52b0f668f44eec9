"""Conveniences for virtual memory, over raw cuda.bindings.driver."""

import contextlib

from cuda.bindings import driver as cu
from sim.memory_support import ON_DEVICE
from sim.support import ok

BY_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
NO_ACCESS, READ, READ_WRITE = 0, 1, 3


def properties(handle_types=BY_DESCRIPTOR):
    made = cu.CUmemAllocationProp()
    made.type, made.requestedHandleTypes = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, handle_types
    made.location.type, made.location.id = ON_DEVICE, 0
    return made


def granule():
    return ok(cu.cuMemGetAllocationGranularity(properties(), cu.CUmemAllocationGranularity_flags(0)))


def create():
    return ok(cu.cuMemCreate(granule(), properties(), 0))


def grant(address, size, flags=READ_WRITE):
    access = cu.CUmemAccessDesc()
    access.location.type, access.location.id, access.flags = ON_DEVICE, 0, cu.CUmemAccess_flags(flags)
    ok(cu.cuMemSetAccess(address, size, [access], 1))


@contextlib.contextmanager
def mapped(*handles, flags=READ_WRITE):
    """Maps them side by side, and releases them at once."""
    size = granule()
    address = int(ok(cu.cuMemAddressReserve(size * len(handles), size, 0, 0)))
    for position, handle in enumerate(handles):
        ok(cu.cuMemMap(address + position * size, size, 0, handle, 0))
        ok(cu.cuMemRelease(handle))
    if flags:
        grant(address, size * len(handles), flags)
    try:
        yield address
    finally:
        ok(cu.cuCtxSynchronize())
        for position in range(len(handles)):
            ok(cu.cuMemUnmap(address + position * size, size))
        ok(cu.cuMemAddressFree(address, size * len(handles)))


def export_sevens():
    """A descriptor that is all that is left of some memory."""
    handle = create()
    descriptor = ok(cu.cuMemExportToShareableHandle(handle, BY_DESCRIPTOR, 0))
    with mapped(handle) as address:
        ok(cu.cuMemsetD8(address, 7, 4))
    return descriptor
