"""Virtual memory, and sharing it by file descriptor."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from cuda.bindings import driver as cu
from sim.memory_support import read
from sim.support import PATIENCE, ok, status
from sim.virtual_support import (
    BY_DESCRIPTOR,
    NO_ACCESS,
    READ,
    READ_WRITE,
    create,
    export_sevens,
    grant,
    granule,
    mapped,
    properties,
)

pytestmark = pytest.mark.usefixtures("context")

Attribute = cu.CUpointer_attribute


def test_physical_memory_comes_in_granules():
    assert status(cu.cuMemCreate(granule() + 512, properties(), 0)) == "INVALID_VALUE"
    ok(cu.cuMemRelease(create()))


def test_a_mapping_outlives_its_handle_and_starts_with_no_access():
    with mapped(create(), flags=NO_ACCESS) as address:
        assert int(ok(cu.cuMemGetAccess(properties().location, address))) == NO_ACCESS
        grant(address, granule())
        assert int(ok(cu.cuMemGetAccess(properties().location, address))) == READ_WRITE
        ok(cu.cuMemsetD8(address, 7, 4))
        assert read(address, 4) == [7] * 4


def test_work_may_span_adjacent_mappings():
    with mapped(create(), create()) as address:
        ok(cu.cuMemsetD8(address + granule() - 2, 7, 4))
        assert read(address + granule() - 2, 4) == [7] * 4


def test_a_mapped_range_can_be_neither_mapped_again_nor_partly_unmapped():
    spare = create()
    with mapped(create()) as address:
        assert status(cu.cuMemMap(address, granule(), 0, spare, 0)) != "SUCCESS"
        assert status(cu.cuMemUnmap(address, granule() // 2)) != "SUCCESS"
    ok(cu.cuMemRelease(spare))


def test_a_descriptor_keeps_memory_alive_and_can_be_opened_for_reading():
    descriptor = export_sevens()
    handle = ok(cu.cuMemImportFromShareableHandle(descriptor, BY_DESCRIPTOR))
    os.close(descriptor)
    with mapped(handle, flags=READ) as address:
        assert read(address, 4) == [7] * 4


@pytest.mark.assumed
def test_two_mappings_of_one_memory_show_the_same_bytes():
    descriptor = export_sevens()
    handles = [ok(cu.cuMemImportFromShareableHandle(descriptor, BY_DESCRIPTOR)) for _ in range(2)]
    os.close(descriptor)
    with mapped(handles[0]) as first, mapped(handles[1]) as second:
        ok(cu.cuMemsetD8(first, 9, 2))
        ok(cu.cuCtxSynchronize())
        assert read(second, 4) == [9, 9, 7, 7]


@pytest.mark.assumed
def test_memory_outlives_a_maker_that_is_killed():
    program = """
import os, signal, socket, sys
import cudaly
from sim.virtual_support import export_sevens
cudaly.set_device(0)
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [export_sevens()])
os.kill(os.getpid(), signal.SIGKILL)
"""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [sys.executable, "-c", program, str(theirs.fileno())]
        maker = subprocess.run(
            command, pass_fds=[theirs.fileno()], env=os.environ | {"PYTHONPATH": path}, timeout=PATIENCE
        )
        assert maker.returncode == -9
        (descriptor,) = socket.recv_fds(ours, 1, 1)[1]
    handle = ok(cu.cuMemImportFromShareableHandle(descriptor, BY_DESCRIPTOR))
    os.close(descriptor)
    with mapped(handle) as address:
        assert read(address, 4) == [7] * 4


@pytest.mark.assumed
def test_virtual_memory_has_no_context_and_its_range_is_the_reservation():
    wanted = [
        *(Attribute.CU_POINTER_ATTRIBUTE_CONTEXT, Attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL),
        *(Attribute.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, Attribute.CU_POINTER_ATTRIBUTE_RANGE_SIZE),
    ]
    with mapped(create(), create()) as address:
        second = address + granule()
        assert list(map(int, ok(cu.cuPointerGetAttributes(4, wanted, second)))) == [0, 0, address, 2 * granule()]
        assert list(map(int, ok(cu.cuMemGetAddressRange(second + 8)))) == [second, granule()]
