"""What a function's bytecode says about the globals that it uses."""

import dis
import marshal
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"}


class Analysis(NamedTuple):
    blob: bytes
    reads: tuple[str, ...]
    writes: frozenset[str]
    names: frozenset[str]  # attributes too


def analyse(code: CodeType) -> Analysis:
    codes = list(_nested(code))
    instructions = [instruction for c in codes for instruction in dis.get_instructions(c)]
    reads = (i.argval for i in instructions if i.opname in _READS)
    writes = frozenset(i.argval for i in instructions if i.opname == "STORE_GLOBAL")
    names = frozenset(name for nested in codes for name in nested.co_names)
    return Analysis(marshal.dumps(code), tuple(dict.fromkeys(reads)), writes, names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def always_assigned(code: CodeType) -> tuple[str, ...]:
    """The globals that every call assigns, being ahead of the first branch."""
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasjrel:
            break
        if instruction.opname == "STORE_GLOBAL":
            names.append(instruction.argval)
    return tuple(names)


def submodules(value: Any, names: frozenset[str]) -> Iterator[str]:
    """`import a.b` binds only `a`, so the worker must be told to import `b` as well."""
    if isinstance(value, ModuleType):
        for name in names:
            if module := sys.modules.get(qualified := f"{value.__name__}.{name}"):
                yield qualified
                if module.__name__ == qualified:
                    yield from submodules(module, names)
