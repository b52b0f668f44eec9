"""Loaded code. A library and its kernels belong to no context; a module and its functions belong to one."""

import re
from collections import defaultdict
from typing import TYPE_CHECKING

from cudaly.sim._base.console import explain
from cudaly.sim._base.status import DriverError, Status
from cudaly.sim._memory.memory import ManagedVariable, Memory, Plain, Variable
from cudaly.sim._state.images import Image
from cudaly.sim._streams.objects import Context, Device, new_handle

if TYPE_CHECKING:
    from cudaly.sim import _ptx as ptx

Attributes = dict[int, int]  # the function attributes that the program has set

HEAP_LIMIT, DEFAULT_HEAP_SIZE = 2, 8 << 20  # CU_LIMIT_MALLOC_HEAP_SIZE


class Library:
    def __init__(self, image: Image) -> None:
        self.handle = new_handle()
        self.image, self._error, self._lacks = image
        self.kernels = {name: Kernel(self, body) for name, body in self.image.kernels.items()}
        self.modules: dict[Context, Module] = {}  # made on first use

    def compile(self, kernel: str | None = None) -> None:
        """Loading is lazy, so bad code is refused once it is needed. By then there is no log to write to."""
        if reason := self._error or self._lacks.get(kernel or ""):
            explain(reason)
            raise DriverError(Status.INVALID_PTX if self._error else Status.NOT_SUPPORTED)


class Kernel:
    def __init__(self, library: Library, body: "ptx.Kernel") -> None:
        self.handle = new_handle()
        self.library = library
        self.body = body
        self.symbol = body.name.encode()  # callers keep pointers into it
        self.name = _plain_name(body.name)
        self.attributes: defaultdict[Device, Attributes] = defaultdict(dict)


class Module:
    def __init__(self, library: Library, context: Context, variables: dict[str, Plain]) -> None:
        self.handle = new_handle()
        self.library = library
        self.context = context
        self.variables = variables
        self.functions = {name: Function(self, kernel) for name, kernel in library.kernels.items()}


class Function:
    def __init__(self, module: Module, kernel: Kernel) -> None:
        self.handle = new_handle()
        self.module = module
        self.kernel = kernel
        self.own_attributes: Attributes = {}

    @property
    def attributes(self) -> Attributes:
        """A function's own attributes override its kernel's, whichever were set first."""
        return self.kernel.attributes[self.module.context.device] | self.own_attributes


class Code:
    """All that is loaded, by handle."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.libraries: dict[int, Library] = {}
        self.kernels: dict[int, Kernel] = {}
        self.modules: dict[int, Module] = {}
        self.functions: dict[int, Function] = {}
        self.heaps: dict[Context, ptx.Heap] = {}  # made when a kernel first calls malloc

    def count(self) -> int:
        """The images that the program has loaded and not unloaded."""
        return len({*self.libraries.values(), *(module.library for module in self.modules.values())})

    def load_library(self, image: Image) -> Library:
        library = Library(image)
        self.libraries[library.handle] = library
        self.kernels.update((kernel.handle, kernel) for kernel in library.kernels.values())
        return library

    def unload_library(self, library: Library) -> None:
        del self.libraries[library.handle]
        for kernel in library.kernels.values():
            del self.kernels[kernel.handle]
        for module in list(library.modules.values()):
            self.unload_module(module)

    def module_of(self, library: Library, context: Context) -> Module:
        if context not in library.modules:
            library.compile()
            module = library.modules[context] = Module(library, context, self._make_variables(library, context))
            self.modules[module.handle] = module
            self.functions.update((function.handle, function) for function in module.functions.values())
        return library.modules[context]

    def function_of(self, kernel: Kernel, context: Context) -> Function:
        kernel.library.compile(kernel.body.name)
        return self.module_of(kernel.library, context).functions[kernel.body.name]

    def unload_module(self, module: Module) -> None:
        """Launches that are queued still run."""
        del self.modules[module.handle], module.library.modules[module.context]
        for function in module.functions.values():
            del self.functions[function.handle]
        sibling = next(iter(module.library.modules.values()), None)
        for variable in module.variables.values():
            if sibling is None or not isinstance(variable, ManagedVariable):
                self._memory.free_when_idle(variable)
            else:
                self._memory.hand_over(variable, sibling.context)

    def heap_of(self, context: Context) -> "ptx.Heap":
        from cudaly.sim import _ptx as ptx

        if context not in self.heaps:
            self.heaps[context] = ptx.Heap(context.limits.get(HEAP_LIMIT, DEFAULT_HEAP_SIZE))
        return self.heaps[context]

    def end_context(self, context: Context) -> None:
        self.heaps.pop(context, None)
        for module in [module for module in self.modules.values() if module.context is context]:
            self.unload_module(module)

    def _make_variables(self, library: Library, context: Context) -> dict[str, Plain]:
        memory, image, made = self._memory, library.image, dict[str, Plain]()
        existing = next((module.variables for module in library.modules.values()), {})
        try:
            for name, declared in image.variables.items():
                if not (declared.is_managed and existing):
                    kind = ManagedVariable if declared.is_managed else Variable
                    made[name] = memory.allocate(context, declared.size or 1, kind)
        except DriverError:
            for variable in made.values():
                memory.free_when_idle(variable)
            raise
        variables = existing | made
        for name, variable in made.items():
            initial = image.variables[name].image(lambda other: variables[other].address)
            variable.shadow.written = None  # all of it counts as written
            memory.address_space.fill(variable.whole, 0)
            memory.address_space.view(variable.address, len(initial))[:] = initial
        return variables


def _plain_name(symbol: str) -> str:
    """A kernel's name as its source has it, without template arguments or parameters."""
    if (prefix := re.match(r"_Z(N?)L?", symbol)) is None:
        return symbol
    parts: list[str] = []
    rest = symbol[prefix.end() :]
    while (length := re.match(r"\d{1,9}", rest)) and (prefix[1] or not parts):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or symbol
