"""One call of an operator, in a form that the CPU can compute later, or try out now."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch

from cudaly.sim._torch.internals import Function
from cudaly.sim._torch.tensors import CPU, Region, layout_of, leaves, mapped, region_of, to_cpu

_FITS_ANY_DTYPE = 127


class Call(NamedTuple):
    arguments: dict[str, object]  # in order, with a `Region` for each CUDA tensor
    positional: int  # how many of them are
    results: int  # how many the operator has
    default_dtype: torch.dtype

    @staticmethod
    def of(given: dict[str, object], positional: int, results: int) -> "Call":
        arguments = {name: mapped(_detached, value) for name, value in given.items()}
        return Call(arguments, positional, results, torch.get_default_dtype())

    def regions(self, names: Iterable[str]) -> list[Region]:
        return [region for name in names for region in leaves(self.arguments[name], Region)]

    def signature(self, *, with_floats: bool) -> Hashable:
        """What decides the layouts of the results, and whether the arguments are valid."""
        values = (_signature(value, with_floats) for value in self.arguments.values())
        return self.default_dtype, self.positional, *self.arguments, *values

    def on_cpu(self, seed: int, convert: Callable[[object], object] = to_cpu) -> dict[str, object]:
        arguments = {name: mapped(convert, value) for name, value in self.arguments.items()}
        if "generator" in arguments:
            arguments["generator"] = torch.Generator(CPU).manual_seed(seed)
        return arguments

    def invoke(self, function: Function, arguments: dict[str, object]) -> list[object]:
        if (usual := torch.get_default_dtype()) is not self.default_dtype:
            torch.set_default_dtype(self.default_dtype)
            try:
                return self.invoke(function, arguments)
            finally:
                torch.set_default_dtype(usual)
        items = list(arguments.items())
        returned = function(*[value for _, value in items[: self.positional]], **dict(items[self.positional :]))
        return list(returned) if isinstance(returned, tuple) else [returned] * self.results


def _detached(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return region_of(value) if value.is_cuda else value.clone()  # a GPU would get a CPU scalar's value now
    return CPU if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value


def _signature(value: object, with_floats: bool) -> Hashable:
    if isinstance(value, Region):
        return value.layout
    if isinstance(value, list):
        return tuple([_signature(each, with_floats) for each in value])
    if isinstance(value, torch.Tensor):
        return CPU, layout_of(value)
    if isinstance(value, float) and not with_floats and abs(value) <= _FITS_ANY_DTYPE:
        return float, value < 0
    return type(value), value
