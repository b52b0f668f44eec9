"""`cp.async.bulk.tensor`, which copies a box by a tensor map, and `tensormap`, with which a kernel makes such a map."""

from math import prod

import numpy as np

from cudaly.sim._base.status import Status
from cudaly.sim._ptx import mbarriers
from cudaly.sim._ptx.arithmetic.formats import format_of
from cudaly.sim._ptx.errors import Invalid, LaneFault
from cudaly.sim._ptx.lanes import Group, Lanes, spread
from cudaly.sim._ptx.memory import check_alignment
from cudaly.sim._ptx.moves import ORDERS, SCOPES, state_space
from cudaly.sim._ptx.operands import I64, Action, Statement, nothing
from cudaly.sim._ptx.syntax import TYPES, Values, enclosed
from cudaly.sim._ptx.tensor_maps import LAYOUT, MAX_RANK, TensorMap, swizzled

_WORDS = np.arange(0, LAYOUT.itemsize, I64.itemsize)  # the offsets of a map's
_BOX_ALIGNMENT = 128


def copy_box(statement: Statement, hints: int) -> Action:
    rank = int(statement.choice(*(f"{rank + 1}d" for rank in range(MAX_RANK)))[0])
    statement.option("tile")
    if statement.option("prefetch"):
        statement.require("L2", "global")
        statement.finish(1 + hints)
        return nothing
    spaces = state_space(statement), state_space(statement)
    if set(spaces) != {"shared", "global"}:
        raise statement.lacking()
    loads = spaces[0] == "shared"
    statement.require("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    operands = statement.finish(2 + loads + hints)
    if len(parts := enclosed(operands[loads], "[]") or []) != 2:
        raise Invalid("expected a tensor map and coordinates")
    space, location = statement.address(["[", *parts[0], "]"], "generic")
    box = statement.address(operands[not loads], "shared")[1]
    readers = [location, box, *statement.readers(parts[1], rank, TYPES["s32"])]
    signal = mbarriers.bytes_completer(statement, operands[2]) if loads else None

    def run(group: Group) -> None:
        rows = np.stack([spread(read(group), group.size) for read in readers], 1)
        check_alignment("shared", rows[:, 1], _BOX_ALIGNMENT, loads)
        sizes = []
        for position, (address, start, *corner) in enumerate(rows.tolist()):
            with group.at(np.array([position])) as lane:
                tensor_map = _read_map(lane, space, address, rank)
                sizes.append(prod(tensor_map.box) * tensor_map.dtype.itemsize)
                if start + sizes[-1] > group.batch.memory.shared_size:
                    reason = f"its box of {sizes[-1]} bytes at {start:#x} overruns the block's shared memory"
                    raise LaneFault(Status.ILLEGAL_ADDRESS, 0, reason)
                staged = swizzled(np.arange(start, start + sizes[-1], tensor_map.dtype.itemsize), tensor_map.line)
                (_load if loads else _store)(lane, tensor_map, corner, staged)
        if signal:
            signal(group, np.array(sizes))

    return run


def _read_map(lane: Lanes, space: str, address: int, rank: int) -> TensorMap:
    try:
        tensor_map = TensorMap.decode(lane.load_each(space, address + _WORDS[None], I64).tobytes())
    except ValueError as error:
        raise LaneFault(Status.ILLEGAL_INSTRUCTION, 0, f"the tensor map is invalid: {error}") from None
    except NotImplementedError as error:
        raise LaneFault(Status.ILLEGAL_INSTRUCTION, 0, str(error)) from None
    if len(tensor_map.shape) != rank:
        raise LaneFault(Status.ILLEGAL_INSTRUCTION, 0, f"the tensor map has {len(tensor_map.shape)} dimensions")
    return tensor_map


def _load(lane: Lanes, tensor_map: TensorMap, corner: list[int], staged: Values) -> None:
    addresses, inside = tensor_map.locate(corner)
    dtype = tensor_map.dtype
    values = np.full(len(staged), np.iinfo(dtype).max >> 1 if tensor_map.fills_with_nan else 0, dtype)
    if inside.any():
        values[inside] = lane.load_each("global", addresses[None, inside], dtype)
    if tensor_map.element == "tf32":
        values = format_of("tf32").encode(values.view(np.float32))
    lane.store_each("shared", staged[None], values)


def _store(lane: Lanes, tensor_map: TensorMap, corner: list[int], staged: Values) -> None:
    addresses, inside = tensor_map.locate(corner)
    if inside.any():
        values = lane.load_each("shared", staged[None, inside], tensor_map.dtype)
        lane.store_each("global", addresses[None, inside], values)


def tensormap(statement: Statement) -> Action:
    return _replace(statement) if statement.choice("replace", "cp_fenceproxy") == "replace" else _publish(statement)


def _replace(statement: Statement) -> Action:
    statement.require("tile", "b1024")
    fields, space = LAYOUT.fields, state_space(statement)
    assert fields
    field, offset, *_ = fields[statement.choice(*fields)]
    given = TYPES[statement.choice("b32", "b64")]
    location, *axis, value = statement.finish(2 + field.ndim)
    if (index := statement.constant(axis[0]) if axis else 0) not in range(MAX_RANK):
        raise Invalid(f"a tensor map has no dimension {index}")
    (space, address), read = statement.address(location, space), statement.reader(value, given)
    offset += index * field.base.itemsize
    return lambda group: group.store(space, address(group) + offset, read(group).astype(field.base))


def _publish(statement: Statement) -> Action:
    statement.ignore(SCOPES | ORDERS)
    statement.require("global", "shared::cta", "tensormap::generic", "sync", "aligned")
    operands = statement.finish(3)
    target, source = statement.address(operands[0], "global")[1], statement.address(operands[1], "shared")[1]

    def run(group: Group) -> None:
        words = group.load_each("shared", spread(source(group), group.size)[:, None] + _WORDS, I64)
        group.store_each("global", spread(target(group), group.size)[:, None] + _WORDS, words)

    return run
