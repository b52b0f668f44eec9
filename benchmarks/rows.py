"""What is measured. To add a row to the table, add it to `ROWS`; `libraries.py` has the names that it can use."""

from pathlib import Path

from benchmarks.libraries import BASELINE, BINDINGS, CORE, CUDALY, CUPY, ISINSTANCE, TORCH
from benchmarks.loop_rows import LOOP_ROWS
from benchmarks.work import Row, Target

SAXPY_PTX = Path(__file__).with_name("saxpy.ptx").read_bytes()
SAXPY = f"""
    import numpy as np
    from cudaly.kernels import In, Out, f32, i32, kernel

    @kernel({SAXPY_PTX!r})
    def saxpy(n: i32, a: f32, x: In[np.float32], y: Out[np.float32]) -> None: ...

    x, y = cudaly.zeros(256), cudaly.zeros(256)
    configured = saxpy.configure(1, 256, stream=stream)
"""
MOVE = """
    import numpy as np
    from cudaly.kernels import Out, StridedIn, f32, i32, kernel, struct

    @struct
    class Step:
        count: i32
        size: f32

    @kernel(
        ".version 7.0 .target sm_75 .address_size 64 "
        ".entry move(.param .align 4 .b8 step[8], .param .f32 a, .param .align 8 .b8 x[40], .param .u64 y) { ret; }"
    )
    def move(step: Step, a: f32, x: StridedIn[np.float32], y: Out[np.float32]) -> None: ...

    step, x, y = Step(256, 0.5), cudaly.zeros((18, 18))[1:-1, 1:-1], cudaly.zeros(256)
    configured = move.configure(1, 256, stream=stream)
"""
TWENTY_KERNELS = f"""
    {SAXPY}
    def step(x, y):
        for _ in range(20):
            saxpy[1, 256](256, 2.0, x, y)
"""
TWENTY_KERNELS_GRAPHED = f"""
    {TWENTY_KERNELS}
    graphed_step = cudaly.graphed(step)
    for _ in range(3):
        graphed_step(x, y)
    assert graphed_step.captures == 1 and graphed_step.replays, graphed_step.reasons
"""


def structural_test(function: str, protocol: str, member: str, *, suffix: str = "") -> Row:
    subject = f"class Subject:\n    {member}\nsubject = Subject()"
    return Row(
        f"`{function}`{suffix}",
        {CUDALY: f"{function}(subject)", ISINSTANCE: f"isinstance(subject, {protocol})"},
        target=Target(0.1, ISINSTANCE),
        setup={CUDALY: subject, ISINSTANCE: subject},
    )


def among_many_arrays(name: str, statement: str) -> Row:
    """The same statement beside 100,000 live arrays, each of them used, and beside 1,000 as the baseline."""

    def setup(count: int) -> str:
        return f"""
            from cudaly import empty, zeros
            source, *others, target = [zeros(16, stream=stream) for _ in range({count})]
        """

    return Row(
        f"100,000 live arrays: {name}",
        {CUDALY: statement, BASELINE: statement},
        target=Target(1.2, BASELINE),
        setup={CUDALY: setup(100_000), BASELINE: setup(1_000)},
    )


def launch_of_saxpy(name: str, ours: str, cores: str, cupys: str | None = None) -> Row:
    """cuda.core and CuPy check nothing, and are handed scalars that are already converted."""
    scalars = "import numpy as np; n, a = np.int32(256), np.float32(2)"
    return Row(
        name,
        {CUDALY: ours, CORE: cores} | ({CUPY: cupys} if cupys else {}),
        target=Target(0.8, CORE),
        setup={
            CUDALY: SAXPY,
            CORE: f"""
                {scalars}
                try:
                    from cuda.core import LaunchConfig, ObjectCode, launch
                except ImportError:  # before 0.5
                    from cuda.core.experimental import LaunchConfig, ObjectCode, launch

                saxpy = ObjectCode.from_ptx({SAXPY_PTX!r}).get_kernel("saxpy")
                x, y = (device.allocate(1024, stream=stream) for _ in range(2))
                config = LaunchConfig(grid=1, block=256)
            """,
            CUPY: f"""
                {scalars}
                module = cupy.cuda.function.Module()
                module.load({SAXPY_PTX!r})
                saxpy = module.get_function("saxpy")
                x, y = cupy.zeros(256, "f"), cupy.zeros(256, "f")
            """,
        },
    )


MEAN_TARGET = 0.6  # for the geometric mean over these rows, each against its fastest rival
EVERYDAY_ROWS = [
    Row(
        "switch device and back",
        {
            CUDALY: "with other_device: pass",
            CORE: "other_device.set_current(); device.set_current()",
            TORCH: [
                "with guard: pass",
                "set_device(OTHER); set_device(0)",
                "set_device_index(OTHER); set_device_index(0)",
            ],
            CUPY: ["with other_device: pass", "other_device.use(); device.use()"],
            BINDINGS: "cuCtxSetCurrent(other_context); cuCtxSetCurrent(context)",
        },
        target=Target(0.7, CORE),
        setup={TORCH: "guard = torch.cuda.device(OTHER)"},
    ),
    Row(
        "enter and leave a stream",
        {
            CUDALY: "with stream: pass",
            TORCH: ["with stream: pass", "with neutral_stream: pass"],
            CUPY: "with stream: pass",
        },
        target=Target(0.5, TORCH),
    ),
    Row(
        "`current_device()`",
        {
            CUDALY: "current_device()",
            CORE: "Device()",
            TORCH: ["current_device()", "current_device_index()"],
            CUPY: "getDevice()",
            BINDINGS: "cuCtxGetDevice()",
        },
        target=Target(0.5, CORE),
    ),
    Row(
        "`current_stream()`",
        {
            CUDALY: "current_stream()",
            TORCH: ["current_stream()", "neutral_current_stream()"],
            CUPY: "get_current_stream()",
        },
        target=Target(0.1, TORCH),
    ),
    Row(
        "`device_of(array)`",
        {
            CUDALY: "with device_of(array): pass",
            TORCH: "with device_of(array): pass",
            CUPY: "with array.device: pass",
        },
        target=Target(0.8, TORCH),
        setup={
            CUDALY: "array = cudaly.empty(256, device=other_device)",
            TORCH: "array = torch.empty(256, device=other_device)",
            CUPY: "with other_device: array = cupy.empty(256, 'f')",
        },
    ),
    Row(
        "record an event",
        {
            CUDALY: "event.record(stream)",
            CORE: "stream.record(event)",
            TORCH: ["event.record(stream)", "neutral_event.record(neutral_stream)"],
            CUPY: "event.record(stream)",
            BINDINGS: "cuEventRecord(event, stream)",
        },
        target=Target(1.1, CORE),
    ),
    Row(
        "query an event",
        {
            CUDALY: "event.query()",
            CORE: "event.is_done",
            TORCH: ["event.query()", "neutral_event.query()"],
            CUPY: "event.done",
            BINDINGS: "cuEventQuery(event)",
        },
        target=Target(1.1, CORE),
    ),
    Row(
        "wait on an event",
        {
            CUDALY: "event.synchronize()",
            CORE: "event.sync()",
            TORCH: ["event.synchronize()", "neutral_event.synchronize()"],
            CUPY: "event.synchronize()",
            BINDINGS: "cuEventSynchronize(event)",
        },
        target=Target(1.1, CORE),
    ),
    Row(
        "wait on an idle stream",
        {
            CUDALY: "stream.synchronize()",
            CORE: "stream.sync()",
            TORCH: ["stream.synchronize()", "neutral_stream.synchronize()"],
            CUPY: "stream.synchronize()",
            BINDINGS: "cuStreamSynchronize(stream)",
        },
        target=Target(1.1, CORE),
    ),
    Row(
        "new event, recorded",
        {
            CUDALY: "stream.record_event()",
            CORE: "stream.record()",
            TORCH: ["stream.record_event()", "neutral_stream.record_event()"],
            CUPY: "stream.record(Event(False, True))",
            BINDINGS: "new = cuEventCreate(NO_TIMING)[1]; cuEventRecord(new, stream); cuEventDestroy(new)",
        },
        target=Target(0.6, CORE),
    ),
    Row(
        "`wait_stream`",
        {
            CUDALY: "other_stream.wait_stream(stream)",
            CORE: "other_stream.wait(stream)",
            TORCH: ["other_stream.wait_stream(stream)", "other_neutral_stream.wait_stream(neutral_stream)"],
            CUPY: "event.record(stream); other_stream.wait_event(event)",
            BINDINGS: "cuEventRecord(event, stream); cuStreamWaitEvent(other_stream, event, 0)",
        },
        target=Target(0.6, CORE),
    ),
    Row(
        "new stream",
        {  # torch has no such call: it hands out the same 32 streams in turn
            CUDALY: "Stream()",
            CORE: "device.create_stream()",
            CUPY: "Stream(False, True)",
            BINDINGS: "cuStreamDestroy(cuStreamCreate(NON_BLOCKING)[1])",
        },
        target=Target(0.8, CORE),
    ),
    Row(
        "allocate and free 1 KiB",
        {
            CUDALY: ["empty(256)", "empty((256,))", "empty((256,), stream=stream)"],
            CORE: ["device.allocate(1024, stream=stream)", "pool.allocate(1024, stream=stream)"],
            TORCH: "empty(256, device=device)",
            CUPY: ["empty(256, 'f')", "alloc(1024)"],
            BINDINGS: "cuMemFreeAsync(cuMemAllocAsync(1024, stream)[1], stream)",
        },
        target=Target(0.8, CORE),
        setup={
            CUDALY: "from cudaly import empty",
            CORE: "pool = device.memory_resource",
            TORCH: "from torch import empty",
            CUPY: "from cupy import empty; from cupy.cuda import alloc",
        },
    ),
    Row(
        "queue a device-to-device copy",
        {
            CUDALY: ["target.copy_from(source)", "target.copy_from(source, stream=stream)"],
            CORE: ["target.copy_from(source, stream=stream)", "source.copy_to(target, stream=stream)"],
            TORCH: "target.copy_(source)",
            CUPY: "target.copy_from_device_async(source, 1024, stream)",
            BINDINGS: "cuMemcpyAsync(target, source, 1024, stream)",
        },
        target=Target(1.0, CORE),
        setup={
            CUDALY: "source, target = cudaly.empty(256), cudaly.empty(256)",
            CORE: "source, target = (device.allocate(1024, stream=stream) for _ in range(2))",
            TORCH: "source, target = (torch.empty(256, device=device) for _ in range(2))",
            CUPY: "source, target = (cupy.cuda.alloc(1024) for _ in range(2))",
            BINDINGS: "source, target = (cuMemAlloc(1024)[1] for _ in range(2))",
        },
    ),
    Row(
        "`mT`",
        {CUDALY: "array.mT", TORCH: "array.mT", CUPY: ["array.mT", "array.swapaxes(-1, -2)"]},
        target=Target(0.6, TORCH),
        setup={
            CUDALY: "array = cudaly.empty((4, 8, 16))",
            TORCH: "array = torch.empty((4, 8, 16), device=device)",
            CUPY: "array = cupy.empty((4, 8, 16), 'f')",
        },
    ),
    launch_of_saxpy(
        "launch, configured beforehand",
        ours="configured(256, 2.0, x, y)",
        cores="launch(stream, config, saxpy, n, a, x, y)",
    ),
    Row(
        "import, then `device_count()`",
        {
            CUDALY: "import cudaly; cudaly.device_count()",
            CORE: [
                "from cuda.core import Device; len(Device.get_all_devices())",
                "from cuda.core.experimental import system; system.num_devices",  # before 0.5
            ],
            TORCH: "import torch; torch.cuda.device_count()",
            CUPY: "import cupy; cupy.cuda.runtime.getDeviceCount()",
            BINDINGS: "from cuda.bindings import driver; driver.cuInit(0); driver.cuDeviceGetCount()",
        },
        target=Target(0.4, CORE),
        fresh_process=True,
    ),
]

ROWS = [
    *EVERYDAY_ROWS,
    *LOOP_ROWS,
    Row(
        "make a stream wait on an event",
        {
            CUDALY: "other_stream.wait_event(event)",
            CORE: "other_stream.wait(event)",
            TORCH: [
                "event.wait(other_stream)",
                "neutral_event.wait(other_neutral_stream)",
                "other_neutral_stream.wait_event(neutral_event)",
            ],
            CUPY: "other_stream.wait_event(event)",
            BINDINGS: "cuStreamWaitEvent(other_stream, event, 0)",
        },
        target=Target(1.1, CORE),
    ),
    launch_of_saxpy(
        "launch with four arguments",
        ours="saxpy[1, 256](256, 2.0, x, y)",
        cores="launch(stream, LaunchConfig(1, block=256), saxpy, n, a, x, y)",
        cupys="saxpy((1,), (256,), (n, a, x, y))",
    ),
    Row(
        "launch with a struct and a strided view",
        {CUDALY: "configured(step, 2.0, x, y)", BASELINE: "configured(256, 2.0, x, y)"},
        target=Target(2.0, BASELINE),  # a plain launch
        setup={CUDALY: MOVE, BASELINE: SAXPY},
    ),
    Row(
        "`using` with one read and one write",
        {CUDALY: "with using(reads=[x], writes=[y], stream=stream): pass", BASELINE: "with stream: pass"},
        target=Target(3.0, BASELINE),  # a scope on a stream
        setup={CUDALY: "from cudaly import using; x, y = cudaly.zeros(256), cudaly.zeros(256)"},
    ),
    Row(
        "`using` on the default stream",
        {CUDALY: "with using(reads=[x], writes=[y]): pass", BASELINE: "with stream: pass"},
        target=Target(3.0, BASELINE),
        setup={CUDALY: "from cudaly import using; x, y = cudaly.zeros(256), cudaly.zeros(256)"},
    ),
    Row(
        "`ArrayGuard.check` on four arrays",
        {CUDALY: "check(a, b, c, d)", TORCH: "check(a, b, c, d)"},
        target=Target(1.0, TORCH),
        setup={
            CUDALY: """
                from cudaly.guards import ArrayGuard

                a, b, c, d = arrays = [cudaly.empty((4, 8, 16)) for _ in range(4)]
                check = ArrayGuard(*arrays).check
                assert check(*arrays)
            """,
            TORCH: """
                from torch._C._dynamo.guards import TensorGuards

                a, b, c, d = arrays = [torch.empty((4, 8, 16), device=device) for _ in range(4)]
                check = TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
                assert check(*arrays)
            """,
        },
    ),
    Row(
        "`graphed` call of 20 kernels",
        {CUDALY: "graphed_step(x, y)", BASELINE: "step(x, y)"},
        target=Target(0.25, BASELINE),  # the same function, undecorated
        setup={CUDALY: TWENTY_KERNELS_GRAPHED, BASELINE: TWENTY_KERNELS},
    ),
    Row(
        "`mT.contiguous()` of 256 MiB",
        {
            CUDALY: "array.mT.contiguous(); device.synchronize()",
            BASELINE: "target.copy_from(array); device.synchronize()",
            TORCH: "array.mT.contiguous(); torch.cuda.synchronize()",
            CUPY: "cupy.ascontiguousarray(array.T); device.synchronize()",
        },
        target=Target(1.25, BASELINE),  # 0.8 of a plain copy's bandwidth
        setup={
            CUDALY: "array = cudaly.zeros((8192, 8192))",
            BASELINE: "array, target = cudaly.zeros((8192, 8192)), cudaly.zeros((8192, 8192))",
            TORCH: "array = torch.zeros((8192, 8192), device=device)",
            CUPY: "array = cupy.zeros((8192, 8192), 'f')",
        },
        needs_gpu=True,
    ),
    structural_test("supports_get_device", "SupportsGetDevice", "def get_device(self): return 0"),
    structural_test("supports_get_device", "SupportsGetDevice", "pass", suffix=", false"),
    structural_test("supports_cuda_stream", "SupportsCudaStream", "def __cuda_stream__(self): return 0, 1"),
    structural_test("supports_dlpack", "SupportsDLPack", "__dlpack__ = __dlpack_device__ = lambda self: None"),
    structural_test(
        "supports_cuda_array_interface",
        "SupportsCudaArrayInterface",
        "__cuda_array_interface__ = property(lambda self: {})",
    ),
    among_many_arrays("allocate and free", "empty(256, stream=stream)"),
    among_many_arrays(
        "copy there and back on two streams",
        "target.copy_from(source, stream=stream); source.copy_from(target, stream=other_stream)",
    ),
]
