"""What goes wrong in reading PTX and in running it."""

from collections.abc import Iterator
from contextlib import contextmanager

from cudaly.sim._base.status import Status
from cudaly.sim._ptx.syntax import Values


class PtxError(Exception):
    """The PTX is damaged, or uses something that the simulator lacks."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"PTX line {line}: {reason}")
        self.line = line
        self.reason = reason


class Lacking(PtxError):
    """The PTX may well be valid, but the simulator cannot run it. Only the kernels that need it fail."""


class Unparsable(PtxError):
    def __str__(self) -> str:
        return f"syntax error at {super().__str__()}"


class Fault(Exception):
    """A kernel did what kills a context on hardware. The message names the kernel, the thread and the line."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class LaneFault(Exception):
    """A fault before it has a name: `position` says which of the lanes that ran the instruction is to blame."""

    def __init__(self, status: Status, position: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.position = position

    @staticmethod
    @contextmanager
    def among(positions: Values) -> Iterator[None]:
        """Around work on the lanes at these positions, so that a fault's position is that among all of them."""
        try:
            yield
        except LaneFault as fault:
            fault.position = int(positions[fault.position])
            raise


class Unsupported(Exception):
    """An instruction cannot be decoded. Whoever knows its line turns this into a `PtxError`."""


class Invalid(Unsupported):
    """No driver would take the instruction either."""
