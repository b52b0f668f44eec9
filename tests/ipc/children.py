"""What the tests' child processes run."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading

import cudaly
from cudaly import ipc

PATIENCE = 20


def send(sender, values, ending="close"):
    stream = cudaly.Stream(sender.device)
    for value in values:
        with sender.slot(PATIENCE) as out:
            out.fill(value, stream=stream)
    end(sender, ending)


def end(copy, ending):
    if ending == "close":
        copy.close()
    elif ending == "raise":
        sys.stderr = None
        raise ValueError
    elif ending == "kill":
        cudaly.synchronize(copy.device)
        os.kill(os.getpid(), signal.SIGKILL)


def send_behind_slow_work(sender):
    """Returns while its slot's work is still queued."""
    stream = cudaly.Stream(sender.device)
    hold = cudaly.sim.current().hold(stream)
    hold.__enter__()
    with sender.slot() as out:
        out.fill(7, stream=stream)
    timer = threading.Timer(0.1, hold.__exit__, (None, None, None))
    timer.daemon = True
    timer.start()


def send_on_a_thread(sender):
    cudaly.ipc.channel(1, "int8")
    threading.Timer(0.1, send, (sender, [7], "return")).start()


def pass_on_the_receiver(sender, receiver, results):
    multiprocessing.get_context("spawn").Process(target=report_all, args=(receiver, results)).start()
    send(sender, [7], "return")


def take(receiver, count, ending):
    for _ in range(count):
        with receiver.take(PATIENCE):
            pass
    end(receiver, ending)


def take_all(receiver):
    found = []
    try:
        while True:
            with receiver.take(PATIENCE) as array:
                found.append(array[0].item())
    except (EOFError, ipc.ProcessLostError) as error:
        return found, type(error)


def report_all(receiver, results):
    results.send(take_all(receiver))


def send_for_ever(sender, results):
    try:
        send(sender, itertools.count())
    except ipc.ProcessLostError:
        results.send("lost")


def take_for_ever(receiver, results):
    try:
        for expected in itertools.count():
            with receiver.take(PATIENCE) as array:
                assert array.to_numpy().tolist() == [expected] * array.size
            if expected == 3:
                results.send("flowing")
    except ipc.ProcessLostError:
        results.send("lost")


def describe(shared, visible, results):
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    results.recv()
    try:
        array = shared.open()
        results.send((array.to_numpy().tolist(), array.readonly, array.device.index))
    except cudaly.CudaError as error:
        results.send(error)


def obey(end, orders):
    """Does one step for each order, and answers with its outcome."""
    with contextlib.suppress(EOFError):
        while True:
            orders.send(step(end, *orders.recv()))


def step(end, action, value=None):
    try:
        if action == "nothing":
            return None
        if action == "close":
            return end.close()
        if action == "take":
            with end.take(0) as array:
                (outcome,) = set(array.to_numpy().tolist())
        else:
            with end.slot(0) as out:
                out.fill(value)
                out.device.synchronize()
                outcome = 1 // (action == "send")
        return outcome
    except (TimeoutError, EOFError, BrokenPipeError, ZeroDivisionError, ipc.ProcessLostError) as error:
        return type(error)
