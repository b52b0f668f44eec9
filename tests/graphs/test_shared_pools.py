"""Graphs that share a pool."""

import random

import numpy as np
import pytest
from support import counting_calls

import cudaly

SIZE = 1024
NBYTES = 4 * SIZE


@pytest.fixture
def pool():
    with cudaly.MemoryPool() as pool:
        yield pool


def through_scratch(pool, value, size=SIZE):
    with cudaly.capture(pool=pool) as graph:
        result = cudaly.empty(size)
        result.copy_from(cudaly.full(size, value, np.float32))
    return graph, result


def values(array):
    return set(array.to_numpy().tolist())


def test_they_share_scratch_memory_and_take_turns(pool):
    sizes = [SIZE, SIZE // 2, SIZE // 8]
    graphs, results = zip(*[through_scratch(pool, size, size) for size in sizes], strict=True)
    assert pool.stats().allocated == NBYTES + 4 * sum(sizes)
    with counting_calls() as calls:
        for graph in graphs * 2:
            graph.replay(cudaly.Stream())
    assert list(map(values, results)) == [{size} for size in sizes] and not calls["cuMemcpyAsync"]
    for graph in graphs:
        graph.close()
    cudaly.synchronize()
    cudaly.empty_cache()
    assert pool.stats().allocated == 4 * sum(sizes)


def test_an_array_that_outlives_its_capture_survives_the_other_graph(pool):
    first, result = through_scratch(pool, 1)
    with cudaly.capture(pool=pool) as second:
        kept = cudaly.full(SIZE, 2, np.float32)
    assert pool.stats().allocated == 2 * NBYTES
    second.replay()
    first.replay(cudaly.Stream())
    assert (values(kept), values(result)) == ({2}, {1})


def test_an_array_that_is_dropped_after_its_capture_is_scratch_too(pool):
    graphs = []
    for value in range(5):
        with cudaly.capture(pool=pool) as graph:
            temporary = cudaly.full(SIZE, value, np.float32)
        graphs.append(graph)
    assert pool.stats().allocated == 2 * temporary.nbytes


@pytest.mark.parametrize("writer", ["host", "graph"])
def test_values_that_a_graph_needs_outlast_their_array(pool, writer):
    result = cudaly.zeros(SIZE)
    with cudaly.capture(pool=pool) as first:
        between = cudaly.empty(SIZE)
        between.fill(3) if writer == "graph" else result.copy_from(between)
    if writer == "graph":
        first.replay()
        with cudaly.capture(pool=pool) as first:
            result.copy_from(between)
    else:
        between.fill(3)
    del between
    with cudaly.capture(pool=pool) as other:
        cudaly.zeros(SIZE)
    other.replay()
    first.replay()
    assert values(result) == {3}


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_never_spoil_each_other_s_results(pool, seed):
    rng, streams, graphs, known = random.Random(seed), [cudaly.Stream() for _ in range(3)], [], {}
    for value in range(6):
        with cudaly.capture(pool=pool) as graph:
            made = [cudaly.full(SIZE, value, np.float32)]
            for _ in range(rng.randrange(4)):
                made = [*made[: rng.randrange(2)], made[-1][: rng.choice([SIZE, SIZE // 2])].copy()]
        graphs.append((graph, made, value))
        for _ in range(5):
            graph, made, written = rng.choice(graphs)
            graph.replay(rng.choice(streams))
            known[written] = made
            if len(made) > 1 and rng.random() < 0.3:
                made.pop(0)
        assert all(values(array) == {written} for written, made in known.items() for array in made)


@pytest.mark.cudaly_devices(2)
def test_the_pool_chooses_the_device():
    with cudaly.MemoryPool(1) as pool:
        assert through_scratch(pool, 1)[0].device == 1
        with pytest.raises(cudaly.InvalidDeviceError):
            cudaly.capture(cudaly.Stream(0), pool=pool).__enter__()
    with pytest.raises(cudaly.ClosedError):
        cudaly.capture(pool=pool)
    with pytest.raises(TypeError):
        cudaly.capture(pool=0)
