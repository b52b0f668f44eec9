"""Items, copies, the `*_like` family, other libraries' host arrays, and the operators that arrays lack."""

import asyncio
import copy
import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
from arrays.interop.support import OnlyDLPack, OnlyInterface, Producer
from arrays.support import assert_same, numbers
from support import stalled

import cudaly
from cudaly.guards._values import frozen

BINARY = [
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_", "xor"),
    *("lt", "le", "gt", "ge", "iadd", "imul", "ior"),
]


@pytest.mark.parametrize("value", [True, np.uint64(2**64 - 1), np.float16(1.5), 2j, "ab", np.datetime64(1, "D")])
def test_item(value):
    array, expected = cudaly.full((1, 1), value), np.asarray(value).item()
    for found in (array.item(), asyncio.run(array.item_async())):
        assert (type(found), found) == (type(expected), expected)


@pytest.mark.parametrize("code", "?bBhHiIlLqQefdFD")
def test_item_reads_any_bytes_as_numpy_does(code):
    noise = np.random.default_rng(0).bytes(64)
    values = np.frombuffer(noise + b"\xff" * 16 + b"\0" * 16, code)
    array = cudaly.to_device(values)
    assert [repr(element.item()) for element in array] == [repr(value) for value in values.tolist()]


@pytest.mark.parametrize("size", [0, 2])
def test_item_needs_one_element(size):
    for method in (cudaly.zeros(size).item, cudaly.zeros(size).item_async):
        with pytest.raises(ValueError, match="exactly one element"):
            method()


def test_awaiting_outside_asyncio():
    stream, array = cudaly.Stream(), cudaly.zeros(1)
    with stalled(stream):
        for awaitable in (stream, stream.record_event(), array.to_numpy_async(), array.item_async()):
            with pytest.raises(RuntimeError, match=r"only under asyncio.*trio\.to_thread"):
                next(awaitable.__await__())
    stream.synchronize()
    assert list(stream.__await__()) == []


@pytest.mark.parametrize("duplicate", [cudaly.DeviceArray.copy, copy.copy, copy.deepcopy])
def test_copies(duplicate, last_device):
    array = cudaly.to_device(numbers((2, 3)), last_device).T
    twin = duplicate(array)
    array.fill(0)
    assert (twin.device, twin.is_contiguous, array.is_contiguous, twin.itemsize) == (last_device, True, False, 4)
    assert_same(twin.to_numpy(), numbers((2, 3)).T)


def test_deepcopy_copies_an_array_once_and_pickle_refuses():
    array = cudaly.ones(2)
    first, second = copy.deepcopy([array, array])
    assert first is second is not array
    with pytest.raises(TypeError, match="to_numpy"):
        pickle.dumps(array)


def test_a_guard_copies_no_array():
    class Holder:
        __hash__ = None

        def __eq__(self, other):
            return True

    holder = Holder()
    holder.array = cudaly.ones(2)
    assert frozen(holder, lasting=True)[1] is holder


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack, OnlyInterface])
def test_like_a_device_array(wrap, last_device):
    model = wrap(cudaly.zeros((3, 2), np.int16, device=last_device).T)
    for array, value in [(cudaly.zeros_like(model), 0), (cudaly.ones_like(model), 1), (cudaly.full_like(model, 7), 7)]:
        assert array.device is last_device
        assert_same(array.to_numpy(), np.full((2, 3), value, np.int16))
    other = cudaly.empty_like(model, np.float64, device=0)
    assert (other.shape, other.dtype, other.device) == ((2, 3), np.float64, 0)


def test_like_a_host_array(last_device):
    with last_device:
        for model in (np.ones(2, ">i4"), OnlyDLPack(np.ones(2, np.int32))):
            array = cudaly.zeros_like(model)
            assert (array.shape, array.dtype, array.device) == ((2,), np.int32, last_device)


def test_to_device_converts_values_that_fit():
    assert_same(cudaly.to_device([1, 2.0], dtype=np.uint8).to_numpy(), np.array([1, 2], np.uint8))
    assert_same(cudaly.to_device(np.arange(3) / 3, dtype="f4").to_numpy(), (np.arange(3) / 3).astype("f4"))
    assert cudaly.to_device([(1, 2)], dtype="i1,f4").to_numpy().tolist() == [(1, 2)]
    with pytest.raises(ValueError, match="does not fit"):
        cudaly.to_device(np.array([256]), dtype=np.uint8)


@pytest.mark.parametrize("make", [np.empty, cudaly.pinned_empty])
def test_a_strided_bfloat16_host_array_of_another_library(make):
    host = make(6, ml_dtypes.bfloat16)
    host[:] = range(6)
    producers = [Producer(host.ctypes.data, (3,), (2,), says=(1, 0), code=4, bits=16) for _ in range(2)]
    array = cudaly.to_device(producers[0])
    assert (array.dtype, array.to_numpy().tolist()) == (host.dtype, [0, 2, 4])
    array[::-1].copy_to(producers[1])
    cudaly.synchronize()
    assert host.tolist() == [4, 1, 2, 3, 0, 5]
    assert [len(each.deleted) for each in producers] == [1, 1]


def test_an_immutable_host_array_is_not_filled():
    class Immutable(OnlyDLPack):
        def __array__(self, dtype=None, copy=None):
            return np.broadcast_to(host, 2)

    host = np.zeros(2, np.float32)
    with pytest.raises(ValueError, match="read-only"):
        cudaly.ones(2).copy_to(Immutable(host))


@pytest.mark.parametrize("name", [*BINARY, "eq", "ne"])
def test_operators_say_what_to_do(name):
    array, apply = cudaly.ones(2), getattr(operator, name)
    for other in (1, 1.5, np.float32(1), np.ones(2), OnlyDLPack(np.ones(2)), *[array] * (name in BINARY)):
        for operands in ((array, other), (other, array)):
            with pytest.raises(TypeError, match=r"to_numpy\(\)"):
                apply(*operands)


@pytest.mark.parametrize(
    "apply",
    [
        *(operator.neg, operator.pos, operator.invert, abs, round, float, int, complex, np.sin, np.sum, sum),
        *(lambda array: 1 in array, lambda array: array == [1], lambda array: divmod(array, 2)),
    ],
)
def test_functions_say_what_to_do(apply):
    with pytest.raises(TypeError, match=r"to_numpy\(\)"):
        apply(cudaly.ones(1))


@pytest.mark.parametrize(
    ("dtype", "value"), [("U2", "ab"), ("S2", b"ab"), ("U2", ["ab"]), ("M8[D]", "2020-01-01"), ("U2,i4", ("ab", 1))]
)
def test_comparing_with_text_that_could_be_an_element_raises(dtype, value):
    array = cudaly.zeros(1, dtype)
    for compare in (operator.eq, operator.ne):
        with pytest.raises(TypeError, match="item"):
            compare(array, value)


def test_arrays_are_still_compared_by_identity():
    array, other = cudaly.ones(2), cudaly.ones(2)
    assert array == array != other
    assert array not in [other, None, "x", (), [other], OnlyDLPack(array), array.device]
    assert {0: 0, hash(array): 1, array: 2, other: 3}[array] == 2


def test_the_other_operand_keeps_its_turn():
    class Expression:
        def __radd__(self, left):
            return "sum"

        def __gt__(self, left):
            return "greater"

    array, rows = cudaly.ones((2, 3)), []
    rows += array
    assert (array + Expression(), array < Expression(), len(rows)) == ("sum", "greater", 2)


def test_a_device_equals_its_index():
    for index, device in enumerate(cudaly.devices()):
        assert device == index == device == np.int64(index) == device
        assert device not in (index + 1, -1, bool(index), None, str(device))
        assert {index: "found"}[device] == {device: "found"}[index]
        assert device


@pytest.mark.parametrize("compare", [np.array_equal, np.array_equiv])
def test_numpy_does_not_call_equal_values_unequal(compare):
    host = np.zeros(3, np.float32)
    on_device = cudaly.to_device(host)
    for pair in ((on_device, host), (host, on_device)):
        with pytest.raises(TypeError, match=rf"np\.{compare.__name__}.*to_numpy"):
            compare(*pair)


def test_numpy_functions_that_need_no_values_work_and_the_rest_raise():
    matrix = cudaly.zeros((2, 3), np.complex64)
    assert (np.shape(matrix), np.ndim(matrix), np.size(matrix), np.iscomplexobj(matrix)) == ((2, 3), 2, 6, True)
    with pytest.raises(TypeError, match="to_numpy"):
        np.concatenate([np.zeros((1, 3)), matrix])
    for create in (np.zeros, np.ones):
        with pytest.raises(TypeError):
            create(3, like=matrix)


def test_another_array_types_hook_keeps_its_turn():
    class Answering(np.ndarray):
        def __array_function__(self, function, types, args, kwargs):
            return function.__name__

    assert np.allclose(cudaly.zeros(3), np.zeros(3).view(Answering)) == "allclose"
