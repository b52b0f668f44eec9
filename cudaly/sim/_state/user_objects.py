"""User objects: a program's resources, whose references graphs can hold."""

import _thread
import ctypes
from collections import Counter
from contextlib import suppress

from cudaly.sim._streams.objects import new_handle

_Destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class UserObject:
    def __init__(self, destructor: int, data: int, references: int) -> None:
        self.handle = new_handle()
        self.destructor = destructor
        self.data = data
        self.references = references  # of the program, its graphs and their launches together


References = Counter[UserObject]


class UserObjects:
    """Those that are alive."""

    def __init__(self) -> None:
        self.by_handle: dict[int, UserObject] = {}
        self._destroying = _thread.allocate_lock()  # the driver runs one destructor at a time

    def retain(self, references: References) -> References:
        """Returns the new references, which are as many again."""
        for user_object, count in references.items():
            user_object.references += count
        return references.copy()

    def release(self, references: References) -> None:
        """Empties `references`. Destructors run on another thread, and nothing waits for them."""
        for user_object, count in references.items():
            user_object.references -= count
        dead = [each for each in references if each.references <= 0 and each.handle in self.by_handle]
        for user_object in dead:
            del self.by_handle[user_object.handle]
        references.clear()
        if dead:
            with suppress(RuntimeError):  # Python is exiting
                _thread.start_new_thread(self._destroy, (dead,))

    def _destroy(self, dead: list[UserObject]) -> None:
        with self._destroying:
            for user_object in dead:
                _Destructor(user_object.destructor)(user_object.data)
