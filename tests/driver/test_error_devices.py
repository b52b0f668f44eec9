"""Failures by device: `CudaError.device`, and `machine.fail(device=)`."""

import pickle

import pytest
from support import ILLEGAL_ADDRESS, UNKNOWN, raised, run_script

import cudaly
from cudaly.kernels import kernel


@kernel("__global__ void nothing() {}")
def nothing() -> None: ...


def replay(device):
    with cudaly.capture(cudaly.Stream(device)) as graph:
        cudaly.zeros(1)
    graph.replay()


CALLS = {
    "cuStreamCreateWithPriority": cudaly.Stream,
    "cuStreamQuery": lambda device: cudaly.Stream(device).query(),
    "cuEventQuery": lambda device: cudaly.Stream(device).record_event().query(),
    "cuCtxRecordEvent": lambda device: (cudaly.Stream(device), cudaly.synchronize(device)),
    "cuMemGetInfo": lambda device: cudaly.Device(device).memory_info(),
    "cuDeviceGetAttribute": lambda device: cudaly.Device(device).attribute(cudaly.DeviceAttribute.WARP_SIZE),
    "cuMemAllocFromPoolAsync": lambda device: cudaly.empty(1, device=device),
    "cuMemPoolTrimTo": lambda device: cudaly.MemoryPool(device).trim(),
    "cuMemcpyAsync": lambda device: cudaly.to_device([1], device),
    "cuMemcpyPeerAsync": lambda device: cudaly.zeros(1, device=device).to(2),
    "cuLaunchKernel": lambda device: nothing.configure(1, 1, stream=cudaly.Stream(device))(),
    "cuGraphLaunch": replay,
}


ALONE = {"cuMemcpyPeerAsync": pytest.mark.cudaly_isolated}  # peer access from another test would make it a plain copy


@pytest.mark.parametrize("name", [pytest.param(name, marks=ALONE.get(name, ())) for name in CALLS])
def test_only_the_chosen_device_fails_and_its_error_names_it(cudaly_machine, name):
    CALLS[name](1)
    cudaly_machine.fail(name, UNKNOWN, after=1, device=cudaly.Device(1))
    for device in (0, 1, 0):
        CALLS[name](device)
    with pytest.raises(cudaly.CudaError, match=name) as caught:
        CALLS[name](1)
    assert caught.value.device is cudaly.Device(1)


@pytest.mark.cudaly_isolated
def test_a_fault_is_blamed_on_its_own_device_wherever_it_shows(cudaly_machine):
    finished = cudaly.zeros(1, device=1)
    cudaly.synchronize(1)
    unfinished, target = cudaly.zeros(1, device=1), cudaly.zeros(1, device=0)
    cudaly_machine.fail("cuStreamQuery", ILLEGAL_ADDRESS, device="cuda:1")
    assert raised(cudaly.default_stream(1).query).device == 1
    for source in (finished, unfinished):
        assert raised(target.copy_from, source).device == 1
    assert target.item() == 0


def test_an_error_goes_to_another_process_whatever_that_can_see(last_device, cudaly_machine):
    error = raised(cudaly.empty, 1 << 42, device=last_device)
    assert pickle.loads(pickle.dumps(error)).device is last_device and cudaly.CudaError().device is None
    program = (
        f"import pickle, cudaly; e = pickle.loads({pickle.dumps(error)}); print(cudaly.is_initialized(), e.device)"
    )
    assert run_script(program, devices=1) == "False None"


@pytest.mark.parametrize(("device", "error"), [(9, ValueError), ("cpu", TypeError), (True, TypeError)])
def test_a_failure_needs_a_device_that_exists(cudaly_machine, device, error):
    with pytest.raises(error):
        cudaly_machine.fail("cuInit", 1, device=device)
