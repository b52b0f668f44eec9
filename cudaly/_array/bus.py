"""Queues copies between a device and pinned host memory, whatever their layouts.

Only the driver's pitched copies cross the bus. Where they cannot suit both sides, they go to or from a device array
that is laid out like the host's, and a kernel does the rest.
"""

from cudaly._array import copies
from cudaly._array.pitches import Layout, Plan, plan_copy
from cudaly._array.view import View
from cudaly._core.queue import Queue
from cudaly._memory.region import Region


def upload(target: View, source: Layout | Region, pinned: Region, queue: Queue) -> None:
    """`source` lies within `pinned`."""
    plan = plan_copy(target, source)
    if _is_direct(plan, target):
        plan.run(queue, target, pinned)
        return
    once = Layout(source.ptr, without_repeats(source), source.strides, source.itemsize)
    arrived = copies.new_like(once, target.dtype, target.context, queue)
    plan_copy(arrived, once).run(queue, arrived, pinned)
    strides = tuple([own if theirs else 0 for own, theirs in zip(arrived.strides, source.strides, strict=True)])
    copies.copy_on(queue, target, arrived.restrided(arrived.ptr, target.shape, strides))


def download(target: Layout | Region, pinned: Region, source: View, queue: Queue) -> None:
    """`target` lies within `pinned`."""
    plan = plan_copy(target, source)
    if not _is_direct(plan, source):
        packed = copies.new_like(target, source.dtype, source.context, queue)
        copies.copy_on(queue, packed, source)
        source, plan = packed, plan_copy(target, packed)
    plan.run(queue, pinned, source)


def without_repeats(layout: Layout | Region) -> tuple[int, ...]:
    """The shape, with one element along each axis that is broadcast."""
    return tuple([length if stride else 1 for length, stride in zip(layout.shape, layout.strides, strict=True)])


def _is_direct(plan: Plan, view: View) -> bool:
    if view.conjugated or plan.reorders:
        return False
    return plan.is_quick() or (view.dense and not plan.repeats)  # then the host's side is what is slow
