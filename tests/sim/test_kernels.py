"""What the simulator makes of kernels, beyond the driver's rules."""

import ctypes
import warnings

import numpy as np
import pytest
from cuda.bindings import driver as cu
from sim.kernel_support import PTX, fatbin, kernel_of, launch, loaded, words
from sim.memory_support import allocate, filled, uploaded
from sim.support import new_stream, ok, own_context, recorded, run_fresh, status

import cudaly
from cudaly._driver.kernels import library_load

pytestmark = pytest.mark.usefixtures("cudaly_machine")


@pytest.fixture
def machine(cudaly_machine):
    return cudaly_machine


@pytest.fixture
def library(context):
    with loaded() as handle:
        yield handle


@pytest.fixture
def store(library):
    return kernel_of(library, "store")


def load_status(image):
    return status(cu.cuLibraryLoadData(image, [], [], 0, [], [], 0))


def test_loaded_code_is_counted_but_its_variables_are_not(machine, context):
    before = machine.live()
    with loaded() as library, own_context():
        variable, _ = ok(cu.cuLibraryGetGlobal(library, b"counter"))
        ok(cu.cuModuleLoadData(PTX))
        assert machine.live() == before._replace(modules=before.modules + 2)
        assert status(cu.cuMemFree(variable)) == "INVALID_VALUE"
    assert machine.live() == before


def test_a_fatbin_runs_by_its_ptx(context, capsys):
    cubin = (2, 90, b"\x7fELF" + bytes(60), 0, 0)
    too_new, scrambled = (1, 100, PTX, 0, 0), (1, 90, bytes(64), 0x8000, 64)
    assert load_status(cubin[2]) == load_status(fatbin(cubin, too_new, scrambled)) == "NO_BINARY_FOR_GPU"
    assert "is not for sm_90" in capsys.readouterr().err
    with loaded(fatbin(cubin, (1, 50, PTX, 0, 0), too_new)) as library:
        assert launch(kernel_of(library, "count")) == "SUCCESS"


def test_a_damaged_fatbin_is_refused(context):
    image = fatbin((1, 50, PTX, 0, 0))
    assert load_status(image[:20] + bytes(4) + image[24:]) == "INVALID_IMAGE"  # an entry that takes no room
    assert load_status(image[:24] + b"\xff" * 8 + image[32:]) == "INVALID_IMAGE"


def test_ptx_may_be_newer_than_the_driver_but_not_than_the_device(context):
    with loaded(PTX.replace(b".version 7.0", b".version 9.5")) as library:
        assert launch(kernel_of(library, "count")) == "SUCCESS"
    assert load_status(PTX.replace(b"sm_50", b"sm_100")) == "INVALID_PTX"


def test_the_reason_for_refusing_ptx_reaches_the_user(context, capsys):
    image = PTX.replace(b"add.u32 %r5", b"frobnicate.u32 %r5")
    line = image[: image.index(b"frobnicate")].count(b"\n") + 1
    with pytest.raises(cudaly.CudaError, match=rf"(?s)INVALID_PTX.*line {line}: .*frobnicate"):
        library_load("a test", image)
    assert capsys.readouterr().err == ""
    assert load_status(image) == "INVALID_PTX"
    assert "frobnicate" in capsys.readouterr().err


def test_a_kernel_runs_late_and_reaches_pinned_memory(store):
    stream, host = new_stream(), int(ok(cu.cuMemAllocHost(4)))
    value = ctypes.c_uint.from_address(host)
    value.value = 0
    launch(store, 3, host, stream=stream)
    assert value.value == 0
    ok(cu.cuStreamSynchronize(stream))
    assert value.value == 3


def test_a_kernel_reaches_registered_memory(store):
    host = np.zeros(4, np.uint32)
    ok(cu.cuMemHostRegister(host.ctypes.data, host.nbytes, 2))
    launch(store, 1, ok(cu.cuMemHostGetDevicePointer(host.ctypes.data, 0)), block=3)
    ok(cu.cuCtxSynchronize())
    assert host.tolist() == [1, 2, 3, 0]


def test_the_timeline_has_the_kernel_s_name_and_bytes(machine, store):
    stream = new_stream()
    launch(store, 0, allocate(4000), grid=10, block=100, stream=stream)
    (span,) = [span for span in machine.timeline() if span.stream == stream]
    assert (span.name, span.nbytes) == ("store", 4000)
    assert span.end - span.start == pytest.approx(3e-6 + 4000 / 1e12)


def test_a_queued_kernel_keeps_what_is_freed_or_unloaded_after_it(context, pool):
    stream, result = new_stream(), filled(4, 0)
    target = pool.allocate(4, stream)
    table = uploaded(np.array([target], np.uint64))
    library = ok(cu.cuLibraryLoadData(PTX, [], [], 0, [], [], 0))
    launch(kernel_of(library, "follow"), 6, table, stream=stream)
    launch(kernel_of(library, "count"), stream=stream)
    ok(cu.cuMemcpyDtoDAsync(result, target, 4, stream))
    pool.free(target, stream)
    successor = pool.allocate(4, stream)
    ok(cu.cuLibraryUnload(library))
    assert (successor, words(result, 1)) == (target, [6])


@pytest.mark.cudaly_expect("race")
def test_kernels_race_only_on_the_bytes_that_they_touch(machine, store):
    first, second, target = new_stream(), new_stream(), allocate(16)
    before = machine.problems()
    launch(store, 0, target, block=2, stream=first)
    launch(store, 0, target + 8, block=2, stream=second)
    ok(cu.cuStreamWaitEvent(second, recorded(first), 0))
    launch(store, 0, target, block=2, stream=second)
    assert machine.problems() == before
    launch(store, 0, target + 12, stream=first)
    (problem,) = machine.problems()[len(before) :]
    assert str(problem).count("cuLaunchKernel of store on stream") == 2
    assert "offset 12" in problem.summary


@pytest.mark.cudaly_expect("uninitialized")
def test_what_a_kernel_leaves_unwritten_is_uninitialized(machine, store):
    target = allocate(16)
    launch(store, 0, target, block=3)
    words(target, 4)
    assert "[12, 16)" in machine.problems()[-1].summary


@pytest.mark.cudaly_expect("use-after-free")
def test_a_free_must_follow_the_kernel(store, pool):
    first, second = new_stream(), new_stream()
    target = pool.allocate(4, first)
    ok(cu.cuStreamSynchronize(first))
    launch(store, 0, target, stream=second)
    pool.free(target, first)


@pytest.mark.cudaly_expect("use-after-free")
def test_a_kernel_that_is_given_freed_memory_faults(store):
    ok(cu.cuKernelGetFunction(store))  # or its variables would move into the freed block
    target = allocate(4)
    ok(cu.cuMemFree(target))
    launch(store, 0, target)
    assert status(cu.cuCtxSynchronize()) == "ILLEGAL_ADDRESS"


@pytest.mark.cudaly_expect("out-of-bounds")
@pytest.mark.parametrize("pooled", [False, True])
def test_an_overrun_names_the_thread_and_sticks_though_a_neighbour_follows(machine, library, pooled, capsys):
    with own_context():
        made = [int(ok(cu.cuMemAllocAsync(512, 0))) if pooled else allocate(512) for _ in range(4)]
        launch(kernel_of(library, "store"), 0, min(made), block=129)
        assert status(cu.cuCtxSynchronize()) == status(cu.cuMemAlloc(4)) == "ILLEGAL_ADDRESS"
        for pointer in made:
            cu.cuMemFree(pointer)
    for text in machine.problems()[-1].summary, capsys.readouterr().err:
        assert "store" in text
        assert "128" in text
    allocation, access = machine.problems()[-1].operations
    assert allocation.addresses == range(min(made), access.addresses.start)


@pytest.mark.cudaly_expect("out-of-bounds")
@pytest.mark.cudaly_devices(2)
def test_a_peer_s_memory_takes_access(machine, context, store):
    target = filled(4, 0)
    with own_context(1):
        ok(cu.cuCtxEnablePeerAccess(context, 0))
        launch(store, 4, target)
        assert words(target, 1) == [4]
        ok(cu.cuCtxDisablePeerAccess(context))
        launch(store, 5, target)
        ok(cu.cuCtxEnablePeerAccess(context, 0))  # too late
        assert status(cu.cuCtxSynchronize()) == "ILLEGAL_ADDRESS"
    assert words(target, 1) == [4]
    assert "peer access" in machine.problems()[-1].cure


@pytest.mark.cudaly_expect("kernel-fault")
def test_a_trap_sticks_and_later_kernels_do_not_run(machine, library, store):
    host = int(ok(cu.cuMemAllocHost(4)))
    ctypes.c_uint.from_address(host).value = 0
    with own_context():
        launch(kernel_of(library, "_ZN5outer5faultIfEEvv"))
        launch(store, 1, host)
        assert status(cu.cuCtxSynchronize()) == launch(store, 1, host) != "SUCCESS"
    assert ctypes.c_uint.from_address(host).value == 0
    assert "cuLaunchKernel of outer::fault on" in str(machine.problems()[-1])


@pytest.mark.cudaly_expect("kernel-fault")
def test_the_step_limit_ends_an_endless_kernel(machine, library, monkeypatch):
    monkeypatch.setattr(machine, "step_limit", 1234)
    launch(kernel_of(library, "spin"))
    assert status(cu.cuCtxSynchronize()) == "LAUNCH_TIMEOUT"
    assert "step_limit" in str(machine.problems()[-1])
    with pytest.raises(ValueError, match="step_limit must be an integer of at least 1"):
        machine.step_limit = 0


def test_ctrl_c_ends_an_endless_kernel_on_any_thread():
    lines = run_fresh("""
        import io, os, signal, sys, threading
        from cudaly import sim
        machine = sim.start(step_limit=10**15)
        from sim.support import *
        from sim.kernel_support import *

        ok(cu.cuInit(0))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stderr = io.StringIO()
        for elsewhere in False, True:
            with own_context(), loaded() as library:
                stream = new_stream()
                launch(kernel_of(library, "spin"), stream=stream)
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                try:
                    if elsewhere:
                        threading.Thread(target=cu.cuStreamSynchronize, args=(stream,)).start()
                        while True:
                            cu.cuCtxGetCurrent()
                    cu.cuStreamSynchronize(stream)
                    time.sleep(PATIENCE)
                except KeyboardInterrupt:
                    print(status(cu.cuStreamQuery(stream)))
        print(sys.stderr.getvalue().count("Ctrl-C ended the kernel spin"), machine.step_limit == 10**15)
        sys.stderr = sys.__stderr__
    """)
    assert lines == ["LAUNCH_TIMEOUT", "LAUNCH_TIMEOUT", "2 True"]


def compiled(source):
    core = pytest.importorskip("cuda.core")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA driver version is older")  # than NVRTC, which does not matter here
        return core.Program(source, "c++", core.ProgramOptions(arch="compute_90")).compile("ptx")


@pytest.mark.cudaly_expect("kernel-fault")
def test_printf_reaches_stdout_and_an_assert_sticks(machine, context, capsys):
    source = 'extern "C" __global__ void say(int n) { printf("n=%d\\n", n); assert(n < 5); }'
    with loaded(compiled(source).code + b"\0") as library:
        launch(kernel_of(library, "say"), 4)
        ok(cu.cuCtxSynchronize())
        assert capsys.readouterr().out == "n=4\n"
        launch(kernel_of(library, "say"), 5)
        assert status(cu.cuCtxSynchronize()) == "ASSERT"
    assert "n < 5" in "".join(capsys.readouterr())


def test_cuda_core_launches_a_kernel():
    core = pytest.importorskip("cuda.core")
    device = core.Device(0)
    device.set_current()
    stream = device.create_stream()
    code = compiled('extern "C" __global__ void square(int* x, int n) { x[threadIdx.x] = n * threadIdx.x; }')
    buffer = core.LegacyPinnedMemoryResource().allocate(16)
    core.launch(stream, core.LaunchConfig(grid=1, block=4), code.get_kernel("square"), buffer, np.int32(3))
    stream.sync()
    assert list((ctypes.c_int * 4).from_address(int(buffer.handle))) == [0, 3, 6, 9]
    buffer.close()
    stream.close()
    ok(cu.cuCtxSetCurrent(0))
