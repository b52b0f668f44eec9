"""The PTX that Triton emits gives NumPy's results, which tests the tensor cores' layouts against Triton's own."""

import numpy as np
import pytest
from sim.ptx.bare_host import BareHost

triton = pytest.importorskip("triton")
types = pytest.importorskip("ml_dtypes")
kernels = pytest.importorskip("sim.clients.triton_kernels")

pytestmark = pytest.mark.no_gpu

BF16, E4M3, E5M2 = types.bfloat16, types.float8_e4m3fn, types.float8_e5m2
NAMES = {BF16: "bf16", E4M3: "fp8e4nv", E5M2: "fp8e5"}


def type_name(dtype):
    return NAMES.get(dtype.type) or f"{dtype.kind.replace('f', 'fp')}{8 * dtype.itemsize}"


def launch(kernel, grid, *arguments, **options):
    """Specializes the kernel as Triton's launcher would, runs it, and returns its PTX."""
    signature, constants, attributes, passed = {}, {}, {}, []
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        is_array = isinstance(value, np.ndarray)
        if parameter.is_constexpr or (not is_array and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = f"*{type_name(value.dtype)}" if is_array else "i32"
        passed.append(value.ravel("K") if is_array else np.int32(value))
        if is_array or value % 16 == 0:
            attributes[index,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
    built = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), options)
    text, details = built.asm["ptx"], built.metadata
    passed.append(np.zeros(details.global_scratch_size * np.prod(grid), np.uint8))
    BareHost().run(text, grid, 32 * details.num_warps, *passed, shared=details.shared, name=details.name)
    return text


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def multiply(dtype, total, tile, orders, shape=(80, 48, 96), precision=None, **options):
    """Small whole numbers make the product exact in every type."""
    m, n, k = shape
    a, b = (
        np.rint(2 * noise(*size)).astype(dtype, order) for size, order in zip([(m, k), (k, n)], orders, strict=True)
    )
    out, strides = np.zeros((m, n), total), [stride // a.itemsize for stride in a.strides + b.strides]
    grid = -(-m // tile[0]), -(-n // tile[1])
    text = launch(kernels.matmul, grid, out, a, b, m, n, k, *strides, *tile, precision, **options)
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))
    return text


@pytest.mark.parametrize(("height", "instruction"), [(32, "\tmma.sync"), (64, "wgmma.mma_async")])
@pytest.mark.parametrize(
    ("dtype", "total"),
    [("f2", "f2"), ("f2", "f4"), (BF16, "f4"), ("f4", "f4"), (E4M3, "f4"), (E5M2, "f4"), ("i1", "i4")],
)
def test_products_of_each_type(dtype, total, height, instruction):
    assert instruction in multiply(dtype, total, (height, 32, 32), "CF")


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("tile", [(16, 16, 16), (64, 16, 16), (64, 32, 32), (128, 128, 64)], ids=str)
def test_products_in_each_layout_of_shared_memory(tile, orders):
    multiply("f2", "f4", tile, orders)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f8", {}),
        ("f4", {"precision": "ieee"}),
        ("f4", {"precision": "tf32x3"}),
        ("f2", {"shape": (67, 35, 45)}),
        ("f2", {"num_stages": 1}),
        ("f2", {"num_stages": 5, "num_warps": 8}),
    ],
    ids=str,
)
def test_products_with_other_options(dtype, options):
    multiply(dtype, "f8" if dtype == "f8" else "f4", (64, 32, 16), "CC", **options)


@pytest.mark.parametrize(
    ("dtype", "tile_k", "specializes"), [("f2", 16, False), ("f2", 32, False), ("f4", 64, False), ("f2", 64, True)]
)
def test_products_through_tensor_maps(dtype, tile_k, specializes):
    a, b, out = np.rint(noise(150, 328, dtype=dtype)), np.rint(noise(328, 72, dtype=dtype)), noise(150, 72)
    text = launch(kernels.matmul_by_descriptors, (2, 2), out, a, b, 150, 72, 328, tile_k, specializes)
    assert "cp.async.bulk.tensor" in text
    assert ("setmaxnreg" in text) == specializes
    np.testing.assert_array_equal(out, a.astype(float) @ b)


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


@pytest.mark.parametrize("height", [32, 64])
def test_attention(height):
    q, k, v = noise(3, 128, 64, dtype=np.float16) / 2
    out = np.zeros_like(q)
    launch(kernels.causal_attention, 128 // height, out, q, k, v, height, 64)
    scores = np.where(np.tri(128), q.astype(float) @ k.T * np.log(2), -np.inf)
    np.testing.assert_allclose(out, softmax(scores) @ v, atol=2e-3)


@pytest.mark.parametrize("dtype", ["f2", BF16, "f4", "f8", "i1", "i8"])
def test_elementwise_work_with_cache_hints(dtype):
    x, y = (9 * noise(2, 3008)).astype(dtype)
    out = np.zeros_like(x)
    launch(kernels.axpy, 3, out, x, y, 3008, 1024)
    assert out.tolist() == (x + x + y).tolist()


def test_softmax():
    x, out = noise(2, 23, 781)
    launch(kernels.softmax, 4, out, x, 23, 781, 1024)
    np.testing.assert_allclose(out, softmax(x), rtol=1e-5)


def test_layer_norm_with_a_lock():
    x, out = noise(2, 12, 200)
    sums = np.zeros(200, np.float32)
    launch(kernels.layer_norm, 12, out, sums, np.zeros(1, np.int32), x, 200, 256)
    np.testing.assert_allclose(out, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), atol=1e-5)
    np.testing.assert_allclose(sums, x.sum(0), atol=1e-5)


@pytest.mark.parametrize("dtype", ["i1", "f2", "f4"])
def test_transposing(dtype):
    x, out = (30 * noise(2, 64, 64)).astype(dtype)
    launch(kernels.transpose, 1, out, x, 64)
    np.testing.assert_array_equal(out, x.T)


def test_random_numbers():
    bits, (uniform, normal) = np.zeros(2048, np.uint32), noise(2, 2048) + 9
    launch(kernels.random, 1, bits, uniform, normal, 0, 2048)
    assert bits[0] == 0x6627E8D5  # the known answer of Philox4x32-10 for a counter and key of zeros
    np.testing.assert_allclose(
        [uniform.mean(), uniform.var(), normal.mean(), normal.var()], [0.5, 1 / 12, 0, 1], 0, 0.08
    )


@pytest.mark.parametrize("dtype", ["f2", BF16, "f4", "f8", "i4"])
def test_atomics(dtype):
    x = np.rint(4 * noise(5, 1024)).astype(dtype)
    sums, peaks = np.zeros(1024, dtype), np.full(1024, -99, np.float32)
    launch(kernels.atomics, 5, sums, peaks, x, 1024)
    assert (sums.tolist(), peaks.tolist()) == (x.sum(0).tolist(), x.max(0).tolist())


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_scans_sorting_and_reductions(dtype):
    whole = np.random.default_rng(0).integers(3, 256, 256)
    out = np.zeros((7, 256), dtype)
    launch(kernels.statistics, 1, out, whole.astype(dtype), 256)
    rows = whole.cumsum(), np.sort(whole), whole[::-1], np.bincount(whole, minlength=256), whole[whole]
    np.testing.assert_array_equal(out, [*rows, [whole.argmax()] * 256, [whole.min()] * 256])


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-6), ("f8", 1e-14)])
def test_functions_of_libdevice(dtype, tolerance):
    x, out = abs(noise(128, dtype=dtype)), np.zeros((7, 128), dtype)
    launch(kernels.functions, 1, out, x, 128)
    rows = np.sin(x * 1e6), np.log(x), np.tanh(x), x**x, np.arctan2(x, x + 1), 1 / (1 + np.exp(-x))
    np.testing.assert_allclose(out, [*rows, x.astype("f4").clip(-0.5, 0.5)], tolerance)


@pytest.mark.parametrize("narrow", ["f2", BF16, E4M3, E5M2, "i1"])
def test_conversions(narrow):
    x, short = 20 * noise(512), np.zeros(512, narrow)
    launch(kernels.convert, 1, short, x, 512)
    assert short.tolist() == x.astype(narrow).tolist()
    launch(kernels.convert, 1, x, short, 512)
    assert x.tolist() == short.tolist()
