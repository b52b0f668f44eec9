"""What the simulator makes of the driver's freedoms: wrong programs get wrong numbers, and nothing crashes."""

import ctypes
import mmap

import numpy as np
import pytest
from cuda.bindings import driver as cu
from hypothesis import given, settings
from hypothesis import strategies as st
from sim.memory_support import (
    JUNK,
    KIB,
    MIB,
    address,
    allocate,
    filled,
    own_pool,
    pinned,
    read,
)
from sim.support import LEGACY, is_idle, new_stream, ok, own_context, recorded, run_fresh, status

pytestmark = pytest.mark.usefixtures("cudaly_machine", "context")


@pytest.mark.parametrize("size", [8, 5000, MIB + 5000])
@pytest.mark.cudaly_expect("uninitialized")
def test_fresh_and_reused_memory_is_junk_and_its_neighbours_are_left_alone(size):
    before, pointer, after = filled(512, 1), filled(size, 0), filled(512, 2)
    ok(cu.cuMemFree(pointer))
    assert allocate(size) == pointer
    assert set(read(pointer, size)) == set(read(allocate(size), size)) == set(pinned(size)) == {JUNK}
    assert read(before, 512) + read(after, 512) == [1] * 512 + [2] * 512


@pytest.mark.cudaly_expect("invalid-handle")
def test_live_and_free_memory(cudaly_machine, pool):
    def change():
        now = cudaly_machine.live()
        return now.allocations - start.allocations, now.nbytes - start.nbytes, now.pinned - start.pinned

    ok(cu.cuCtxSynchronize())
    start, free, array = cudaly_machine.live(), ok(cu.cuMemGetInfo())[0], np.zeros(8)
    plain, pooled, host = allocate(MIB), pool.allocate(100, LEGACY), pinned(8)
    ok(cu.cuMemHostRegister(array, 64, 0))
    assert change() == (2, MIB + 100, 2)
    assert ok(cu.cuMemGetInfo())[0] == free - MIB - pool["RESERVED_MEM_CURRENT"]
    ok(cu.cuMemFreeHost(host))
    ok(cu.cuMemHostUnregister(array))
    with cudaly_machine.hold(LEGACY):
        ok(cu.cuMemFreeAsync(plain, LEGACY))
        pool.free(pooled, LEGACY)
        ok(cu.cuMemPoolDestroy(pool.handle))
        assert change() == (0, 0, 0) and ok(cu.cuMemGetInfo())[0] < free - MIB
    ok(cu.cuCtxSynchronize())
    assert ok(cu.cuMemGetInfo())[0] == free


@pytest.mark.cudaly_expect("race")
def test_an_asynchronous_upload_of_pageable_memory_has_yet_to_arrive():
    pointer, stream = allocate(2), new_stream()
    ok(cu.cuMemcpyHtoDAsync(pointer, np.full(2, 1, "u1"), 2, stream))
    assert read(pointer, 2) == [JUNK] * 2
    ok(cu.cuStreamSynchronize(stream))
    assert read(pointer, 2) == [1, 1]


@pytest.mark.cudaly_expect("race")
def test_a_synchronous_upload_of_pageable_memory_has_yet_to_arrive():
    pointer, stream, seen = filled(2, 1), new_stream(), pinned(2)
    ok(cu.cuMemcpyHtoD(pointer, bytes([2, 2]), 2))
    ok(cu.cuMemcpyDtoHAsync(seen, pointer, 2, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert (seen.tolist(), read(pointer, 2)) == ([1, 1], [2, 2])


@pytest.mark.cudaly_expect("deadlock")
def test_a_synchronous_copy_that_gave_up_never_happens(cudaly_machine, monkeypatch):
    monkeypatch.setattr("cudaly.sim._state.waiting.DEADLOCK_SECONDS", 0)
    pointer, target = filled(2, 1), np.zeros(2, "u1")
    with cudaly_machine.hold(LEGACY):
        assert status(cu.cuMemcpyDtoH(target, pointer, 2)) == "TIMEOUT"
        assert status(cu.cuMemcpyHtoD(pointer, target, 2)) == "TIMEOUT"
    assert read(pointer, 2) == [1, 1] and not target.any()


@pytest.mark.parametrize(("waits", "expected"), [(True, 1), (False, 2)])
@pytest.mark.cudaly_expect("use-after-free", strict=False)
def test_a_free_that_does_not_wait_for_a_reader_gives_wrong_numbers(pool, waits, expected):
    owner, reader, seen = new_stream(), new_stream(), pinned(4)
    pointer = pool.allocate(4, owner)
    ok(cu.cuMemsetD8Async(pointer, 1, 4, owner))
    ok(cu.cuStreamWaitEvent(reader, recorded(owner), 0))
    ok(cu.cuMemcpyDtoHAsync(seen, pointer, 4, reader))
    if waits:
        ok(cu.cuStreamWaitEvent(owner, recorded(reader), 0))
    pool.free(pointer, owner)
    ok(cu.cuMemsetD8Async(pool.allocate(4, owner), 2, 4, owner))
    ok(cu.cuStreamSynchronize(owner))
    ok(cu.cuStreamSynchronize(reader))
    assert seen.tolist() == [expected] * 4


@pytest.mark.cudaly_expect("use-after-free")
def test_only_a_plain_free_waits_for_queued_work(pool):
    stream, seen = new_stream(), pinned(2)
    plain, pooled = allocate(1), pool.allocate(1, stream)
    ok(cu.cuMemsetD8Async(pooled, 1, 1, stream))
    ok(cu.cuStreamSynchronize(stream))
    ok(cu.cuMemsetD8Async(plain, 1, 1, stream))
    ok(cu.cuMemcpyDtoHAsync(seen, plain, 1, stream))
    ok(cu.cuMemcpyDtoHAsync(seen[1:], pooled, 1, stream))
    pool.free(pooled)
    ok(cu.cuMemFree(plain))
    assert seen.tolist() == [1, JUNK]


def test_another_stream_reuses_a_block_once_it_follows_the_free(cudaly_machine, pool):
    pool["RELEASE_THRESHOLD"] = 2**64 - 1
    first, middle, last = new_stream(), new_stream(), new_stream()
    early, late = pool.allocate(512, first), pool.allocate(512, first)
    with cudaly_machine.hold(first):
        pool.free(early, first)
        ok(cu.cuStreamWaitEvent(middle, recorded(first), 0))
        pool.free(late, first)
        assert pool.allocate(512, last) not in (early, late) and is_idle(last)
        ok(cu.cuStreamWaitEvent(last, recorded(middle), 0))
        pool["REUSE_FOLLOW_EVENT_DEPENDENCIES"] = 0
        assert pool.allocate(512, last) not in (early, late)
        pool["REUSE_FOLLOW_EVENT_DEPENDENCIES"] = 1
        assert pool.allocate(512, last) == early
        assert pool.allocate(512, last) != late
    ok(cu.cuStreamSynchronize(first))
    assert pool.allocate(512, new_stream()) == late


@pytest.mark.parametrize("parts", [1, 4])
def test_a_pool_that_is_short_adds_a_dependency(cudaly_machine, pool, parts):
    first, second = new_stream(), new_stream()
    with cudaly_machine.hold(first):
        for pointer in [pool.allocate(200 * MIB // parts, first) for _ in range(parts)]:
            pool.free(pointer, first)
        pool["REUSE_ALLOW_INTERNAL_DEPENDENCIES"] = 0
        assert status(cu.cuMemAllocFromPoolAsync(200 * MIB, pool.handle, second)) == "OUT_OF_MEMORY"
        pool["REUSE_ALLOW_INTERNAL_DEPENDENCIES"] = 1
        pool.allocate(200 * MIB, second)
        assert not is_idle(second)
    assert is_idle(second) and pool["RESERVED_MEM_HIGH"] <= 256 * MIB


STREAM = st.integers(0, 2)
STEP = st.tuples(st.sampled_from(["new", "new", "free", "free", "free now", "wait", "sync"]), STREAM, STREAM)


def test_a_well_ordered_program_keeps_its_values_however_blocks_are_reused():
    streams, seen = [new_stream() for _ in range(3)], pinned(60 * 8 * KIB).reshape(60, -1)

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(STEP, st.integers(1, 8 * KIB)), min_size=20, max_size=60))
    def check(program):
        live, sizes = [[], [], []], {}
        with own_pool(max_size=24 * KIB) as pool:
            for value, ((step, one, other), size) in enumerate(program):
                stream = streams[one]
                in_use = sum(-(-sizes[each] // 512) * 512 for blocks in live for _, each in blocks)
                if step == "new" and in_use + size > 24 * KIB:
                    assert status(cu.cuMemAllocFromPoolAsync(size, pool.handle, stream)) == "OUT_OF_MEMORY"
                elif step == "new":
                    live[one].append((pool.allocate(size, stream), value))
                    sizes[value] = size
                    ok(cu.cuMemsetD8Async(live[one][-1][0], value, size, stream))
                elif step == "free" and live[one]:
                    pointer, old = live[one].pop(other % len(live[one]))
                    ok(cu.cuMemcpyDtoHAsync(seen[old], pointer, sizes[old], stream))
                    pool.free(pointer, stream)
                elif step == "free now" and in_use + size <= 24 * KIB:
                    pool.free(pool.allocate(size, stream))
                elif step == "wait":
                    ok(cu.cuStreamWaitEvent(stream, recorded(streams[other]), 0))
                elif step == "sync":
                    ok(cu.cuStreamSynchronize(stream))
            for stream, blocks in zip(streams, live, strict=True):
                for pointer, old in blocks:
                    ok(cu.cuMemcpyDtoHAsync(seen[old], pointer, sizes[old], stream))
                    pool.free(pointer, stream)
            ok(cu.cuCtxSynchronize())
            assert pool["USED_MEM_CURRENT"] == pool["RESERVED_MEM_CURRENT"] == 0
        assert all((seen[value, :size] == value).all() for value, size in sizes.items())

    check()


@pytest.mark.cudaly_expect("out-of-bounds", "use-after-free")
def test_bad_ranges_are_refused():
    good, freed, host, freed_host, pageable = allocate(64), allocate(64), pinned(64), pinned(64), np.zeros(99, "u1")
    ok(cu.cuMemFree(freed))
    ok(cu.cuMemFreeHost(freed_host))
    results = [
        cu.cuMemcpy(good + 1, address(pageable), 64),
        cu.cuMemcpy(address(pageable), address(host), 65),
        cu.cuMemcpy(freed, good, 8),
        cu.cuMemcpy(address(freed_host), good, 8),
        cu.cuMemcpy(good, 0, 8),
        cu.cuMemcpy(address(pageable), address(pageable), 2**64 - 1),
        cu.cuMemcpyHtoD(address(pageable), host, 8),
        cu.cuMemcpyDtoH(good, good, 8),
        cu.cuMemsetD8(address(pageable), 0, 8),
        cu.cuMemsetD32(good, 0, 2**62),
        cu.cuMemsetD2D8(good, 32, 0, 8, 3),
        cu.cuMemHostRegister(4096, 8, 0),
        cu.cuMemHostRegister(good, 8, 0),
    ]
    assert [status(result) for result in results] == ["INVALID_VALUE"] * len(results)
    assert set(freed_host) == {JUNK}


@pytest.mark.cudaly_expect("use-after-free")
def test_bad_frees_are_refused():
    pointer, host = allocate(1000), pinned(8)
    assert status(cu.cuMemFree(pointer + 256)) == status(cu.cuMemFreeHost(pointer)) == "INVALID_VALUE"
    assert [status(cu.cuMemFree(pointer)) for _ in range(2)] == ["SUCCESS", "INVALID_VALUE"]
    assert [status(cu.cuMemFreeHost(host)) for _ in range(2)] == ["SUCCESS", "INVALID_VALUE"]


def test_a_read_only_mapping_is_registered_only_as_such():
    array, pointer = np.frombuffer(mmap.mmap(-1, 8, prot=mmap.PROT_READ), "u1"), allocate(8)
    assert status(cu.cuMemHostRegister(address(array), 8, 0)) == "INVALID_VALUE"
    ok(cu.cuMemHostRegister(address(array), 8, cu.CU_MEMHOSTREGISTER_READ_ONLY))
    assert status(cu.cuMemcpy(address(array), pointer, 8)) == "INVALID_VALUE"
    ok(cu.cuMemcpy(pointer, address(array), 8))
    assert read(pointer, 8) == [0] * 8


@pytest.mark.parametrize("upwards", [True, False])
@pytest.mark.cudaly_expect("uninitialized", strict=False)
def test_host_memory_that_was_unmapped_meanwhile_faults_the_context(cudaly_machine, upwards):
    before = cudaly_machine.live()
    with own_context():
        mapping, pointer, stream = mmap.mmap(-1, 64 * MIB), allocate(8), new_stream()
        host = address(np.frombuffer(mapping, "u1"))
        ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode(0)))  # only a graph uses pageable memory late
        ok(cu.cuMemcpyAsync(*((pointer, host) if upwards else (host, pointer)), 8, stream))
        executable = ok(cu.cuGraphInstantiate(graph := ok(cu.cuStreamEndCapture(stream)), 0))
        ok(cu.cuGraphLaunch(executable, stream))
        ok(cu.cuGraphExecDestroy(executable))
        ok(cu.cuGraphDestroy(graph))
        mapping.close()
        assert status(cu.cuStreamSynchronize(stream)) == status(cu.cuMemFree(pointer)) == "ILLEGAL_ADDRESS"
        assert cudaly_machine.live().allocations == before.allocations


@pytest.mark.parametrize("fills", [True, False])
def test_pinned_memory_that_the_program_has_protected_faults_the_context(fills):
    protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
        ("mprotect", ctypes.CDLL(None))
    )
    size = 3 * mmap.PAGESIZE
    with own_context():
        host, pointer, stream = ok(cu.cuMemAllocHost(size)), allocate(size), new_stream()
        page = host - host % mmap.PAGESIZE + mmap.PAGESIZE
        ok(cu.cuMemsetD8Async(host, 1, size, stream) if fills else cu.cuMemcpyAsync(pointer, host, size, stream))
        assert protect(page, mmap.PAGESIZE, 0) == 0
        outcome = status(cu.cuStreamSynchronize(stream))
        assert protect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE) == 0
        assert outcome == "ILLEGAL_ADDRESS"


@pytest.mark.cudaly_expect("uninitialized", "use-after-free")
def test_a_copy_of_pool_memory_needs_its_stream_s_context_and_a_memset_needs_access(context, pool):
    stream, plain, host = new_stream(), allocate(4), pinned(4)
    pooled = pool.allocate(4, stream)
    with own_context(1):
        assert status(cu.cuMemcpyDtoHAsync(host, pooled, 4, stream)) == "INVALID_CONTEXT"
        assert status(cu.cuMemsetD8(plain, 0, 4)) == status(cu.cuMemsetD8(pooled, 0, 4)) == "INVALID_VALUE"
        ok(cu.cuCtxEnablePeerAccess(context, 0))
        ok(pool.grant(1, flags=1))
        assert [status(cu.cuMemsetD8(each, 0, 4)) for each in (plain, pooled)] == ["SUCCESS", "INVALID_VALUE"]
        ok(cu.cuMemcpyDtoH(host, pooled, 4))


def test_copies_and_memsets_take_simulated_time():
    def milliseconds(work):
        start = recorded(LEGACY)
        ok(work())
        end = recorded(LEGACY)
        ok(cu.cuEventSynchronize(end))
        return ok(cu.cuEventElapsedTime(start, end))

    size = 10_000_000
    pointer, host, pageable = allocate(size), pinned(size), np.zeros(size, "u1")
    assert milliseconds(lambda: cu.cuMemcpyHtoDAsync(pointer, host, size, LEGACY)) == pytest.approx(0.4, abs=0.01)
    assert milliseconds(lambda: cu.cuMemcpyHtoDAsync(pointer, pageable, size, LEGACY)) == pytest.approx(1, abs=0.01)
    assert 0.01 < milliseconds(lambda: cu.cuMemsetD8Async(pointer, 0, size, LEGACY)) < 0.02


@pytest.mark.cudaly_expect("uninitialized")
def test_an_allocation_s_bytes_can_be_used_in_place(cudaly_machine):
    pointer = allocate(MIB)
    array = np.frombuffer(cudaly_machine._driver.memory.address_space.view(pointer + 9000, 4), "u1")
    array[1:3] += 1
    assert read(pointer + 8999, 6) == [JUNK, JUNK, JUNK + 1, JUNK + 1, JUNK, JUNK]


def test_huge_and_many_allocations_take_up_no_memory_until_written():
    assert run_fresh("""
        import resource
        from cudaly import sim
        from sim.memory_support import *
        from sim.support import own_context

        def usage():
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * 4096, len(open("/proc/self/maps").readlines())

        sim.start(devices=8, memory=80 * GIB)
        ok(cu.cuInit(0))
        before = usage()
        for device in range(8):
            with own_context(device):
                end = allocate(79 * GIB) + 79 * GIB
                for _ in range(200):
                    ok(cu.cuMemsetD8(allocate(8), 1, 8))
                ok(cu.cuMemsetD2D8(end - 78 * GIB - 2, GIB, device, 2, 79))
                assert read(end - 3, 3) == [JUNK, device, device]
        after = usage()
        print(after[0] - before[0] < 32 * MIB, after[1] - before[1] < 50)
    """) == ["True True"]


@pytest.mark.parametrize(
    ("options", "program", "expected"),
    [
        (
            "memory_pools=False",
            "ok(cu.cuDeviceGetAttribute(cu.CUdevice_attribute(115), 0)), status(cu.cuMemAllocAsync(8, 1)), "
            "status(create_pool()), status(cu.cuDeviceGetDefaultMemPool(0)), read(filled(1, 4), 1)",
            "0 NOT_SUPPORTED NOT_SUPPORTED NOT_SUPPORTED [4]",
        ),
        (
            "memory=MIB, peer_access=False",
            "status((pool := Pool()).grant(1)), status(cu.cuMemAllocFromPoolAsync(8, pool.handle, 1)), "
            "status(pool.grant(1, 0)), pool.allocate(MIB, 1) > 0, status(pool.grant(1)), "
            "status(cu.cuMemAlloc(1)), ok(cu.cuMemGetInfo())",
            "SUCCESS OUT_OF_MEMORY SUCCESS True INVALID_DEVICE OUT_OF_MEMORY (0, 1048576)",
        ),
    ],
    ids=["no pools", "small and no peers"],
)
def test_other_machines(options, program, expected):
    assert run_fresh(f"""
        import resource
        from cudaly import sim
        from sim.memory_support import *
        from sim.support import own_context, status

        resource.setrlimit(resource.RLIMIT_AS, (64 * GIB, 64 * GIB))
        sim.start({options})
        ok(cu.cuInit(0))
        with own_context():
            print({program})
    """) == [expected]


def test_cuda_core_s_buffers_and_copies(context):
    core = pytest.importorskip("cuda.core")
    device = core.Device(0)
    device.set_current()
    stream = device.create_stream()
    resource = core.DeviceMemoryResource(device, core.DeviceMemoryResourceOptions(max_size=32 * MIB))
    first, second = device.allocate(16, stream=stream), resource.allocate(16, stream=stream)
    host = core.LegacyPinnedMemoryResource().allocate(16)
    ctypes.memset(int(host.handle), 0, 16)
    first.fill(7, stream=stream)
    second.copy_from(first, stream=stream)
    second.copy_to(host, stream=stream)
    stream.sync()
    assert np.from_dlpack(host).view("u1").tolist() == [7] * 16
    assert resource.attributes.used_mem_current == 16
    for each in (first, second, host, resource, stream):
        each.close()
    ok(cu.cuCtxSetCurrent(context))
