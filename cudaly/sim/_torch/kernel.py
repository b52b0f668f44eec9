"""What stands in for the CUDA kernel of one operator."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch

from cudaly.sim._torch import internals, rules
from cudaly.sim._torch.calls import Call
from cudaly.sim._torch.indexing import PICKERS, Selection
from cudaly.sim._torch.internals import Function, Overload
from cudaly.sim._torch.operations import Queue, Task
from cudaly.sim._torch.plans import Plan, try_out
from cudaly.sim._torch.randomness import Draw
from cudaly.sim._torch.tensors import Layout, Region, leaves, mapped, region_of

_MAX_PLANS = 1024


class Kernel:
    """Allocates the results through torch's allocator, and queues the work of filling them."""

    def __init__(self, queue: Queue, overload: Overload, substitute: Function | None = None) -> None:
        self._queue = queue
        self._overload = overload
        self._schema = schema = internals.schema_of(overload)
        self._name = f"aten::{schema.name}"
        self._substitute = substitute
        self._is_random = "generator" in schema.parameters or schema.name == "native_dropout"
        self._is_elementwise = rules.is_elementwise(overload, schema)
        self._plans: dict[Hashable, Plan] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        with internals.PlainDispatch():
            return self._launch(dict(zip(self._schema.parameters, args, strict=False), **kwargs), len(args))

    def _launch(self, given: dict[str, object], positional: int) -> object:
        schema = self._schema
        device = rules.device_of(schema, given)
        draw = None
        if self._is_random:
            generator = given.setdefault("generator", None) or torch.cuda.default_generators[device]
            draw = Draw(generator, self._queue.capture(device))
        call = Call.of(given, positional, len(schema.returns))
        if self._is_elementwise:
            rules.require_no_partial_overlap(schema, call)

        if rules.waits_for_stream(self._overload, schema, given):
            torch.cuda.current_stream(device).synchronize()
            if not self._queue.catch_up(self._task(call), device):
                self._queue.submit(self._task(call), device)  # raises, if its memory is what is wrong
            answer = self._compute_now(given, call, device, draw)
            torch.cuda.current_stream(device).synchronize()
            return answer
        try:
            plan = self._plan(call)
        except Exception:  # the real inputs tell whether the arguments are bad or only the dummies were
            if not self._queue.catch_up(self._task(call), device):
                raise
        else:
            return self._compute_later(given, call, device, draw, plan)
        return self._compute_now(given, call, device, draw)

    def _functions(self, call: Call) -> list[Function]:
        """A Python number arrives as it is where the schema has a tensor, and only some overloads take one there."""
        if self._substitute is not None:
            return [self._substitute]
        numbers = any(isinstance(call.arguments.get(name), (int, float, complex)) for name in self._schema.tensors)
        return [self._overload, self._overload.overloadpacket] if numbers else [self._overload]

    def _plan(self, call: Call) -> Plan:
        signature = call.signature(with_floats=not self._is_elementwise)  # an optimizer has new ones at each step
        if (plan := self._plans.get(signature)) is None:
            plan = try_out(self._schema, call, self._functions(call))
            if any(name not in self._schema.outs for name, _, _ in plan.resized):
                raise NotImplementedError(f"{self._name} resizes its input, so the simulator cannot hold it back.")
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[signature] = plan
        return plan

    def _task(self, call: Call, results: Sequence[object] = ()) -> Task:
        """The memory that a call touches."""
        name, arguments = self._schema.name, call.arguments
        written, selection = rules.written(self._schema, arguments), None
        names = list(arguments)
        if name in PICKERS and isinstance(indexed := arguments["self"], Region) and rules.has_elements(indexed):
            selection = Selection(indexed, "self" in written, PICKERS[name], arguments)
            names.remove("self")
        elif rules.ignores_self(self._schema, arguments):
            names.remove("self")
        reads = call.regions(each for each in names if each not in written)
        writes = call.regions(each for each in names if each in written)
        return Task(
            self._name,
            reads,
            writes + [region for each in results for region in leaves(each, Region)],
            selection=selection,
        )

    def _compute_later(
        self, given: dict[str, object], call: Call, device: int, draw: Draw | None, plan: Plan
    ) -> object:
        call, made, targets = self._allocate(given, call, device, plan)
        compute = partial(_compute, call, plan.function, targets)
        self._queue.submit(self._task(call, targets)._replace(compute=compute, draw=draw), device)
        return self._answer(given, made)

    def _compute_now(self, given: dict[str, object], call: Call, device: int, draw: Draw | None) -> object:
        """The stream's earlier work has run. The results are still stored by an operation, for the race detector."""
        schema, arguments = self._schema, call.on_cpu(draw.seed if draw else 0)
        written = list(rules.written(schema, arguments))
        for name in written:  # these can be resized, and a call that fails changes nothing
            arguments[name] = mapped(
                lambda each: each.on_cpu(copy=True) if isinstance(each, Region) else each, call.arguments[name]
            )
        function = self._functions(call)[-1]
        try:
            results = call.invoke(function, arguments)
            plan = Plan.of(schema, call, function, arguments, results)
        except Exception as error:
            self._queue.submit(self._task(call), device)  # a race may be the cause
            if "not implemented for" in str(error):
                error.add_note(
                    f"cudaly's simulator computes {self._name} with the CPU's kernel, which lacks that dtype."
                )
            raise
        call, made, targets = self._allocate(given, call, device, plan)
        task = self._task(call, targets)
        targets += [call.arguments[name] for name in written]
        results += [arguments[name] for name in written]
        self._queue.submit(task._replace(compute=lambda seed: _store(targets, results)), device, now=True)
        return self._answer(given, made)

    def _allocate(
        self, given: dict[str, object], call: Call, device: int, plan: Plan
    ) -> tuple[Call, list[object], list[object]]:
        """The call once its arguments are resized, the new results, and where those lie."""
        if plan.resized:
            for name, index, shape in plan.resized:
                leaves(given[name], torch.Tensor)[index].resize_(shape)
            call = Call.of(given, call.positional, call.results)
        where = torch.device("cuda", device)
        made = [
            mapped(lambda each: each.allocate(where) if isinstance(each, Layout) else each, it) for it in plan.results
        ]
        return call, made, [mapped(_region, each) for each in made]

    def _answer(self, given: dict[str, object], made: list[object]) -> object:
        results = [given[same] if same else each for same, each in zip(self._schema.returns, made, strict=True)]
        return results[0] if len(results) == 1 else tuple(results) or None


def _compute(call: Call, function: Function, targets: list[object], seed: int) -> None:
    _store(targets, call.invoke(function, call.on_cpu(seed)))


def _region(value: object) -> Region | None:
    return region_of(value) if isinstance(value, torch.Tensor) else None


def _store(target: object, result: object) -> None:
    if isinstance(target, list) and isinstance(result, list):
        for pair in zip(target, result, strict=True):
            _store(*pair)
    elif isinstance(target, Region):
        if not isinstance(result, torch.Tensor) or result.shape != target.layout.shape:
            raise NotImplementedError("the shape of its result depends on its values, which the simulator did not know")
        target.on_cpu().copy_(result)
