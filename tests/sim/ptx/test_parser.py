"""What the parser finds in a module, and what it says of a damaged one."""

import random
import re
import struct

import numpy as np
import pytest
from sim.ptx.bare_host import BareHost, compiled

from cudaly.sim._ptx import Fault, PtxError, parse

HEADER = ".version 8.0\n.target sm_75\n.address_size 64\n"
SOURCE = r"""
struct S { char c; double d; };
#pragma pack(1)
struct Packed { char c; int* p; };
__device__ int table[4] = {1, -2};
__device__ int* second = &table[1];
__device__ Packed packed = {7, &table[2]};
__constant__ float scale = 1.5f;
extern __shared__ int dynamic[];
__device__ __noinline__ int twice(int n) { __shared__ int s[3]; s[n & 1] = n; return n > 2 ? twice(n - 1) : s[1]; }
extern "C" __global__ void __launch_bounds__(128) k(int4* out, char c, S s) {
    __shared__ double sums[8];
    int t = threadIdx.x, own[5];
    for (int j = 0; j < t % 5; j++) own[j] = atomicAdd(second, j);
    sums[t] = __shfl_xor_sync(255, t * scale, 1);
    __syncthreads();
    if (t == 3) printf("%d %s\n", c, "x");
    out[t] = make_int4(twice(t), own[t % 3], sums[7 - t] + s.d, dynamic[t] + __syncthreads_count(t));
}
extern "C" __global__ void quiet() {}
"""


@pytest.fixture(scope="module")
def text():
    return compiled(SOURCE, "-arch=compute_75", "-lineinfo")


def test_kernels(text):
    module = parse(text)
    kernel, quiet = module.kernels["k"], module.kernels["quiet"]
    assert module.target == 75
    assert [(each.offset, each.size) for each in kernel.parameters] == [(0, 8), (8, 1), (16, 16)]
    assert (kernel.parameter_size, kernel.max_threads, kernel.required_block) == (32, 128, None)
    assert 76 <= kernel.shared_size <= 80
    assert (quiet.parameters, quiet.shared_size, quiet.max_threads) == ((), 0, None)


def test_variables(text):
    variables = parse(text).variables
    images = {name: each.image({"table": 4096}.get).ljust(each.size, b"\0") for name, each in variables.items()}
    assert images["table"] == struct.pack("4i", 1, -2, 0, 0)
    assert images["second"] == struct.pack("Q", 4100)
    assert images["packed"] == struct.pack("=bQ", 7, 4104)
    assert (images["scale"], variables["scale"].space) == (struct.pack("f", 1.5), "const")


def test_comments_line_ends_and_the_final_nul():
    module = parse((HEADER + "/* é\n { */ .entry k() .reqntid 4, 2 { // }\n ret; }\0").replace("\n", "\r\n"))
    assert (module.version, module.kernels["k"].required_block) == ((8, 0), (4, 2, 1))


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        ("", "line 1: the text ends too early"),
        ("\x7fELF", "line 1: expected '.version'"),
        (HEADER + ".entry k() {\nret;", "line 5: the text ends too early"),
        (HEADER + ".entry k() { .reg .b33 x; }", "line 4: expected a type, found '.b33'"),
        (HEADER + ".entry k() { .local .b8 x[99999999]; }", "too large"),
        (HEADER + ".global .b8 x[1] = {1, 2};", "more initial values than elements"),
        (HEADER + ".entry k() {} .entry k() {}", "k is defined twice"),
        (HEADER + ".entry k() " + "{" * 5000, "nested too deeply"),
        (HEADER + ".entry k() { bra nowhere; }", "nowhere is not declared"),
        (HEADER + ".entry k() { .reg .b32 %r<2>; mov.b32 %r2, 0; }", "%r2 is not declared"),
        (HEADER + ".entry k() { .reg .b32 x; mov.b64 x, 0; }", "x has the wrong type"),
        (HEADER + ".entry k() { .reg .b32 x; add.s32 x, x; }", "expected 3 operands, found 2"),
    ],
    ids=lambda value: value[-30:],
)
def test_damage_is_named(damaged, message):
    with pytest.raises(PtxError, match=re.escape(message)):
        parse(damaged).kernels["k"].prepare()


def test_a_kernel_that_is_cut_off_is_refused(text):
    start = text.index(".entry k")
    for end in range(start + 1, text.index("\n}", start), 97):
        with pytest.raises(PtxError):
            parse(text[:end])


def mutated(text, seed):
    generator = random.Random(seed)
    pieces = re.findall(r"\s+|[\w$%]+|.", re.sub(r"//.*", "", text))
    solid = [index for index, piece in enumerate(pieces) if not piece.isspace()]
    index = generator.choice(solid)
    alike = [pieces[other] for other in solid if pieces[other][0] == pieces[index][0]]
    odd = ["", "0", "-1", "9" * 30, "4294967296", chr(generator.randrange(256)), pieces[generator.choice(solid)]]
    pieces[index] = generator.choice(alike if generator.random() < 0.5 else odd)
    return "".join(pieces)


def outcome(text):
    try:
        if "k" not in parse(text).kernels:
            return "renamed"
        BareHost(step_limit=3000).run(text, 2, 8, np.zeros(32, np.int32), shared=32)
    except (PtxError, Fault) as error:
        return type(error).__name__
    return "ran"


def test_mutations_end_in_a_clear_error_or_run(text):
    assert outcome(text) == "ran"
    assert {outcome(mutated(text, seed)) for seed in range(250)} >= {"PtxError", "Fault", "ran"}
