"""Random numbers are the CPU's, but they follow the CUDA generator: its seed and its offset decide them."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec
from weakref import WeakKeyDictionary

import torch

P = ParamSpec("P")

_OFFSET_STEP = 4  # the least that a CUDA generator takes
_drawing = threading.Lock()
_draws: "WeakKeyDictionary[object, list[Draw]]" = WeakKeyDictionary()  # by the capture, and then by its graph


class _Thread(threading.local):
    is_priming = False


this_thread = _Thread()
"""It is priming while torch stores a seed and an offset on the GPU, for kernels that the simulator does not run.

Those writes are left out. torch 2.11 does not order them across streams, which is no fault of the program's.
"""


class Draw:
    """One operator's use of a CUDA generator. A captured one is renewed at each replay."""

    def __init__(self, generator: torch.Generator, capture: object) -> None:
        if generator.device.type != "cuda":
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
        with _drawing:  # in a capture the state's offset counts from the graph's start, and each replay adds it up
            state = generator.get_state()
            words = state.view(torch.int64)
            self._offset: int = words.tolist()[1]
            words[1] = self._offset + _OFFSET_STEP
            generator.set_state(state)
        self.seed = hash((generator.initial_seed(), self._offset))
        if capture is not None:
            self._generator = generator.graphsafe_get_state()  # since `generator` may be given another state
            _draws.setdefault(capture, []).append(self)

    def renew(self) -> None:
        self.seed = hash((self._generator.initial_seed(), self._generator.get_offset() + self._offset))


def renew_at_replays(current_capture: Callable[[], object]) -> None:
    """torch tells only its own kernels where a generator stands at a replay, so its graphs are asked to tell ours."""
    graph_type = torch.cuda.CUDAGraph
    end, replay = graph_type.capture_end, _priming(graph_type.replay)

    @wraps(end)
    def capture_end(graph: torch.cuda.CUDAGraph) -> None:
        if (capture := current_capture()) is not None:
            _draws[graph] = _draws.pop(capture, [])
        end(graph)

    @wraps(replay)
    def renew_and_replay(graph: torch.cuda.CUDAGraph) -> None:
        for draw in _draws.get(graph, ()):
            draw.renew()
        replay(graph)

    graph_type.capture_begin = _priming(graph_type.capture_begin)
    graph_type.capture_end, graph_type.replay = capture_end, renew_and_replay


def _priming(method: Callable[P, None]) -> Callable[P, None]:
    @wraps(method)
    def primed(*args: P.args, **kwargs: P.kwargs) -> None:
        this_thread.is_priming = True
        try:
            method(*args, **kwargs)
        finally:
            this_thread.is_priming = False

    return primed
