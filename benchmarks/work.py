"""A piece of work in each library's words, and the target for cudaly's time."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.libraries import Library


@dataclass(frozen=True)
class Target:
    """Compiled cudaly takes at most `ratio` times as long as `rival`, on the driver that the row is for."""

    ratio: float
    rival: Library

    def __str__(self) -> str:
        return f"{self.ratio} of {self.rival.name}"


@dataclass(frozen=True)
class Work:
    """One piece of work, as a statement for each library that can do it. Of several statements the fastest counts."""

    name: str
    statements: Mapping[Library, str | list[str]]
    setup: Mapping[Library, str] = field(default_factory=dict)
    fresh_process: bool = False  # time one run in a new interpreter, with no setup at all


@dataclass(frozen=True, kw_only=True)
class Row(Work):
    target: Target
    needs_gpu: bool = False  # it times the device's work, of which the stand-in does none
    imports_torch: bool = False  # into cudaly's process
