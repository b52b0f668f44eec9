"""Rewrites two forms that only people write into those that compilers emit, so that nothing else meets them.

A vector register becomes the list of its elements. What a call passes in registers goes through `.param` variables.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from cudaly.sim._ptx.syntax import TYPES, Instruction, Operand, Scope, Symbol, enclosed, split

_COLOURS = dict(zip("rgba", "xyzw", strict=True))


def _listed(operands: list[Operand]) -> list[str]:
    return [token for operand in operands for token in (",", *operand)][1:]


def _spelt_out(token: str, scope: Scope) -> list[str]:
    name, _, selector = token.partition(".")
    vector = scope.find(name)
    if vector is None or vector.element is None:
        return [token]
    if selector:
        return [f"{name}.{_COLOURS.get(selector, selector)}"]
    return ["{", *_listed([[f"{name}.{each}"] for each in vector.selectors]), "}"]


def _copy(opcode: str, register: Operand, variable: Symbol, at: Instruction) -> Instruction:
    length = variable.size // TYPES[variable.type].itemsize if variable.type in TYPES else 1
    operands = [register, ["[", variable.name, "]"]]
    return at._replace(
        mnemonic=f"{opcode}.param{f'.v{length}' * (length > 1)}.{variable.type}",
        tokens=_listed(operands if opcode == "ld" else operands[::-1]),
    )


@dataclass
class Rewriter:
    """Of one function."""

    reserve: Callable[[Symbol], None]  # gives a variable its place in the function's frame
    has_vectors: bool = False
    _stand_ins: dict[Symbol, Symbol] = field(default_factory=dict)

    def stand_in(self, register: Symbol, scope: Scope) -> Symbol:
        """A `.param` variable that carries a value of the register's type."""
        name = f"param {len(self._stand_ins)}"
        variable = scope.names[name] = Symbol(name, "param", register.type, register.size, register.alignment)
        self._stand_ins[variable] = register
        self.reserve(variable)
        return variable

    def copies(self, opcode: str, variables: list[Symbol], at: Instruction) -> list[Instruction]:
        """Loads or stores the registers for which any of these variables stand in."""
        pairs = [(self._stand_ins[each], each) for each in variables if each in self._stand_ins]
        return [_copy(opcode, _spelt_out(register.name, at.scope), variable, at) for register, variable in pairs]

    def rewrite(self, instruction: Instruction) -> list[Instruction]:
        if instruction.mnemonic.partition(".")[0] == "call":
            return self._call(instruction)
        if self.has_vectors:
            tokens = [word for token in instruction.tokens for word in _spelt_out(token, instruction.scope)]
            return [instruction._replace(tokens=tokens)]
        return [instruction]

    def _call(self, call: Instruction) -> list[Instruction]:
        operands, scope = split(call.tokens), call.scope
        callee = next((scope.find(each[0]) for each in operands if len(each) == 1), None)
        before, after = list[Instruction](), list[Instruction]()
        for place, operand in enumerate(operands):
            if not (values := enclosed(operand, "()")):
                continue
            declared = callee.parameters if callee and place else []
            for index, value in enumerate(values):
                named = scope.find(value[0]) if len(value) == 1 else None
                # A constant has no type but that of the parameter.
                model = named or (declared[index] if index < len(declared) else None)
                if model is None or (named and named.space != "reg"):
                    continue
                variable = self.stand_in(model, scope)
                spelt = [word for token in value for word in _spelt_out(token, scope)]
                (before if place else after).append(_copy("st" if place else "ld", spelt, variable, call))
                values[index] = [variable.name]
            operands[place] = ["(", *_listed(values), ")"]
        return [*before, call._replace(tokens=_listed(operands)), *after]
