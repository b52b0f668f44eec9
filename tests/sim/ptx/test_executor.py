"""The executor against the PTX that NVRTC emits."""

import numpy as np
import pytest
from sim.ptx.bare_host import HEADER, BareHost, build, handwritten, run_handwritten

from cudaly.sim._base.status import Status
from cudaly.sim._ptx import Fault, PtxError, parse

OPTIONS = ["-arch=compute_75", "-arch=compute_90 -lineinfo", "-arch=compute_75 -G"]


@pytest.fixture(params=OPTIONS)
def run(request):
    def run(parameters, body, grid, block, *arguments, before="", shared=0):
        return BareHost().run(build(parameters, body, before, request.param), grid, block, *arguments, shared=shared)

    return run


def ints(*shape):
    return np.zeros(shape, np.int32)


def test_saxpy_over_several_batches_reports_what_it_touched(run):
    n = 100_001
    x, y = np.arange(n + 9, dtype=np.float32), np.ones(n + 9, np.float32)
    body = "if (i < n) y[i] += a * x[i];"
    host = run(
        "int n, float a, const float* __restrict__ x, float* y", body, 400, 256, np.int32(n), np.float32(2), x, y
    )
    np.testing.assert_array_equal(y, np.append(2 * x[:n] + 1, [1] * 9))
    assert host.ranges == {(0, False): [(0, 4 * n)], (1, False): [(0, 4 * n)], (1, True): [(0, 4 * n)]}


@pytest.mark.parametrize("stride", [2, 5000])
def test_ranges_keep_their_gaps_and_merge_across_sizes(stride):
    text = build("int* p, int s", "p[i * s] = 1; if (i == 0) ((char*)p)[4] = 1;")
    host = BareHost().run(text, 1, 3, ints(3 * stride), np.int32(stride))
    assert host.ranges == {(0, True): [(0, 5), (4 * stride, 4 * stride + 4), (8 * stride, 8 * stride + 4)]}


def test_indices_in_three_dimensions(run):
    out = ints(2, 3, 2, 2, 3, 5)
    body = """int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int n = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t; out[b * 30 + n] = b * 30 + n;"""
    run("int* out", body, (2, 3, 2), (5, 3, 2), out)
    assert out.ravel().tolist() == list(range(360))


def test_divergent_loops_and_switches(run):
    def expected(n):
        total = 0
        while n != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            if n % 7 == 0:
                continue
            if total > 400:
                break
            total = [total + 1, total + n % 13, total ^ 5, total + 9, total * 2 % 301][n % 5]
        return total

    out = ints(210)
    body = """int n = i + 1, s = 0;
        while (n != 1) { n = n % 2 ? 3 * n + 1 : n / 2; if (n % 7 == 0) continue; if (s > 400) break;
            switch (n % 5) { case 0: s++; break; case 1: s += n % 13; break; case 2: s ^= 5; break;
                             case 3: s += 9; break; default: s = s * 2 % 301; } }
        out[i] = s;"""
    run("int* out", body, 3, 70, out)
    assert out.tolist() == [expected(n + 1) for n in range(210)]


def test_lanes_meet_again_whatever_the_order_of_the_text():
    body = """and.b32 %r0, %t, 3; bra loop;
        join: activemask.b32 %v; bra done;
        odd: add.u32 %r1, %r1, 1; bra loop;
        loop: setp.eq.u32 %p, %r0, 0; @%p bra join; sub.u32 %r0, %r0, 1;
        setp.lt.u32 %q, %t, 9; @%q bra odd; bra loop;"""
    assert run_handwritten(body) == [0xFFFFFFFF] * 32


def test_branch_tables_guards_and_nested_scopes():
    body = """rem.u32 %r0, %t, 3; table: .branchtargets a, b, done; brx.idx %r0, table;
        a: { .reg .b32 %t; mov.u32 %t, 7; mov.u32 %v, %t; } add.u32 %v, %v, %t; bra done;
        b: setp.lt.u32 %p|%q, %t, 2; @%p mov.u32 %v, 100; @!%p mov.u32 %v, 200; @%q add.u32 %v, %v, 1;"""
    assert run_handwritten(body, 6) == [7, 100, 0, 10, 201, 0]


def test_functions_with_structs_recursion_and_pointers(run):
    before = """struct S { char c; double d; int n; };
        __device__ __noinline__ S grow(S s, int n) { if (n == 0) return s; s.d *= 2; s.n += n; return grow(s, n - 1); }
        __device__ __noinline__ int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
        __device__ __noinline__ int negate(int n) { return -n; }
        __device__ int (*table[2])(int) = {fib, negate};"""
    body = "S s = {3, 1.0, 0}; if (i % 3) s = grow(s, i % 5); out[i] = s.c + s.d + s.n + table[i % 2](i % 9);"
    out = ints(40)
    run("int* out", body, 2, 20, out, before=before)
    fib, depth = [0, 1, 1, 2, 3, 5, 8, 13, 21], [i % 5 if i % 3 else 0 for i in range(40)]
    assert out.tolist() == [
        3 + 2**n + n * (n + 1) // 2 + (-(i % 9) if i % 2 else fib[i % 9]) for i, n in enumerate(depth)
    ]


def test_every_space_through_generic_addresses(run):
    before = """__device__ int table[3] = {10, 20, 30}; __device__ int* second = &table[1];
        __constant__ int fixed[2] = {-5, -6}; extern __shared__ int dynamic[];
        __device__ __noinline__ int peek(const int* p) { return *p; }"""
    body = """__shared__ int fixed_size[12]; int own[4]; for (int j = 0; j < 4; j++) own[j] = i * j;
        fixed_size[t] = 100 + i; dynamic[t] = 200 + i; __syncthreads();
        const int* choices[6] = {second, fixed + t / 6, fixed_size + 11 - t, dynamic + 11 - t, own + t % 4, in + i};
        out[i] = peek(choices[t % 6]);"""
    out = ints(24)
    run("int* out, int* in", body, 2, 12, out, -np.arange(24, dtype=np.int32), before=before, shared=48)
    mirror = [i + 11 - 2 * (i % 12) for i in range(24)]
    rows = [[20, -5 - i % 12 // 6, 100 + mirror[i], 200 + mirror[i], i * (i % 4), -i] for i in range(24)]
    assert out.tolist() == [row[i % 6] for i, row in enumerate(rows)]


def test_a_struct_argument_is_indexed_by_thread(run):
    out, argument = ints(4), np.array([([5, -6, 7, -8],)], [("v", "i2", 4)])[0]
    run("int* out, S s", "out[i] = s.v[3 - i];", 1, 4, out, argument, before="struct S { short v[4]; };")
    assert out.tolist() == [-8, 7, -6, 5]


def test_vectors_and_halves(run):
    x, h = np.arange(64, dtype=np.float32), np.arange(32, dtype=np.float16)
    body = """float4 v = __ldg(x + i); x[i] = make_float4(v.w, v.z, v.y, 1.5f);
        h[i] = __hadd2(__lowhigh2highlow(h[i]), __floats2half2_rn(1, 2));"""
    run("float4* x, __half2* h", body, 1, 16, x, h, before="#include <cuda_fp16.h>")
    assert x.tolist() == [v for i in range(0, 64, 4) for v in (i + 3, i + 2, i + 1, 1.5)]
    assert h.tolist() == [i + 2 if i % 2 == 0 else i + 1 for i in range(32)]


def test_fresh_shared_and_local_memory_hold_junk():
    for space in ("shared", "local"):
        assert run_handwritten(f".{space} .b32 x; ld.{space}.u32 %v, [x];", 1) == [0xCDCDCDCD]


def test_barriers_with_exited_threads_and_blocks_that_differ(run):
    out = ints(4, 64)
    body = """__shared__ int s[64]; if (t >= 50) return;
        s[t] = t;
        for (int r = 0; r <= blockIdx.x; r++) { __syncthreads(); int v = s[(t + 1) % 50]; __syncthreads(); s[t] = v; }
        out[i] = s[t] + 100 * __syncthreads_count(t < blockIdx.x) + 1000 * __syncthreads_and(t < 49 + blockIdx.x)
            + 10000 * __syncthreads_or(t + blockIdx.x == 0);"""
    run("int* out", body, 4, 64, out)
    for b in range(4):
        assert out[b].tolist() == [(t + b + 1) % 50 + 100 * b + (1000 if b else 10000) for t in range(50)] + [0] * 14


def test_a_producer_arrives_and_a_consumer_waits():
    body = """.shared .b32 x; setp.lt.u32 %p, %t, 32; @%p bra consume;
        st.shared.u32 [x], 9; bar.arrive 1, 64; bra done;
        consume: bar.sync 1, 64; ld.shared.u32 %v, [x];"""
    assert run_handwritten(body, 64) == [9] * 32 + [0] * 32


def test_shuffles_votes_and_matches(run):
    out = np.zeros((128, 9), np.uint32)
    body = """unsigned* o = out + 9 * i;
        o[0] = __shfl_down_sync(~0u, i, 3); o[1] = __shfl_up_sync(~0u, i, 2, 8); o[2] = __shfl_xor_sync(~0u, i, 5);
        o[3] = __shfl_sync(~0u, i, t + 1, 16); o[4] = __ballot_sync(~0u, t % 4 == 0);
        o[5] = __all_sync(~0u, i < 40) + 2 * __any_sync(~0u, i == 70); o[6] = __match_any_sync(~0u, t / 8);
        if (t % 2) { o[7] = __activemask(); o[8] = __shfl_xor_sync(~0u, 2 * i, 1); }
        else { o[8] = __shfl_xor_sync(~0u, 3 * i, 1) + 1; __syncwarp(0x55555555); }"""
    run("unsigned* out", body, 2, 64, out)
    for i, row in enumerate(out.tolist()):
        shuffled = [i + 3 * (i % 32 < 29), i - 2 * (i % 8 > 1), i ^ 5, i // 16 * 16 + (i + 1) % 16]
        votes = [0x11111111, (i < 32) + 2 * (i // 32 == 2), 0xFF << (i % 32 // 8 * 8), 0xAAAAAAAA * (i % 2)]
        assert row == [*shuffled, *votes, 3 * (i - 1) if i % 2 else 2 * (i + 1) + 1]


def test_warp_reductions_respect_the_mask_and_a_short_warp():
    out = ints(40, 2)
    body = "out[2 * i] = __reduce_add_sync(0xFFFF << (t & 16), i); out[2 * i + 1] = __reduce_min_sync(~0u, 5 - i);"
    BareHost().run(build("int* out", body), 1, 40, out)
    assert out.tolist() == [[120, -26]] * 16 + [[376, -26]] * 16 + [[284, -34]] * 8


ATOMICS = {
    "atomicAdd(p, v)": (np.float32, lambda old, v: old + v),
    "atomicAdd(p, -v)": (np.int32, lambda old, v: old - v),
    "atomicMin(p, 3 - v)": (np.int32, lambda old, v: min(old, 3 - v)),
    "atomicMax(p, v)": (np.uint32, max),
    "atomicXor(p, v)": (np.uint32, lambda old, v: old ^ v),
    "atomicOr(p, v)": (np.uint32, lambda old, v: old | v),
    "atomicAnd(p, v)": (np.uint32, lambda old, v: old & v),
    "atomicExch(p, v)": (np.uint32, lambda old, v: v),
    "atomicInc(p, v)": (np.uint32, lambda old, v: 0 if old >= v else old + 1),
    "atomicDec(p, v)": (np.uint32, lambda old, v: v if old == 0 or old > v else old - 1),
    "atomicCAS(p, v, v * 3 % 8)": (np.uint32, lambda old, v: v * 3 % 8 if old == v else old),
}


@pytest.mark.parametrize("call", ATOMICS)
def test_atomics_return_what_taking_turns_would(call):
    dtype, update = ATOMICS[call]
    random = np.random.default_rng(0)
    targets = np.minimum(random.integers(0, 120, 600), 60).astype(np.int32)  # one crowded address, many quiet ones
    values, cells, found = (8 * random.random(600)).astype(dtype), np.full(61, 5, dtype), np.zeros(600, dtype)
    expected_cells, expected = cells.copy(), []
    for target, value in zip(targets, values, strict=True):
        expected.append(expected_cells[target])
        expected_cells[target] = update(expected_cells[target], value)
    before = f"typedef {({np.float32: 'float', np.int32: 'int', np.uint32: 'unsigned'})[dtype]} T;"
    body = f"T* p = cells + targets[i]; T v = values[i]; found[i] = {call};"
    text = build("T* cells, int* targets, T* values, T* found", body, before)
    BareHost().run(text, 3, 200, cells, targets, values, found)
    assert (cells.tolist(), found.tolist()) == (expected_cells.tolist(), np.array(expected).tolist())


def test_atomics_on_halves_doubles_and_shared_memory(run):
    halves, total = np.zeros(4, np.float16), np.zeros(1)
    body = """__shared__ int n; if (t == 0) n = 0; __syncthreads(); atomicAdd(&n, t); __syncthreads();
        if (t == 0) atomicAdd(total, n / 2.0);
        atomicAdd(h, __floats2half2_rn(1, 2)); atomicAdd((__half*)h + 3, __float2half(0.5f));"""
    run("__half2* h, double* total", body, 2, 8, halves, total, before="#include <cuda_fp16.h>")
    assert (halves.tolist(), total.tolist()) == ([16, 32, 0, 8], [28])


def test_threads_that_spin_let_the_others_run(run):
    state = ints(3)
    body = """while (atomicCAS(s, 0, 1)) {} __threadfence(); s[1] = s[1] + 1; __threadfence(); atomicExch((int*)s, 0);
        if (i == 0) while (s[1] < 80) {} __syncthreads(); if (i == 1) s[2] = s[1];"""
    run("volatile int* s", body.replace("atomicCAS(s", "atomicCAS((int*)s"), 2, 40, state)
    assert state.tolist() == [0, 80, 80]


def test_asynchronous_copies_fill_with_zeros():
    out = np.full(4, 0x01020304, np.uint32)
    body = """.shared .align 4 .b8 s[16]; mov.u32 %r0, s; mad.lo.u32 %r0, %t, 4, %r0;
        cp.async.ca.shared.global [%r0], [%a], 4, %t; cp.async.wait_all; ld.shared.u32 %v, [%r0];"""
    BareHost().run(handwritten(body), 1, 4, out)
    assert out.tolist() == [0, 0x04, 0x0304, 0x020304]


def test_a_predicate_can_make_an_asynchronous_copy_ignore_its_source():
    out = np.full(2, 7, np.uint32)
    body = """.shared .align 4 .b8 s[8]; mov.u32 %r0, s; mad.lo.u32 %r0, %t, 4, %r0; setp.eq.u32 %p, %t, 1;
        createpolicy.fractional.L2::evict_last.b64 %b, 0.5;
        cp.async.ca.shared.global.L2::cache_hint [%r0], [%a], 0x4, %p, %b; ld.shared.u32 %v, [%r0];"""
    BareHost().run(handwritten(body), 1, 2, out)
    assert out.tolist() == [7, 0]


def test_the_lowest_member_is_elected():
    body = "and.b32 %r0, %t, 16; shl.b32 %r0, 0xFFFF, %r0; elect.sync %v|%p, %r0; @%p not.b32 %v, 0;"
    assert run_handwritten(body) == [0xFFFFFFFF, *[0] * 15, 0xFFFFFFFF, *[16] * 15]


def test_vector_registers():
    body = """.reg .v2 .b32 pair, %w<2>; .local .align 8 .b8 cell[8];
        mov.v2.b32 pair, {%t, 5}; mov.v2.b32 pair, {pair.g, pair.r}; st.local.v2.b32 [cell], pair;
        ld.local.v2.b32 %w1, [cell]; mov.b64 %b, %w1; shr.u64 %b, %b, 32; cvt.u32.u64 %w0.y, %b;
        mad.lo.u32 %v, %w0.y, 10, %w1.x;"""
    assert run_handwritten(body, 3) == [5, 15, 25]


def test_functions_with_parameters_in_registers():
    functions = """
        .func (.reg .u32 total) sum(.reg .u32 n, .reg .u32 step) {
            .reg .pred p; .reg .u32 less; mov.u32 total, 0; setp.eq.u32 p, n, 0; @p ret;
            sub.u32 less, n, 1; call (total), sum, (less, step); mad.lo.u32 total, n, step, total; }
        .entry k"""
    text = handwritten("setp.ne.u32 %p, %t, 2; @%p call (%v), sum, (%t, 10);").replace(".entry k", functions)
    out = ints(5)
    BareHost().run(text, 1, 5, out)
    assert out.tolist() == [0, 10, 0, 60, 100]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("s16.s32 %v, -40000, 3", 0x80000003),
        ("u8.s32.b32 %v, 300, -1, 0x12345678", 0x5678FF00),
        ("s4.s32.b32 %v, -2, 9, 0x12345678", 0x345678E7),
        ("u2.s32.b32 %v, 1, 7, 0x12345678", 0x23456787),
    ],
)
def test_packing_with_saturation(instruction, expected):
    assert run_handwritten(f"cvt.pack.sat.{instruction};", 1) == [expected]


def test_printf(run):
    body = r"""printf("%d|%5.2f|%s|%c|%llx|%-3u|%*d|%a|%%\n",
        -i, i / 4.0f, i ? "b" : "a", 65 + i, 1ull << 40, i, 3, i, 1.5);"""
    assert run("", body, 1, 2).printed == (
        "0| 0.00|a|A|10000000000|0  |  0|0x1.8p+0|%\n-1| 0.25|b|B|10000000000|1  |  1|0x1.8p+0|%\n"
    )


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("p[i + 1] = 1;", Status.ILLEGAL_ADDRESS, r"thread \(31, 0, 0\) of block \(1, 0, 0\).*offset 256 of .* 256 "),
        ("if (i == 5) *p = p[-1];", Status.ILLEGAL_ADDRESS, r"thread \(5, 0, 0\).*read of 4 bytes"),
        ("*(int*)((char*)p + 2 * i) = 1;", Status.MISALIGNED_ADDRESS, r"thread \(1, 0, 0\).*misaligned"),
        (
            "__shared__ int s[8]; s[t] = 1; *p = s[*p];",
            Status.ILLEGAL_ADDRESS,
            r"thread \(8, 0, 0\).*32 bytes of shared",
        ),
        ("if (i == 33) __trap();", Status.LAUNCH_FAILED, r"thread \(1, 0, 0\) of block \(1, 0, 0\).*trapped"),
        ("assert(i != 7);", Status.ASSERT, r"thread \(7, 0, 0\).*`i != 7` at test.cu:3"),
        ("while (*(volatile int*)p == 0) {}", Status.LAUNCH_TIMEOUT, "step limit of 5000"),
        ("if (t < 9) *p = __shfl_sync(~0u, t, 0); __syncthreads();", Status.LAUNCH_TIMEOUT, "deadlock"),
        ("__syncwarp(1);", Status.ILLEGAL_INSTRUCTION, r"thread \(1, 0, 0\).*own member mask"),
    ],
)
def test_faults_name_kernel_thread_and_line(body, status, words):
    with pytest.raises(Fault, match=words) as caught:
        BareHost(step_limit=5000).run(build("int* p", body), 2, 32, ints(64))
    assert caught.value.status == status
    assert str(caught.value).startswith("kernel k, ")
    assert "at PTX line " in str(caught.value)


def test_endless_recursion_overflows_the_stack():
    text = HEADER + ".func f() { call f; ret; }\n.entry k() { call f; ret; }"
    with pytest.raises(Fault, match="line 4: the stack overflowed"):
        BareHost().run(text, 1, 1)


def test_the_host_can_interrupt_and_still_learns_what_was_touched():
    class Interrupting(BareHost):
        def check(self):
            raise KeyboardInterrupt

    host = Interrupting(step_limit=1 << 60)
    with pytest.raises(KeyboardInterrupt):
        host.run(handwritten("st.global.u32 [%a], 1; again: bra again;"), 1, 2, ints(2))
    assert host.ranges == {(0, True): [(0, 8)]}


@pytest.mark.parametrize("instruction", ["tex.1d.v4.s32.s32 {%v,%v,%v,%v}, [%a, {%t}]", "ld.global.odd.u32 %v, [%a]"])
def test_a_missing_instruction_spoils_only_its_kernel(instruction):
    module = parse(handwritten(f"{instruction};") + ".entry other() { ret; }")
    module.kernels["other"].prepare()
    with pytest.raises(PtxError, match=f"line 7: cannot run `{instruction.split()[0]}` in k: the simulator lacks"):
        module.kernels["k"].prepare()
