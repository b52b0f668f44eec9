"""Fills: by the driver's memsets where those are fast, and otherwise by a kernel."""

import numpy as np

from cudaly._array.transfer import contiguous, strided
from cudaly._array.transfer.operands import choose_stream, label
from cudaly._array.transfer.plan import Plan, plan_copy
from cudaly._array.transfer.values import as_bytes
from cudaly._array.views.records import field_runs, raw_dtype
from cudaly._array.views.view import View, new_view, view_over
from cudaly._core.sync.capture import log_operation, open_captures
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._driver import memory
from cudaly._memory.footprint import footprint_over
from cudaly._memory.ordering import Operation

_WIDEST_WORD = 4  # of the driver's memsets
_MAX_PASSES = 16  # over the target, one for each word of the element


def fill(target: View, value: object, stream: object) -> None:
    element = as_bytes(value, target.dtype)
    if target.readonly:
        raise ValueError(f"Cannot fill {label(target)} with {value}: it is read-only. Fill a writable array.")
    repeat(target, element, stream)


def repeat(target: View, element: bytes, stream: object) -> None:
    """Write the bytes of one element to each. A record's padding is left alone."""
    handle = choose_stream(stream, target.memory.context)
    if not target.size:
        return
    if target.padded:
        for run, (start, end) in zip(target.field_runs(), field_runs(target.dtype), strict=True):
            _fill(run, element[start:end], handle)
    else:
        _fill(target, np.frombuffer(element, target.dtype).conj().tobytes() if target.conjugated else element, handle)
    if open_captures:
        log_operation(f"a fill with {np.frombuffer(element, target.dtype)[0]}", element)


def _fill(target: View, pattern: bytes, stream: StreamHandle) -> None:
    words = _words_of(pattern, target)
    if target.dense and len(words) == 1:
        contiguous.fill(stream, target, words[0])
        return
    if len(words) > _MAX_PASSES:
        strided.copy(target, _broadcast(pattern, target, stream), stream)
        return
    layout = footprint_over(target.ptr, target.shape, target.strides, target.itemsize // len(words))
    plan = plan_copy(layout, layout)
    if not plan.is_quick(passes=len(words)):
        strided.fill(target, pattern, stream)
        return
    with Operation(stream, writes=[target]):
        for position, word in enumerate(words):  # one pass for each word of the element
            _set(plan, position * len(word), word, stream)


def _broadcast(pattern: bytes, target: View, stream: StreamHandle) -> View:
    """One new element that holds `pattern`, repeated to the shape of `target`."""
    pattern += bytes(-len(pattern) % strided.WIDEST_WORD)
    one = new_view((), raw_dtype(len(pattern)), target.context, stream)
    strided.fill(one, pattern, stream)
    return view_over(one.memory, one.ptr, target.shape, (0,) * len(target.shape), target.dtype, True)


def _words_of(pattern: bytes, target: View) -> list[bytes]:
    """Split `pattern` into the widest words that every element is aligned to. If they are all equal, return one."""
    if pattern.count(pattern[0]) == len(pattern):  # such as zero
        return [pattern[:1]]
    size = min(_WIDEST_WORD, target.alignment())
    if pattern == pattern[:size] * (len(pattern) // size):
        return [pattern[:size]]
    return [pattern[offset : offset + size] for offset in range(0, len(pattern), size)]


def _set(plan: Plan, offset: int, word: bytes, stream: StreamHandle) -> None:
    value, size = int.from_bytes(word, "little"), len(word)
    rows, pitch = plan.rows.length, plan.rows.target
    for ptr, _ in plan.corners():
        if rows == 1:
            memory.memset(stream, ptr + offset, value, size, plan.width // size, stream.value)
        else:
            memory.memset_2d(stream, ptr + offset, pitch, value, size, plan.width // size, rows, stream.value)
