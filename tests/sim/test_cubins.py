"""A cubin runs by the PTX in its line information."""

import pytest
from cuda.bindings import driver as cu
from sim.kernel_support import fatbin, kernel_of, launch, loaded, words
from sim.memory_support import filled
from sim.support import status

core = pytest.importorskip("cuda.core")
pathfinder = pytest.importorskip("cuda.pathfinder")
pytestmark = pytest.mark.usefixtures("context")

SOURCE = 'extern "C" __global__ void k(unsigned* out) { *out = 7; }'
SHARED = """
template <int n> __device__ __noinline__ unsigned next() { static unsigned calls; return n + ++calls; }
static __device__ unsigned own[2] = {OWN, OWN};
static __device__ __noinline__ unsigned take() { return own[1]++; }
"""
CALLER = """
extern __device__ unsigned total;
__device__ void other(unsigned*);
extern "C" __global__ void k(unsigned* out) { out[0] = take(); out[1] = next<100>(); other(out); out[4] = total; }
"""
CALLEE = """
__device__ unsigned total = 40;
__device__ void other(unsigned* out) { out[2] = take(); out[3] = next<100>(); total += 2; }
"""


def cubin(source, arch="sm_90", **options):
    return core.Program(source, "c++", core.ProgramOptions(arch=arch, **options)).compile("cubin")


def result_of(image, count=1):
    out = filled(4 * count, 0)
    with loaded(image) as library:
        assert launch(kernel_of(library, "k"), out) == "SUCCESS"
        return words(out, count)


def load_status(image):
    return status(cu.cuModuleLoadData(image))


@pytest.mark.parametrize("option", ["lineinfo", "debug"])
def test_a_cubin_with_line_information_runs_alone_and_in_a_fatbin(option):
    image = bytes(cubin(SOURCE, **{option: True}).code)
    assert result_of(image) == result_of(fatbin((2, 90, image, 0, 0))) == [7]


@pytest.mark.parametrize(
    ("options", "reason"), [({}, "with -lineinfo"), ({"lineinfo": True, "arch": "sm_80"}, "is not for sm_90")]
)
def test_any_other_cubin_is_refused_with_the_reason(options, reason, capsys):
    assert load_status(bytes(cubin(SOURCE, **options).code)) == "NO_BINARY_FOR_GPU"
    assert reason in capsys.readouterr().err


def test_a_damaged_cubin_is_refused():
    image = bytes(cubin(SOURCE, lineinfo=True).code)
    assert load_status(image[:40] + b"\xff" * 8 + image[48:]) == "INVALID_IMAGE"  # where its sections are
    assert load_status(fatbin((2, 90, image[:-600], 0, 0))) == "NO_BINARY_FOR_GPU"


@pytest.mark.parametrize("order", [1, -1])
def test_linked_parts_share_what_is_visible_and_keep_what_is_static(order):
    try:
        pathfinder.load_nvidia_dynamic_lib("nvJitLink")
    except pathfinder.DynamicLibNotFoundError:
        pytest.skip("needs nvJitLink")
    sources = SHARED.replace("OWN", "10") + CALLER, SHARED.replace("OWN", "20") + CALLEE
    parts = [cubin(source, lineinfo=True, relocatable_device_code=True) for source in sources]
    linked = core.Linker(*parts[::order], options=core.LinkerOptions(arch="sm_90", lineinfo=True)).link("cubin")
    assert result_of(bytes(linked.code), 5) == [10, 101, 20, 102, 42]


@pytest.mark.cudaly_expect("out-of-bounds")
@pytest.mark.parametrize("option", ["lineinfo", "debug"])
@pytest.mark.parametrize(("name", "line"), [("first", 3), ("second", 7), ("third", 1)])
def test_a_fault_names_its_source_line(option, name, line, capsys):
    source = """__device__ void put(int* at) { *at = 4; }
    extern "C" __global__ void first(int* good, int* bad) {
        *bad = 1;
        *good = 2; }
    extern "C" __global__ void second(int* good, int* bad) {
        *good = 2;
        *bad = 3; }
    extern "C" __global__ void third(int* good, int* bad) { *good = 2; put(bad); }"""
    with loaded(bytes(cubin(source, name="faulty.cu", **{option: True}).code)) as library:
        launch(kernel_of(library, name), filled(4, 0), 8)
    assert f"faulty.cu:{line})" in capsys.readouterr().err
