"""Both ends of a channel in one process."""

import asyncio
import pickle
import threading

import numpy as np
import pytest
from support import ILLEGAL_ADDRESS, PATIENCE, counting_calls, raised, raw_stream, stalled

import cudaly
from cudaly import ipc


@pytest.fixture
def ends(last_device):
    sender, receiver = ipc.channel(4, np.int32, device=last_device)
    with sender, receiver:
        yield sender, receiver


def send(sender, value, stream=None):
    with sender.slot(PATIENCE) as out:
        out.fill(value, stream=stream)


def take(receiver, timeout=PATIENCE):
    with receiver.take(timeout) as array:
        return array[0].item()


@pytest.mark.parametrize(("shape", "dtype"), [((2, 3), "float16"), ((), "int8"), ((0, 2), "int32"), (3, "i2,f8")])
def test_arrays_arrive_in_order_and_then_the_end(shape, dtype):
    sender, receiver = ipc.channel(shape, dtype, slots=3)
    batches = [np.full(shape, number, dtype) for number in range(3)]
    for batch in batches:
        with sender.slot() as out:
            out.copy_from(batch)
    sender.close()
    for batch in batches:
        with receiver.take(PATIENCE) as array:
            np.testing.assert_array_equal(array.to_numpy(), batch, strict=True)
    for _ in range(2):
        with pytest.raises(EOFError):
            take(receiver)


def test_nothing_is_copied(ends, cudaly_machine):
    sender, receiver = ends
    with counting_calls() as calls:
        send(sender, 1)
        with receiver.take(PATIENCE):
            pass
    assert calls["cuMemsetD32Async"] == 1 and not any("cpy" in name for name in calls)


def test_a_slot_waits_for_its_work_and_keeps_its_place(ends):
    sender, receiver = ends
    slow, quick = cudaly.Stream(sender.device), cudaly.Stream(sender.device)
    with stalled(slow):
        send(sender, 1, slow)
        send(sender, 2, quick)
        sender.close()
        with pytest.raises(TimeoutError):
            take(receiver, 0.05)
    assert [take(receiver), take(receiver)] == [1, 2]
    with pytest.raises(EOFError):
        take(receiver)


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_slot_is_free_only_after_the_work_that_was_queued_on_it(is_exported):
    sender, receiver = ipc.channel(4, np.int32, slots=1)
    send(sender, 1)
    with raw_stream() as handle, stalled(stream := cudaly.Stream.from_external(handle, 0)):
        with receiver.take(PATIENCE) as array:
            copy = array.__dlpack__(stream=handle) if is_exported else array.copy(stream=stream)
        with pytest.raises(TimeoutError, match="a free slot"):
            sender.slot(0.05).__enter__()
    send(sender, 2)
    assert take(receiver) == 2 and (is_exported or copy[0].item() == 1)


def test_a_slot_whose_statement_raises_is_not_sent_and_can_be_used_again():
    sender, receiver = ipc.channel(4, np.int32, slots=1)
    with pytest.raises(ZeroDivisionError), sender.slot() as out:
        out.fill(1)
        out.fill(1 // 0)
    send(sender, 2)
    assert take(receiver) == 2
    with pytest.raises(TimeoutError):
        take(receiver, 0)


def test_an_array_and_its_views_are_refused_after_the_statement(ends):
    sender, receiver = ends
    with sender.slot() as out:
        (part := out[:2]).fill(1)
        out.fill(1)
    for late in (out, part):
        with pytest.raises(cudaly.ClosedError):
            late.fill(2)
    assert take(receiver) == 1


def test_a_graph_over_a_slot_is_ordered_at_each_turn():
    sender, receiver = ipc.channel(4, np.int32, slots=1)
    source, stream = cudaly.zeros(4, np.int32), cudaly.Stream()
    step = cudaly.graphed(lambda out: out.copy_from(source))
    for value in range(3):
        source.fill(value)
        with sender.slot(PATIENCE) as out, stream:
            step(out)
        assert take(receiver) == value


def test_a_sender_learns_at_once_that_the_receiver_has_closed(ends):
    sender, receiver = ends
    send(sender, 1)
    with receiver.take(PATIENCE) as array:
        receiver.close()
        with pytest.raises(BrokenPipeError):
            send(sender, 2)
        assert array[0].item() == 1
    with pytest.raises(cudaly.ClosedError):
        receiver.take()


def test_closing_inside_a_slot_says_that_it_was_not_sent(ends):
    sender, receiver = ends
    with pytest.raises(cudaly.ClosedError, match="not sent"), sender.slot():
        sender.close()
    with pytest.raises(EOFError):
        take(receiver)


def test_an_error_that_leaves_a_sender_s_with_statement_is_no_clean_end(ends):
    sender, receiver = ends
    with pytest.raises(KeyError), sender:
        send(sender, 1)
        raise KeyError
    assert (take(receiver), type(raised(take, receiver))) == (1, ipc.ProcessLostError)


def test_a_dropped_end_counts_as_closed_and_a_kept_error_keeps_no_end_open():
    sender, receiver = ipc.channel(4, np.int32)
    del sender
    with pytest.raises(EOFError):
        take(receiver)
    sender, receiver = ipc.channel(4, np.int32)
    kept = raised(take, receiver, 0)
    receiver.close()
    assert (type(kept), type(raised(send, sender, 1))) == (TimeoutError, BrokenPipeError)


def test_closing_ends_another_thread_s_wait(ends):
    timer = threading.Timer(0.05, ends[1].close)
    timer.start()
    with pytest.raises(cudaly.ClosedError):
        take(ends[1], None)
    timer.join()


def test_tasks_wait_together_and_a_cancelled_one_takes_nothing(ends):
    sender, receiver = ends

    async def take_one():
        async with receiver.take(PATIENCE) as array:
            return await array[0].item_async()

    async def main():
        tasks = [asyncio.create_task(take_one()) for _ in range(6)]
        await asyncio.sleep(0.01)
        tasks.pop(0).cancel()
        for value in range(5):
            async with sender.slot(PATIENCE) as out:
                out.fill(value)
        assert sorted(await asyncio.gather(*tasks)) == list(range(5))
        with pytest.raises(TimeoutError):
            async with receiver.take(0.01):
                pass

    asyncio.run(main())


def test_a_taken_array_goes_to_another_device(ends):
    sender, receiver = ends
    send(sender, 5)
    with receiver.take(PATIENCE) as array:
        moved = array.to(0)
    assert moved.to_numpy().tolist() == [5] * 4


@pytest.mark.cudaly_isolated
def test_a_fault_in_a_slot_s_work_reaches_both_ends(cudaly_machine):
    sender, receiver = ipc.channel(4, np.int32, device=1)
    cudaly_machine.fail("cuEventQuery", ILLEGAL_ADDRESS, device=1)
    for _ in range(2):
        assert raised(send, sender, 1).device == 1
    with pytest.raises(ipc.ProcessLostError):
        take(receiver)


@pytest.mark.cudaly_isolated(virtual_memory=False)
def test_a_device_without_virtual_memory_is_named():
    for make in (lambda: ipc.channel(4, np.int32), lambda: ipc.publish(cudaly.zeros(4))):
        with pytest.raises(cudaly.CudaError, match=r"cuda:0 .* lacks virtual memory management"):
            make()


@pytest.mark.parametrize(
    "name",
    [
        "cuMemCreate",
        "cuMemExportToShareableHandle",
        "cuMemImportFromShareableHandle",
        "cuMemAddressReserve",
        "cuMemMap",
        "cuMemSetAccess",
    ],
)
def test_a_failed_call_leaves_nothing_behind(cudaly_machine, name):
    cudaly_machine.fail(name, 999)
    with pytest.raises(cudaly.CudaError, match=name):
        ipc.publish(cudaly.zeros(4))


def test_bad_requests(ends):
    sender, receiver = ends
    with pytest.raises(ValueError):
        ipc.channel(4, np.int32, slots=0)
    with pytest.raises(TypeError):
        ipc.channel(4, object)
    with pytest.raises(cudaly.OutOfMemoryError):
        ipc.channel(1 << 42, np.int8)
    with pytest.raises(ValueError):
        receiver.take(-1)
    with pytest.raises(TypeError):
        ipc.publish(np.ones(2))
    with pytest.raises(TypeError, match="child that is being started"):
        pickle.dumps(sender)
    with cudaly.capture(), pytest.raises(cudaly.CaptureError):
        send(sender, 1)
