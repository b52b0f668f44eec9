"""When operators run, what they count as touching, and how they fail."""

import warnings

import pytest
import torch
from torch import nn

import cudaly

F = nn.functional


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def on_two_streams(first, second):
    torch.cuda.synchronize()
    for work in (first, second):
        with torch.cuda.stream(torch.cuda.Stream()):
            work()
    torch.cuda.synchronize()


def test_an_operator_runs_as_late_as_it_may():
    host = torch.ones(4).pin_memory()
    doubled = host.cuda(non_blocking=True) * 2
    host.fill_(5)
    assert doubled.tolist() == [10] * 4


def test_a_cpu_scalar_is_read_at_the_call():
    scale = torch.tensor(2.0)
    scaled = ones(2) * scale
    scale.fill_(7)
    assert scaled.tolist() == [2, 2]


def test_an_operator_keeps_no_tensor(cudaly_machine):
    with cudaly_machine.hold(torch.cuda.current_stream()):
        x = ones(1000)
        address, total = x.data_ptr(), x.sum()
        del x
        assert torch.zeros(1000, device="cuda").data_ptr() == address
    assert total.item() == 1000


def test_a_held_stream_is_busy(cudaly_machine):
    with cudaly_machine.hold(side := torch.cuda.Stream()), torch.cuda.stream(side):
        x = ones(3, dtype=torch.int64) // ones(3, dtype=torch.int64)
        done = side.record_event()
        assert not done.query() and not side.query()
    assert done.query() and x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", [torch.cuda.Event, torch.Event])
def test_the_programs_own_poll_succeeds_and_orders(kind):
    side, done = torch.cuda.Stream(), kind()
    with torch.cuda.stream(side):
        x = ones(2)
        done.record()
    assert done.query()
    assert (x + 1).tolist() == [2, 2]


def test_a_repeated_poll_succeeds_whoever_makes_it():
    done = torch.Event()
    ones(2)
    done.record()
    poll = done.query
    assert any(poll() for _ in range(2000))


def test_a_loop_that_never_waits_reuses_its_pinned_memory(cudaly_machine):
    before = cudaly_machine.live().pinned
    for _ in range(400):
        torch.ones(100).pin_memory().cuda(non_blocking=True)
    assert cudaly_machine.live().pinned - before < 150


VIEWS = {
    "halves": lambda x: (x[:4], x[4:]),
    "columns": lambda x: (x[..., ::2], x[..., 1::2]),
    "blocks": lambda x: (x[::2, :3, 1:5:2], x[::2, :3, 2:6:2]),
    "transposed": lambda x: (x.mT[:, 1], x.mT[:, 2].expand(1, -1, -1)[0]),
}


@pytest.mark.parametrize("split", VIEWS.values(), ids=VIEWS)
def test_disjoint_views_do_not_race(split):
    first, second = split(x := torch.zeros(8, 7, 6, device="cuda"))
    on_two_streams(lambda: first.add_(1), lambda: second.add_(1))
    assert x.sum().item() == first.numel() + second.numel()


INDEXED = {
    "index_put": lambda x, rows: x.index_put_((rows,), x.new_ones(())),
    "index_put in two axes": lambda x, rows: x.index_put_((rows, rows % 2), x.new_ones(())),
    "index_copy": lambda x, rows: x.index_copy_(0, rows, x.new_ones(2, 6)),
    "index_add along the last axis": lambda x, rows: x.index_add_(-1, rows, x.new_ones(6, 2)),
    "scatter": lambda x, rows: x.scatter_(0, rows[:, None], 1.0),
    "put": lambda x, rows: x.put_(rows, x.new_ones(2)),
}


@pytest.mark.parametrize("write", INDEXED.values(), ids=INDEXED)
def test_disjoint_indices_do_not_race(write):
    x, rows = torch.zeros(6, 6, device="cuda"), torch.tensor([[0, 3], [1, 5]], device="cuda")
    on_two_streams(lambda: write(x, rows[0]), lambda: write(x, rows[1]))
    assert torch.equal(x.cpu(), write(write(torch.zeros(6, 6), rows[0].cpu()), rows[1].cpu()))


@pytest.mark.cudaly_expect("race")
@pytest.mark.parametrize("write", INDEXED.values(), ids=INDEXED)
def test_a_shared_index_races(write):
    x, rows = torch.zeros(6, 6, device="cuda"), torch.tensor([[0, 3], [3, 5]], device="cuda")
    on_two_streams(lambda: write(x, rows[0]), lambda: write(x, rows[1]))


@pytest.mark.parametrize("row", [0, pytest.param(2, marks=pytest.mark.cudaly_expect("race"))])
def test_a_lookup_reads_only_its_rows(row):
    table, tokens = ones(4, 3), torch.tensor([1, 2], device="cuda")
    on_two_streams(lambda: F.embedding(tokens, table), table[row].zero_)


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.cudaly_expect("race"))])
def test_batch_norm_writes_its_statistics_only_in_training(training):
    x, mean, variance = ones(4, 3), ones(3), ones(3)
    on_two_streams(*[lambda: F.batch_norm(x, mean, variance, training=training)] * 2)


@pytest.mark.parametrize("waits", [torch.nonzero, torch.unique, lambda x: x[x > 0], lambda x: torch.equal(x, x)])
def test_a_result_that_depends_on_values_waits_for_the_stream(waits):
    with torch.cuda.stream(torch.cuda.Stream()):
        waits(x := ones(3))
    assert x.add_(1).tolist() == [2] * 3


def test_a_masked_assignment_of_a_number_does_not_wait(cudaly_machine):
    x = torch.arange(4.0, device="cuda")
    with cudaly_machine.hold(torch.cuda.current_stream()):
        x[x > 1] = 0
    assert x.tolist() == [0, 1, 0, 0]


BAD_CALLS = {
    "shapes cannot be multiplied": lambda: ones(2, 3) @ ones(2, 3),
    "same device, but found at least two devices, cuda:0 and cpu": lambda: ones(2) + torch.ones(2),
    "same device, but found at least two devices, cuda:0 and cuda:1": lambda: ones(2) + ones(2).to(1),
    "without overflow": lambda: ones(2, dtype=torch.half).fill_(-1.0).fill_(-1e9),
    "single memory location": lambda: (x := ones(4))[1:].add_(x[:-1]),
    "more than one element of the written-to": lambda: ones(1).expand(3).add_(1),
    "'cuda' device type for generator": lambda: ones(2).normal_(generator=torch.Generator()),
    "batch_norm_stats has only a CUDA kernel": lambda: torch.batch_norm_stats(ones(2, 2), 0.1),
    "does not have cudaIpcGetMemHandle": lambda: ones(2).untyped_storage()._share_cuda_(),
    "compiled into a library": lambda: ones(2, 2).to_sparse().sum(0),
    "not sparse, nested or quantized": lambda: torch.quantize_per_tensor(ones(2), 0.1, 0, torch.quint8),
    "NCCL does not run": lambda: torch.cuda.nccl.all_reduce([ones(2), ones(2).to(1)]),
    "out of memory": lambda: torch.empty(1 << 40, device="cuda"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_raises_at_once_and_spoils_nothing(message):
    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message]()
    assert (ones(2) + 1).tolist() == [2, 2]


def test_a_bad_call_raises_on_a_held_stream_too(cudaly_machine):
    with cudaly_machine.hold(torch.cuda.current_stream()), pytest.raises(RuntimeError, match="cannot be multiplied"):
        ones(2, 3) @ ones(2, 3)


def test_late_work_takes_no_state_from_the_thread_that_demands_it():
    product = torch.full((2, 2), 1 + 2**-12, device="cuda") @ torch.eye(2, device="cuda")
    torch.set_default_dtype(torch.float64)
    third = ones(1, dtype=torch.int64) / 3
    torch.set_default_dtype(torch.float32)
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        torch.cuda.synchronize()
    assert product[0, 0].item() == 1 + 2**-12 and third.item() == 1 / 3


def test_a_warning_comes_with_the_call():
    with pytest.warns(UserWarning, match="degrees of freedom"):
        variance = ones(1).var()
    with warnings.catch_warnings(action="ignore"):  # it comes again when the work runs
        assert variance.isnan().item()


def test_an_out_argument_is_resized():
    out, indices = torch.empty(0, device="cuda"), torch.empty(0, dtype=torch.int64, device="cuda")
    assert torch.add(ones(2), 1, out=out) is out and out.tolist() == [2, 2]
    assert torch.nonzero(out, out=indices).tolist() == [[0], [1]]


def test_a_copy_converts_between_devices():
    source = torch.arange(6.0, device="cuda").view(2, 3).T * 1j
    assert torch.equal(source.conj().to(1, torch.complex128).cpu(), source.cpu().conj().to(torch.complex128))


def test_lists_may_span_devices():
    tensors = [ones(2), ones(2).to(1), torch.ones(2)]
    torch._foreach_add_(tensors, 1)
    assert [each.tolist() for each in tensors] == [[2, 2]] * 3


def test_random_numbers_follow_the_cuda_generator_alone():
    before, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), F.dropout(ones(64))
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.rand(4, device="cuda")) and torch.equal(second, F.dropout(ones(64)))
    assert not torch.equal(first, torch.rand(4, device="cuda"))
    assert torch.equal(before, torch.get_rng_state())


def test_a_replay_draws_what_the_calls_would():
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn = torch.randn(4, device="cuda")
    torch.manual_seed(1)
    expected = [torch.randn(4, device="cuda").tolist() for _ in range(2)]
    torch.manual_seed(1)
    assert [graph.replay() or drawn.tolist() for _ in range(2)] == expected


def test_a_replay_follows_a_state_that_was_rewound_or_swapped_in_its_capture():
    generator = torch.cuda.default_generators[0]
    usual, other = generator.graphsafe_get_state(), generator.clone_state()
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(other)
    with torch.cuda.graph(graph):
        start = torch.cuda.get_rng_state()
        first = torch.rand(4, device="cuda")
        torch.cuda.set_rng_state(start)
        again = torch.rand(4, device="cuda")
        generator.graphsafe_set_state(other)
        apart = torch.rand(4, device="cuda")
        generator.graphsafe_set_state(usual)
    drawn = []
    for _ in range(2):
        other.manual_seed(5)
        graph.replay()
        assert torch.equal(first, again)
        drawn.append((first.tolist(), apart.tolist()))
    assert drawn[0][0] != drawn[1][0] and drawn[0][1] == drawn[1][1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_function_is_not_fused():
    traced = torch.jit.trace(lambda x: (x.neg() * 2 + 5).relu(), ones(2))
    assert [traced(ones(2)).tolist() for _ in range(3)] == [[3, 3]] * 3


def test_a_product_with_a_beta_of_zero_does_not_read_its_first_tensor():
    ignored, side = ones(2, 2), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ignored.fill_(7)
    assert torch.addmm(ignored, ones(2, 2), ones(2, 2), beta=0).tolist() == [[2, 2]] * 2


def test_traces_name_the_operators(cudaly_machine):
    ones(2).cos()
    torch.cuda._sleep(2_000_000)
    *_, cosine, sleep = cudaly_machine.timeline()
    assert (cosine.name, cosine.file) == ("aten::cos", __file__)
    assert sleep.end - sleep.start == pytest.approx(1e-3)


def test_cudaly_and_torch_share_the_current_device_and_memory():
    with cudaly.device(1):
        tensor = ones(3)
        with cudaly.share_stream(stream := cudaly.Stream()):
            assert torch.cuda.current_stream().cuda_stream == stream.handle
    assert tensor.device.index == 1 and cudaly.asarray(tensor * 2).to_numpy().tolist() == [2] * 3
