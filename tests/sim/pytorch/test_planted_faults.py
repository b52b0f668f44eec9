"""Ten programs, each with one stream fault, which `fixed` mends. A report must name the two lines marked `races`."""

import inspect
import threading

import pytest
import torch
from torch import nn

import cudaly

PROGRAMS = []


def program(function):
    PROGRAMS.append(pytest.param(function, id=function.__name__))
    return function


@program
def prefetch_without_wait(fixed):
    side, model = torch.cuda.Stream(), nn.Linear(8, 2).cuda()
    with torch.cuda.stream(side):
        batch = torch.ones(4, 8).pin_memory().cuda(non_blocking=True)  # races
    for _ in range(4):  # each makes the pinned allocator poll the upload's event
        torch.ones(4, 8).pin_memory()
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    model(batch)  # races


@program
def prefetch_without_record_stream(fixed):
    side, main, total = torch.cuda.Stream(), torch.cuda.current_stream(), torch.zeros(8, device="cuda")
    for host in [torch.ones(8).pin_memory() for _ in range(3)]:
        with torch.cuda.stream(side):
            batch = host.cuda(non_blocking=True)  # races
        main.wait_stream(side)
        if fixed:
            batch.record_stream(main)
        total += batch  # races
        del batch


@program
def side_stream_starts_too_early(fixed):
    side, x = torch.cuda.Stream(), torch.ones(16, device="cuda")
    y = x * 2  # races
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y.sum()  # races


@program
def offload_is_overwritten(fixed):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    state, host = torch.ones(16, device="cuda"), torch.empty(16).pin_memory()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        host.copy_(state, non_blocking=True)  # races
    if fixed:
        main.wait_stream(side)
    state.zero_()  # races


@program
def event_is_recorded_too_early(fixed):
    side, ready, x = torch.cuda.Stream(), torch.cuda.Event(), torch.zeros(16, device="cuda")
    ready.record()
    x.add_(1)  # races
    if fixed:
        ready.record()
    side.wait_event(ready)
    with torch.cuda.stream(side):
        x.exp()  # races


@program
def optimizer_does_not_wait_for_backward(fixed):
    side, weight = torch.cuda.Stream(), torch.ones(4, 4, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    loss = (weight @ torch.ones(4, device="cuda")).sum()
    side.wait_stream(torch.cuda.current_stream())
    loss.backward()  # races
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        optimizer.step()  # races


@program
def copy_to_a_peer_does_not_wait(fixed):
    side = torch.cuda.Stream(0)
    with torch.cuda.stream(side):
        activations = torch.ones(16, device="cuda:0")  # races
    if fixed:
        torch.cuda.current_stream(0).wait_stream(side)
    activations.to("cuda:1")  # races


@program
def graph_input_is_refilled_during_a_replay(fixed):
    side, graph, static = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.ones(16, device="cuda")
    with torch.cuda.graph(graph):
        static.sin()
    torch.cuda.synchronize()
    graph.replay()  # races
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        static.fill_(2)  # races
    torch.cuda.synchronize()


@program
def thread_hands_over_without_an_event(fixed):
    side, made = torch.cuda.Stream(), []

    def produce():
        with torch.cuda.stream(side):
            made.append(torch.full((16,), 3.0, device="cuda"))  # races
            made.append(side.record_event())

    (thread := threading.Thread(target=produce)).start()
    thread.join()
    if fixed:
        made[1].wait()
    made[0].square()  # races


@program
def cudaly_does_not_know_of_torchs_stream(fixed):
    side, array = torch.cuda.Stream(), cudaly.zeros(16, "float32")
    tensor = torch.from_dlpack(array)
    torch.cuda.synchronize()
    with torch.cuda.stream(side), cudaly.using(writes=[array] if fixed else [], stream=side):
        tensor.add_(1)  # races
    array.to_numpy()  # races
    side.synchronize()


@pytest.mark.cudaly_expect("race")
@pytest.mark.parametrize("run", PROGRAMS)
def test_the_fault_is_reported_with_its_two_lines(run, cudaly_machine):
    lines, first = inspect.getsourcelines(run)
    marked = {(__file__, first + index) for index, line in enumerate(lines) if line.endswith("# races\n")}
    known = len(cudaly_machine.problems())
    run(fixed=False)
    races = cudaly_machine.problems()[known:]
    assert marked in [{(call.file, call.line) for call in race.operations} for race in races]
    assert any(("record_stream" if "record_stream" in run.__name__ else "wait_stream") in race.cure for race in races)


@pytest.mark.parametrize("run", PROGRAMS)
def test_its_twin_is_not_reported(run, cudaly_machine):
    known = len(cudaly_machine.problems())
    run(fixed=True)
    assert cudaly_machine.problems()[known:] == []
