"""Learns what a call returns before its inputs exist, by running the CPU kernel once on dummy tensors.

torch's meta kernels would be cheaper, but they describe CUDA's kernels and not the CPU's, and accept arguments that
neither does. This way a bad argument raises at the call, as it does on a GPU.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from cudaly.sim._torch.calls import Call
from cudaly.sim._torch.internals import Function, Schema
from cudaly.sim._torch.tensors import CPU, Layout, Region, leaves, mapped


class Plan(NamedTuple):
    function: Function
    results: list[object]  # with a `Layout` for each new tensor, and `None` for a result that is an argument
    resized: list[tuple[str, int, Sequence[int]]]  # a parameter, the place of a tensor in it, and its new shape

    @staticmethod
    def of(schema: Schema, call: Call, function: Function, after: dict[str, object], results: list[object]) -> "Plan":
        """From a call that has run, and its arguments `after` that."""
        layouts = [None if same else mapped(_layout, each) for same, each in zip(schema.returns, results, strict=True)]
        resized = [
            (name, index, tensor.shape)
            for name in schema.mutable & after.keys()
            for index, (region, tensor) in enumerate(
                zip(call.regions([name]), leaves(after[name], torch.Tensor), strict=True)
            )
            if tensor.shape != region.layout.shape
        ]
        return Plan(function, layouts, resized)


def try_out(schema: Schema, call: Call, functions: Iterable[Function]) -> Plan:
    """Raises the first error, if no function takes either kind of dummy. Zeros are indices, and ones are divisors."""
    errors: list[Exception] = []
    for function in functions:
        for value in (1,) if "pivots" in call.arguments else (0, 1):  # LAPACK would write out of bounds for a 0
            arguments = call.on_cpu(0, partial(_dummy, value))
            try:
                return Plan.of(schema, call, function, arguments, call.invoke(function, arguments))
            except Exception as error:
                errors.append(error)
    try:
        raise errors[0]
    finally:
        errors.clear()  # or a cycle through the traceback would keep the caller's tensors


def _dummy(fill: int, value: object) -> object:
    if not isinstance(value, Region):
        return value
    dtype = value.layout.dtype
    elements = torch.empty(value.extent // dtype.itemsize, dtype=dtype, device=CPU)
    return value.layout.over(elements.fill_(fill) if fill else elements.zero_())


def _layout(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout is not torch.strided or value.is_quantized or value.is_nested:
        raise NotImplementedError("cudaly's simulator computes only strided tensors, not sparse, nested or quantized.")
    return Layout(value.shape, torch.empty_like(value).stride(), value.dtype, False, False)
