"""What the CPU computes for the operators that only CUDA has, or that do more there."""

import torch
from torch import Tensor

from cudaly.sim._torch.internals import Function

aten = torch.ops.aten


def _dropout(x: Tensor, p: float, train: bool | None, *, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The CPU's own would draw from the CPU's default generator."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x).bernoulli_(1 - p, generator=generator)
    mask = kept.bool()
    return x * kept.mul_(0 if p == 1 else 1 / (1 - p)), mask


def _softmax(plain: Function) -> Function:
    return lambda x, axis, half_to_float: plain(x.float() if half_to_float else x, axis, False)


def _softmax_backward(plain: Function) -> Function:
    return lambda grad, y, axis, input_dtype: aten.to(plain(grad, y, axis, grad.dtype), input_dtype)


def _in_dtype(product: Function) -> Function:
    """A product whose last positional argument is the dtype of its result."""
    return lambda *given, **scales: product(*(each.to(given[-1]) for each in given[:-1]), **scales)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, input_bias: Tensor = None, hidden_bias: Tensor = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result is a workspace, which only the backward step reads."""
    i, f, g, o = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(
    d_hidden: Tensor | None, d_cell: Tensor | None, before: Tensor, after: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    i, f, g, o = workspace.chunk(4, 1)
    d_hidden = torch.zeros_like(after) if d_hidden is None else d_hidden
    d_cell = _biased(aten.tanh_backward(d_hidden * o, after.tanh()), d_cell)
    d_i, d_f = aten.sigmoid_backward(d_cell * g, i), aten.sigmoid_backward(d_cell * before, f)
    d_g, d_o = aten.tanh_backward(d_cell * i, g), aten.sigmoid_backward(d_hidden * after.tanh(), o)
    d_gates = torch.cat([d_i, d_f, d_g, d_o], 1)
    return d_gates, d_cell * f, d_gates.sum(0) if has_bias else None


def _gru_cell(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, input_bias: Tensor = None, hidden_bias: Tensor = None
) -> tuple[Tensor, Tensor]:
    input_r, input_z, input_n = _biased(from_input, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(from_hidden, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hidden_n], 1)


def _gru_cell_backward(d_hidden: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    r, z, n, hidden, hidden_n = workspace.chunk(5, 1)
    d_n = aten.tanh_backward(d_hidden * (1 - z), n)
    d_r, d_z = aten.sigmoid_backward(d_n * hidden_n, r), aten.sigmoid_backward(d_hidden * (hidden - n), z)
    d_gates = torch.cat([d_r, d_z, d_n], 1), torch.cat([d_r, d_z, d_n * r], 1)
    return *d_gates, d_hidden * z, *(each.sum(0) if has_bias else None for each in d_gates)


SUBSTITUTES: dict[str, Function] = {
    "native_dropout": _dropout,
    "_softmax": _softmax(aten._softmax),
    "_log_softmax": _softmax(aten._log_softmax),
    "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
    "mm.dtype": _in_dtype(torch.mm),
    "bmm.dtype": _in_dtype(torch.bmm),
    "addmm.dtype": _in_dtype(torch.addmm),
    "baddbmm.dtype": _in_dtype(torch.baddbmm),
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
}

DECOMPOSED = frozenset({"_fused_rms_norm", "_fused_rms_norm_backward", "cudnn_batch_norm", "cudnn_batch_norm_backward"})
"""For these, torch has a decomposition of its own."""
