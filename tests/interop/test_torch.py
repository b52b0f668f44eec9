"""cudaly beside the real CUDA build of torch: on GPUs, the simulator or the stand-in driver.

The stand-in runs no kernels, so tensors here are only allocated and copied.
"""

import asyncio
import gc

import numpy as np
import pytest
from support import PER_THREAD_STREAM, current_context, in_thread, run_script

import cudaly
from cudaly import Event, Stream

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("this torch cannot use CUDA", allow_module_level=True)

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


def torch_handle(device=None):
    return torch.cuda.current_stream(device).cuda_stream


def tensor_on(device):
    return torch.from_numpy(VALUES).to(f"cuda:{device.index}")


class TestDevices:
    def test_both_list_the_same(self):
        names = [torch.cuda.get_device_name(index) for index in range(torch._C._cuda_getDeviceCount())]
        assert names == [device.name for device in cudaly.devices()]

    def test_torch_follows_a_scope(self, last_device):
        with last_device:
            assert torch.cuda.current_device() == last_device.index
            assert torch.empty(1, device="cuda").get_device() == last_device.index
        assert torch.cuda.current_device() == 0

    def test_cudaly_follows_torch(self, last_device):
        with torch.cuda.device(last_device.index):
            assert cudaly.current_device() is last_device
            with cudaly.device(0):
                assert torch.cuda.current_device() == 0
            assert torch.cuda.current_device() == last_device.index
        assert cudaly.current_device().index == 0

    def test_each_takes_the_names_of_the_other(self, last_device):
        assert cudaly.Device(torch.device(str(last_device))) is last_device
        with last_device:
            assert cudaly.Device(torch.device("cuda")) is last_device
        with pytest.raises(cudaly.InvalidDeviceError):
            cudaly.Device(torch.device("cpu"))

    @pytest.mark.parametrize("requires_grad", [False, True])
    def test_device_of_a_tensor(self, last_device, requires_grad):
        with cudaly.device_of(tensor_on(last_device).requires_grad_(requires_grad)) as device:
            assert device is last_device
            assert torch.cuda.current_device() == last_device.index

    def test_device_of_a_host_tensor_changes_nothing(self, last_device):
        with last_device, cudaly.device_of(torch.zeros(1)) as device:
            assert (device, cudaly.current_device()) == (None, last_device)


class TestStreamsAndEvents:
    def test_a_torch_stream_is_borrowed_with_its_device(self, last_device):
        theirs = torch.cuda.Stream(last_device.index, priority=-1)
        with cudaly.stream(theirs) as ours:
            assert (ours.handle, ours.device, ours.priority) == (theirs.cuda_stream, last_device, theirs.priority)

    def test_the_default_streams_are_one(self, last_device):
        assert Stream.from_external(torch.cuda.default_stream(last_device.index)) == cudaly.default_stream(last_device)

    def test_a_plain_scope_does_not_move_torch(self):
        with Stream():
            assert torch.cuda.current_stream() == torch.cuda.default_stream()

    def test_our_events_time_their_stream(self, last_device):
        theirs = torch.cuda.Stream(last_device.index)
        start, end = Event(enable_timing=True), Event(enable_timing=True)
        start.record(theirs)
        end.record(theirs)
        assert start.device is last_device
        assert start.elapsed_time(end) >= 0

    def test_their_events_record_on_our_stream(self, last_device):
        with cudaly.share_stream(Stream(last_device)) as stream:
            event = torch.cuda.Event()
            event.record()
            stream.synchronize()
        assert (event.device.index, event.query()) == (last_device.index, True)

    def test_our_event_orders_their_copy(self, last_device):
        tensor, theirs = tensor_on(last_device), torch.cuda.Stream(last_device.index)
        with Stream(last_device) as ours:
            cudaly.asarray(tensor).copy_from(-VALUES)
            ours.record_event().wait(theirs)
        with torch.cuda.stream(theirs):
            np.testing.assert_array_equal(tensor.cpu().numpy(), -VALUES)


class TestShareStream:
    def test_it_nests_and_restores_every_device(self, last_device):
        before, outer, inner = torch.cuda.Stream(0), Stream(0), Stream(last_device)
        with torch.cuda.stream(before):
            with cudaly.share_stream(outer):
                with pytest.raises(KeyError), cudaly.share_stream(inner):
                    assert (torch.cuda.current_device(), torch_handle()) == (last_device.index, inner.handle)
                    raise KeyError
                assert (torch.cuda.current_device(), torch_handle()) == (0, outer.handle)
            assert torch.cuda.current_stream() == before
        assert torch_handle(last_device.index) == 0

    def test_the_default_stream_is_torchs_own(self, last_device):
        with cudaly.share_stream(Stream(last_device)), cudaly.share_stream(cudaly.default_stream(last_device)):
            assert torch.cuda.current_stream() == torch.cuda.default_stream(last_device.index)

    def test_the_per_thread_stream(self):
        with cudaly.share_stream(Stream.from_external(PER_THREAD_STREAM)):
            assert torch_handle() == PER_THREAD_STREAM

    def test_a_torch_stream_stays_itself(self, last_device):
        theirs = torch.cuda.Stream(last_device.index)
        with cudaly.share_stream(theirs):
            assert torch.cuda.current_stream() == theirs
            assert cudaly.current_stream().handle == theirs.cuda_stream

    def test_other_threads_keep_their_streams(self):
        with cudaly.share_stream(Stream()):
            assert in_thread(torch_handle, 0) == 0

    def test_tasks_that_end_out_of_order_leave_torch_as_it_was(self, last_device):
        async def work():
            with cudaly.share_stream(Stream(last_device)):
                await asyncio.sleep(0)

        async def both():
            await asyncio.gather(work(), work())

        before = current_context()
        asyncio.run(both())
        assert (torch_handle(last_device.index), current_context()) == (0, before)

    @pytest.mark.cudaly_devices(2)
    def test_no_other_device_gets_a_context(self):
        source = """
            from cudaly import sim
            sim.current()
            import torch, cudaly
            from support import active_devices, driver_device

            stream = cudaly.Stream(1)
            with cudaly.share_stream(stream):
                assert torch.cuda.current_stream().cuda_stream == stream.handle
            print(active_devices(), driver_device())

            with torch.cuda.device(1):  # torch ends this by noting device 0, which has no context, for later
                pass
            with cudaly.share_stream(stream):
                assert torch.empty(1, device="cuda").get_device() == 1
            print(active_devices(), torch.cuda.current_device())
        """
        assert run_script(source).splitlines() == ["{1} None", "{1} 0"]


class TestDLPack:
    def test_cudaly_views_a_tensor_and_keeps_it_alive(self, last_device):
        tensor = tensor_on(last_device)
        array, address = cudaly.asarray(tensor.T), tensor.data_ptr()
        del tensor
        gc.collect()
        assert torch.empty(3, 4, device=str(last_device)).data_ptr() != address
        assert (array.device, array.__cuda_array_interface__["data"][0]) == (last_device, address)
        assert (array.shape, array.strides) == (VALUES.T.shape, VALUES.T.strides)

    def test_cudaly_reads_a_tensor(self, last_device):
        np.testing.assert_array_equal(cudaly.asarray(tensor_on(last_device)[1:]).to_numpy(), VALUES[1:])

    @pytest.mark.parametrize("make_stream", [cudaly.default_stream, Stream])
    def test_torch_views_an_array(self, last_device, make_stream):
        with cudaly.share_stream(make_stream(last_device)):
            array = cudaly.to_device(VALUES)
            tensor = torch.from_dlpack(array)
            assert (tensor.get_device(), tensor.dtype) == (last_device.index, torch.float32)
            array.copy_from(-VALUES)
            del array
            np.testing.assert_array_equal(tensor.cpu().numpy(), -VALUES)


class TestHostTensors:
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    @pytest.mark.parametrize("is_pinned", [False, True])
    def test_both_ways(self, dtype, is_pinned):
        source = torch.from_numpy(VALUES).to(getattr(torch, dtype))
        array = cudaly.to_device(source.T)
        assert (array.dtype.name, cudaly.empty_like(source).dtype.name) == (dtype, dtype)
        target = torch.empty((4, 3), dtype=source.dtype, pin_memory=is_pinned)
        array.copy_to(target)
        cudaly.synchronize()
        assert torch.equal(target, source.T)

    def test_an_array_like_weights(self):
        array = cudaly.zeros_like(torch.nn.Linear(2, 3).weight)
        assert (array.shape, array.dtype) == ((3, 2), np.float32)

    def test_a_strided_target(self):
        target = torch.zeros((3, 8))
        cudaly.to_device(VALUES).copy_to(target[:, ::2])
        assert (target[:, ::2].numpy() == VALUES).all()
        assert not target[:, 1::2].any()

    def test_operators_say_what_to_do(self):
        array, tensor = cudaly.empty(2), torch.ones(2)
        for mistake in (lambda: tensor + array, lambda: array + tensor, lambda: tensor == array):
            with pytest.raises(TypeError, match="to_numpy"):
                mistake()


def test_triton_takes_an_array_as_a_pointer():
    from triton.runtime.jit import mangle_type

    assert [mangle_type(cudaly.empty(4, dtype)) for dtype in (np.float32, np.int8)] == ["*fp32", "*i8"]


def test_arrays_from_expandable_segments():
    script = """
        import cudaly, numpy as np, pytest, torch

        cudaly.set_allocator("torch")
        array = cudaly.full(4, 7, np.int32, stream=cudaly.Stream())
        [segment] = torch.cuda.memory_snapshot()
        assert segment["is_expandable"] and segment["address"] == array.ptr
        moved = array.to(cudaly.devices()[-1])
        assert moved.to_numpy().tolist() == [7] * 4
        if moved.device != array.device:
            with pytest.raises(cudaly.CaptureError), cudaly.capture():
                array.copy_from(moved)
    """
    run_script(script, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
