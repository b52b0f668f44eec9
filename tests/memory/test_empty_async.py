"""Waiting for room."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest
from memory.support import MIB
from support import PATIENCE, stalled

import cudaly


def run(main):
    return asyncio.run(asyncio.wait_for(main, PATIENCE))


def request(pool, mebibytes):
    return asyncio.create_task(cudaly.empty_async(mebibytes * MIB, np.uint8, pool=pool))


def test_with_room_it_is_empty(last_device):
    array = run(cudaly.empty_async((2, 3), device=last_device))
    array.fill(1)
    assert (array.dtype, array.device, array.to_numpy().tolist()) == (np.float32, last_device, [[1] * 3] * 2)
    assert run(cudaly.empty_async(0, "int8")).shape == (0,)


def test_requests_are_served_in_order_and_a_cancelled_one_makes_way(pool):
    async def main():
        held = cudaly.empty(40 * MIB, np.uint8, pool=pool)
        tasks = [request(pool, size) for size in (50, 1, 30, 1, 2)]
        await asyncio.sleep(0.02)
        assert not any(task.done() for task in tasks)
        tasks[0].cancel()
        tasks[3].cancel()
        await tasks[1]
        await asyncio.sleep(0.02)
        assert not tasks[4].done()
        held.close()
        return [(await tasks[at]).size // MIB for at in (2, 4)]

    assert run(main()) == [30, 2]


def test_what_can_never_fit_is_refused_at_once_even_behind_others(pool):
    async def main():
        held, waiting = cudaly.empty(40 * MIB, np.uint8, pool=pool), request(pool, 40)
        for hopeless in (request(pool, 65), request(None, 1 << 22)):
            with pytest.raises(cudaly.OutOfMemoryError):
                await hopeless
        pool.close()
        with pytest.raises(cudaly.ClosedError):
            await waiting
        held.close()

    run(main())


@pytest.mark.parametrize("is_exported", [False, True])
def test_it_waits_for_dropped_memory_while_the_loop_goes_on(pool, a, b, is_exported):
    async def main():
        with stalled(a), stalled(b):
            array = cudaly.zeros(40 * MIB, np.uint8, pool=pool, stream=a)
            array[:8].copy(stream=b), array[:8].copy(stream=a)
            assert not is_exported or array.__cuda_array_interface__
            array.close()
            task = request(pool, 40)
            await asyncio.sleep(0.03)
            assert not task.done()
        return (await task).size

    assert run(main()) == 40 * MIB


def test_loops_on_several_threads_share_a_line(pool):
    served = []

    async def main():
        for _ in range(3):
            with contextlib.closing(await request(pool, 40)):
                await asyncio.sleep(0.002)
                served.append(1)

    threads = [threading.Thread(target=run, args=(main(),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(served) == 9


@pytest.mark.cudaly_isolated(memory=64 * MIB)
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_full_device_gets_the_caches_of_other_pools(is_closed):
    other = cudaly.MemoryPool()

    async def main():
        held = cudaly.zeros(40 * MIB, np.uint8, pool=other)
        task = request(None, 40)
        await asyncio.sleep(0.02)
        assert not task.done()
        held.close()
        if is_closed:
            other.close()
        return (await task).size

    assert run(main()) == 40 * MIB


@pytest.mark.usefixtures("clean")
def test_a_pool_s_limit_leaves_other_caches_alone(pool):
    cudaly.zeros(8 * MIB, np.uint8)
    cudaly.synchronize()
    held = cudaly.empty(40 * MIB, np.uint8, pool=pool)
    before = cudaly.memory_stats().reserved

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request(pool, 40), 0.02)

    run(main())
    with pytest.raises(cudaly.OutOfMemoryError):
        cudaly.empty_like(held, pool=pool)
    assert cudaly.memory_stats().reserved == before > pool.stats().reserved


@pytest.mark.usefixtures("clean")
def test_the_peak_of_reserved_memory_is_that_of_the_pools_together():
    def peak_after(*pools):
        arrays = [cudaly.empty(64 * MIB, np.uint8, pool=pool) for pool in pools]
        arrays.clear()
        for pool in pools:
            pool.trim()
        return cudaly.memory_stats().peak_reserved

    base = cudaly.memory_stats().reserved
    first, second = cudaly.MemoryPool(), cudaly.MemoryPool()
    assert peak_after(first) == peak_after(second) == base + 64 * MIB
    assert peak_after(first, second) == base + 128 * MIB
    arrays = [cudaly.empty(64 * MIB, np.uint8, pool=cudaly.MemoryPool()) for _ in range(3)]
    arrays.clear()
    assert cudaly.memory_stats().peak_reserved == base + 192 * MIB
