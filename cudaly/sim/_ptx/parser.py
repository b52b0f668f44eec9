"""Reads the structure of a module. Instructions stay as tokens until a kernel that needs them is prepared."""

import re
from functools import partial
from itertools import pairwise

from cudaly.sim._base.ranges import round_up
from cudaly.sim._ptx.errors import Lacking
from cudaly.sim._ptx.module import Kernel, Module, Variable
from cudaly.sim._ptx.program import Program
from cudaly.sim._ptx.shorthand import Rewriter
from cudaly.sim._ptx.syntax import FUNCTIONS, TYPES, VECTORS, Instruction, Routine, Scope, Symbol, Unit, literal
from cudaly.sim._ptx.tokens import Tokens, is_name
from cudaly.sim._ptx.vocabulary import OPCODES

_LINKAGES = {".visible", ".weak", ".extern", ".common"}
_SPACES = {".reg", ".param", ".local", ".shared", ".global", ".const"}
_BOUNDS = {".maxntid", ".reqntid"}
_CLUSTERS = {".reqnctapercluster", ".explicitcluster"}
_HINTS = {".minnctapersm", ".maxnctapersm", ".maxnreg", ".maxclusterrank", ".abi_preserve", ".abi_preserve_control"}
_LARGEST = {"param": 1 << 16, "const": 1 << 16, "local": 1 << 19, "shared": 1 << 20}
_LARGEST_GLOBAL = 1 << 40
_DEEPEST_SCOPE = 256


def parse(text: str, sources: dict[int, str] | None = None) -> Module:
    """Raises `PtxError`, and nothing else, if the text is not a whole PTX module."""
    parser = _Parser(text.rstrip("\0"))
    parser.unit.sources = sources or {}
    return parser.module()


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = Tokens(text)
        self.unit = Unit()
        self.variables: dict[str, Variable] = {}
        self.source: tuple[int, int] | None = None
        self.rewriter: Rewriter  # of the function that is being read

    def module(self) -> Module:
        tokens = self.tokens
        version, target = self.header()
        while tokens:
            start = tokens.position
            try:
                self.statement()
            except Lacking as lack:
                self.set_aside(tokens.skip_statement(start), lack)
        program = Program(self.unit)
        kernels = {name: Kernel(routine, program) for name, routine in self.unit.routines.items() if routine.is_kernel}
        return Module(version, target, kernels, self.variables)

    def statement(self) -> None:
        token = self.tokens.take()
        external = token == ".extern"
        if token in _LINKAGES:
            token = self.tokens.take()
        if token in (".entry", ".func"):
            self.function(token == ".entry")
        elif token in (".global", ".const", ".shared"):
            self.declarations(token[1:], self.unit.scope, None, external)
        else:
            self.annotation(token)

    def set_aside(self, words: list[str], lack: Lacking) -> None:
        """Declare the names of a statement that cannot be read, so that only what uses them fails."""
        names = [word for before, word in pairwise(words) if is_name(word) and before != "="]
        for name in names[:1] if {".entry", ".func", ".alias"}.intersection(words) else names:
            self.unit.scope.names[name] = Symbol(name, "unread", lack=(lack.line, lack.reason))
            self.unit.routines.pop(name, None)
            if ".entry" in words:
                self.unit.routines[name] = Routine(name, lack.line, True, self.unit.scope)

    def header(self) -> tuple[tuple[int, int], int]:
        tokens = self.tokens
        tokens.expect(".version")
        if not (version := re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})", token := tokens.take())):
            raise tokens.unexpected(token, "a version")
        tokens.expect(".target")
        if not (target := re.fullmatch(r"(?:sm|compute)_([0-9]{2,3})[a-z]?", token := tokens.take())):
            raise tokens.unexpected(token, "a target such as sm_75")
        while tokens.accept(","):
            tokens.name()
        tokens.expect(".address_size")
        tokens.expect("64")
        return (int(version[1]), int(version[2])), int(target[1])

    def annotation(self, token: str) -> None:
        """Debugging information and hints, none of which changes what a kernel does."""
        tokens = self.tokens
        if token == ".loc":
            self.source = tokens.integer(), tokens.integer()
            tokens.integer()
            if tokens.accept(","):
                tokens.until("inlined_at")
                for _ in range(3):
                    tokens.integer()
        elif token == ".file":
            number = tokens.integer()
            self.unit.files[number] = tokens.take().strip('"')
            while tokens.accept(","):
                tokens.integer()
        elif token == ".section":
            tokens.until("}")
        elif token == ".pragma":
            tokens.until(";")
        else:
            raise tokens.unexpected(token, "a declaration or an instruction")

    def function(self, is_kernel: bool) -> None:
        tokens = self.tokens
        routine = Routine("", tokens.line, is_kernel, Scope(self.unit.scope))
        self.rewriter = Rewriter(partial(self.place, routine=routine))
        if not is_kernel:
            routine.results = self.parameters(routine)
        routine.name = name = tokens.name()
        routine.parameters = self.parameters(routine)
        names = self.unit.scope.names
        symbol = names.setdefault(name, Symbol(name, "func", offset=FUNCTIONS + 16 * len(names)))
        symbol.parameters = routine.parameters
        while (token := tokens.take()) != "{":
            if token == ";":
                return
            if token in _BOUNDS:
                x = tokens.integer()
                y = tokens.integer() if tokens.accept(",") else 1
                routine.bounds[token] = x, y, tokens.integer() if tokens.accept(",") else 1
            elif token in _HINTS:
                tokens.integer()
            elif token in _CLUSTERS:
                raise Lacking(tokens.line, f"the simulator lacks clusters of blocks ({token})")
            elif token != ".noreturn":
                self.annotation(token)
        if name in self.unit.routines or symbol.space not in ("func", "unread"):
            raise tokens.error(f"{name} is defined twice")
        self.unit.routines[name] = routine
        self.body(routine)

    def parameters(self, routine: Routine) -> list[Symbol]:
        tokens, scope = self.tokens, routine.scope
        found: list[Symbol] = []
        if tokens.accept("("):
            while not tokens.accept(")"):
                if found:
                    tokens.expect(",")
                if not routine.is_kernel and tokens.accept(".reg"):
                    found.append(self.rewriter.stand_in(self.declarator("reg", *self.element(), scope), scope))
                    continue
                tokens.expect(".param")
                symbol = self.declarator("param", *self.element(), scope)
                if routine.is_kernel:
                    symbol.space, symbol.offset = "argument", round_up(routine.argument_size, symbol.alignment)
                    routine.argument_size = symbol.offset + symbol.size
                else:
                    self.place(symbol, routine)
                found.append(symbol)
        return found

    def body(self, routine: Routine) -> None:
        tokens = self.tokens
        scope, depth = routine.scope, 1
        self.source = None
        edge = Instruction("", [], None, False, scope, routine.line, None)
        routine.instructions += self.rewriter.copies("ld", routine.parameters, edge)
        while depth:
            token = tokens.take()
            if token == "{":
                scope, depth = Scope(scope), depth + 1
                if depth > _DEEPEST_SCOPE:
                    raise tokens.error("scopes are nested too deeply")
            elif token == "}":
                scope, depth = scope.outer or scope, depth - 1
            elif token in _SPACES:
                self.declarations(token[1:], scope, routine, False)
            elif is_name(token) and tokens.accept(":"):
                self.label(token, scope, routine)
            elif token == "@" or is_name(token):
                guard, negated = None, False
                if token == "@":
                    negated, guard, token = tokens.accept("!"), tokens.name(), tokens.name()
                if (opcode := token.partition(".")[0]) not in OPCODES:
                    raise tokens.unexpected(token, "an instruction")
                line, operands = tokens.line, tokens.until(";")
                instruction = Instruction(token, operands, guard, negated, scope, line, self.source)
                if opcode == "ret":
                    routine.instructions += self.rewriter.copies("st", routine.results, edge)
                routine.instructions += self.rewriter.rewrite(instruction)
                routine.mentions.update(operands)
                routine.opcodes.add(opcode)
                if opcode == "mov":
                    self.unit.addressed.update(operands[-1:])
            else:
                self.annotation(token)
        routine.instructions += self.rewriter.copies("st", routine.results, edge)

    def label(self, name: str, scope: Scope, routine: Routine) -> None:
        tokens = self.tokens
        symbol = Symbol(name, "label", offset=len(routine.instructions))
        if tokens.accept(".branchtargets"):
            symbol.space, symbol.refers = "targets", tuple(tokens.until(";")[::2])
        elif tokens.accept(".callprototype") or tokens.accept(".calltargets"):
            tokens.until(";")
            routine.calls_indirectly = True
            return
        self.declare(symbol, scope.names)

    def declare(self, symbol: Symbol, names: dict[str, Symbol]) -> None:
        if symbol.name in names and not names[symbol.name].external:
            raise self.tokens.error(f"{symbol.name} is declared twice")
        names[symbol.name] = symbol

    def place(self, symbol: Symbol, routine: Routine) -> None:
        # Vector accesses to a parameter may assume more alignment than it declares.
        symbol.offset = round_up(routine.frame_size, max(symbol.alignment, min(symbol.size & -symbol.size, 16)))
        routine.frame_size = symbol.offset + symbol.size
        routine.frame_alignment = max(routine.frame_alignment, symbol.alignment)
        if routine.frame_size > _LARGEST["local"]:
            raise self.tokens.error(f"{routine.name} needs more local memory than a thread can have")

    def declarations(self, space: str, scope: Scope, routine: Routine | None, external: bool) -> None:
        is_managed = self.tokens.accept(".attribute") and ".managed" in self.tokens.until(")")
        element = self.element()
        while True:
            symbol = self.declarator(space, *element, scope)
            symbol.external = external
            if space in ("global", "const") and not external:
                self.variable(symbol, scope, is_managed)
            elif routine and space == "shared":
                routine.shared.append(symbol)
            elif routine and space != "reg":
                self.place(symbol, routine)
            if not self.tokens.accept(","):
                return self.tokens.expect(";")

    def element(self) -> tuple[str, int, int]:
        """The type, size and alignment that a declaration starts with."""
        tokens = self.tokens
        kind, width, alignment, pointer = "", 1, 1, False
        while tokens.peek().startswith(".") or not kind:
            token = tokens.take()
            if token == ".align":
                value = tokens.integer()
                if value.bit_count() != 1 or value > 1 << 16:
                    raise tokens.error(f"{value} is no valid alignment")
                alignment = alignment if pointer else value  # after .ptr it is that of what is pointed to
            elif token == ".attribute":
                tokens.until(")")
            elif token == ".ptr" or (pointer and token in _SPACES):
                pointer = True
            elif token.startswith(".") and token[1:] in VECTORS:
                width = VECTORS[token[1:]]
            elif token.startswith(".") and (token[1:] in TYPES or token == ".b128") and not kind:
                kind = token[1:]
            else:
                raise tokens.unexpected(token, "a type")
        size = width * (TYPES[kind].itemsize if kind in TYPES else 16)
        return kind, size, max(alignment, size)

    def declarator(self, space: str, kind: str, size: int, alignment: int, scope: Scope) -> Symbol:
        tokens = self.tokens
        symbol = Symbol(tokens.name(), space, kind, size, alignment)
        if space == "reg" and kind in TYPES and size in (2 * TYPES[kind].itemsize, 4 * TYPES[kind].itemsize):
            symbol.element, self.rewriter.has_vectors = Symbol(symbol.name, space, kind, TYPES[kind].itemsize), True
        if space == "reg" and tokens.accept("<"):
            symbol.count = tokens.integer()
            tokens.expect(">")
        while tokens.accept("["):
            symbol.size *= 0 if tokens.peek() == "]" else tokens.integer()
            tokens.expect("]")
            if symbol.size > _LARGEST.get(space, _LARGEST_GLOBAL):
                raise tokens.error(f"{symbol.name} is too large for .{space} memory")
        self.declare(symbol, scope.numbered if symbol.count else scope.names)
        return symbol

    def variable(self, symbol: Symbol, scope: Scope, is_managed: bool) -> None:
        tokens = self.tokens
        data = bytearray()
        pointers: list[tuple[int, str, int]] = []
        if tokens.accept("="):
            braced = tokens.accept("{")
            data += self.initial_value(symbol, scope, 0, pointers)
            while braced and not tokens.accept("}"):
                tokens.expect(",")
                data += self.initial_value(symbol, scope, len(data), pointers)
        symbol.size = symbol.size or len(data)
        if len(data) > symbol.size:
            raise tokens.error(f"{symbol.name} has more initial values than elements")
        if symbol.name in self.variables:
            symbol.name = f"{symbol.name}@{len(self.variables)}"  # its scope still knows it by the old name
        self.variables[symbol.name] = Variable(
            symbol.name, symbol.space, symbol.size, symbol.alignment, bytes(data), tuple(pointers), is_managed
        )

    def initial_value(self, symbol: Symbol, scope: Scope, at: int, pointers: list[tuple[int, str, int]]) -> bytes:
        tokens = self.tokens
        if symbol.type not in TYPES:
            raise Lacking(tokens.line, f"the simulator lacks initial values of type .{symbol.type}")
        if tokens.is_at_expression():
            raise Lacking(tokens.line, "the simulator lacks expressions and nested lists as initial values")
        dtype = TYPES[symbol.type]
        negative, token = tokens.accept("-"), tokens.take()
        if tokens.peek() != "(" and not is_name(token):
            if (value := literal(token, dtype, negative)) is None:
                raise tokens.unexpected(token, f"a constant of type .{symbol.type}")
            return value.tobytes()
        # In a packed struct an address comes a byte at a time: 0xFF(x), 0xFF00(x) and so on.
        byte = re.fullmatch(r"0[xX][fF]{2}((?:00){0,7})", token)
        if byte:
            tokens.expect("(")
            token = tokens.take()
        if token == "generic" and tokens.accept("("):
            token = tokens.name()
            tokens.expect(")")
        addend = (-1 if tokens.accept("-") else 1) * tokens.integer() if tokens.accept("+") else 0
        if byte:
            tokens.expect(")")
        target = scope.find(token)
        if target is not None and target.lack:
            raise Lacking(*target.lack)
        self.unit.addressed.add(token)
        known = target is not None and (target.space == "func" or target is symbol or target.name in self.variables)
        if target is None or not known or dtype.itemsize != (1 if byte else 8):
            raise tokens.unexpected(token, "the 64-bit address of a variable or function")
        first = len(byte[1]) // 2 if byte else 0
        if target.space == "func":
            return target.offset.to_bytes(8, "little")[first : first + dtype.itemsize]
        if first == 0:
            pointers.append((at, target.name, addend))
        return bytes(dtype.itemsize)
