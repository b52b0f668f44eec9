"""Joins the PTX of a cubin's separately compiled parts into one module. The real linker has accepted them already."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_HEADER = re.compile(r"\A.*?\.address_size\s+\d+", re.DOTALL)
_TARGET = re.compile(r"\.target\s+[a-z]+_(\d+)")
_NAME = re.compile(r"(?<![\w$.%])[A-Za-z_$%][\w$]*")
_LINKAGE = re.compile(r"\s*(\.(?:visible|weak|common|extern)\b)?")


class _Statement(NamedTuple):
    text: str
    names: list[str]  # that it declares
    linkage: str | None  # none for what is private to its part
    is_prototype: bool

    @property
    def defines(self) -> bool:
        return not self.is_prototype and self.linkage != ".extern"


def link(parts: Sequence[str]) -> str:
    newest = max(parts, key=lambda part: [int(number) for number in _TARGET.findall(part)])
    statements = [statement for part in _with_private_names_apart(parts) for statement in _statements(part)]
    chosen: dict[str, _Statement] = {}
    for statement in sorted(statements, key=lambda each: each.linkage in (".weak", ".common")):
        for name in statement.names if statement.defines else ():
            chosen.setdefault(name, statement)
    kept = [
        each.text
        for each in statements
        if each.is_prototype or not each.names or any(chosen.get(name, each) is each for name in each.names)
    ]
    return "".join([*_HEADER.findall(newest), *kept])


def _with_private_names_apart(parts: Sequence[str]) -> Iterator[str]:
    declared = [{name: each.linkage for each in _statements(part) for name in each.names} for part in parts]
    uses = Counter(name for names in declared for name in names)
    for index, (part, names) in enumerate(zip(parts, declared, strict=True)):
        yield _renamed(part, {name: f"{name}${index}" for name in names if names[name] is None and uses[name] > 1})


def _renamed(part: str, names: dict[str, str]) -> str:
    return _NAME.sub(lambda word: names.get(word[0], word[0]), part)


def _statements(part: str) -> Iterator[_Statement]:
    """Those at the top level, after the header."""
    text, start, depth = _HEADER.sub("", part), 0, 0
    for mark in re.finditer(r"[{};]", text):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if depth:
            continue
        statement = text[start : mark.end()]
        head, follower = re.split(r"([={;])", statement, maxsplit=1)[:2]
        if mark[0] == ";" or follower != "=":  # an initializer's braces end nothing
            names = _NAME.findall(re.sub(r'\([^()]*\)|"[^"]*"', " ", head))
            is_prototype = follower == ";" and re.search(r"\.(func|entry)\b", head) is not None
            yield _Statement(statement, names, _LINKAGE.findall(head)[0] or None, is_prototype)
            start = mark.end()
