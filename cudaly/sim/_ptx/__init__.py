"""Parses PTX and runs its kernels, all threads at once as NumPy vectors."""

from cudaly.sim._ptx.errors import Fault, Lacking, PtxError
from cudaly.sim._ptx.grid import Execution
from cudaly.sim._ptx.heap import Heap
from cudaly.sim._ptx.host import DEFAULT_STEP_LIMIT, Host
from cudaly.sim._ptx.module import Kernel, Module, Parameter, Variable
from cudaly.sim._ptx.parser import parse

__all__ = [
    "DEFAULT_STEP_LIMIT",
    "Execution",
    "Fault",
    "Heap",
    "Host",
    "Kernel",
    "Lacking",
    "Module",
    "Parameter",
    "PtxError",
    "Variable",
    "parse",
]
