"""Holds the simulator to torch's own operator database: each float32 entry must agree with the CPU, or raise.

    python .ci/torch_operators.py [NAME ...]      all entries unless some are named

Every sample of an entry runs on both, and so does its gradient. An entry with random results is held to the CPU's
shapes and dtypes. Entries run in a worker process, so that a fault or a crash is blamed on one and the rest go on.
"""

import multiprocessing
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

REQUIRED_SHARE = 0.98
FEWEST_ENTRIES = 600  # so that a database which hardly loads cannot pass
SECONDS_FOR_AN_ENTRY = 300
AGREES, RAISES, DIFFERS, REPORTED, CRASHES = "agrees", "raises", "differs", "is reported", "crashes or hangs"


class Mismatch(Exception):
    pass


def entries(names: list[str]) -> list[Any]:
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    chosen = [entry for entry in op_db if not names or entry.full_name in names]
    return [entry for entry in chosen if all(entry.supports_dtype(torch.float32, each) for each in ("cpu", "cuda"))]


def moved(value: Any, device: str, memo: dict[int, Any]) -> Any:
    """A copy with the same strides, in which a tensor that stood twice is still one."""
    import torch

    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        return type(value)(moved(each, device, memo) for each in value)
    if isinstance(value, dict):
        return {name: moved(each, device, memo) for name, each in value.items()}
    if isinstance(value, (str, torch.device)) and str(value).startswith("cuda"):
        return device
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if id(value) not in memo:
        if value.layout is torch.strided and value.numel():
            flat = torch.empty(0, dtype=value.dtype, device=value.device).set_(value.untyped_storage())
            copy = flat.to(device, copy=True).as_strided(value.shape, value.stride(), value.storage_offset())
            copy = copy.conj() if value.is_conj() else copy
        else:
            copy = value.detach().to(device, copy=True)
        memo[id(value)] = copy.detach().requires_grad_(value.requires_grad)
    return memo[id(value)]


def evaluate(entry: Any, sample: Any, device: str) -> list[Any]:
    """The results, and then the gradients of a weighted sum of them."""
    import torch
    from torch.utils._pytree import tree_leaves

    memo: dict[int, Any] = {}
    args, kwargs = moved(((sample.input, *sample.args), sample.kwargs), device, memo)
    results = entry(*args, **kwargs)
    inputs = [each for each in memo.values() if each.requires_grad]
    ends = tree_leaves(sample.output_process_fn_grad(results)) if inputs else []
    ends = [each for each in ends if isinstance(each, torch.Tensor) and each.requires_grad]
    weights = [torch.linspace(1, 2, each.numel()).reshape(each.shape).to(each.device, each.dtype) for each in ends]
    gradients = torch.autograd.grad(ends, inputs, weights, allow_unused=True) if ends else ()
    return [*tree_leaves(results), *gradients]


def compare(entry: Any) -> None:
    import torch

    has_gradient = entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
    compared = 0
    for sample in entry.sample_inputs("cuda", torch.float32, requires_grad=has_gradient):
        try:
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                expected = evaluate(entry, sample, "cpu")
        except Exception:  # a sample that only a GPU takes
            continue
        actual = evaluate(entry, sample, "cuda")
        if "empty" in entry.name:  # its values are junk, which the simulator reports if it is read
            actual, expected = ([torch.zeros_like(each) for each in side] for side in (actual, expected))
        try:
            torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False, rtol=1e-4, atol=1e-4)
        except AssertionError as error:
            if not is_random(entry, sample) or list(map(describe, actual)) != list(map(describe, expected)):
                raise Mismatch(error) from None
        compared += 1
    torch.cuda.synchronize()
    if not compared:
        raise NotImplementedError("no sample runs on the CPU")


def is_random(entry: Any, sample: Any) -> bool:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    tags = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            tags.update(operator.tags)
            return operator(*args, **kwargs or {})

    with Watch():
        evaluate(entry, sample, "cuda")
    return torch.Tag.nondeterministic_seeded in tags


def describe(value: Any) -> object:
    return (value.shape, value.dtype) if hasattr(value, "shape") else type(value)


def work(names: list[str], first: int, pipe: Connection) -> None:
    from cudaly import sim

    machine = sim.start(devices=1)
    warnings.simplefilter("ignore")
    import torch

    torch.set_num_threads(1)
    chosen = entries(names)
    pipe.send([entry.full_name for entry in chosen])
    for entry in chosen[first:]:
        verdict, detail, known = AGREES, "", len(machine.problems())
        try:
            compare(entry)
        except Exception as error:
            verdict, detail = DIFFERS if isinstance(error, Mismatch) else RAISES, f"{type(error).__name__}: {error}"
        if problems := machine.problems()[known:]:
            verdict, detail = REPORTED, str(problems[0])
        pipe.send((verdict, " ".join(detail.split())[:200]))
        if problems:  # its context may be lost
            return


def verdicts(names: list[str]) -> Iterator[tuple[str, str, str]]:
    context, done, total = multiprocessing.get_context("spawn"), 0, 1
    while done < total:
        ours, theirs = context.Pipe()
        worker = context.Process(target=work, args=(names, done, theirs))
        worker.start()
        theirs.close()
        chosen = ours.recv()
        total, verdict = len(chosen), AGREES
        while done < total and verdict not in (REPORTED, CRASHES):
            try:
                verdict, detail = ours.recv() if ours.poll(SECONDS_FOR_AN_ENTRY) else (CRASHES, "")
            except EOFError:
                verdict, detail = CRASHES, ""
            yield chosen[done], verdict, detail
            done += 1
        worker.kill()
        worker.join()


def main(names: list[str]) -> None:
    counts: Counter[str] = Counter()
    for name, verdict, detail in verdicts(names):
        counts[verdict] += 1
        if verdict != AGREES:
            print(f"{name} {verdict}: {detail}", flush=True)
    total = counts.total()
    print(f"{counts[AGREES]} of {total} entries agree with the CPU, and {counts[RAISES]} raise")
    if counts[AGREES] + counts[RAISES] != total:
        sys.exit("FAILED: an entry neither agrees nor raises")
    if not names and (total < FEWEST_ENTRIES or counts[AGREES] < REQUIRED_SHARE * total):
        sys.exit(f"FAILED: at least {REQUIRED_SHARE:.0%} of at least {FEWEST_ENTRIES} entries must agree")


if __name__ == "__main__":
    main(sys.argv[1:])
