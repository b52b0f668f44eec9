"""What the simulator makes of virtual memory, beyond the rules that a real driver can be held to."""

import os

import pytest
from cuda.bindings import driver as cu
from sim.memory_support import JUNK, read
from sim.support import new_stream, ok, status
from sim.virtual_support import BY_DESCRIPTOR, NO_ACCESS, READ, create, granule, mapped, properties

pytestmark = pytest.mark.usefixtures("context")


def test_it_starts_as_junk_and_counts_until_it_is_unmapped(cudaly_machine):
    before, free = cudaly_machine.live(), ok(cu.cuMemGetInfo())[0]
    with mapped(create()) as address:
        assert read(address, 2) == [JUNK] * 2
        assert cudaly_machine.live().nbytes - before.nbytes == free - ok(cu.cuMemGetInfo())[0] == granule()
    assert (cudaly_machine.live(), ok(cu.cuMemGetInfo())[0]) == (before, free)


@pytest.mark.parametrize("flags", [NO_ACCESS, READ])
def test_a_write_needs_access(flags):
    with mapped(create(), flags=flags) as address:
        assert status(cu.cuMemsetD8(address, 1, 4)) == status(cu.cuMemcpyHtoD(address, b"1234", 4)) == "INVALID_VALUE"


@pytest.mark.cudaly_expect("race")
def test_a_race_across_two_mappings_is_found():
    with mapped(create(), create()) as address:
        ok(cu.cuMemsetD8Async(address + granule() - 2, 1, 4, new_stream()))
        ok(cu.cuMemsetD8Async(address + granule(), 2, 4, new_stream()))


@pytest.mark.cudaly_expect("use-after-free")
def test_unmapping_waits_for_nothing():
    handle = create()
    with mapped(create()) as address:
        ok(cu.cuMemsetD8Async(address, 1, 4, new_stream()))
        ok(cu.cuMemUnmap(address, granule()))
        ok(cu.cuMemMap(address, granule(), 0, handle, 0))
    ok(cu.cuMemRelease(handle))


def test_only_memory_that_was_made_for_it_is_shared():
    handle = ok(cu.cuMemCreate(granule(), properties(cu.CUmemAllocationHandleType(0)), 0))
    assert status(cu.cuMemExportToShareableHandle(handle, BY_DESCRIPTOR, 0)) == "INVALID_VALUE"
    ok(cu.cuMemRelease(handle))
    with open(os.__file__) as other:
        assert status(cu.cuMemImportFromShareableHandle(other.fileno(), BY_DESCRIPTOR)) == "INVALID_VALUE"
