"""Bandwidth between host and GPU, and the gain from overlap. Over the stand-in they run, but give no figure."""

import statistics
from collections.abc import Sequence

from benchmarks.environment import ROOT
from benchmarks.libraries import BASELINE, CUDALY, CUPY, TORCH
from benchmarks.measure import Cell, Column, Effort, measure
from benchmarks.report import Section, table
from benchmarks.work import Work

EFFORT = Effort(processes=1, rounds=5, fresh_rounds=0)
QUICK_EFFORT = Effort(processes=1, rounds=1, fresh_rounds=0)
SIDE, QUICK_SIDE = 1024, 64  # of a batch in the pipeline
BYTES, QUICK_BYTES = 32 << 20, 64 << 10


def copies(nbytes: int) -> list[Work]:
    """Every host buffer is written first, so that no copy pays for its pages."""
    pinned = {
        CUDALY: f"host = cudaly.pinned_empty({nbytes}, 'u1')",
        TORCH: f"host = torch.empty({nbytes}, dtype=torch.uint8, pin_memory=True)",
        CUPY: f"import cupyx; host = cupyx.empty_pinned({nbytes}, 'u1')",
    }
    numpy = f"import numpy; host = numpy.empty({nbytes}, 'u1')"
    pageable = {CUDALY: numpy, TORCH: f"host = torch.empty({nbytes}, dtype=torch.uint8)", CUPY: numpy}
    array = {
        CUDALY: f"array = cudaly.zeros({nbytes}, 'u1')",
        TORCH: f"array = torch.empty({nbytes}, dtype=torch.uint8, device=device)",
        CUPY: f"array = cupy.zeros({nbytes}, 'u1')",
    }
    up = {
        CUDALY: "array.copy_from(host, stream=stream); stream.synchronize()",
        TORCH: "array.copy_(host)",
        CUPY: "array.set(host, stream); stream.synchronize()",
    }
    down = {
        CUDALY: "array.to_numpy(host, stream=stream)",
        TORCH: "host.copy_(array)",
        CUPY: "array.get(stream, out=host); stream.synchronize()",
    }
    return [
        Work(f"{kind}, {way} the GPU", copy, {each: f"{host[each]}; host[:] = 1; {array[each]}" for each in copy})
        for kind, host in {"pinned": pinned, "pageable": pageable}.items()
        for way, copy in {"to": up, "from": down}.items()
    ]


def pipeline(side: int) -> Work:
    """The baseline is the example too, but the host waits for each batch before it loads the next."""
    example = f"""
        import sys
        sys.path.append({str(ROOT / "examples")!r})
        import upload_pipeline as example
        example.SIDE = {side}
    """
    one_at_a_time = f"""
        {example}
        def process_and_wait(batch, result, process=example.process):
            process(batch, result)
            current_stream().synchronize()
        example.process = process_and_wait
    """
    statements = dict.fromkeys((CUDALY, BASELINE), "example.run_pipeline()")
    return Work("pipeline", statements, {CUDALY: example, BASELINE: one_at_a_time})


def hand_over(nbytes: int) -> Work:
    """A worker process fills batches, and this one copies each away."""
    start = f"import sys; sys.path.append({str(ROOT)!r}); from benchmarks import producers; size = {nbytes // 4}"
    return Work(
        "hand-over",
        {CUDALY: "with receiver.take() as batch: kept.copy_from(batch)", TORCH: "kept.copy_(batches.get())"},
        {
            CUDALY: f"{start}; receiver, kept = producers.start_channel(size), cudaly.empty(size)",
            TORCH: f"{start}; batches, kept = producers.start_torch_queue(size), torch.empty(size, device=device)",
        },
    )


def measure_transfers(columns: Sequence[Column], *, on_gpu: bool, quick: bool) -> Section:
    """`columns` has one for each library, with cudaly's first."""
    small = quick or not on_gpu
    nbytes, side, effort = (QUICK_BYTES, QUICK_SIDE, QUICK_EFFORT) if small else (BYTES, SIDE, EFFORT)
    between_processes = [hand_over(nbytes // 8)] if on_gpu else []  # the stand-in shares no memory
    results = measure([*copies(nbytes), pipeline(side), *between_processes], columns, effort, other_device=0)
    errors = [
        f"- {title} failed in {name}: {cell.error}"
        for name, cells in results.items()
        for title, cell in cells.items()
        if cell.error
    ]
    if not on_gpu:
        return Section("\n".join(["Transfers have no figures without a GPU.", *errors]), [], failed=bool(errors))

    def bandwidth(cell: Cell) -> str:
        return "failed" if cell.error else f"{nbytes / statistics.median(cell.samples) / 1e9:.1f}"

    overlapped, serial = (results["pipeline"][title] for title in (columns[0].title, BASELINE.name))
    del results["pipeline"]
    handed = {title: cell for title, cell in results.pop("hand-over").items() if not cell.error}
    head = [f"GB/s, {nbytes >> 10:,} KiB a copy", *next(iter(results.values()))]
    lines = [[name, *map(bandwidth, cells.values())] for name, cells in results.items()]
    notes = list(errors)
    if not (overlapped.error or serial.error):
        gain = serial.ratio_to(overlapped).median
        notes.append(f"- Overlap makes the pipeline {gain:.2f} times as fast, with batches of {side} by {side}.")
    times = ", ".join(f"{title} {1e6 * statistics.median(cell.samples):,.0f} µs" for title, cell in handed.items())
    notes.append(
        f"- To take {nbytes >> 13:,} KiB from a worker process, by a channel or torch.multiprocessing: {times}."
    )
    return Section("\n".join([table(head, lines, numbers=range(1, len(head))), "", *notes]), [], failed=bool(errors))
