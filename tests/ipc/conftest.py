import gc
import multiprocessing
import os

import pytest
from support import PATIENCE, eventually

import cudaly


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture(scope="session")
def forkserver():
    """Its children start quickly, since it has imported all that they need and has not started the driver."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cudaly.ipc", "cudaly.sim", "cuda.bindings.driver"])
    first = context.Process()
    first.start()
    first.join()
    first.close()
    return context


@pytest.fixture
def start(forkserver):
    """Starts a child, which does not outlive the test."""
    children = []

    def start(target, *arguments, context=forkserver):
        children.append(child := context.Process(target=target, args=arguments))
        child.start()
        return child

    yield start
    for child in children:
        child.kill()
        child.join(PATIENCE)
        child.close()


@pytest.fixture(autouse=True)
def leaves_no_descriptor(forkserver, request):
    cudaly.synchronize()
    before, failures = open_descriptors(), request.session.testsfailed

    def are_closed():
        gc.collect()
        for device in cudaly.devices():
            device.synchronize()
        return open_descriptors() <= before

    is_isolated = request.node.get_closest_marker("cudaly_isolated")  # its device may have faulted
    yield
    if (
        cudaly.sim.current() and not is_isolated and request.session.testsfailed == failures
    ):  # a real driver opens files as it likes
        assert open_descriptors() <= before or eventually(are_closed, 2)
