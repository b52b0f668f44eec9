"""`all_reduce`, as a ring.

The arrays are cut into chunks. Each chunk goes once round the devices to gather its result, and then on to those that
lack that result. So a device sends and receives each chunk twice at most, and all get copies of the same bits. The
chunks start at different devices, which keeps every link busy. Small arrays have fewer chunks, to save driver calls.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Literal

from cudaly._array.base import ArrayBase, view_of
from cudaly._array.creation import asarray
from cudaly._array.interop import importing
from cudaly._array.transfer import device_copy, strided
from cudaly._array.transfer.operands import label
from cudaly._array.views.view import View, new_view
from cudaly._core.streams.streamlike import resolve_stream_on
from cudaly._core.support.arguments import short_repr
from cudaly._core.sync.capture import refuse_in_capture
from cudaly._core.sync.event_handle import UNTIMED
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._memory import peers
from cudaly.errors import InvalidDeviceError
from cudaly.protocols import ArrayLike

_MIN_CHUNK = 1 << 20  # bytes; to move less takes about as long as to queue it


def all_reduce(arrays: Iterable[ArrayLike], op: Literal["sum", "min", "max"] = "sum") -> None:
    """Replace each of `arrays`, one on each device, by their elementwise sum, minimum or maximum.

    They may be any views of one shape and dtype, and all get the same bits. The work is queued on each device's current
    stream, and the host does not wait. As in NumPy, integers wrap around and NaN wins.
    """
    views = _operands(arrays, op)
    streams = [resolve_stream_on(None, view.context) for view in views]
    if len(views) == 1 or not views[0].size:
        return
    for stream in streams:
        refuse_in_capture("all_reduce()", "A graph is on one device: call it between replays.", stream.timeline())
        strided.load(stream.context)
    size, dtype = views[0].size, views[0].dtype
    count = min(len(views), max(views[0].nbytes // _MIN_CHUNK, 1))
    arrivals = [new_view(-(-size // count), dtype, stream.context, stream) for stream in streams]
    packed = [_packed(view, stream) for view, stream in zip(views, streams, strict=True)]
    edges = list(itertools.pairwise(size * chunk // count for chunk in range(count + 1)))
    chunks = [[flat.indexed(slice(*edge)) for edge in edges] for flat in [view.reshaped((size,)) for view in packed]]
    _go_round(streams, chunks, arrivals, op)
    for stream, view, result in zip(streams, views, packed, strict=True):
        if result is not view:
            device_copy.copy_on(stream, view, result)


def _go_round(streams: list[StreamHandle], chunks: list[list[View]], arrivals: list[View], op: str) -> None:
    devices, count = len(streams), len(chunks[0])
    for step in range(2 * (devices - 1)):
        senders = [(chunk * devices // count + step) % devices for chunk in range(count)]
        # All are recorded first. An automatic wait would also cover what its stream had just received in this step.
        sent = [streams[sender].record_event(UNTIMED) for sender in senders]
        for chunk, sender in enumerate(senders):
            receiver = (sender + 1) % devices
            stream, own = streams[receiver], chunks[receiver][chunk]
            stream.wait(sent[chunk])
            if step < devices - 1:
                arrived = arrivals[receiver].indexed(slice(own.size))
                peers.copy(stream, arrived, chunks[sender][chunk])
                strided.combine(own, arrived, op, stream)
            else:
                peers.copy(stream, own, chunks[sender][chunk])


def _packed(view: View, stream: StreamHandle) -> View:
    if device_copy.is_plain(view) and not (view.mapped or view.ptr % view.itemsize):
        return view
    return device_copy.clone(view, view.context, stream)


def _operands(arrays: Iterable[ArrayLike], op: object) -> list[View]:
    if not isinstance(op, str) or op not in strided.OPERATORS:
        kind = ValueError if isinstance(op, str) else TypeError
        raise kind(f'op must be "sum", "min" or "max", not {short_repr(op)}.')
    if isinstance(arrays, ArrayBase) or importing.is_device_array(arrays) or not isinstance(arrays, Iterable):
        raise TypeError(f"arrays must be a sequence of device arrays, one on each device, not {short_repr(arrays)}.")
    views = [view_of(asarray(array)) for array in arrays]
    if not views:
        raise ValueError("There is nothing to reduce. Pass at least one array.")
    first = views[0]
    if strided.kind_of(first.dtype) is None or (first.dtype.kind == "c" and op != "sum"):
        needs = "numbers" if op == "sum" else "real numbers"
        raise TypeError(f"Cannot take the {op} of {label(first)}: that needs NumPy's {needs}, or bfloat16.")
    for position, view in enumerate(views):
        what = f"Cannot reduce {label(first)} with {label(view)}"
        if view.dtype != first.dtype:
            raise TypeError(f"{what}: the dtypes differ. Use astype() first.")
        if view.shape != first.shape:
            raise ValueError(f"{what}: the shapes differ.")
        if view.readonly:
            raise ValueError(f"Cannot reduce into {label(view)}: it is read-only. Pass a copy.")
        if any(other.context.index == view.context.index for other in views[:position]):
            raise InvalidDeviceError(f"Cannot reduce two arrays on {view.context}. Pass one on each device.")
    return views
