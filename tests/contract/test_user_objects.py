"""User objects, and the references that graphs hold."""

import ctypes
import threading

import pytest
from cuda.bindings import driver as cu
from sim.graph_support import begin, fill
from sim.memory_support import allocate
from sim.support import PATIENCE, new_stream, ok, stalled, status

pytestmark = pytest.mark.usefixtures("context")

NO_DESTRUCTOR_SYNC = MOVE = 1
A_MOMENT = 0.03
DESTROYED = []


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def destroy(number):
    DESTROYED[number - 1].set()


def create(count=1, flags=NO_DESTRUCTOR_SYNC):
    """The driver's result, and an event that the destructor sets."""
    DESTROYED.append(threading.Event())
    function = cu.CUhostFn(ctypes.cast(destroy, ctypes.c_void_p).value)
    return cu.cuUserObjectCreate(len(DESTROYED), function, count, flags), DESTROYED[-1]


def captured(stream):
    pointer = allocate(8)
    begin(stream)
    fill(pointer, 1, 8, stream)
    return ok(cu.cuStreamEndCapture(stream))


def test_a_user_object_is_destroyed_with_its_last_reference():
    assert status(create(flags=0)[0]) == status(create(count=0)[0]) == "INVALID_VALUE"
    result, destroyed = create(count=2)
    graph, handle = captured(new_stream()), ok(result)
    ok(cu.cuUserObjectRetain(handle, 1))
    ok(cu.cuGraphRetainUserObject(graph, handle, 2, 0))
    ok(cu.cuUserObjectRelease(handle, 3))
    ok(cu.cuGraphReleaseUserObject(graph, handle, 1))
    assert not destroyed.wait(A_MOMENT)
    ok(cu.cuGraphDestroy(graph))
    assert destroyed.wait(PATIENCE)


def test_an_executable_and_its_launches_keep_a_user_object():
    stream, (result, destroyed) = new_stream(), create()
    graph = captured(stream)
    ok(cu.cuGraphRetainUserObject(graph, ok(result), 1, MOVE))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphDestroy(graph))
    assert not destroyed.wait(A_MOMENT)
    with stalled(stream):
        ok(cu.cuGraphLaunch(executable, stream))
        ok(cu.cuGraphExecDestroy(executable))
        assert not destroyed.wait(A_MOMENT)
    assert destroyed.wait(PATIENCE)
