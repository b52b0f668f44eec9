"""Finds the source line of each line of a cubin's PTX, whose own `.loc` directives were stripped.

A cubin has two DWARF line tables, with a sequence for each function. Both start from machine addresses: one leads to
the source, and the other to the PTX.
"""

import io
import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

# The unit's length, version, header length, size of an address step, line base, line range and first special opcode.
_HEADER = struct.Struct("<IHIBxbBB")
_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _CONST_ADD_PC, _FIXED_ADVANCE_PC = 0, 1, 2, 3, 4, 8, 9
_END_SEQUENCE, _SET_ADDRESS = b"\1", b"\2"


class _Row(NamedTuple):
    address: int
    file: str
    line: int


def source_lines(to_source: bytes, to_ptx: bytes) -> dict[int, str]:
    """`file:line` by PTX line. They only adorn a message, so tables that make no sense give none."""
    found: dict[int, str] = {}
    try:
        for source_rows, ptx_rows in zip(_sequences(to_source), _sequences(to_ptx), strict=True):
            if source_rows[-1].address != ptx_rows[-1].address:  # not the same function
                return {}
            for row in ptx_rows[:-1]:
                if index := bisect_right(source_rows, row.address, key=lambda each: each.address):
                    found[row.line] = "{0.file}:{0.line}".format(source_rows[index - 1])
    except (ValueError, IndexError, ArithmeticError, struct.error):
        return {}
    return found


class _Reader(io.BytesIO):
    def byte(self) -> int:
        return self.read(1)[0]

    def number(self, *, signed: bool = False) -> int:
        """In LEB128."""
        value, bits, byte = 0, 0, 0x80
        while byte & 0x80:
            byte = self.byte()
            value, bits = value | (byte & 0x7F) << bits, bits + 7
        return value - (1 << bits) if signed and byte & 0x40 else value

    def names(self) -> Iterator[str]:
        """Up to an empty one."""
        while name := bytes(iter(self.byte, 0)):
            yield name.decode(errors="replace")

    def files(self) -> list[str]:
        folders, files = ["", *self.names()], [""]
        for name in self.names():
            folder, _time, _size = self.number(), self.number(), self.number()
            files.append(os.path.join(folders[folder], name))
        return files


def _sequences(table: bytes) -> Iterator[list[_Row]]:
    """The last row of each marks its end."""
    reader = _Reader(table)
    while (start := reader.tell()) < len(table):
        length, version, header, step, line_base, line_range, special = _HEADER.unpack(reader.read(_HEADER.size))
        if version not in (2, 3):
            raise ValueError(version)
        operands, files = reader.read(special - 1), reader.files()
        reader.seek(start + 10 + header)
        rows, address, file, line = list[_Row](), 0, 1, 1
        while reader.tell() < start + 4 + length:
            opcode, extended = reader.byte(), b""
            if opcode >= special:
                steps, lines = divmod(opcode - special, line_range)
                address, line = address + step * steps, line + line_base + lines
            elif opcode == _EXTENDED:
                extended = reader.read(reader.number())
                address = int.from_bytes(extended[1:], "little") if extended[:1] == _SET_ADDRESS else address
            elif opcode == _ADVANCE_PC:
                address += step * reader.number()
            elif opcode == _ADVANCE_LINE:
                line += reader.number(signed=True)
            elif opcode == _SET_FILE:
                file = reader.number()
            elif opcode in (_CONST_ADD_PC, _FIXED_ADVANCE_PC):  # ptxas uses neither
                raise ValueError(opcode)
            else:
                for _ in range(operands[opcode - 1]):
                    reader.number()
            if opcode >= special or opcode == _COPY or extended == _END_SEQUENCE:
                rows.append(_Row(address, files[file] if file < len(files) else "", line))
            if extended == _END_SEQUENCE:
                yield rows
                rows, address, file, line = [], 0, 1, 1
