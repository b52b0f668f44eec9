"""Arrays from the allocator of the real torch."""

import numpy as np
import pytest
from interop.exchange import VALUES, N
from interop.test_torch_captures import every_mode, tensor_of, torch, torch_capturing  # or skips
from numpy.testing import assert_array_equal
from support import eventually, in_thread, run_script, stalled

import cudaly

MIB = 1 << 20


@pytest.fixture(autouse=True)
def from_torch():
    torch.cuda.empty_cache()
    cudaly.set_allocator("torch")
    yield
    cudaly.set_allocator("own")


def test_memory_that_either_library_frees_serves_the_other():
    before = torch.cuda.memory_allocated()
    pointer = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda").data_ptr()
    array = cudaly.empty(32 * MIB, np.uint8, stream=cudaly.Stream())
    assert (array.ptr, torch.cuda.memory_allocated()) == (pointer, before + array.nbytes)
    del array
    assert eventually(lambda: torch.cuda.memory_allocated() == before)
    assert torch.empty(32 * MIB, dtype=torch.uint8, device="cuda").data_ptr() == pointer
    reserved = torch.cuda.memory_reserved()
    cudaly.empty_cache()
    assert eventually(lambda: torch.cuda.memory_reserved() <= reserved - 32 * MIB)


def test_a_block_in_use_stays_out_of_the_cache():
    stream, before = cudaly.Stream(), torch.cuda.memory_allocated()
    array = cudaly.empty(N)
    with stalled(stream):
        array.fill(1, stream=stream)
        del array
        assert torch.cuda.memory_allocated() > before
    assert eventually(lambda: torch.cuda.memory_allocated() == before)


def test_a_tensor_keeps_the_array_that_it_shares():
    before = torch.cuda.memory_allocated()
    tensor = torch.from_dlpack(cudaly.to_device(VALUES))
    tensor_of(-VALUES)
    assert_array_equal(tensor.cpu().numpy(), VALUES)
    del tensor
    assert eventually(lambda: torch.cuda.memory_allocated() == before)


def test_torchs_limit_raises_cudalys_error():
    torch.cuda.set_per_process_memory_fraction(64 * MIB / cudaly.Device(0).total_memory)
    try:
        with pytest.raises(cudaly.OutOfMemoryError, match="torch's allocator"):
            cudaly.empty(128 * MIB, np.uint8)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@every_mode
@pytest.mark.spoils_process
@pytest.mark.parametrize("run", [lambda function: function(), in_thread], ids=["its thread", "another thread"])
def test_arrays_come_and_go_during_torchs_capture(mode, run):
    stream, arrays = cudaly.Stream(), [cudaly.zeros(N)]

    def replace():
        arrays[0] = cudaly.empty(24 * MIB, np.uint8, stream=stream)  # which needs a cudaMalloc

    with torch_capturing(mode):
        run(replace)
    [segment] = [each for each in torch.cuda.memory_snapshot() if each["address"] == arrays[0].ptr]
    assert tuple(segment["segment_pool_id"]) == (0, 0)  # not the graph's private pool


@every_mode
@pytest.mark.spoils_process
def test_emptying_the_cache_leaves_torchs_capture_valid(mode):
    arrays = [cudaly.empty(24 * MIB, np.uint8)]
    with torch_capturing(mode):
        arrays.clear()
        cudaly.empty_cache()


def test_a_graph_keeps_its_block():
    given, result = cudaly.to_device(VALUES), cudaly.zeros(N, VALUES.dtype)
    with cudaly.capture() as graph:
        scratch = cudaly.empty(N, VALUES.dtype)
        scratch.copy_from(given)
        result.copy_from(scratch)
    del scratch
    tensor = tensor_of(-VALUES)
    graph.replay()
    assert_array_equal(result.to_numpy(), VALUES)
    assert_array_equal(tensor.cpu().numpy(), -VALUES)


def test_the_asynchronous_backend_shares_the_default_pool():
    script = """
        import cudaly
        from cudaly._driver.pointers import pool_of
        from support import call

        cudaly.sim.current()  # before torch is imported
        cudaly.set_allocator("torch")
        array = cudaly.zeros(4)
        print(pool_of(array.ptr) == int(call("cuDeviceGetDefaultMemPool", 0)))
    """
    assert run_script(script, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}) == "True"
