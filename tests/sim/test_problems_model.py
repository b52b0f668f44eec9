"""The race detector against a search for paths, and accesses that are declared only as they run."""

import numpy as np
import pytest
from cuda.bindings import driver as cu
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sim.memory_support import address, allocate, pinned
from sim.support import BLOCKING, LEGACY, new_event, new_stream, ok
from sim.test_problems import machine, write  # noqa: F401

from cudaly.sim._base.clocks import NOTHING
from cudaly.sim._races.allocation import MemoryOperation
from cudaly.sim._races.box import Box
from cudaly.sim._races.footprints import first_shared, runs, simplified
from cudaly.sim._races.written import Written

seeded = settings(derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck))


class Kernel(MemoryOperation):
    declares_late = True

    def __init__(self, detector, *touch, writes):
        super().__init__()
        self.declare = lambda: detector.declare(self, *touch, writes=writes)

    def run(self):
        self.declare()
        return True


def launch(stream, pointer, offsets, size, writes):
    from cudaly import sim

    def queue(caller):
        driver = caller.driver
        touch = driver.memory.find(pointer), pointer + np.array(offsets), size
        on = driver.streams.get(stream) or caller.current().legacy_stream
        driver.work_graph.call_name = "cuLaunchKernel"
        driver.work_graph.enqueue(on, Kernel(driver.memory.detector, *touch, writes=writes))

    sim.current()._exclusively(queue)


def at_line(line, function, *arguments):
    """Calls from a line of its own, by which a report names it."""
    return eval(compile("\n" * (line - 1) + "function(*arguments)", "program", "eval"), locals())


def declare_at_line(line, *arguments):
    code = launch.__code__
    moved = [each.replace(co_filename="<frozen test>") if hasattr(each, "co_name") else each for each in code.co_consts]
    hidden = type(launch)(code.replace(co_filename="<frozen test>", co_consts=tuple(moved)), globals())
    at_line(line, hidden, *arguments)


STREAM, EVENT, OFFSET, SIZE = st.integers(0, 4), st.integers(0, 1), st.integers(0, 40), st.integers(1, 8)
STEPS = st.one_of(
    st.tuples(st.just("fill"), STREAM, OFFSET, SIZE, st.integers(1, 4), st.sampled_from([8, 11, 16])),
    st.tuples(st.just("copy"), STREAM, OFFSET, OFFSET, SIZE),
    st.tuples(st.just("kernel"), STREAM, st.lists(OFFSET, min_size=1, max_size=4), SIZE, st.booleans()),
    st.tuples(st.sampled_from(["record", "wait"]), STREAM, EVENT),
    st.tuples(st.sampled_from(["record", "wait", "poll", "event", "context", "run"]), STREAM, EVENT),
)


@seeded
@given(st.lists(STEPS, min_size=8, max_size=30))
def test_races_are_the_conflicts_with_no_path(machine, steps):  # noqa: F811
    machine._driver.reports.problems.clear()
    machine._forget_repeats()
    streams = [LEGACY, new_stream(BLOCKING), new_stream(BLOCKING), new_stream(), new_stream()]
    events, base = [new_event(), new_event()], allocate(128)
    edges, on, touched, records, seen = {}, {}, {}, {}, set()

    def last_on(*indexes):
        return {line for line, index in on.items() if index in indexes}

    for line, (action, index, *rest) in enumerate(steps, 1):
        stream, reads, writes, extra = streams[index], set(), set(), set()
        if action == "fill":
            offset, width, rows, pitch = rest
            ok(at_line(line, cu.cuMemsetD2D8Async, base + offset, pitch, 0, width, rows, stream))
            writes = {offset + row * pitch + column for row in range(rows) for column in range(width)}
        elif action == "copy":
            target, source, size = rest
            ok(at_line(line, cu.cuMemcpyAsync, base + target, base + source, size, stream))
            reads, writes = set(range(source, source + size)), set(range(target, target + size))
        elif action == "kernel":
            declare_at_line(line, stream, base, *rest)
            (writes if rest[2] else reads).update(offset + byte for offset in rest[0] for byte in range(rest[1]))
        elif action == "record":
            ok(cu.cuEventRecord(events[rest[0]], stream))
            records[rest[0]] = {line}
        elif action == "wait":
            ok(cu.cuStreamWaitEvent(stream, events[rest[0]], 0))
            extra = records.get(rest[0], set())
        else:
            if action == "poll":
                ok(cu.cuStreamQuery(stream))
                seen |= last_on(index) if index else last_on(0, 1, 2)
            elif action == "event":
                ok(cu.cuEventSynchronize(events[rest[0]]))
                seen |= records.get(rest[0], set())
            elif action == "context":
                ok(cu.cuCtxSynchronize())
                seen |= set(on)
            else:
                machine._exclusively(lambda caller: caller.driver.run_all())
                machine.problems()
            continue
        edges[line] = seen | extra | last_on(index, *{0: (1, 2), 1: (0,), 2: (0,)}.get(index, ()))
        on[line], touched[line] = index, (reads, writes)

    def reaches(first, second):
        found, stack = set(), [second]
        while stack:
            new = edges[stack.pop()] - found
            found |= new
            stack += new
        return first in found

    expected = {
        (first, second)
        for second, (reads, writes) in touched.items()
        for first, (old_reads, old_writes) in touched.items()
        if first < second and (old_writes & (reads | writes) or old_reads & writes) and not reaches(first, second)
    }
    found = {tuple(call.line for call in problem.operations) for problem in machine.problems()}
    ok(cu.cuMemFree(base))
    assert found <= expected
    assert {second for _, second in found} == {second for _, second in expected}  # a later use may stand for an earlier


@pytest.mark.parametrize(("offset", "kinds"), [(8, ["race"]), (4, [])])
def test_a_kernel_is_held_to_the_order_of_its_launch(machine, offset, kinds):  # noqa: F811
    pointer, one, other = allocate(64), new_stream(), new_stream()
    with machine.hold(one):
        write(pointer + offset, other, 4)
        launch(one, pointer, [16, 0, 8], 4, writes=False)
        ok(cu.cuStreamSynchronize(other))  # too late for the kernel, though it has not run
    assert [problem.kind for problem in machine.problems()] == kinds


@pytest.mark.parametrize(
    ("offsets", "kinds"), [([4, 0], []), ([0, 8], ["uninitialized"]), ([0, 4, 61], ["out-of-bounds"])]
)
def test_a_kernel_initializes_what_it_writes(machine, offsets, kinds):  # noqa: F811
    pointer, stream = allocate(64), new_stream()
    launch(stream, pointer, offsets, 4, writes=True)
    ok(cu.cuMemcpyAsync(address(pinned(8)), pointer, 8, stream))
    assert [problem.kind for problem in machine.problems()] == kinds


def test_a_free_is_held_to_a_kernel_that_has_not_run(machine):  # noqa: F811
    pointer = allocate(64)
    launch(new_stream(), pointer, [0, 8], 4, writes=False)
    ok(cu.cuMemFreeAsync(pointer, new_stream()))
    assert [problem.kind for problem in machine.problems()] == ["use-after-free"]


@st.composite
def boxes(draw):
    width, rows, layers = (draw(st.integers(1, most)) for most in (5, 3, 3))
    pitch = width + draw(st.integers(0, 4))
    layer_pitch = pitch * (rows + draw(st.integers(0, 2))) if layers > 1 else 0
    return Box(draw(OFFSET), width, rows, pitch, layers, layer_pitch)


def bytes_of(box):
    return [byte for run in runs(box) for byte in range(*run)]


@seeded
@given(boxes(), boxes())
def test_boxes_are_compared_exactly(one, other):
    shared = set(bytes_of(one)) & set(bytes_of(other))
    assert first_shared(simplified(one), simplified(other)) == min(shared, default=None)


@seeded
@given(st.lists(st.tuples(boxes(), st.none() | OFFSET), max_size=8))
def test_written_bytes_are_tracked_exactly(steps):
    written, model = Written(), set()
    for box, source in steps:
        if source is None:
            written.add(simplified(box))
            model |= set(bytes_of(box))
        else:
            written.copy(box, box.moved(source - box.address), written)
            model = model - set(bytes_of(box)) | {to for to in bytes_of(box) if to - box.address + source in model}
    assert {byte for byte in range(200) if written.first_gap(Box(byte, 1)) is None} == model


@seeded
@given(st.lists(st.tuples(OFFSET, OFFSET, st.sampled_from([0, 1, 15, 16, 17, 256, 272, 70000])), max_size=30))
def test_clocks_join_like_dicts(steps):
    clocks = [(NOTHING, {})]
    for position, (first, second, number) in enumerate(steps, 1):
        (one, ones), (other, others) = clocks[first % position], clocks[second % position]
        model = {key: max(ones.get(key, 0), others.get(key, 0)) for key in ones | others} | {number: position}
        clocks.append((one.joined(other).advanced(number, position), model))
    for clock, model in clocks:
        assert {number: clock[number] for _, _, number in steps if clock[number]} == model
