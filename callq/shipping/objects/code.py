"""What a function's bytecode says about the globals that it uses."""

import ast
import dis
import marshal
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from callq import _compat
from callq.shipping.objects import lazy

READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"}
ANY_GLOBAL = frozenset({"globals", "eval", "exec"})  # code that uses these can read any global


class Analysis(NamedTuple):
    reads: tuple[str, ...]
    writes: frozenset[str]
    names: frozenset[str]  # attributes too
    assigned_first: frozenset[str]  # written before they are read


def analyse(code: CodeType) -> Analysis:
    instructions = [each for inner in nested(code) for each in dis.get_instructions(inner)]
    reads = (each.argval for each in instructions if each.opname in READS)
    writes = frozenset(each.argval for each in instructions if each.opname == "STORE_GLOBAL")
    uses = (each for each in instructions[::-1] if each.opname in {*READS, "STORE_GLOBAL"})
    first = {each.argval: each.opname for each in uses}
    assigned = frozenset(name for name in writes if first[name] == "STORE_GLOBAL")
    return Analysis(tuple(dict.fromkeys(reads)), writes, names_of(code), assigned)


def to_bytes(code: CodeType) -> bytes:
    """Bytes for `marshal.loads`, the same in every process that has compiled the same source."""
    try:
        return marshal.dumps(code, 2)  # later formats note which parts other objects also hold
    except ValueError:  # from 3.14 a slice can be a constant. Nothing else holds a copy's parts.
        return marshal.dumps(marshal.loads(marshal.dumps(code)))


def parse(source: str | bytes) -> ast.Module:
    """The syntax tree. It is empty for a cell that never ran, or a file that is now broken."""
    while True:
        try:
            with _compat.ignoring_warnings():  # Python gave the warnings when it ran the text
                return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])
        except SystemError as error:  # Python 3.11.5 to 3.12.1, if another thread parses meanwhile
            if "recursion depth mismatch" not in str(error):
                raise


def nested(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names_of(code: CodeType) -> frozenset[str]:
    return frozenset(name for inner in nested(code) for name in inner.co_names)


def submodules(values: Iterable[Any], names: Collection[str]) -> Iterator[ModuleType]:
    """The submodules that code names.

    `import a.b` binds only `a`, so a worker must be told of `b`.
    """
    modules = [value for value in values if issubclass(type(value), ModuleType)]
    for parent in modules:
        for name in names:
            lazy.load_submodule(parent, name)
            module = sys.modules.get(f"{parent.__name__}.{name}")
            if isinstance(module, ModuleType) and module not in modules:
                modules.append(module)
                yield module
