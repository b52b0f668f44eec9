"""Real child processes, which end in every way."""

import multiprocessing
import random
import threading
import time
from collections import deque

import numpy as np
import pytest
from ipc import children
from support import PATIENCE, run_python

import cudaly
from cudaly import ipc


def answer(connection):
    assert connection.poll(PATIENCE)
    return connection.recv()


@pytest.fixture
def pipe():
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        yield ours, theirs


@pytest.mark.parametrize(
    ("ending", "error"), [("close", EOFError), ("return", EOFError), ("raise", ipc.ProcessLostError)]
)
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_what_a_child_has_sent_arrives_after_it_has_ended(start, ending, error, method):
    sender, receiver = ipc.channel(4, np.int32, slots=3)
    child = start(children.send, sender, range(3), ending, context=multiprocessing.get_context(method))
    sender.close()
    child.join(PATIENCE)
    assert children.take_all(receiver) == ([0, 1, 2], error)


def test_a_child_does_not_end_before_its_slots_are_sent(start, cudaly_machine):
    sender, receiver = ipc.channel(4, np.int32)
    start(children.send_behind_slow_work, sender)
    sender.close()
    assert children.take_all(receiver) == ([7], EOFError)


def test_the_end_comes_after_every_sender(start):
    sender, receiver = ipc.channel(4, np.int32)
    for first, ending in ((0, "close"), (100, "return"), (200, "close")):
        start(children.send, sender, range(first, first + 20), ending)
    sender.close()
    found, error = children.take_all(receiver)
    assert error is EOFError and sorted(found, key=lambda value: value // 100) == [
        *range(20),
        *range(100, 120),
        *range(200, 220),
    ]


def test_each_array_goes_to_one_receiver(start, pipe):
    sender, receiver = ipc.channel(4, np.int32)
    for _ in range(2):
        start(children.report_all, receiver, pipe[1])
    receiver.close()
    children.send(sender, range(30))
    (first, error), (second, other_error) = answer(pipe[0]), answer(pipe[0])
    assert sorted(first + second) == list(range(30)) and error is other_error is EOFError


def test_a_death_is_seen_while_other_copies_are_open_and_what_was_taken_stays(start):
    sender, receiver = ipc.channel(4, np.int32)
    child = start(children.send, sender, [7], "kill")
    with receiver.take(PATIENCE) as array:
        child.join(PATIENCE)
        assert children.take_all(receiver) == ([], ipc.ProcessLostError)
        assert array.to_numpy().tolist() == [7] * 4


def test_a_child_that_is_killed_as_it_starts_is_lost(start):
    sender, receiver = ipc.channel(4, np.int32)
    start(children.send, sender, [], context=multiprocessing.get_context("spawn")).kill()
    assert children.take_all(receiver) == ([], ipc.ProcessLostError)


def test_a_child_that_never_starts_is_not_missed(forkserver):
    sender, receiver = ipc.channel(4, np.int32)
    with pytest.raises(TypeError):
        forkserver.Process(args=(sender, threading.Lock())).start()
    sender.close()
    assert children.take_all(receiver) == ([], EOFError)


def test_a_child_s_copies_close_after_its_threads_and_before_it_joins_its_children(start, pipe):
    sender, receiver = ipc.channel(4, np.int32)
    start(children.send_on_a_thread, sender)
    sender.close()
    assert children.take_all(receiver) == ([7], EOFError)
    sender, receiver = ipc.channel(4, np.int32)
    start(children.pass_on_the_receiver, sender, receiver, pipe[1])
    sender.close()
    assert answer(pipe[0]) == ([7], EOFError)


@pytest.mark.parametrize(("ending", "error"), [("return", BrokenPipeError), ("kill", ipc.ProcessLostError)])
def test_a_sender_does_not_wait_for_a_receiver_that_has_gone(start, ending, error):
    sender, receiver = ipc.channel(4, np.int32)
    start(children.take, receiver, 1, ending)
    receiver.close()
    with pytest.raises(error):
        children.send(sender, range(9))


def test_a_parent_that_raises_does_not_wait_for_ever_for_its_child(tmp_path):
    (script := tmp_path / "parent.py").write_text("""
import multiprocessing
from cudaly import ipc

def work(sender):
    try:
        while True:
            with sender.slot():
                pass
    except ipc.ProcessLostError:
        print("lost")

if __name__ == "__main__":
    sender, receiver = ipc.channel(4, "int32")
    multiprocessing.get_context("spawn").Process(target=work, args=(sender,)).start()
    raise ValueError
""")
    assert run_python(script, timeout=PATIENCE).stdout == "lost\n"


def test_a_published_array_is_a_copy_that_outlives_its_publisher(start, pipe, last_device):
    array = cudaly.to_device(np.arange(6).reshape(2, 3), last_device)
    with ipc.publish(array.T) as shared:
        start(children.describe, shared, None, pipe[1])
        opened = shared.open()
    array.fill(0)
    pipe[0].send("open")
    assert (
        answer(pipe[0])
        == (opened.to_numpy().tolist(), True, last_device)
        == ([[0, 3], [1, 4], [2, 5]], True, last_device)
    )
    with pytest.raises(cudaly.ClosedError):
        shared.open()


@pytest.mark.cudaly_devices(2)
def test_processes_may_number_their_gpus_differently(start, pipe):
    shared = ipc.publish(cudaly.full(1, 7, device=1))
    for visible in (1, 0):
        start(children.describe, shared, cudaly.Device(visible).uuid, pipe[1])
        pipe[0].send("open")
        found = answer(pipe[0])
        assert found == ([7], True, 0) if visible else "which this process cannot see" in str(found)


@pytest.mark.parametrize("seed", range(12))
def test_random_steps_agree_with_a_model(start, seed):
    """The parent and two children hold copies of either end. They send, raise, take, close, and are killed."""
    rng = random.Random(seed)
    slots, pipes, processes = rng.randint(1, 3), {}, {}
    own = dict(zip("sr", ipc.channel(8, np.int32, slots=slots), strict=True))
    sides = {"s": "s", "r": "r"} | {name: rng.choice("sr") for name in "ab"}
    for name in "ab":
        pipes[name], theirs = multiprocessing.Pipe()
        processes[name] = start(children.obey, own[sides[name]], theirs)
        theirs.close()
        pipes[name].send(("nothing",))
        answer(pipes[name])

    def step(name, *order):
        if name in own:
            return children.step(own[name], *order)
        pipes[name].send(order)
        return answer(pipes[name])

    sent, is_lost = deque(), False
    for value in range(60):
        name, luck = rng.choice(sorted(sides)), rng.random()
        is_alone = len(set(sides.values())) == 1
        if luck < 0.04 and name in processes:
            processes[name].kill()
            processes[name].join()
            del sides[name]
            is_lost = True
        elif luck < 0.08:
            assert step(name, "close") is None
            del sides[name]
        elif sides[name] == "r":
            error = ipc.ProcessLostError if is_lost else EOFError if is_alone else TimeoutError
            assert step(name, "take") == (sent.popleft() if sent else error)
        elif is_alone or len(sent) == slots:
            error = ipc.ProcessLostError if is_lost else BrokenPipeError if is_alone else TimeoutError
            assert step(name, "send", value) is error
        elif luck < 0.25:
            assert step(name, "raise", value) is ZeroDivisionError
        else:
            assert step(name, "send", value) == 1
            sent.append(value)
        if not sides:
            break
    for connection in pipes.values():
        connection.close()


@pytest.mark.parametrize("victim", ["sender", "receiver"])
@pytest.mark.parametrize("seed", range(3))
def test_a_kill_at_any_moment_leaves_whole_arrays_and_no_wait(start, pipe, victim, seed):
    sender, receiver = ipc.channel(4, np.int32)
    producer, consumer = (
        start(children.send_for_ever, sender, pipe[1]),
        start(children.take_for_ever, receiver, pipe[1]),
    )
    sender.close()
    receiver.close()
    assert answer(pipe[0]) == "flowing"
    time.sleep(random.Random(seed).random() / 50)
    (producer if victim == "sender" else consumer).kill()
    assert answer(pipe[0]) == "lost"
