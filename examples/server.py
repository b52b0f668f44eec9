"""An inference server on every GPU, with batches, timeouts, back-pressure, and a GPU that fails.

Each GPU has a graph for each batch size, and these share their scratch memory. It takes a batch only when its pool has
room for the answer, so a slow GPU takes fewer, and callers wait when the queue is full. If a GPU faults, its requests
go to the others. On the simulator the last of several GPUs does.

It needs NVRTC. With no GPU: CUDALY_SIM=2 python examples/server.py
"""

import asyncio
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import cudaly
from cudaly.kernels import In, Out, kernel

F = np.float32
WIDTH = 8
BATCH_SIZES = (8, 4, 2, 1)  # the largest first, so that the others fit in its scratch memory
BATCHES_IN_FLIGHT = 2
WEIGHTS = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH), F)

SOURCE = """
// One block for each request, and one thread for each output.
__global__ void layer(const float* weights, const float* x, float* y) {
  float sum = 0;
  for (int i = 0; i < blockDim.x; i++) sum += x[blockIdx.x * blockDim.x + i] * weights[i * blockDim.x + threadIdx.x];
  y[blockIdx.x * blockDim.x + threadIdx.x] = max(sum, 0.f);
}
"""


@kernel(SOURCE)
def layer(weights: In[F], x: In[F], y: Out[F]) -> None: ...


class Request(NamedTuple):
    values: NDArray[F]
    answer: asyncio.Future[NDArray[F]]


class Worker:
    def __init__(self, device: cudaly.Device) -> None:
        self.stream = cudaly.Stream(device)
        self.rows = cudaly.zeros((BATCH_SIZES[0], WIDTH), device=device)  # each graph's input and output
        self.answers = cudaly.MemoryPool(device, limit=BATCHES_IN_FLIGHT * self.rows.nbytes)
        self.unanswered: dict[int, list[Request]] = {}
        self.outcome = "is well"
        weights, scratch = cudaly.to_device(WEIGHTS, device), cudaly.MemoryPool(device)
        self.graphs = {size: self.capture(size, weights, scratch) for size in BATCH_SIZES}

    def capture(self, size: int, weights: cudaly.DeviceArray[F], scratch: cudaly.MemoryPool) -> cudaly.Graph:
        with cudaly.capture(self.stream, pool=scratch) as graph:
            hidden = cudaly.empty((size, WIDTH))
            layer[size, WIDTH](weights[0], self.rows, hidden)
            layer[size, WIDTH](weights[1], hidden, self.rows)
        return graph

    async def serve(self, requests: asyncio.Queue[Request]) -> None:
        try:
            with self.stream:
                async with asyncio.TaskGroup() as replies:
                    while True:
                        result = await cudaly.empty_async(self.rows.shape, pool=self.answers)
                        batch = await next_batch(requests)
                        self.unanswered[id(batch)] = batch
                        self.rows[: len(batch)].copy_from(np.stack([request.values for request in batch]))
                        self.graphs[min(size for size in BATCH_SIZES if size >= len(batch))].replay()
                        result.copy_from(self.rows)
                        replies.create_task(self.reply(batch, result))
        except* cudaly.FatalDeviceError:
            self.outcome = "has failed, and the others took its requests"
            for batch in self.unanswered.values():
                for request in batch:
                    await requests.put(request)

    async def reply(self, batch: list[Request], result: cudaly.DeviceArray[F]) -> None:
        for request, row in zip(batch, await result.to_numpy_async(), strict=False):
            if not request.answer.done():  # or its caller has given up
                request.answer.set_result(row)
        result.close()
        del self.unanswered[id(batch)]


async def next_batch(requests: asyncio.Queue[Request]) -> list[Request]:
    first = await requests.get()
    return [first] + [requests.get_nowait() for _ in range(min(requests.qsize(), BATCH_SIZES[0] - 1))]


async def ask(requests: asyncio.Queue[Request], values: NDArray[F], timeout: float) -> NDArray[F]:
    async with asyncio.timeout(timeout):
        await requests.put(request := Request(values, asyncio.get_running_loop().create_future()))
        return await request.answer


async def main() -> None:
    requests: asyncio.Queue[Request] = asyncio.Queue(maxsize=16)
    workers = [Worker(device) for device in cudaly.devices()]
    if len(workers) > 1 and (machine := cudaly.sim.current()):
        machine.fail("cuGraphLaunch", 700, device=workers[-1].stream.device)
    inputs = np.random.default_rng(1).standard_normal((99, WIDTH), F)

    async with asyncio.TaskGroup() as group:
        serving = [group.create_task(worker.serve(requests)) for worker in workers]
        (impatient,) = await asyncio.gather(ask(requests, inputs[0], timeout=0), return_exceptions=True)
        outputs = await asyncio.gather(*(ask(requests, values, timeout=60) for values in inputs))
        for task in serving:
            task.cancel()

    assert isinstance(impatient, TimeoutError)
    np.testing.assert_allclose(outputs, ((inputs @ WEIGHTS[0]).clip(0) @ WEIGHTS[1]).clip(0), atol=1e-4)
    for worker in workers:
        print(f"{worker.stream.device} {worker.outcome}")


if __name__ == "__main__":
    asyncio.run(main())
