"""Sharing, reducing, waiting for room and tracing keep their element types."""

import asyncio
from typing import Literal, assert_type

import numpy as np

import cudaly
from cudaly import DeviceArray, ipc


async def main() -> None:
    assert_type(await cudaly.empty_async(4), DeviceArray[np.float32])
    array = assert_type(await cudaly.empty_async(4, np.int8), DeviceArray[np.int8])
    array.fill(1)
    cudaly.all_reduce([array], "max")
    with ipc.publish(array) as shared:
        assert_type(shared.open(), DeviceArray[np.int8])
    sender, receiver = assert_type(ipc.channel(4, np.int8), tuple[ipc.Sender[np.int8], ipc.Receiver[np.int8]])
    with sender, sender.slot() as out:
        assert_type(out, DeviceArray[np.int8]).fill(2)
    async with receiver.take(timeout=10) as taken:
        assert_type(await taken[0].item_async(), int)
    receiver.close()


with cudaly.trace_memory() as trace:
    asyncio.run(main())
assert_type(trace.at_peak()[0].held_by, Literal["array", "export", "graph", "stream"])
assert_type(trace.live(), list[cudaly.Allocation])
assert_type(cudaly.CudaError().device, cudaly.Device | None)
