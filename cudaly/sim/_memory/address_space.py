"""The one mapping that holds all device and pinned memory."""

import ctypes
import struct
from ctypes import c_char_p, c_int, c_uint64

from cudaly.sim._base.ranges import FreeRanges
from cudaly.sim._base.status import DriverError, Status
from cudaly.sim._native.shim import Shim
from cudaly.sim._races.box import Box

SPREAD = 2
"""An allocation takes this many times its size in addresses, so a kernel that overruns it hits no neighbour."""

# A quarter of the usual address space. Addresses cost nothing, and with this many the gaps between allocations never
# make a device seem smaller than it is.
_LARGEST = 1 << 45
_SMALLEST = 1 << 24
_BOX = struct.Struct("8Q")  # C reads the first six


class AddressSpace:
    """The typed wrapper of `bytes.c`. Nothing is mapped before the first allocation."""

    def __init__(self, shim: Shim[object]) -> None:
        self.start = self.end = 0
        self.unused = FreeRanges()
        self._map = shim.function("map_address_space", c_uint64, c_uint64)
        self._expose = shim.function("expose", None, c_uint64, c_uint64, c_uint64)
        self._fill_with_junk = shim.function("fill_with_junk", None, c_uint64, c_uint64)
        self._map_file = shim.function("map_file", c_int, c_uint64, c_uint64, c_int, c_uint64)
        self._fill = shim.function("fill", c_int, c_char_p, c_uint64)
        self._copy = shim.function("copy", c_int, c_char_p, c_char_p)
        self._probe = shim.function("probe", c_int, c_char_p, c_uint64)

    def take(self, size: int) -> int:
        if not self.start:
            self._open()
        address = self.unused.take(size)
        if address is None:
            raise DriverError(Status.OUT_OF_MEMORY)
        return address

    def _open(self) -> None:
        import resource  # not on Windows, where this module must still import

        size, limit = _LARGEST, resource.getrlimit(resource.RLIMIT_AS)[0]
        while size >= _SMALLEST:
            if (limit == resource.RLIM_INFINITY or size <= limit // 2) and (start := self._map(size)):
                self.start, self.end = start, start + size
                self.unused.add(start, size)
                return
            size //= 2

    def overlaps(self, start: int, end: int) -> bool:
        return start < self.end and self.start < end

    def expose(self, address: int, size: int, *, junk: int) -> None:
        """Let the CPU use a range directly. Unwritten bytes past the first `junk` may then be zeros."""
        self._expose(address, size, junk)

    def view(self, address: int, size: int, *, junk: int | None = None) -> memoryview:
        """These bytes, writable and in place, for `numpy.frombuffer`. From now on they take up memory."""
        if size and self.overlaps(address, address + size):
            self.expose(address, size, junk=size if junk is None else junk)
        return memoryview((ctypes.c_char * size).from_address(address)).cast("B")

    def map_file(self, address: int, size: int, file: int, junk: int) -> None:
        if not self._map_file(address, size, file, junk):
            raise DriverError(Status.OUT_OF_MEMORY)

    def fill_with_junk(self, address: int, size: int) -> None:
        self._fill_with_junk(address, size)

    def fill(self, target: Box, pattern: int) -> bool:
        """Repeat four bytes along each row. False if that met unmapped memory."""
        return bool(self._fill(_BOX.pack(*target), pattern))

    def copy(self, target: Box, source: Box) -> bool:
        """False if that met unmapped memory."""
        return bool(self._copy(_BOX.pack(*target), _BOX.pack(*source)))

    def is_mapped(self, box: Box, *, writable: bool = False) -> bool:
        """Judged by the first byte and the last."""
        return max(box.end, box.nbytes) < 1 << 64 and bool(self._probe(_BOX.pack(*box), writable))
