"""Conveniences for memory, over raw cuda.bindings.driver."""

import ctypes
from contextlib import contextmanager

import numpy as np
from cuda.bindings import driver as cu
from sim.support import ok

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
JUNK = 0xDB
HOST, DEVICE, UNIFIED = (cu.CUmemorytype(number) for number in (1, 2, 4))
ON_DEVICE = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


def allocate(size):
    """It ends with its context."""
    return int(ok(cu.cuMemAlloc(size)))


def pinned(size):
    """It ends with its context."""
    return np.frombuffer((ctypes.c_char * size).from_address(ok(cu.cuMemHostAlloc(size, 0))), np.uint8)


def managed(size):
    """It ends with its context."""
    return np.frombuffer((ctypes.c_char * size).from_address(int(ok(cu.cuMemAllocManaged(size, 1)))), np.uint8)


def address(array):
    return array.ctypes.data


def filled(size, value):
    pointer = allocate(size)
    ok(cu.cuMemsetD8(pointer, value, size))
    ok(cu.cuStreamSynchronize(0))
    return pointer


def uploaded(array):
    pointer = allocate(array.nbytes)
    ok(cu.cuMemcpyHtoD(pointer, array, array.nbytes))
    ok(cu.cuStreamSynchronize(0))
    return pointer


def read(pointer, size):
    """On the default stream, so it waits for no non-blocking one."""
    result = np.zeros(size, np.uint8)
    ok(cu.cuMemcpyDtoH(result, pointer, size))
    return result.tolist()


def describe(structure, **fields):
    description = structure()
    for name, value in fields.items():
        setattr(description, name, value)
    return description


def pointer_attribute(name, pointer):
    return cu.cuPointerGetAttribute(getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"), pointer)


def create_pool(device=0, max_size=256 * MIB):
    properties = describe(cu.CUmemPoolProps, allocType=cu.CUmemAllocationType(1), maxSize=max_size)
    properties.location.type, properties.location.id = ON_DEVICE, device
    return cu.cuMemPoolCreate(properties)


class Pool:
    def __init__(self, device=0, max_size=256 * MIB):
        self.handle = int(ok(create_pool(device, max_size)))
        self.live = set()

    def allocate(self, size, stream):
        pointer = int(ok(cu.cuMemAllocFromPoolAsync(size, self.handle, stream)))
        self.live.add(pointer)
        return pointer

    def free(self, pointer, stream=None):
        self.live.remove(pointer)
        ok(cu.cuMemFree(pointer) if stream is None else cu.cuMemFreeAsync(pointer, stream))

    def __getitem__(self, name):
        return int(ok(cu.cuMemPoolGetAttribute(self.handle, _pool_attribute(name))))

    def __setitem__(self, name, value):
        ok(self.set(name, value))

    def set(self, name, value):
        value = value if name.startswith("REUSE") else cu.cuuint64_t(value)
        return cu.cuMemPoolSetAttribute(self.handle, _pool_attribute(name), value)

    def grant(self, device, flags=3):
        grant = describe(cu.CUmemAccessDesc, flags=cu.CUmemAccess_flags(flags))
        grant.location.type, grant.location.id = ON_DEVICE, device
        return cu.cuMemPoolSetAccess(self.handle, [grant], 1)


def _pool_attribute(name):
    return getattr(cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")


@contextmanager
def own_pool(device=0, max_size=256 * MIB):
    pool = Pool(device, max_size)
    try:
        yield pool
    finally:
        ok(cu.cuCtxSynchronize())
        for pointer in list(pool.live):
            pool.free(pointer)
        cu.cuMemPoolDestroy(pool.handle)
