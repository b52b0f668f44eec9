"""Joins torch to the machine, as soon as it has been imported."""

from functools import partial

import torch

from cudaly.sim._api.dispatch import Dispatcher
from cudaly.sim._base import sites
from cudaly.sim._machine import Live, Machine
from cudaly.sim._problems import Call, stream_name
from cudaly.sim._torch import internals, polls, runtime

_CYCLES_PER_SECOND = 2e9


def install(machine: Machine) -> None:
    """A torch that lacks something still imports, and says what at its first use of a GPU."""
    try:
        _install(machine)
    except (AttributeError, ImportError, OSError, TypeError) as error:
        internals.refuse_cuda(
            f"torch {torch.__version__} lacks what cudaly's simulator needs ({error}). It is tested with 2.11 and 2.14."
        )


def _install(machine: Machine) -> None:
    from cudaly.sim._torch import nccl, operations, operators, randomness

    internals.require_all()
    runtime.release_gil_in_mutexes()
    queue = operations.Queue(machine._driver)
    operators.replace_kernels(queue)
    randomness.renew_at_replays(lambda: queue.capture(torch.cuda.current_device()))
    nccl.do_without_nccl()
    for function in (Dispatcher.dispatch, operations.Operator.run):
        internals.hide_from_dynamo(function.__code__)

    def sleep(cycles: int) -> None:
        task = operations.Task("torch.cuda._sleep", seconds=cycles / _CYCLES_PER_SECOND)
        queue.submit(task, torch.cuda.current_device())

    internals.replace_sleep(sleep)

    # These choose between kernels that only CUDA has and plain operators.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.mha.set_fastpath_enabled(False)
    internals.switch_off_jit_fuser()

    machine._dispatcher.libraries[runtime.ROW] = polls.screen
    machine._driver.reports.advise = _advise
    machine._caches.append(partial(_cached, machine))
    sites.fallbacks.append(internals.waiting_stack)


def _advise(first: Call, second: Call, fix: str) -> str:
    """How to mend a race in torch's terms. Its copies cannot be told from another library's."""
    operators = [getattr(call, "kernel", call.name).startswith("aten::") for call in (first, second)]
    copies = [call.name in ("cuMemcpyAsync", "cuMemcpyPeerAsync") for call in (first, second)]
    if not (any(operators) or all(copies)):
        return fix
    earlier, later = (stream_name(call.stream or 0) for call in (first, second))
    advice = f"Before {second.name}, make {later} wait for {earlier} with wait_stream or wait_event"
    if second.action == "writes":
        advice += (
            f". But if the first tensor was dropped, and torch gave its memory to the second, call its record_stream "
            f"with {earlier} before dropping it"
        )
    return advice


def _cached(machine: Machine) -> Live:
    """What torch keeps for reuse: all that it has made, less the tensors that are alive."""
    cached = runtime.live()
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return cached
    stats = [torch.cuda.memory_stats_as_nested_dict(device) for device in range(torch.cuda.device_count())]

    def total(name: str) -> int:
        return sum(each[name]["all"]["current"] for each in stats)

    # torch does not count the pieces of its expandable segments. Unlike cudaly, it keeps the handle of each.
    pieces = total("segment") + sum(each.references for each in list(machine._driver.virtual.physical.values()))
    return cached._replace(
        allocations=pieces - total("allocation"), nbytes=total("reserved_bytes") - total("allocated_bytes")
    )
