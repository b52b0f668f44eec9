"""A data loader whose worker processes build their batches on the GPU, and hand them over with no copy.

The data set is published once, and each worker opens it. All send on one channel, whose slots limit how far they run
ahead. If a worker dies, `take` raises instead of waiting for ever.

With no GPU: CUDALY_SIM=2 python examples/loader.py
"""

import contextlib
import itertools
import multiprocessing

import numpy as np
from numpy.typing import NDArray

import cudaly
from cudaly import ipc

WORKERS, SAMPLES, BATCH, WIDTH = 2, 96, 6, 32


def load(data: ipc.Shared[np.int32], batches: NDArray[np.int64], sender: ipc.Sender[np.int32]) -> None:
    samples = data.open()
    with cudaly.Stream(sender.device):
        for indices in batches:
            with sender.slot() as out:  # it is sent when these copies have finished
                for row, index in zip(out, indices, strict=True):
                    row.copy_from(samples[index])
    sender.close()


def main() -> None:
    table = np.arange(SAMPLES * WIDTH, dtype=np.int32).reshape(SAMPLES, WIDTH)
    shuffled = np.random.default_rng(0).permutation(SAMPLES).reshape(-1, BATCH)
    sender, receiver = ipc.channel((BATCH, WIDTH), np.int32, slots=2 * WORKERS)
    spawn = multiprocessing.get_context("spawn")
    with ipc.publish(cudaly.to_device(table)) as data, sender:  # the workers have their own copies of both
        workers = [spawn.Process(target=load, args=(data, shuffled[n::WORKERS], sender)) for n in range(WORKERS)]
        for worker in workers:
            worker.start()

    taken: list[cudaly.DeviceArray[np.int32]] = []
    with receiver, contextlib.suppress(EOFError):
        for device in itertools.cycle(cudaly.devices()):
            with receiver.take(timeout=60) as batch:  # its slot is free again when this copy has finished
                taken.append(batch.to(device))
    for worker in workers:
        worker.join()

    np.testing.assert_array_equal(np.sort(cudaly.gather(taken, 0).to_numpy(), axis=0), table)
    for device in cudaly.devices():
        print(f"{device}: {sum(batch.device == device for batch in taken)} batches")


if __name__ == "__main__":
    main()
