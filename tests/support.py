"""Helpers that work on the simulator and on real GPUs alike.

The driver helpers call cuda-python directly, as another library in the process would, so they give an answer that
does not depend on cudaly. Scripts in fresh processes can import this module too.
"""

import collections
import contextlib
import contextvars
import ctypes
import functools
import gc
import os
import sys
import tempfile
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.bindings import driver
from processes import run_to_end

import cudaly
from cudaly import sim

SIMULATED_DEVICES = 3
PATIENCE = 20.0  # seconds after which something that should be prompt counts as hung

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700
UNKNOWN = 999

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]


# Processes and threads


def run_python(*arguments, devices=SIMULATED_DEVICES, env=None, cwd=None, timeout=120):
    """Runs Python on the suite's driver and its copy of cudaly, away from the checkout.

    With `devices=None` the simulator is not asked for, so the process gets whatever driver the host has.
    """
    environment = {name: value for name, value in os.environ.items() if name != "CUDALY_SIM"}
    if sim.current() is not None and devices is not None:
        environment["CUDALY_SIM"] = str(devices)
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    folders = [Path(cudaly.__file__).parent.parent, Path(__file__).parent, environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    with tempfile.TemporaryDirectory() as elsewhere:
        command = [sys.executable, *map(str, arguments)]
        return run_to_end(command, cwd=cwd or elsewhere, env=environment | (env or {}), timeout=timeout)


def run_script(source, *arguments, **options):
    """Runs a script in a fresh process and returns its output. It must succeed and write nothing to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(textwrap.dedent(source))
        result = run_python(script, *arguments, cwd=folder, **options)
    assert (result.returncode, result.stderr) == (0, ""), f"exit {result.returncode}\n{result.stdout}{result.stderr}"
    return result.stdout.strip()


def in_thread(function, *arguments):
    """Calls a function on a new thread, which has no context, scope or defaults, and takes its own away with it."""
    with ThreadPoolExecutor(1) as pool:
        return contextvars.Context().run(pool.submit, function, *arguments).result()


def on_new_thread(test):
    """Runs a test on a new thread, where it may change the thread's defaults."""

    @functools.wraps(test)
    def wrapper(*arguments, **fixtures):
        in_thread(functools.partial(test, *arguments, **fixtures))

    return wrapper


def eventually(condition, timeout=PATIENCE):
    """Whether the condition comes true in time."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


async def awaiting(awaitable):
    """A coroutine, for `asyncio.run` and `create_task`, which take no other awaitable."""
    return await awaitable


def enter(scope):
    with scope:
        pass


def raised(function, *arguments, **keywords):
    """The exception that a call raises, for scripts, which do without pytest."""
    try:
        result = function(*arguments, **keywords)
    except BaseException as error:
        return error
    raise AssertionError(f"{function} raised nothing and returned {result!r}")


# The driver's own answers


def call(name, *arguments):
    """Calls the driver, checks the status, and returns what remains of the result."""
    status, *values = getattr(driver, name)(*arguments)
    assert int(status) == 0, f"{name} gave {status.name} ({int(status)})"
    return values[0] if len(values) == 1 else tuple(values)


def driver_is_real():
    """Unlike `sim.current()`, this also knows the simulator and the stand-in where they act as the system's driver."""
    library = ctypes.CDLL("libcuda.so.1")
    return not (hasattr(library, "cudaly_sim_attach") or hasattr(library, "standin_context_exists"))


def current_context():
    """This thread's context; 0 if it has none, or if the driver has not started."""
    status, context = driver.cuCtxGetCurrent()
    return 0 if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED else int(context)


def driver_device():
    """The device that other libraries see on this thread, or None."""
    return int(call("cuCtxGetDevice")) if current_context() else None


def active_devices():
    """The devices that have a primary context."""
    return {index for index in range(call("cuDeviceGetCount")) if call("cuDevicePrimaryCtxGetState", index)[1]}


@functools.cache
def primary_context(index):
    call("cuInit", 0)
    return int(call("cuDevicePrimaryCtxRetain", index))


def stream_context(stream):
    return int(call("cuStreamGetCtx", stream.handle))


@contextlib.contextmanager
def counting_calls():
    """Yields a Counter that holds the body's driver calls once it has ended. A real driver leaves it empty."""
    machine, made = sim.current(), collections.Counter()
    before = machine.calls.copy() if machine else None
    yield made
    if machine:
        made.update(machine.calls - before)


# What another library does


def switch_to(index):
    """Switches device behind cudaly's back; None leaves no context current."""
    call("cuCtxSetCurrent", 0 if index is None else primary_context(index))


@contextlib.contextmanager
def pushed(context):
    call("cuCtxPushCurrent", context)
    try:
        yield context
    finally:
        call("cuCtxPopCurrent")


@contextlib.contextmanager
def private_context(index):
    """Makes a context that is not the device's primary one, and keeps it current."""
    call("cuInit", 0)
    parameters = (None,) if hasattr(driver, "cuCtxGetDevice_v2") else ()  # CUDA 13 added a first parameter
    context = int(call("cuCtxCreate", *parameters, 0, index))
    try:
        yield context
    finally:
        call("cuCtxDestroy", context)


@contextlib.contextmanager
def raw_stream(index=0, *, priority=0):
    """The handle of a non-blocking stream that cudaly does not own."""
    with pushed(primary_context(index)):
        handle = int(call("cuStreamCreateWithPriority", 1, priority))
    try:
        yield handle
    finally:
        with pushed(primary_context(index)):
            call("cuStreamDestroy", handle)


_host_functions = []  # the driver keeps only their addresses


def enqueue(stream, function=lambda: None):
    """Queues a Python function as work on a stream. It runs on a driver thread."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: function())
    _host_functions.append(callback)
    with pushed(primary_context(stream.device.index)):
        call("cuLaunchHostFunc", stream.handle, ctypes.cast(callback, ctypes.c_void_p).value, 0)


@contextlib.contextmanager
def stalled(stream):
    """Queues work on a stream that does not finish until the `with` statement ends."""
    machine = sim.current()
    if machine is None:
        with waiting_on_a_flag(stream):
            yield
    else:
        with machine.hold(stream):
            enqueue(stream)
            yield


@contextlib.contextmanager
def waiting_on_a_flag(stream):
    """How a real GPU is stalled."""
    from cudaly._array.transfer import strided  # and with it NumPy, which some scripts must do without

    if stream.device._context not in strided._functions:  # to load them later would wait for the stalled stream
        strided._load(stream.device._context)
    # A sleeping host function would not do: the driver may run those of all streams one after another.
    with pushed(primary_context(stream.device.index)):
        # Never freed, because freeing pinned memory may wait for streams that are still stalled.
        address = call("cuMemHostAlloc", 4, driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP)
        flag = ctypes.c_uint32.from_address(address)
        flag.value = 0
        equal = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        call("cuStreamWaitValue32", stream.handle, call("cuMemHostGetDevicePointer", address, 0), 1, equal)
    watchdog = threading.Timer(3 * PATIENCE, setattr, (flag, "value", 1))  # a faulty wait must not hang the GPU
    watchdog.daemon = True
    watchdog.start()
    try:
        yield
    finally:
        flag.value = 1
        watchdog.cancel()


# Leaks


def live_handles():
    """How many streams and events the simulated driver holds."""
    live = sim.current().live()
    return live.streams, live.events


def settles_at(handles, timeout=2.0):
    """Whether no more than these streams and events remain, once garbage and deferred frees are dealt with."""

    def few_enough():
        return all(now <= then for now, then in zip(live_handles(), handles, strict=True))

    def after_cleaning():
        gc.collect()
        cudaly.current_device()
        return few_enough()

    return few_enough() or eventually(after_cleaning, timeout)


def live_memory():
    """How much memory is out: by the simulated driver's count, or on real GPUs by cudaly's own."""
    machine = sim.current()
    if machine is None:
        return {"bytes": sum(cudaly.memory_stats(device).allocated for device in cudaly.devices())}
    live = machine.live()
    return {"allocations": live.allocations, "bytes": live.nbytes, "pinned buffers": live.pinned}


def finish_all_work():
    for index in active_devices():
        cudaly.synchronize(index, timeout=PATIENCE)


def memory_settles_at(memory, timeout=2.0):
    """Whether no more than this memory remains, once queued work, caches and garbage are dealt with."""

    def little_enough():
        return all(amount <= memory[kind] for kind, amount in live_memory().items())

    def after_emptying():
        finish_all_work()
        cudaly.empty_cache()
        return little_enough()

    def after_collecting():
        from cudaly._graphs.graphed.decorator import drop_captures  # late, since scripts count what they import

        drop_captures()
        gc.collect()
        return after_emptying()

    return little_enough() or after_emptying() or eventually(after_collecting, timeout)  # the cheapest first


class Tidiness:
    """Notes the thread's context, the memory in use and the live handles, and later says how they have changed.

    Only the simulator can count handles and pinned buffers, so on a real driver those go unchecked.
    """

    def __init__(self):
        self.context = current_context()
        self.memory = live_memory()
        self.handles = live_handles() if sim.current() else None

    def context_complaints(self):
        now = current_context()
        return [] if now == self.context else [f"the thread's context was {self.context:#x} and is now {now:#x}"]

    def complaints(self, timeout=2.0):
        found = self.context_complaints()
        if not memory_settles_at(self.memory, timeout):
            found.append(f"memory in use went from {self.memory} to {live_memory()}")
        if self.handles is not None and not settles_at(self.handles, timeout):
            found.append(f"live (streams, events) went from {self.handles} to {live_handles()}")
        return found

    def restore_context(self):
        while current_context() not in (0, self.context):
            call("cuCtxPopCurrent")
        if current_context() != self.context:
            call("cuCtxSetCurrent", self.context)
