"""Kernels that the simulator cannot run, and PTX that no driver could."""

import numpy as np
import pytest
from cuda.bindings import driver as cu
from sim.graph_support import begin, executable_of, replay
from sim.kernel_support import PTX, kernel_of, launch, loaded, words
from sim.memory_support import describe, filled
from sim.support import new_stream, ok, status

import cudaly
from cudaly.kernels import Out, kernel

pytestmark = pytest.mark.usefixtures("cudaly_machine")

# Each is valid PTX with a kernel `odd`, by what its refusal must name.
LACKING = {
    "`brkpt`": ".entry odd() { brkpt; }",
    "%clusterid.x": ".entry odd() { .reg .b32 r; mov.u32 r, %clusterid.x; }",
    "r.b0": ".entry odd() { .reg .b32 r; vadd4.u32.u32.u32 r.b0, r, r, r; }",
    "(1<<2)": ".entry odd() { .reg .b32 r; mov.u32 r, (1 << 2); }",
    "nested lists": ".entry odd() { .global .u32 a[2][2] = {{1, 2}, {3, 4}}; { ret; } }",
    "expressions": ".global .u32 a[1] = {1 + 2}; .entry odd() { st.global.u32 [a], 1; }",
    ".texref": ".entry odd(.param .texref t) { ret; }",
    ".surfref": ".global .surfref s; .entry odd() { .reg .b64 r; mov.u64 r, s; }",
    ".alias": ".func f() { ret; } .func g(); .alias g, f; .entry odd() { call g; }",
    "function cudaFree": ".extern .func cudaFree(.param .b64 p); .entry odd() { .param .b64 p; call cudaFree, (p); }",
    "`pmevent` in f": """.func f() { pmevent 1; }
        .entry odd() { .reg .b64 r; mov.u64 r, f; type: .callprototype _ (); call r, type; }""",
    "clusters of blocks (.reqnctapercluster)": ".entry odd() .reqnctapercluster 2 { ret; }",
    "clusters of blocks (.explicitcluster)": ".entry odd() .explicitcluster { ret; }",
}
INVALID = {
    "absent is not declared": ".entry odd() { mov.u32 absent, 1; }",
    "expected 3 operands": ".entry odd() { .reg .b32 r; add.u32 r, r; }",
    "does not define the function f": ".extern .func f(); .entry odd() { call f; }",
    "syntax error": ".entry odd() { .reg .b32 r; add.u32 r, r, r ret; }",
    "frobnicate": ".entry odd() { pmevent 1; frobnicate; }",
}


def beside_others(text):
    header = PTX.replace(b"7.0", b"8.0").replace(b"sm_50", b"sm_90")
    return header.replace(b"// target[i]", text.encode() + b"\n//")


@pytest.mark.parametrize("cause", LACKING)
def test_only_the_kernel_that_cannot_run_is_refused(context, cause, capsys):
    image, target = beside_others(LACKING[cause]), filled(8, 0)
    module = ok(cu.cuModuleLoadData(image))
    with loaded(image) as library:
        assert capsys.readouterr().err == ""
        (listed,) = ok(cu.cuModuleEnumerateFunctions(1, module))
        for ask in (
            lambda: status(cu.cuLibraryGetKernel(library, b"odd")),
            lambda: status(cu.cuModuleGetFunction(module, b"odd")),
            lambda: launch(listed),
        ):
            assert ask() == "NOT_SUPPORTED"
            assert cause in capsys.readouterr().err
        launch(kernel_of(library, "store"), 1, target)
        launch(ok(cu.cuModuleGetFunction(module, b"store")), 2, target + 4)
        assert words(target, 2) == [1, 2]


@pytest.mark.parametrize("cause", INVALID)
def test_invalid_ptx_spoils_its_module_and_the_error_has_the_log(context, cause):
    image = beside_others(INVALID[cause])
    assert status(cu.cuModuleLoadData(image)) == "INVALID_PTX"

    @kernel(image)
    def count() -> None: ...

    with pytest.raises(cudaly.CompileError, match=rf"INVALID_PTX.*\nThe driver's log: .*{cause}"):
        count.configure(1, 1)()


def test_a_launch_in_clusters_is_refused_and_spoils_no_capture(context, capsys):
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = 2, 1, 1
    sizes = {"gridDimX": 2, "gridDimY": 1, "gridDimZ": 1, "blockDimX": 1, "blockDimY": 1, "blockDimZ": 1}
    stream = new_stream()
    config = describe(cu.CUlaunchConfig, attrs=[attribute], numAttrs=1, hStream=stream, **sizes)
    with loaded() as library:
        begin(stream)
        assert status(cu.cuLaunchKernelEx(config, kernel_of(library, "count"), 0, 0)) == "NOT_SUPPORTED"
        assert "clusters" in capsys.readouterr().err
        assert launch(kernel_of(library, "count"), stream=stream) == "SUCCESS"
        with executable_of(stream) as executable:
            replay(executable, stream)
        assert words(ok(cu.cuLibraryGetGlobal(library, b"counter"))[0], 1) == [41]


def test_cudaly_names_the_cause_and_runs_the_other_kernels_of_a_source():
    source = """
    __global__ void __cluster_dims__(2, 1, 1) clustered(int* out) { *out = 1; }
    __global__ void sampling(int* out) { *out = tex1Dfetch<int>(1, 0); }
    __global__ void plain(int* out) { *out = 3; }"""

    @kernel(source)
    def clustered(out: Out[np.int32]) -> None: ...

    @kernel(source)
    def sampling(out: Out[np.int32]) -> None: ...

    @kernel(source)
    def plain(out: Out[np.int32]) -> None: ...

    out = cudaly.zeros(1, np.int32)
    for refused, cause in (clustered, "clusters"), (sampling, "tex"):
        with pytest.raises(cudaly.CompileError, match=rf"(?s)NOT_SUPPORTED.*{cause}"):
            refused.configure(2, 1)(out)
    plain.configure(1, 1)(out)
    assert out.to_numpy().tolist() == [3]
