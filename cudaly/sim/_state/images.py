"""Reads the images that a program asks the driver to load. Only PTX can run here, which a cubin may carry."""

import ctypes
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from cudaly.sim._base.status import Status
from cudaly.sim._memory.address_space import AddressSpace
from cudaly.sim._races.box import Box
from cudaly.sim._state.line_tables import source_lines
from cudaly.sim._state.linking import link

if TYPE_CHECKING:
    from cudaly.sim._ptx import Module

ARCHITECTURE = 90

_ELF, _FATBIN, _FATBIN_WRAPPER = b"\x7fELF", b"\x50\xed\x55\xba", b"\xb1\x43\x62\x46"
_FATBIN_HEADER = struct.Struct("<6xHQ")  # its own size, and that of the entries
# Kind, the sizes of the header and the payload, the compressed size, architecture, flags, and the expanded size.
_FATBIN_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX_KIND, _CUBIN_KIND, _LZ4, _ZSTD = 1, 2, 0x2000, 0x8000
# The ABI version, where the sections are, the flags, the number of sections, and which has their names.
_ELF_HEADER = struct.Struct("<8xB31xQI8xHH")
_ELF_SECTION = struct.Struct("<I20xQQ24x")  # name, offset and size
_PTX_SECTION = b".nv_debug_ptx_txt"  # a linker adds a suffix for each of its inputs
_LARGEST_TEXT = 1 << 30


class BadImage(Exception):
    """An image cannot be loaded. The message is for the JIT's error log."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Image(NamedTuple):
    """PTX that has been parsed. What decoding it found is kept for when the code is needed."""

    module: "Module"
    error: str | None  # why no driver could compile it
    lacks: dict[str, str]  # for each kernel that the simulator cannot run, why


class _Text(NamedTuple):
    ptx: bytes
    line_tables: tuple[bytes, bytes] = b"", b""  # if it came from a cubin


def read_image(address_space: AddressSpace, address: int) -> Image:
    if ctypes.string_at(address, 4) == _FATBIN_WRAPPER:
        address = ctypes.c_uint64.from_address(address + 8).value
    magic = _read(address_space, address, 4)
    if magic == _ELF:
        return _parse(_ptx_of_cubin(lambda offset, size: _read(address_space, address + offset, size)))
    return _parse(_ptx_of_fatbin(address_space, address) if magic == _FATBIN else _Text(ctypes.string_at(address)))


@lru_cache(maxsize=256)
def _parse(text: _Text) -> Image:
    from cudaly.sim import _ptx as ptx

    try:
        module = ptx.parse(text.ptx.decode(errors="replace"), source_lines(*text.line_tables))
    except ptx.PtxError as error:
        raise BadImage(Status.INVALID_PTX, str(error)) from None
    if module.target > ARCHITECTURE:
        reason = f"The PTX is for sm_{module.target}, and the simulated devices are sm_{ARCHITECTURE}."
        raise BadImage(Status.INVALID_PTX, reason)
    lacks = {}
    for name, kernel in module.kernels.items():
        try:
            kernel.prepare()
        except ptx.Lacking as lack:
            lacks[name] = f"The kernel {name} needs a real GPU. {lack}"
        except ptx.PtxError as error:
            return Image(module, str(error), {})
    return Image(module, None, lacks)


def _read(address_space: AddressSpace, address: int, size: int) -> bytes:
    """An image states its own size, so a damaged one can claim memory that is not there."""
    source = Box(address, size)
    if 0 < size <= _LARGEST_TEXT and address_space.is_mapped(source):
        buffer = ctypes.create_string_buffer(size)
        if address_space.copy(Box(ctypes.addressof(buffer), size), source):
            return buffer.raw
    raise BadImage(Status.INVALID_IMAGE, "The image is damaged or cut off.")


def _slice(image: bytes, offset: int, size: int) -> bytes:
    if offset + size > len(image):
        raise BadImage(Status.INVALID_IMAGE, "The image is damaged or cut off.")
    return image[offset : offset + size]


def _ptx_of_cubin(read: Callable[[int, int], bytes]) -> _Text:
    """Line information includes the PTX, for debuggers, with a NUL for each line break."""
    abi, table, flags, count, names_index = _ELF_HEADER.unpack(read(0, _ELF_HEADER.size))
    architecture = (flags >> 8 if abi >= 8 else flags) & 0xFF
    if architecture != ARCHITECTURE or names_index >= count:
        reason = f"The cubin is not for sm_{ARCHITECTURE}, which the simulated devices are."
        raise BadImage(Status.NO_BINARY_FOR_GPU, reason)
    sections = list(_ELF_SECTION.iter_unpack(read(table, count * _ELF_SECTION.size)))
    names = read(*sections[names_index][1:])

    def contents(prefix: bytes) -> list[bytes]:
        return [read(offset, size) for name, offset, size in sections if size and names.startswith(prefix, name)]

    if not (parts := contents(_PTX_SECTION)):
        raise BadImage(
            Status.NO_BINARY_FOR_GPU,
            "The simulator runs a cubin only if it has line information, which holds its PTX. Compile and link it "
            "with -lineinfo (lineinfo=True in cuda.core; for Triton, unset TRITON_DISABLE_LINE_INFO), and delete "
            "any cached copy. Or load PTX instead.",
        )
    if len(parts) > 1:  # linking moves their lines
        return _Text(link([part.replace(b"\0", b"\n").decode(errors="replace") for part in parts]).encode())
    to_source, to_ptx = (b"".join(contents(name)) for name in (b".debug_line\0", b".nv_debug_line_sass\0"))
    return _Text(parts[0].replace(b"\0", b"\n"), (to_source, to_ptx))


def _ptx_of_fatbin(address_space: AddressSpace, address: int) -> _Text:
    for _, payload in sorted(_members(address_space, address, _PTX_KIND), reverse=True):
        return _Text(payload.partition(b"\0")[0])
    for _, payload in _members(address_space, address, _CUBIN_KIND):
        with suppress(BadImage):
            return _ptx_of_cubin(partial(_slice, payload))
    raise BadImage(
        Status.NO_BINARY_FOR_GPU,
        f"The fatbin holds no PTX that the simulator can read. Build it with PTX for compute_{ARCHITECTURE} or older, "
        "and with --no-compress unless libzstd and liblz4 are installed.",
    )


def _members(address_space: AddressSpace, address: int, wanted: int) -> Iterator[tuple[int, bytes]]:
    """The architecture and contents of each image of one kind in a fatbin, unless it is too new or unreadable."""
    header, size = _FATBIN_HEADER.unpack(_read(address_space, address, _FATBIN_HEADER.size))
    position, end = address + header, address + header + size
    while position < end:
        fields = _FATBIN_ENTRY.unpack(_read(address_space, position, _FATBIN_ENTRY.size))
        kind, header, size, packed, architecture, flags, expanded = fields
        if header < _FATBIN_ENTRY.size or position + header + size > end:
            raise BadImage(Status.INVALID_IMAGE, "The fatbin is damaged or cut off.")
        if kind == wanted and architecture <= ARCHITECTURE:
            payload = _read(address_space, position + header, size)
            if text := _expand(payload[:packed], flags, expanded) if flags & (_LZ4 | _ZSTD) else payload:
                yield architecture, text
        position += header + size


def _expand(packed: bytes, flags: int, size: int) -> bytes | None:
    """Python has neither format before 3.14, but most systems have both libraries."""
    if size > _LARGEST_TEXT:
        return None
    text = ctypes.create_string_buffer(size)
    try:
        if flags & _ZSTD:
            sizes = ctypes.c_size_t(size), ctypes.c_size_t(len(packed))
            written = ctypes.CDLL("libzstd.so.1").ZSTD_decompress(text, sizes[0], packed, sizes[1])
        else:
            written = ctypes.CDLL("liblz4.so.1").LZ4_decompress_safe(packed, text, len(packed), size)
    except OSError:
        return None
    return text.raw if written > 0 else None
