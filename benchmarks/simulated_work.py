"""One measurement of the simulator, as a script: a process can start only one machine. It prints one number."""

import ctypes
import math
import mmap
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter
from timeit import repeat, timeit
from typing import Any

import cudaly
from cudaly import sim

STREAMS, SLOT = 4, 64
COPIES_PER_WAIT = 100
BLOCK = 256

# Launches a kernel from source, then counts NVRTC's Python modules and shared libraries in the process.
NVRTC_PARTS = """
import re, sys
import numpy as np
import cudaly
from cudaly.kernels import Out, kernel

@kernel("#include <cuda_fp16.h>\\n__global__ void mark(__half* out) { *out = 7; }")
def mark(out: Out[np.float16]) -> None: ...

out = cudaly.zeros(1, np.float16)
mark[1, 1](out)
assert out.to_numpy() == 7
libraries = set(re.findall(r"/libnvrtc.*", open("/proc/self/maps").read()))
print(len(libraries) + sum(name.startswith("cuda.") and "nvrtc" in name for name in sys.modules))
"""


def call(name: str, *arguments: object) -> Any:
    """A call of cuda-python, which has no types."""
    status, *results = getattr(sys.modules["cuda.bindings.driver"], name)(*arguments)
    if status:
        raise RuntimeError(f"{name} gave {status.name}")
    return int(results[0]) if results else None


def boot(devices: int = 2, memory: int = 16 << 30) -> sim.Machine:
    import_module("cuda.bindings.driver")
    machine = sim.start(devices, memory)
    call("cuInit", 0)
    return machine


def resident_megabytes(process: int | str = "self") -> float:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


class Copies:
    """Streams that take turns to copy from one source, each copy into a slot of its own, with waits among them."""

    def __init__(self, slots: int) -> None:
        self.machine, self.slots = boot(), slots
        call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", 0))
        self.streams = [call("cuStreamCreate", 1) for _ in range(STREAMS)]
        self.event = call("cuEventCreate", 2)
        self.source, self.target = call("cuMemAlloc", SLOT), call("cuMemAlloc", slots * SLOT)
        call("cuMemsetD8", self.source, 1, SLOT)
        call("cuCtxSynchronize")

    def fill_slots(self) -> None:
        for index in range(self.slots):
            stream = self.streams[index % STREAMS]
            call("cuMemcpyDtoDAsync", self.target + index * SLOT, self.source, SLOT, stream)
            if index % (COPIES_PER_WAIT + 1) == 0:  # one more, so that the waits go round the streams
                call("cuEventRecord", self.event, stream)
                call("cuStreamWaitEvent", self.streams[(index + 1) % STREAMS], self.event, 0)
        call("cuCtxSynchronize")

    def prove_races_are_found(self) -> None:
        for stream in self.streams[:2]:
            call("cuMemcpyDtoDAsync", self.target, self.source, SLOT, stream)
        call("cuCtxSynchronize")
        if (kinds := [problem.kind for problem in self.machine.problems()]) != ["race"]:
            raise RuntimeError(f"one race was planted, but the problems are {kinds[:5]}")


def start_seconds(devices: int) -> float:
    began = perf_counter()
    sim.start(devices)
    status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    seconds = perf_counter() - began
    if status:
        raise RuntimeError(f"cuInit gave {status}")
    return seconds


def copy_seconds(count: int) -> float:
    copies = Copies(count)
    began = perf_counter()
    copies.fill_slots()
    seconds = perf_counter() - began
    copies.prove_races_are_found()
    return seconds


def later_copy_megabytes(count: int) -> float:
    """What `count` copies add after as many again have filled the timeline, with a host wait every 1,000."""
    copies, levels = Copies(1000), []
    for _ in range(2):
        for _ in range(count // copies.slots):
            copies.fill_slots()
        levels.append(resident_megabytes())
    copies.prove_races_are_found()
    return levels[1] - levels[0]


def unwritten_megabytes(devices: int) -> float:
    import_module("cuda.bindings.driver")
    before = resident_megabytes()
    boot(devices, 80 << 30)
    for device in range(devices):
        call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", device))
        call("cuMemAlloc", 80 << 30)
    return resident_megabytes() - before


def saxpy_seconds(count: int) -> float:
    """The launch and the wait for it, with race finding on. A launch of one thread has loaded the kernel."""
    import numpy as np

    from cudaly.kernels import In, Out, f32, i32, kernel

    @kernel(Path(__file__).with_name("saxpy.ptx"))
    def saxpy(n: i32, a: f32, x: In[np.float32], y: Out[np.float32]) -> None: ...

    machine, values = boot(), np.arange(count, dtype=np.float32)
    x, y = cudaly.to_device(values), cudaly.to_device(values)
    saxpy[1, 1](0, 2.0, x, y)
    cudaly.synchronize()
    began = perf_counter()
    saxpy[-(-count // BLOCK), BLOCK](count, 2.0, x, y)
    cudaly.synchronize()
    seconds = perf_counter() - began
    if machine.problems() or not np.array_equal(y.to_numpy(), 3 * values):
        raise RuntimeError(f"saxpy went wrong, and the problems are {machine.problems()}")
    return seconds


def saxpy_megabytes(count: int) -> float:
    """The peak of the whole process, with Python, NumPy and the arrays."""
    saxpy_seconds(count)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def numba_saxpy_seconds(count: int) -> float:
    if find_spec("numba") is None:
        return math.nan
    import numpy as np

    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    names: dict[str, Any] = {"cuda": import_module("numba.cuda")}  # its simulator swaps this global while it runs
    exec("@cuda.jit\ndef saxpy(n, a, x, y):\n    i = cuda.grid(1)\n    if i < n: y[i] += a * x[i]", names)
    cuda, saxpy, values = names["cuda"], names["saxpy"], np.arange(count, dtype=np.float32)
    x, y = cuda.to_device(values), cuda.to_device(values)
    saxpy[1, 1](0, 2.0, x, y)
    began = perf_counter()
    saxpy[-(-count // BLOCK), BLOCK](count, 2.0, x, y)
    seconds = perf_counter() - began
    if not np.array_equal(y.copy_to_host(), 3 * values):
        raise RuntimeError("saxpy went wrong on numba's simulator")
    return seconds


def channel_megabytes(batches: int) -> float:
    """How much a sender or its receiver grows, whichever is more. It fails if either's descriptors do."""
    os.environ["CUDALY_SIM"] = "1"
    sys.path.append(str(Path(__file__).parents[1]))
    receiver = import_module("benchmarks.producers").start_channel(256)
    processes = [os.getpid(), *(child.pid or 0 for child in multiprocessing.active_children())]

    def after(count: int) -> list[tuple[float, int]]:
        for _ in range(count):
            with receiver.take(60) as batch:
                batch.copy()
        return [(resident_megabytes(each), len(os.listdir(f"/proc/{each}/fd"))) for each in processes]

    pairs = list(zip(after(batches * 6 // 10), after(batches), strict=True))  # the first fill the timeline
    if any(later[1] != earlier[1] for earlier, later in pairs):
        raise RuntimeError(f"descriptors have changed: {pairs}")
    return max(later[0] - earlier[0] for earlier, later in pairs)


def torch_operator_seconds(count: int) -> float:
    """For each sum of two tiny tensors: queuing it, checking it for races, and computing it."""
    if (torch := simulated_torch()) is None:
        return math.nan
    x = torch.ones(4, device="cuda")

    def add() -> None:
        for _ in range(count):
            total = x + x
        if total.tolist() != [2] * 4:
            raise RuntimeError(f"the sum is {total}")

    return min(repeat(add, "gc.enable()", number=1, repeat=5)) / count


def torch_step_ratio(steps: int) -> float:
    """A transformer's training step on the simulator, against the same step on the CPU. They take turns."""
    if (torch := simulated_torch()) is None:
        return math.nan
    nn = torch.nn

    def trainer(device: str) -> Callable[[], float]:
        layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 2)
        model = nn.Sequential(nn.Embedding(1000, 256), layers, nn.Linear(256, 1000)).to(device)
        optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(1000, (8, 64)).to(device)

        def step() -> float:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
            optimizer.step()
            return float(loss.item())

        return step

    on_cpu, simulated = trainer("cpu"), trainer("cuda")
    times = [[timeit(step, "gc.enable()", number=1) for step in (simulated, on_cpu)] for _ in range(steps)]
    return median(ours for ours, _ in times) / median(cpu for _, cpu in times)


def simulated_torch() -> Any:
    """torch, if its CUDA build is installed."""
    sim.start()
    torch = find_spec("torch") and import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def nvrtc_parts_when_cached(devices: int) -> float:
    """Two processes share a new cache. The first must be seen to load NVRTC, and the second is counted."""
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"CUDALY_SIM": str(devices), "CUDALY_CACHE_DIR": cache}
        command = [sys.executable, "-P", "-c", NVRTC_PARTS]
        first, second = (subprocess.run(command, env=variables, capture_output=True, text=True) for _ in range(2))
    if "cudaly[cu1" in first.stderr:  # the command that installs NVRTC
        return math.nan
    if first.returncode or second.returncode or not int(first.stdout):
        raise RuntimeError(f"the kernel was not compiled and launched: {first.stderr}{second.stderr}")
    return int(second.stdout)


WORK: dict[str, Callable[[int], float]] = {
    work.__name__: work
    for work in (
        *(start_seconds, copy_seconds, later_copy_megabytes, unwritten_megabytes),
        *(saxpy_seconds, saxpy_megabytes, numba_saxpy_seconds, nvrtc_parts_when_cached),
        *(channel_megabytes, torch_operator_seconds, torch_step_ratio),
    )
}

if __name__ == "__main__":
    print(WORK[sys.argv[1]](int(sys.argv[2])))
