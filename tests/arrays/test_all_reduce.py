"""`all_reduce`. On a single GPU only its kernel can be tested."""

import functools

import ml_dtypes
import numpy as np
import pytest
from support import DTYPES, counting_calls, run_script, stalled

import cudaly
from cudaly._array import all_reduce
from cudaly._array.base import view_of
from cudaly._array.transfer import strided
from cudaly._core.streams.streamlike import resolve_stream

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
several = pytest.mark.cudaly_devices(2)


@pytest.fixture(params=[8, 1 << 20], ids=["ring", "chain"])
def any_chunks(request, monkeypatch):
    monkeypatch.setattr(all_reduce, "_MIN_CHUNK", request.param)


def on_each_device(shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    hosts = [rng.integers(-50, 50, shape).astype(dtype) for _ in cudaly.devices()]
    return hosts, list(map(cudaly.to_device, hosts, cudaly.devices()))


@pytest.mark.parametrize("op", UFUNCS)
@pytest.mark.parametrize("dtype", [*DTYPES, ml_dtypes.bfloat16], ids=str)
def test_the_kernel_agrees_with_numpy_on_any_bits(dtype, op):
    dtype, rng = np.dtype(dtype), np.random.default_rng(1)
    if dtype.kind == "c" and op != "sum":
        with pytest.raises(TypeError):
            cudaly.all_reduce([cudaly.zeros(1, dtype)], op)
        return
    first, second = rng.integers(2 if dtype.kind == "b" else 256, size=(2, 1100 * dtype.itemsize), dtype="u1").view(
        dtype
    )
    target, source = cudaly.to_device(first), cudaly.to_device(second)
    strided.combine(view_of(target), view_of(source), op, resolve_stream(None))
    with np.errstate(all="ignore"):
        found, expected = target.to_numpy(), UFUNCS[op](first, second)
        if dtype == ml_dtypes.bfloat16:
            found, expected = found.astype(np.float32), expected.astype(np.float32)
        np.testing.assert_array_equal(found, expected)


@several
@pytest.mark.usefixtures("any_chunks")
@pytest.mark.parametrize("op", UFUNCS)
@pytest.mark.parametrize("shape", [(), (2,), (0, 3), (5, 7)])
def test_every_device_gets_the_result(shape, op):
    hosts, arrays = on_each_device(shape)
    cudaly.all_reduce(iter(arrays), op)
    for array in arrays:
        np.testing.assert_array_equal(array.to_numpy(), functools.reduce(UFUNCS[op], hosts))


@several
@pytest.mark.usefixtures("any_chunks")
def test_all_get_the_same_bits():
    arrays = [cudaly.to_device(np.random.default_rng(each.index).random(99), each) for each in cudaly.devices()]
    cudaly.all_reduce(arrays)
    assert len({array.to_numpy().tobytes() for array in arrays}) == 1


@several
@pytest.mark.usefixtures("any_chunks")
def test_views_may_differ_and_their_neighbours_are_left_alone():
    hosts, arrays = on_each_device((6, 6), np.complex64)
    hosts, arrays = hosts[:2], arrays[:2]
    arrays[1].copy_from(host := hosts[1] * (1 + 2j))
    cudaly.all_reduce([arrays[0][1:4, ::-2], arrays[1][:3, :3].H])
    total = hosts[0][1:4, ::-2] + host[:3, :3].conj().T
    hosts[0][1:4, ::-2], host[:3, :3] = total, total.conj().T
    np.testing.assert_array_equal([array.to_numpy() for array in arrays], [hosts[0], host])


@several
def test_it_is_ordered_with_other_streams_and_the_host_does_not_wait():
    _, arrays = on_each_device(4)
    cudaly.all_reduce(arrays)  # which loads the kernels
    with stalled(side := cudaly.Stream(arrays[-1].device)):
        for array in arrays:
            array.fill(1, stream=side if array is arrays[-1] else None)
        cudaly.all_reduce(arrays)
        later = arrays[0].copy(stream=cudaly.Stream(0))
    assert later.to_numpy().tolist() == [len(arrays)] * 4


@pytest.mark.parametrize("peer_access", [True, False])
@pytest.mark.parametrize("size", [3, 3000])
def test_no_device_moves_over_twice_the_array(cudaly_machine, peer_access, size):
    run_script(
        f"""
        import collections, cudaly
        from cudaly._array import all_reduce
        machine, all_reduce._MIN_CHUNK = cudaly.sim.start(7, peer_access={peer_access}), 1024
        arrays = [cudaly.full({size}, each.index, "int32", device=each) for each in cudaly.devices()]
        cudaly.all_reduce(arrays)
        moved = collections.Counter()
        for span in machine.timeline():
            moved[span.device] += span.nbytes * ("cpy" in span.name)
        assert 0 < max(moved.values()) <= 2 * arrays[0].nbytes and not machine.problems()
        assert all(set(array.to_numpy()) == {{21}} for array in arrays)
        """,
        devices=None,
    )


def test_a_small_sum_takes_two_copies_for_each_further_device(cudaly_machine):
    _, arrays = on_each_device(4)
    with counting_calls() as calls:
        cudaly.all_reduce(arrays)
    assert (calls["cuMemcpyPeerAsync"], calls["cuStreamWaitEvent"], calls["cuLaunchKernel"]) == (4, 4, 2)


@several
def test_bad_operands_change_nothing():
    good = cudaly.ones(4, device=0)
    frozen = cudaly.from_pointer((kept := cudaly.ones(4, device=1)).ptr, 4, np.float32, readonly=True)
    for error, arrays, op in [
        (TypeError, [good, cudaly.ones(4, np.int32, device=1)], "sum"),
        (ValueError, [good, cudaly.ones(5, device=1)], "sum"),
        (ValueError, [good, frozen], "sum"),
        (ValueError, [good, kept], "mean"),
        (ValueError, [], "sum"),
        (TypeError, good, "sum"),
        (TypeError, [good, np.ones(4, np.float32)], "sum"),
        (TypeError, [cudaly.zeros(1, "M8[s]")], "max"),
        (cudaly.InvalidDeviceError, [good, good], "sum"),
    ]:
        with pytest.raises(error):
            cudaly.all_reduce(arrays, op)
    with cudaly.capture(), pytest.raises(cudaly.CaptureError):
        cudaly.all_reduce([good, kept])
    assert good.to_numpy().tolist() == kept.to_numpy().tolist() == [1] * 4
