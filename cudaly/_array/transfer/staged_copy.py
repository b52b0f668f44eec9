"""Copies of pageable memory in any layout and of any size, through the pinned buffers of `_memory/staging.py`.

They go in pieces of up to `staging.PIECE` bytes. For each piece of an upload, NumPy copies the values into a buffer,
and a copy from there to the device is queued; so the source has been read when the call returns. For each piece of a
download, a copy into a buffer is queued, and once its event is reached NumPy copies the values to the target. A large
transfer is pipelined, with `staging.DEPTH` pieces in flight.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cudaly._array.transfer import contiguous, device_copy, pinned_copy, strided
from cudaly._array.transfer.plan import Index, memory_order, pieces, plan_copy
from cudaly._array.views.dtypes import HostArray, as_numbers
from cudaly._array.views.view import View, new_view
from cudaly._core.sync import waiting
from cudaly._core.sync.event_handle import UNTIMED, EventHandle
from cudaly._core.sync.stream_handle import StreamHandle, create_stream
from cudaly._memory import staging
from cudaly._memory.footprint import Footprint, footprint_over
from cudaly._memory.ordering import Operation
from cudaly.errors import OutOfMemoryError


def upload(target: View, source: HostArray, stream: StreamHandle) -> None:
    target, source = _in_memory_order(target, source)
    if target.nbytes <= staging.PIECE:
        _upload_piece(_stored(target, ()), source, target.conjugated, stream)
        return
    in_flight: deque[EventHandle] = deque()
    for index in pieces(target.shape, target.itemsize, staging.PIECE):
        if len(in_flight) == staging.DEPTH:
            waiting.wait(in_flight.popleft(), None, stream)
        _upload_piece(_stored(target, index), _at(source, index), target.conjugated, stream)
        if target.nbytes > staging.AT_ONCE:
            in_flight.append(stream.record_event(UNTIMED))


def _upload_piece(target: View, values: HostArray, conjugate: bool, stream: StreamHandle) -> None:
    buffer, offset = staging.take_room(target.nbytes, target.context, stream)
    staged = np.ndarray(target.shape, target.dtype, buffer.bytes, offset)
    _assign(staged, values, conjugate)
    pinned_copy.upload(target, _layout_at(buffer.region.ptr + offset, staged), buffer.region, stream)
    staging.share_rest(buffer, offset, stream)


class _Piece(NamedTuple):
    event: EventHandle
    buffer: staging.Buffer
    staged: HostArray
    destination: HostArray


class Download:
    """A staged download. A small one is queued whole, at once.

    A large one takes no buffers until the stream has finished its present work. It then runs on a stream of its own,
    where later work cannot delay it. With `is_async`, later work on `source` cannot change the result.
    """

    def __init__(self, source: View, target: HostArray, stream: StreamHandle, is_async: bool) -> None:
        source, self._target = _in_memory_order(source, target)
        shape = pinned_copy.without_repeats(source)
        source = source.restrided(source.ptr, shape, source.strides)  # what is broadcast is fetched once
        self._conjugated = source.conjugated
        if is_async:
            self._source, is_whole = _for_await(_stored(source, ()), stream)
        else:  # each synchronous download blocks a thread, which limits how many hold buffers
            self._source, is_whole = source, source.nbytes <= staging.DEPTH * staging.PIECE
        self._remaining = pieces(shape, source.itemsize, staging.PIECE)
        self._in_flight: deque[_Piece] = deque()
        self._start: EventHandle | None = None
        if is_whole:
            self._in_flight.extend([self._fetch(index, stream) for index in self._remaining])
        else:
            with Operation(stream, reads=[self._source]):  # so that the stream waits for the writes of others
                pass
            self._start = stream.record_event(UNTIMED)

    def steps(self) -> Iterator[EventHandle]:
        """Finish the copy. The caller must wait for each event before it asks for the next."""
        if self._start is not None:
            yield self._start
            stream = create_stream(self._start.context, False, 0, "download")
            for index in self._remaining:
                if len(self._in_flight) == staging.DEPTH:
                    yield self._in_flight[0].event
                    self._unpack(self._in_flight.popleft())
                self._in_flight.append(self._fetch(index, stream))
        while self._in_flight:
            yield self._in_flight[0].event
            self._unpack(self._in_flight.popleft())

    def _fetch(self, index: Index, stream: StreamHandle) -> _Piece:
        source = self._source
        part = _stored(source, index)
        if part.padded:
            part = _with_zero_padding(part, stream)
        buffer = staging.for_download(part.nbytes, source.context)
        staged = np.ndarray(part.shape, source.dtype, buffer.bytes)
        pinned_copy.download(_layout_at(buffer.region.ptr, staged), buffer.region, part, stream)
        keys = [key if length > 1 else slice(None) for key, length in zip(index, source.shape, strict=False)]
        return _Piece(stream.record_event(UNTIMED), buffer, staged, _at(self._target, tuple(keys)))

    def _unpack(self, piece: _Piece) -> None:
        piece.buffer.require_written()
        _assign(piece.destination, piece.staged, self._conjugated)


def _for_await(source: View, stream: StreamHandle) -> tuple[View, bool]:
    """The view to download, and whether to queue all of it now.

    It is a copy of `source` if it will be read later, or if `source` would need kernels that are not loaded.
    """
    is_whole = source.nbytes <= staging.AT_ONCE and staging.has_room_to_download(source.nbytes)
    if not (source.contiguous or strided.is_ready(source.context)):
        return packed_by_driver(source, stream), is_whole
    if not is_whole:
        with contextlib.suppress(OutOfMemoryError):  # a program may be downloading in order to free memory
            return device_copy.clone(source, source.context, stream), False
    return source, True


def _with_zero_padding(source: View, stream: StreamHandle) -> View:
    """A copy of the fields. It loads no kernels, since it may be part of an `await`."""
    whole = new_view(source.shape, source.dtype, source.context, stream)
    contiguous.fill(stream, whole, b"\0")
    for target_run, source_run in zip(whole.field_runs(), source.field_runs(), strict=True):
        plan = plan_copy(target_run, source_run)
        if plan.is_quick() or not strided.is_ready(source.context):
            plan.run(stream, target_run, source_run)
        else:
            strided.copy(target_run, source_run, stream)
    return whole


def packed_by_driver(source: View, stream: StreamHandle) -> View:
    """A copy in C order, made with no kernel."""
    packed = new_view(source.shape, source.dtype, source.context, stream)
    plan_copy(packed, source).run(stream, packed, source)
    return packed.conjugate() if source.conjugated else packed


def _in_memory_order(view: View, array: HostArray) -> tuple[View, HostArray]:
    """Reorder the axes of both alike, so that the view's strides are positive and decreasing."""
    if view.contiguous:
        return view, array
    forwards = tuple([slice(None, None, -1 if stride < 0 else 1) for stride in view.strides])
    order = memory_order(view.shape, view.strides)
    return view.indexed(forwards).permuted(order), array[forwards].transpose(order)


def _stored(view: View, index: Index) -> View:
    """A piece as it is in memory, with no lazy conjugation."""
    part = view.indexed(index) if index else view
    return part.conjugate() if part.conjugated else part


def _at(array: HostArray, index: Index) -> HostArray:
    return array[index] if index else array  # since NumPy would turn a 0-d array into a scalar


def _layout_at(ptr: int, array: HostArray) -> Footprint:
    return footprint_over(ptr, array.shape, array.strides, array.itemsize)


def _assign(target: HostArray, source: HostArray, conjugate: bool) -> None:
    if conjugate:
        np.conjugate(as_numbers(source), out=as_numbers(target))
    else:
        np.copyto(target, source, casting="equiv")
