"""cuda.core runs unchanged on the suite's driver. No call here goes through cudaly."""

import ctypes
import weakref

import numpy as np
import pytest
from sim.support import eventually
from support import call, in_thread, on_new_thread

core = pytest.importorskip("cuda.core")


def needs_core_1_3(reason):
    is_older = tuple(map(int, core.__version__.split(".")[:2])) < (1, 3)
    return pytest.mark.skipif(is_older, reason=f"before 1.3, cuda.core {reason}")


syncs_a_device = needs_core_1_3("synchronizes a device through the CUDA runtime")
waits_across_devices = needs_core_1_3("fails to wait for a stream of another device")


def using(index):
    device = core.Device(index)
    device.set_current()
    return device


def host_view(buffer):
    return np.ctypeslib.as_array((ctypes.c_uint8 * buffer.size).from_address(int(buffer.handle)))


def pinned(values):
    buffer = core.LegacyPinnedMemoryResource().allocate(len(values))
    host_view(buffer)[:] = values
    return buffer


def download(buffer, stream):
    host = pinned([0] * buffer.size)
    buffer.copy_to(host, stream=stream)
    stream.sync()
    return host_view(host).tolist()


@syncs_a_device
@on_new_thread
def test_devices_agree_with_the_driver():
    devices = core.Device.get_all_devices()
    assert [device.device_id for device in devices] == list(range(call("cuDeviceGetCount")))
    assert len({device.uuid for device in devices}) == len(devices)
    for device in devices:
        device.set_current()
        assert int(call("cuCtxGetDevice")) == core.Device().device_id == device.device_id
        assert device.name.encode() == call("cuDeviceGetName", 256, device.device_id).partition(b"\0")[0]
        assert device.arch == "{}{}".format(*device.compute_capability)
        assert device.properties.warp_size == 32
        device.sync()


def test_every_device_property_has_an_answer():
    properties = core.Device(0).properties
    answers = [getattr(properties, name) for name in dir(properties) if not name.startswith("_")]
    assert len(answers) > 100
    assert all(isinstance(answer, int) for answer in answers)


@pytest.mark.parametrize("nonblocking", [False, True])
@on_new_thread
def test_streams_keep_their_options(nonblocking, last_device):
    device = using(last_device.index)
    stream = device.create_stream(options=core.StreamOptions(nonblocking=nonblocking, priority=-1))

    class Foreign:
        def __cuda_stream__(self):
            return 0, int(stream.handle)

    borrowed = device.create_stream(Foreign())  # it must ask the driver for everything
    assert (borrowed.is_nonblocking, borrowed.priority, borrowed.device) == (nonblocking, -1, device)
    assert borrowed.context == device.context


@on_new_thread
def test_events_time_a_copy():
    device = using(0)
    stream, timing = device.create_stream(), core.EventOptions(timing_enabled=True)
    start = stream.record(options=timing)
    buffer = device.allocate(1 << 20, stream=stream)
    buffer.fill(1, stream=stream)
    end = stream.record(options=timing)
    end.sync()
    assert start.is_done
    assert end - start > 0
    with pytest.raises(RuntimeError, match="timing"):
        end - stream.record()


@pytest.mark.cudaly_devices(2)
@waits_across_devices
@on_new_thread
def test_a_wait_holds_back_a_stream_of_another_device(cudaly_machine):
    producer, consumer = using(0).create_stream(), using(1).create_stream()
    with cudaly_machine.hold(producer):
        consumer.wait(producer)
        after = consumer.record()
        assert not after.is_done
    after.sync()
    assert after.is_done


@pytest.mark.parametrize("own_pool", [False, True])
@on_new_thread
def test_bytes_make_the_round_trip(own_pool):
    device = using(0)
    resource = core.DeviceMemoryResource(device, {"max_size": 32 << 20}) if own_pool else device.memory_resource
    upload, stream, host = device.create_stream(), device.create_stream(), pinned(range(200))
    first, second = resource.allocate(200, stream=upload), resource.allocate(200, stream=stream)
    assert (first.device_id, first.is_device_accessible, first.is_host_accessible) == (0, True, False)
    assert resource.attributes.used_mem_current >= 400
    first.copy_from(host, stream=upload)
    stream.wait(upload.record())
    first.copy_to(second, stream=stream)
    assert download(second, stream) == list(range(200))


@pytest.mark.parametrize("pattern", [b"\x07", b"\x01\x02", b"\x01\x02\x03\x04"])
@on_new_thread
def test_fill_repeats_its_pattern(pattern):
    device = using(0)
    buffer = device.allocate(16, stream=device.default_stream)
    buffer.fill(pattern, stream=device.default_stream)
    assert bytes(download(buffer, device.default_stream)) == pattern * (16 // len(pattern))


@on_new_thread
def test_a_bare_pointer_is_traced_to_its_device(last_device):
    device = using(last_device.index)
    buffer = device.allocate(64, stream=device.default_stream)
    bare = core.Buffer.from_handle(int(buffer.handle), 64)
    assert (bare.device_id, bare.is_host_accessible) == (device.device_id, False)


@pytest.mark.cudaly_devices(2)
@waits_across_devices
@on_new_thread
def test_a_pool_can_be_opened_to_a_peer():
    owner = using(0)
    if not owner.can_access_peer(1):
        pytest.skip("needs peer access")
    resource, producer = core.DeviceMemoryResource(owner, {"max_size": 32 << 20}), owner.create_stream()
    resource.peer_accessible_by = [1]
    buffer = resource.allocate(8, stream=producer)
    buffer.fill(9, stream=producer)
    consumer = using(1).create_stream()
    consumer.wait(producer)
    assert download(buffer, consumer) == [9] * 8


def counting_kernel(device):
    """A cubin, which the simulator runs by its line information."""
    source = 'extern "C" __global__ void add(unsigned char* count) { ++*count; }'
    options = core.ProgramOptions(arch=f"sm_{device.arch}", lineinfo=True)
    return core.Program(source, "c++", options).compile("cubin").get_kernel("add")


@on_new_thread
def test_a_built_graph_splits_joins_and_runs_twice():
    device, once = using(0), core.LaunchConfig(grid=1, block=1)
    stream, add, left_count, right_count = device.create_stream(), counting_kernel(device), pinned([0]), pinned([10])
    builder = device.create_graph_builder().begin_building()
    core.launch(builder, once, add, right_count)
    left, right = builder.split(2)
    core.launch(left, once, add, left_count)
    core.launch(right, once, add, right_count)
    builder = type(builder).join(left, right)
    core.launch(builder, once, add, right_count)
    graph = builder.end_building().complete()
    graph.upload(stream)
    graph.launch(stream)
    graph.launch(stream)
    stream.sync()
    assert (host_view(left_count)[0], host_view(right_count)[0]) == (2, 16)


@needs_core_1_3("may have no callbacks in graphs")
def test_a_graph_keeps_its_callback_and_then_lets_it_go():
    calls, callbacks = [], weakref.WeakSet()

    def run_a_graph():
        device = using(0)
        stream, builder = device.create_stream(), device.create_graph_builder().begin_building()
        callbacks.add(callback := lambda: calls.append("called"))
        builder.callback(callback)
        graph = builder.end_building().complete()
        builder.close()
        del callback
        graph.launch(stream)
        stream.sync()
        assert (calls, len(callbacks)) == (["called"], 1)

    in_thread(run_a_graph)
    assert eventually(lambda: not callbacks)  # cuda.core leaves that to the main thread
