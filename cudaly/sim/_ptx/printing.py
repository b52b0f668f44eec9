"""What a kernel prints: `printf`, and the message of a failed `assert`."""

import math
import re
import struct

import numpy as np

from cudaly.sim._base.ranges import round_up
from cudaly.sim._base.status import Status
from cudaly.sim._ptx.errors import LaneFault
from cudaly.sim._ptx.lanes import Group, Subgroup
from cudaly.sim._ptx.operands import Action
from cudaly.sim._ptx.syntax import WINDOW_SHIFT, Symbol

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|[0-9]{0,4})(?:\.(\*|[0-9]{0,4}))?(hh|h|ll|l|z|j|t|)([%cdiouxXpeEfFgGaAs])")
_WIDEST_FIELD = 9999
_MAX_ASSERTIONS = 32


class _Thread:
    """One lane's view of its parameters and of memory."""

    def __init__(self, group: Group, position: int, parameters: list[Symbol], strings: dict[int, str]) -> None:
        self._group = Subgroup(group, np.array([position]))
        self._position = position
        self._strings = strings
        self.frame = group.batch.memory.stacks[group.lanes[position], group.stack]
        self.arguments = [
            int.from_bytes(self.frame[each.offset : each.offset + each.size].tobytes(), "little", signed=True)
            for each in parameters
        ]

    def read(self, address: int, size: int) -> bytes:
        addresses = np.array([address % (1 << 64)], np.uint64).view(np.int64)
        try:
            (place,) = self._group.batch.memory.locate(self._group, "generic", addresses, size, False)
        except LaneFault as fault:
            fault.position = self._position
            raise
        return place.region.elements(np.dtype(np.uint8), size)[place.indices].tobytes()

    def string(self, address: int) -> str:
        if address in self._strings:
            return self._strings[address]
        data = bytearray()
        while (byte := self.read(address + len(data), 1)) != b"\0":
            data += byte
        text = data.decode(errors="replace")
        if not address >> WINDOW_SHIFT:  # only global memory is the same for every thread
            self._strings[address] = text
        return text


def _hexadecimal(value: float, precision: int | None) -> str:
    if not math.isfinite(value):
        return str(abs(value))
    mantissa, exponent = abs(value).hex()[2:].split("p")
    digits = mantissa.replace(".", "").ljust(14, "0")
    if precision is None:
        digits = digits[0] + digits[1:].rstrip("0")
    elif precision < 13:
        digits = f"{round(int(digits, 16) / 16 ** (13 - precision)):0{precision + 1}x}"
    return f"0x{digits[0]}.{digits[1:].ljust(precision or 0, '0')}".rstrip(".") + f"p{exponent}"


def _format(thread: _Thread, template: str, cursor: int) -> tuple[str, int]:
    """The text, and how many arguments went into it."""
    used = 0

    def argument(size: int) -> bytes:
        nonlocal cursor, used
        cursor, used = round_up(cursor, size) + size, used + 1
        return thread.read(cursor - size, size)

    def field(text: str) -> int:
        value = int.from_bytes(argument(4), "little", signed=True) if text == "*" else int(text or 0)
        return max(-_WIDEST_FIELD, min(value, _WIDEST_FIELD))

    def convert(match: re.Match[str]) -> str:
        flags, length, letter = match[1], match[4], match[5]
        if letter == "%":
            return "%"
        width = field(match[2])
        precision = None if match[3] is None or (given := field(match[3])) < 0 else given
        flags += "-" * (width < 0)
        start = f"%{flags}{abs(width) or ''}"
        rest = "" if precision is None else f".{precision}"
        if letter in "eEfFgGaA":
            (real,) = struct.unpack("d", argument(8))
            if letter not in "aA":
                return str(f"{start}{rest}{letter}" % real)
            text = ("-" if math.copysign(1, real) < 0 else "+" * ("+" in flags)) + _hexadecimal(real, precision)
            return f"{start}s" % (text.upper() if letter == "A" else text)
        data = argument(8 if letter in "sp" or length not in ("", "h", "hh") else 4)
        value = int.from_bytes(data[: {"h": 2, "hh": 1}.get(length)], "little", signed=letter in "di")
        if letter == "s":
            return f"{start}{rest}s" % (thread.string(value) if value else "(null)")
        if letter in "cp":
            return f"{start}s" % (chr(value % 256) if letter == "c" else hex(value) if value else "(nil)")
        if letter == "o" and "#" in flags:
            start, rest = start.replace("#", ""), f".{max(precision or 0, len(f'{value:o}') + bool(value))}"
        return f"{start}{rest}{letter}" % value

    return _CONVERSION.sub(convert, template), used


def printf(parameters: list[Symbol], results: list[Symbol]) -> Action:
    def run(group: Group) -> None:
        host, strings = group.batch.memory.host, dict[int, str]()
        for position in range(group.size):
            thread = _Thread(group, position, parameters, strings)
            template, arguments = thread.arguments
            text, used = _format(thread, thread.string(template), arguments) if template else ("", -1)
            host.print(text)
            for result in results:
                thread.frame[result.offset : result.offset + 4] = np.array([used], np.int32).view(np.uint8)
            if position % 256 == 255:
                host.check()
        group.batch.steps += 4 * group.size

    return run


def assert_fail(parameters: list[Symbol], results: list[Symbol]) -> Action:
    def run(group: Group) -> None:
        thread = _Thread(group, 0, parameters, {})
        condition, file, function = (thread.string(thread.arguments[index]) for index in (0, 1, 3))
        where = f"{file}:{thread.arguments[2]}"
        for lane in group.lanes[:_MAX_ASSERTIONS].tolist():
            thread_index, block_index = (",".join(map(str, index)) for index in group.batch.identify(lane))
            group.batch.memory.host.print(
                f"{where}: {function}: block: [{block_index}], thread: [{thread_index}] "
                f"Assertion `{condition}` failed.\n"
            )
        raise LaneFault(Status.ASSERT, 0, f"the assertion `{condition}` at {where} failed")

    return run
