"""The tensor cores, through `<mma.h>` and through inline PTX that indexes its fragments as the PTX ISA says."""

import numpy as np
import pytest
from sim.ptx.bare_host import BareHost, build, compiled, handwritten, run_handwritten

from cudaly.sim._base.status import Status
from cudaly.sim._ptx import Fault, Lacking, parse

WMMA = """
#include <mma.h>
using namespace nvcuda::wmma;

// Each warp multiplies matrices of its own, whose leading dimension is 128 elements.
template <int M, int N, int K, class In, class Stored, class Sum, class A, class B, int packing = 1>
__device__ void multiply(char* a, char* b, Sum* c, Sum* d) {
    int start = (blockIdx.x * 2 + threadIdx.x / 32) * 32 * 128;
    fragment<matrix_a, M, N, K, In, A> left;
    fragment<matrix_b, M, N, K, In, B> right;
    fragment<accumulator, M, N, K, Sum> sums;
    load_matrix_sync(left, (Stored*)a + start / packing, 128);
    load_matrix_sync(right, (Stored*)b + start / packing, 128);
    load_matrix_sync(sums, c + start, 128, mem_row_major);
    if constexpr (packing == 8) bmma_sync(sums, left, right, sums); else mma_sync(sums, left, right, sums);
    for (Sum& each : sums.x) each += each;
    store_matrix_sync(d + start, sums, 128, mem_col_major);
}
"""
# The shape, the factors' type in a fragment and in memory, the sums' type, and whether A and B are stored by rows.
CASES = [
    ((16, 16, 16), "half", "half", "float", True, True),
    ((32, 8, 16), "half", "half", "half", False, False),
    ((8, 32, 16), "half", "half", "float", True, False),
    ((32, 8, 16), "__nv_bfloat16", "__nv_bfloat16", "float", False, True),
    ((16, 16, 8), "precision::tf32", "float", "float", True, True),
    ((8, 32, 16), "signed char", "signed char", "int", False, True),
    ((16, 16, 16), "unsigned char", "unsigned char", "int", True, False),
    ((8, 8, 4), "double", "double", "double", True, True),
    ((8, 8, 32), "experimental::precision::s4", "char", "int", True, False),
    ((8, 8, 128), "experimental::precision::b1", "char", "int", True, False),
]
DTYPES = {"half": "f2", "float": "f4", "double": "f8", "int": "i4", "signed char": "i1", "unsigned char": "u1"}


def wmma_kernel(index, shape, element, stored, total, *by_rows):
    layouts = ["row_major" if each else "col_major" for each in by_rows]
    arguments = ", ".join(map(str, [*shape, element, stored, total, *layouts, {32: 2, 128: 8}.get(shape[2], 1)]))
    parameters = f"char* a, char* b, {total}* c, {total}* d"
    return f'extern "C" __global__ void k{index}({parameters}) {{ multiply<{arguments}>(a, b, c, d); }}\n'


def stored_as(element, values):
    if element.endswith("b1"):
        return np.packbits(values, axis=-1, bitorder="little")
    if element.endswith("s4"):
        return (values[..., ::2] & 15 | values[..., 1::2] << 4).astype("u1")
    if element.endswith("bfloat16"):
        return (values.astype("f4").view("u4") >> 16).astype("u2")
    return values.astype(DTYPES.get(element, "f4"))


@pytest.mark.parametrize("index", range(len(CASES)), ids=lambda index: f"{CASES[index][1]}{CASES[index][0]}")
def test_wmma(index):
    (m, n, k), element, _, total, a_by_rows, b_by_rows = CASES[index]
    limits = {"experimental::precision::b1": (0, 2), "unsigned char": (0, 256)}.get(element, (-8, 8))
    a, b, c = np.random.default_rng(index).integers(*limits, (3, 4, 32, 128))
    d = np.zeros(c.shape, DTYPES[total])
    text = compiled(WMMA + "".join(wmma_kernel(at, *case) for at, case in enumerate(CASES)), "-arch=compute_80")
    BareHost().run(text, 2, 64, stored_as(element, a), stored_as(element, b), c.astype(d.dtype), d, name=f"k{index}")
    left, right = (a if a_by_rows else a.swapaxes(1, 2))[:, :m, :k], (b if b_by_rows else b.swapaxes(1, 2))[:, :k, :n]
    product = (left[..., None] ^ right[:, None]).sum(2) if k == 128 else left @ right
    expected = np.zeros_like(d)
    expected.swapaxes(1, 2)[:, :m, :n] = 2 * (product + c[:, :m, :n])
    np.testing.assert_array_equal(d, expected)


def test_mma_with_fragments_indexed_by_hand():
    body = r"""int g = t >> 2, q = t & 3; float d[4] = {1, 1, 1, 1};
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[g][q]), "r"(a[g + 8][q]), "r"(a[g][q + 4]), "r"(a[g + 8][q + 4]), "r"(b[q][g]), "r"(b[q + 4][g]));
        for (int j = 0; j < 4; j++) out[g + (j < 2 ? 0 : 8)][2 * q + (j & 1)] = d[j];"""
    a, b = (np.random.default_rng(rows).integers(1, 99, (rows, 8)).astype("f4") for rows in (16, 8))
    out = np.zeros((16, 8), "f4")
    beyond_tf32 = a.view("u4") | 0x1FFF
    BareHost().run(build("float out[][8], int a[][8], int b[][8]", body), 1, 32, out, beyond_tf32, b)
    np.testing.assert_array_equal(out, a @ b + 1)


@pytest.mark.parametrize(("ending", "expected"), [("", 0x7FFFFFF0 + 16 * 255 * 127), (".satfinite", 0x7FFFFFFF)])
def test_integer_sums_wrap_or_saturate(ending, expected):
    body = f"""mov.b32 %r0, -1; mov.b32 %r1, 0x7F7F7F7F; mov.b32 %r2, 0x7FFFFFF0;
        mma.sync.aligned.m8n8k16.row.col{ending}.s32.u8.s8.s32 {{%v, %r3}}, {{%r0}}, {{%r1}}, {{%r2, %r2}};"""
    assert run_handwritten(body) == [expected] * 32


@pytest.mark.parametrize("stores_transposed", [False, True])
def test_matrices_move_between_shared_memory_and_fragments(stores_transposed):
    body = rf"""__shared__ uint4 rows[64]; unsigned r[2], moved, row = __cvta_generic_to_shared(rows + t);
        rows[t] = data[t]; __syncwarp();
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {{%0,%1}}, [%2];"
            : "=r"(r[0]), "=r"(r[1]) : "r"(t & 16 ? 0xBAD : row) : "memory");
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(moved) : "r"(r[0]));
        asm volatile("stmatrix.sync.aligned.m8n8.x4{".trans" * stores_transposed}.b16 [%0], {{%1,%2,%3,%4}};"
            :: "l"(rows + t), "r"(r[1]), "r"(r[0]), "r"(moved), "r"(0) : "memory");
        __syncwarp(); data[t] = rows[t]; held[t] = r[1];"""
    start = np.arange(512, dtype="u2").reshape(2, 4, 8, 8)
    data, held = start.copy(), np.zeros((2, 8, 8), "u2")
    BareHost().run(build("uint4* data, unsigned* held", body), 1, 64, data, held)
    expected = np.stack([start[:, 1], start[:, 0], start[:, 0].swapaxes(1, 2), 0 * start[:, 0]], 1)
    np.testing.assert_array_equal(held, start[:, 1])
    np.testing.assert_array_equal(data, expected.swapaxes(2, 3) if stores_transposed else expected)


def test_a_warp_waits_for_lanes_that_spin():
    body = """.shared .b32 flag; st.shared.u32 [flag], 0; bar.sync 0;
        setp.eq.u32 %p, %t, 63; setp.ne.u32 %q, %t, 3; @%q bra go;
        spin: ld.volatile.shared.u32 %r0, [flag]; setp.eq.u32 %q, %r0, 0; @%q bra spin;
        go: mul.lo.u32 %r1, %t, 0x20002; add.u32 %r1, %r1, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 %v, %r1;
        @%p st.shared.u32 [flag], 1;"""
    expected = np.arange(128, dtype="u2").reshape(2, 8, 8).swapaxes(1, 2).ravel().view("u4")
    assert run_handwritten(body, 64) == expected.tolist()


@pytest.mark.parametrize("transposed", [False, True])
def test_wgmma_without_swizzling(transposed):
    """Both factors are stored as 8 by 8 blocks, with the two blocks along K next to each other."""
    body = rf"""__shared__ uint4 tiles[160]; float d[8] = {{}};
        for (int j = t; j < 160; j += 128) tiles[j] = in[j];
        asm volatile("fence.proxy.async;"); __syncthreads();
        unsigned long long a = __cvta_generic_to_shared(tiles) >> 4 | 8 << 16 | 16ull << 32;
        asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 "
            "{{%0,%1,%2,%3,%4,%5,%6,%7}}, %8, %9, 0, 1, -1, {transposed:d}, {transposed:d};"
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
            : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7])
            : "l"(a), "l"(a + 128) : "memory");
        for (int j = 0; j < 8; j++)
            out[t / 32 * 16 + t % 32 / 4 + j / 2 % 2 * 8][j / 4 * 8 + t % 4 * 2 + j % 2] = d[j];"""
    rows = np.random.default_rng(0).integers(-9, 9, (80, 16)).astype("f2")
    blocks = rows.reshape(10, 8, 2, 8).transpose((0, 2, 3, 1) if transposed else (0, 2, 1, 3)).copy()
    out = np.zeros((64, 16), "f4")
    BareHost().run(build("float out[][16], uint4* in", body, options="-arch=compute_90a"), 1, 128, out, blocks)
    np.testing.assert_array_equal(out, -rows[:64] @ rows[64:].T)


LOAD = ".shared .align 16 .b8 s[128]; mul.lo.u32 %r0, %t, {}; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%v}}, [%r0];"


@pytest.mark.parametrize(
    ("body", "threads", "status", "words"),
    [
        (LOAD.format(16), 40, Status.ILLEGAL_INSTRUCTION, r"thread \(32, .*all 32 threads of its warp.*it has 8"),
        (LOAD.format(16), 64, Status.ILLEGAL_ADDRESS, r"thread \(32, .*`ldmatrix.*128 bytes of shared"),
        (LOAD.format(8), 32, Status.MISALIGNED_ADDRESS, r"thread \(1, .*`ldmatrix"),
        ("setp.eq.u32 %p, %t, 5; @%p exit;" + LOAD.format(0), 32, Status.ILLEGAL_INSTRUCTION, "it has 31"),
    ],
    ids=["short warp", "overrun", "misaligned", "exited lane"],
)
def test_faults(body, threads, status, words):
    with pytest.raises(Fault, match=words) as caught:
        run_handwritten(body, threads)
    assert caught.value.status == status


@pytest.mark.parametrize(
    "mnemonic",
    [
        "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32",
        "mma.sp.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
        "mma.sync.aligned.m16n8k16.row.col.s32.f16.f16.s32",
        "wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16",
        "ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8",
    ],
)
def test_other_forms_are_refused_by_name(mnemonic):
    with pytest.raises(Lacking, match=f"`{mnemonic}`.*lacks this instruction"):
        parse(handwritten(f"{mnemonic} %v, %v, %v, %v;")).kernels["k"].prepare()
