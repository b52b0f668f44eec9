"""Kernels of the kinds that Triton's users write. Importing this needs Triton."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def tile(start, rows: tl.constexpr, columns: tl.constexpr, stride):
    return start + tl.arange(0, rows)[:, None] * stride + tl.arange(0, columns)[None, :]


@triton.jit
def axpy(out, x, y, count, width: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, width)
    first = tl.load(x + at, at < count, eviction_policy="evict_last")
    second = tl.load(y + at, at < count, cache_modifier=".cg")
    tl.store(out + at, first + first + second, at < count, eviction_policy="evict_first")


@triton.jit
def softmax(out, x, rows, columns, width: tl.constexpr):
    at = tl.arange(0, width)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=3):
        values = tl.load(x + row * columns + at, at < columns, -float("inf"))
        powers = tl.exp(values - tl.max(values))
        tl.store(out + row * columns + at, powers / tl.sum(powers), at < columns)


@triton.jit
def layer_norm(out, column_sums, lock, x, columns, width: tl.constexpr):
    at = tl.arange(0, width)
    row = tl.program_id(0) * columns + at
    values = tl.load(x + row, at < columns, 0).to(tl.float32)
    centred = tl.where(at < columns, values - tl.sum(values) / columns, 0)
    tl.store(out + row, centred * tl.rsqrt(tl.sum(centred * centred) / columns), at < columns)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(column_sums + at, tl.load(column_sums + at, at < columns) + values, at < columns)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def matmul(
    out, a, b, m, n, k, a_row, a_column, b_row, b_column,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, precision: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * tile_m + tl.arange(0, tile_m))[:, None]
    columns = (tl.program_id(1) * tile_n + tl.arange(0, tile_n))[None, :]
    total = tl.zeros((tile_m, tile_n), out.dtype.element_ty)
    for start in range(0, k, tile_k):
        inner = start + tl.arange(0, tile_k)
        left = tl.load(a + rows * a_row + inner[None, :] * a_column, (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * b_row + columns * b_column, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total, input_precision=precision, out_dtype=total.dtype)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def causal_attention(out, q, k, v, height: tl.constexpr, depth: tl.constexpr):
    first = tl.program_id(0) * height
    queries = tl.load(tile(q + first * depth, height, depth, depth))
    peak, weight = tl.full((height,), -float("inf"), tl.float32), tl.zeros((height,), tl.float32)
    total = tl.zeros((height, depth), tl.float32)
    for start in range(0, first + height, 32):
        scores = tl.dot(queries, tl.load(tile(k + start * depth, 32, depth, depth)).T)
        scores = tl.where(first + tl.arange(0, height)[:, None] >= start + tl.arange(0, 32)[None, :], scores, -1e6)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        powers, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(tile(v + start * depth, 32, depth, depth))
        total = tl.dot(powers.to(values.dtype), values, total * fading[:, None])
        peak, weight = new_peak, weight * fading + tl.sum(powers, 1)
    tl.store(tile(out + first * depth, height, depth, depth), total / weight[:, None])


@triton.jit
def transpose(out, x, size: tl.constexpr):
    tl.store(tile(out, size, size, size), tl.load(tile(x, size, size, size)).T)


@triton.jit
def random(bits, uniform, normal, seed, width: tl.constexpr):
    at = tl.arange(0, width)
    tl.store(bits + at, tl.randint(seed, at))
    tl.store(uniform + at, tl.rand(seed, at))
    tl.store(normal + at, tl.randn(seed, at))


@triton.jit
def atomics(sums, peaks, x, width: tl.constexpr):
    at = tl.arange(0, width)
    values = tl.load(x + tl.program_id(0) * width + at)
    tl.atomic_add(sums + at, values)
    tl.atomic_max(peaks + at, values.to(peaks.dtype.element_ty), sem="relaxed")


@triton.jit
def statistics(out, x, width: tl.constexpr):
    at = tl.arange(0, width)
    values = tl.load(x + at)
    tl.store(out + at, tl.cumsum(values))
    tl.store(out + width + at, tl.sort(values))
    tl.store(out + 2 * width + at, tl.flip(values, 0))
    tl.store(out + 3 * width + at, tl.histogram(values.to(tl.int32), width))
    tl.store(out + 4 * width + at, tl.gather(values, values.to(tl.int32), 0))
    tl.store(out + 5 * width + at, tl.argmax(values, 0))
    tl.store(out + 6 * width + at, tl.min(values))


@triton.jit
def functions(out, x, width: tl.constexpr):
    at = tl.arange(0, width)
    values = tl.load(x + at)
    tl.store(out + at, tl.sin(values * 1e6))
    tl.store(out + width + at, tl.log(values))
    tl.store(out + 2 * width + at, libdevice.tanh(values))
    tl.store(out + 3 * width + at, libdevice.pow(values, values))
    tl.store(out + 4 * width + at, libdevice.atan2(values, values + 1))
    tl.store(out + 5 * width + at, tl.sigmoid(values))
    tl.store(out + 6 * width + at, tl.clamp(values.to(tl.float32), -0.5, 0.5))


@triton.jit
def convert(out, x, width: tl.constexpr):
    at = tl.arange(0, width)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


@triton.jit
def matmul_by_descriptors(out, a, b, m, n, k, tile_k: tl.constexpr, specializes: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [128, tile_k])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [tile_k, 64])
    result = tl.make_tensor_descriptor(out, [m, n], [n, 1], [128, 64])
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 64
    total = tl.zeros((128, 64), tl.float32)
    for start in tl.range(0, k, tile_k, warp_specialize=specializes):
        total = tl.dot(left.load([row, start]), right.load([start, column]), total)
    result.store([row, column], total)
