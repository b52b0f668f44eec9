"""Whole models, held to the same model on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(8, 8, num_layers=2, batch_first=True)

    def forward(self, x):
        return self.layers(x)[0]


MODELS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv1d(6, 4, 3, bias=False), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2)
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, norm_first=True),
    "rms norm": lambda: nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8)),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
}


def losses(model, device, make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1), wrap=lambda model: model):
    model = copy.deepcopy(model).to(device)
    optimizer, forward, found = make_optimizer(model.parameters()), wrap(model), []
    for batch in torch.randn(3, 4, 6, 8, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        loss = (forward(batch.to(device)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found).cpu()


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_model_learns_as_on_the_cpu(make):
    torch.testing.assert_close(losses(model := make(), "cuda"), losses(model, "cpu"))


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}, {"foreach": False}], ids=str)
def test_an_optimizer_gives_the_cpus_bits(options):
    model, adam = nn.Linear(8, 8), lambda parameters: torch.optim.AdamW(parameters, 0.1, **options)
    assert torch.equal(losses(model, "cuda:1", adam), losses(model, "cpu", adam))


def test_data_parallel():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    torch.testing.assert_close(losses(model, "cuda", wrap=nn.DataParallel), losses(model, "cpu"))


def test_cudnn_may_be_switched_on_for_convolutions():
    model = MODELS["convolutions"]()
    with torch.backends.cudnn.flags(enabled=True):
        torch.testing.assert_close(losses(model, "cuda"), losses(model, "cpu"))


def test_a_checkpoint_draws_the_same_dropout_again():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    torch.manual_seed(1)
    expected = losses(model, "cuda")
    torch.manual_seed(1)
    actual = losses(model, "cuda", wrap=lambda model: lambda x: checkpoint(model, x, use_reentrant=False))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3), nn.LogSoftmax(1)).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(init_scale=16)
    x, labels, found = torch.randn(6, 8, device="cuda"), torch.arange(6, device="cuda") % 3, []
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            assert model[0](x).dtype is dtype
            loss = nn.functional.nll_loss(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        found.append(loss.item())
    assert found == sorted(found, reverse=True) and found[-1] < found[0]


def test_a_whole_step_replays_as_a_graph():
    reference = nn.Linear(8, 8)
    model, x = copy.deepcopy(reference).cuda(), torch.zeros(4, 6, 8, device="cuda")
    optimizer, graph, found = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
    for batch in torch.randn(3, 4, 6, 8, generator=torch.Generator().manual_seed(0)):
        x.copy_(batch)
        graph.replay()
        found.append(loss.item())
    assert found == losses(reference, "cpu").tolist()


def test_a_loader_pins_in_its_own_thread():
    data = torch.arange(64.0).view(16, 4)
    loader = torch.utils.data.DataLoader(data, 4, pin_memory=True, num_workers=1, multiprocessing_context="spawn")
    assert sum(batch.cuda(non_blocking=True).sum() for batch in loader).item() == data.sum()
