"""Instructions that move data: between registers, to and from memory, and through the arithmetic."""

import numpy as np

from cudaly.sim._base.status import Status
from cudaly.sim._ptx import workspace
from cudaly.sim._ptx.arithmetic import find
from cudaly.sim._ptx.errors import LaneFault, Unsupported
from cudaly.sim._ptx.lanes import Group
from cudaly.sim._ptx.memory import JUNK, WIDEST_ACCESS, check_alignment
from cudaly.sim._ptx.operands import BOOL, I64, U32, Action, Reader, Statement, Writer, nothing
from cudaly.sim._ptx.syntax import TYPES, VECTORS, WINDOW_SHIFT, WINDOWS, DType, Values, enclosed

# Every store is seen by all threads at once, so caches and memory orders change nothing.
SCOPES = frozenset({"cta", "cluster", "gpu", "sys"})
ORDERS = frozenset({"volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "mmio"})
CACHING = frozenset(
    {"weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"}
    | {f"L{level}::evict_{when}" for level in (1, 2) for when in ("normal", "unchanged", "first", "last")}
)
# Each block is a cluster of its own.
_SPACES = "global", "shared", "shared::cta", "shared::cluster", "local", "const", "param", "param::entry", "param::func"
_FENCED = frozenset({"gl", "proxy", "alias", "async", "global", "shared::cta", "shared::cluster", "mbarrier_init"})
# The modifiers and the number of operands of instructions that change only a kernel's speed.
HINTS = {
    "prefetch": ({"global", "local", "param", "const", "L1", "L2", "tensormap"}, 1),
    "prefetchu": ({"L1"}, 1),
    "applypriority": ({"global"}, 2),
    "discard": ({"global", "L2"}, 2),
    "setmaxnreg": ({"inc", "dec", "sync", "aligned", "u32"}, 1),
    "griddepcontrol": ({"wait", "launch_dependents"}, 0),  # no kernel starts before the one ahead of it has ended
}
_RELOADERS = frozenset({"fence", "membar", "nanosleep"})  # after these the compiler repeats even a plain load
_LONGEST_SLEEP = 1_000_000  # nanoseconds


def state_space(statement: Statement) -> str:
    return (statement.option(*_SPACES) or "generic").partition("::")[0]


def compute(statement: Statement) -> Action:
    operands = statement.operands
    targets = statement.destinations(operands[0]) if operands else []
    computation = find(statement.opcode, (*statement.modifiers, *["|"] * (len(targets) == 2)))
    if computation is None:
        raise statement.lacking()
    statement.modifiers.clear()
    statement.finish(1 + len(computation.sources) - computation.uses_carry)
    if len(targets) != len(computation.results) - computation.sets_carry:
        raise Unsupported("it has the wrong number of destinations")
    readers = [statement.reader(*pair) for pair in zip(operands[1:], computation.sources, strict=False)]
    writers = [statement.writer(*pair) for pair in zip(targets, computation.results, strict=False)]
    if computation.uses_carry:
        readers.append(lambda group: group[carry])
    if computation.sets_carry:
        writers.append(lambda group, values: group.__setitem__(carry, values))
    if computation.uses_carry or computation.sets_carry:
        carry = statement.carry()
    function, write = computation.function, writers[0]

    def several(group: Group) -> None:
        for write, values in zip(writers, function(*[read(group) for read in readers]), strict=True):
            write(group, values)

    if len(writers) > 1:
        return several
    if len(readers) == 2:
        first, second = readers
        return lambda group: write(group, np.asarray(function(first(group), second(group))))
    return lambda group: write(group, np.asarray(function(*[read(group) for read in readers])))


def move(statement: Statement) -> Action:
    dtype = TYPES[statement.choice(*TYPES)]
    length = VECTORS.get(statement.option(*VECTORS) or "")
    target, source = statement.finish(2)
    if length:
        return _move_vector(statement.writers(target, length, dtype), statement.readers(source, length, dtype))
    targets, sources = enclosed(target, "{}") or [target], enclosed(source, "{}") or [source]
    count = len(targets) * len(sources)
    if count == 1:
        read, write = statement.reader(sources[0], dtype), statement.writer(targets[0], dtype)
        return lambda group: write(group, read(group))
    if count not in (2, 4) or count > dtype.itemsize or count not in (len(targets), len(sources)):
        raise Unsupported("the parts do not fit the type")
    part = np.dtype(f"u{dtype.itemsize // count}")
    readers = [statement.reader(each, dtype if len(sources) == 1 else part) for each in sources]
    writers = [statement.writer(each, dtype if len(targets) == 1 else part) for each in targets]

    def unpack(group: Group) -> None:
        parts = np.ascontiguousarray(readers[0](group)).view(part)
        for index, write in enumerate(writers):
            write(group, parts[index::count].copy())

    def pack(group: Group) -> None:
        writers[0](group, _rows([read(group) for read in readers]).view(dtype).reshape(-1))

    return unpack if len(sources) == 1 else pack


def _move_vector(writers: list[Writer], readers: list[Reader]) -> Action:
    def run(group: Group) -> None:
        for write, values in zip(writers, [read(group) for read in readers], strict=True):
            write(group, values)

    return run


def _rows(columns: list[Values]) -> Values:
    rows = np.empty((max(map(len, columns)), len(columns)), columns[0].dtype)
    for index, column in enumerate(columns):
        rows[:, index] = column
    return rows


def _window(statement: Statement) -> int:
    space = state_space(statement)
    if space == "generic":
        raise statement.lacking()
    return WINDOWS.get(space, 0)


def convert_address(statement: Statement) -> Action:
    shift = (-1 if statement.option("to") else 1) * _window(statement)
    statement.choice("u64")
    target, source = statement.finish(2)
    read, write = statement.reader(source, I64), statement.writer(target, I64)
    return lambda group: write(group, read(group) + shift if shift else read(group))


def is_in_space(statement: Statement) -> Action:
    if "const" in statement.modifiers:
        raise statement.lacking()
    window = _window(statement) >> WINDOW_SHIFT
    target, source = statement.finish(2)
    read, write = statement.reader(source, I64), statement.writer(target, BOOL)
    return lambda group: write(group, read(group) >> WINDOW_SHIFT == window)


def _access(statement: Statement) -> tuple[str, DType, int]:
    """The space, type and vector length of a load or store."""
    statement.ignore(SCOPES | ORDERS | CACHING)
    space, dtype = state_space(statement), TYPES[statement.choice(*TYPES)]
    count = VECTORS.get(statement.option(*VECTORS) or "", 1)
    if dtype.kind == "b" or dtype.itemsize * count > WIDEST_ACCESS:
        raise statement.lacking()
    statement.finish(3 if statement.option("L2::cache_hint") else 2)
    return space, dtype, count


def load(statement: Statement) -> Action:
    is_strong = not {"volatile", "relaxed", "acquire"}.isdisjoint(statement.modifiers)
    polls = is_strong or not {"cv", "cg"}.isdisjoint(statement.modifiers)
    may_poll = polls or not _RELOADERS.isdisjoint(statement.routine.opcodes)
    space, dtype, count = _access(statement)
    space, address = statement.address(statement.operands[1], space)
    elements = statement.elements(statement.operands[0], count)
    writers = [statement.writer(each, dtype) for each in elements]
    pieces = statement.usage.pieces(elements, dtype.itemsize) if count > 1 else [(0, dtype.itemsize)]
    is_padded = pieces != [(0, dtype.itemsize * count)]

    def run(group: Group) -> None:
        group.batch.polled |= polls
        addresses = address(group)
        if is_padded:
            values = _fetch_pieces(group, space, addresses, dtype.itemsize * count, pieces).view(dtype)
        else:
            values = group.load(space, addresses, dtype, count)
        if may_poll:
            note_poll(group, space, addresses, values, is_strong)
        if count == 1:
            writers[0](group, values)
        else:
            for write, column in zip(writers, values.T.copy(), strict=True):
                write(group, column)

    return run


def note_poll(group: Group, space: str, addresses: Values, values: Values, synchronizes: bool) -> None:
    """The first lane speaks for all. Only global memory can be changed from outside the kernel."""
    if space in ("global", "generic") and 0 <= (address := addresses.item(0)) < workspace.ADDRESS:
        group.batch.memory.polling.see(address, values[:1], synchronizes)


def _fetch_pieces(group: Group, space: str, addresses: Values, size: int, pieces: list[tuple[int, int]]) -> Values:
    """Rows of bytes, of which only the pieces are read."""
    check_alignment(space, addresses, size, False)
    parts = [group.load(space, addresses + start, np.dtype(f"V{length}"), 1) for start, length in pieces]
    rows = np.full((max(map(len, parts)), size), JUNK, np.uint8)
    for (start, length), part in zip(pieces, parts, strict=True):
        rows.view(part.dtype)[:, start // length] = part
    return rows


def store(statement: Statement) -> Action:
    space, dtype, count = _access(statement)
    if space == "const":
        raise statement.lacking()
    space, address = statement.address(statement.operands[0], space)
    readers = statement.readers(statement.operands[1], count, dtype)
    if count == 1:
        return lambda group: group.store(space, address(group), readers[0](group))
    return lambda group: group.store(space, address(group), _rows([read(group) for read in readers]))


def fence(statement: Statement) -> Action:
    statement.ignore(SCOPES | ORDERS | _FENCED)
    statement.finish(*(0, 2) if statement.option("tensormap::generic") else (0,))

    def run(group: Group) -> None:
        group.batch.polled = True

    return run


def hint(statement: Statement) -> Action:
    modifiers, operands = HINTS[statement.opcode]
    statement.ignore(CACHING | modifiers)
    statement.finish(operands)
    return nothing


def create_policy(statement: Statement) -> Action:
    statement.ignore(CACHING | {"fractional", "range", "cvt", "global", "L2"})
    statement.require("b64")
    write = statement.writer(statement.finish(1, 2, 4)[0], I64)
    return lambda group: write(group, np.zeros(1, I64))


def sleep(statement: Statement) -> Action:
    statement.choice("u32")
    nanoseconds = statement.reader(statement.finish(1)[0], U32)

    def run(group: Group) -> None:
        group.batch.polled = True
        group.batch.slept[group.lanes] += np.minimum(nanoseconds(group), _LONGEST_SLEEP)

    return run


def trap(statement: Statement) -> Action:
    statement.finish(0)

    def run(group: Group) -> None:
        raise LaneFault(Status.LAUNCH_FAILED, 0, "the kernel trapped")

    return run
