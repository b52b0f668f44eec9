"""Worker processes that fill batches on the GPU and hand them over, until their parent goes."""

import contextlib
import multiprocessing
import queue
from importlib import import_module
from typing import Any

SLOTS = 2
SPAWN = multiprocessing.get_context("spawn")


def start_channel(size: int) -> Any:
    """Returns the receiver."""
    from cudaly import ipc

    sender, receiver = ipc.channel(size, "f4", slots=SLOTS)
    with sender:
        SPAWN.Process(target=_fill_slots, args=(sender,), daemon=True).start()
    return receiver


def start_torch_queue(size: int) -> Any:
    import_module("torch.multiprocessing")  # which teaches queues to send CUDA tensors
    batches = SPAWN.Queue(SLOTS)
    SPAWN.Process(target=_put_tensors, args=(batches, size), daemon=True).start()
    return batches


def _fill_slots(sender: Any) -> None:
    from cudaly import ipc

    with contextlib.suppress(BrokenPipeError, ipc.ProcessLostError):
        while True:
            with sender.slot() as out:
                out.fill(1)


def _put_tensors(batches: Any, size: int) -> None:
    torch, parent = import_module("torch"), multiprocessing.parent_process()
    batches.cancel_join_thread()
    while parent is not None and parent.is_alive():
        with contextlib.suppress(queue.Full):
            batches.put(torch.ones(size, device="cuda"), timeout=1)
