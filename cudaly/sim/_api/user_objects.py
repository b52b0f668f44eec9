"""Counting the references to user objects."""

from ctypes import c_void_p
from typing import Annotated

from cudaly.sim._api.entry import UInt, entry
from cudaly.sim._base.status import BadHandle, Status, require
from cudaly.sim._state.driver import Caller
from cudaly.sim._state.graphs import Graph
from cudaly.sim._state.user_objects import References, UserObject

_NO_DESTRUCTOR_SYNC = _MOVE = 1


def _user_object(caller: Caller, handle: int) -> UserObject:
    if handle not in caller.driver.user_objects.by_handle:
        raise BadHandle(Status.INVALID_VALUE, "user object", handle)
    return caller.driver.user_objects.by_handle[handle]


def _count(caller: Caller, word: int) -> int:
    require(0 < word & 0xFFFF_FFFF < 1 << 31)
    return word & 0xFFFF_FFFF


Handle = Annotated[UserObject, _user_object]
Count = Annotated[int, _count]


@entry("cuUserObjectCreate")
def create(caller: Caller, handle: c_void_p, data: int, destructor: int, count: Count, flags: UInt) -> None:
    require(destructor and flags == _NO_DESTRUCTOR_SYNC)
    user_object = UserObject(destructor, data, count)
    caller.driver.user_objects.by_handle[user_object.handle] = user_object
    handle.value = user_object.handle


@entry("cuUserObjectRetain")
def retain(caller: Caller, user_object: Handle, count: Count) -> None:
    user_object.references += count


@entry("cuUserObjectRelease")
def release(caller: Caller, user_object: Handle, count: Count) -> None:
    require(count <= user_object.references)
    caller.driver.user_objects.release(References({user_object: count}))


@entry("cuGraphRetainUserObject")
def retain_for_graph(caller: Caller, graph: Graph, user_object: Handle, count: Count, flags: UInt) -> None:
    require(flags <= _MOVE)
    graph.references[user_object] += count
    if flags != _MOVE:
        retain(caller, user_object, count)


@entry("cuGraphReleaseUserObject")
def release_for_graph(caller: Caller, graph: Graph, user_object: Handle, count: Count) -> None:
    require(count <= graph.references[user_object])
    graph.references -= References({user_object: count})
    release(caller, user_object, count)
