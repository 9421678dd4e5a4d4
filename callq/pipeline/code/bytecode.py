"""What a code object does and names, whatever its layout, comments and docstrings."""

import dis
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

from callq.pipeline.code.digest import checksum, is_atom
from callq.shipping.objects.code import READS, nested

Chain = tuple[str, ...]
"""The attributes taken from a name: `walk.rules.step` is the chain `("rules", "step")`."""

# Whether the compiler pads or fuses instructions depends on where the lines break.
_PADDING = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_GLOBAL = {*READS, "STORE_GLOBAL"}
_LOCAL = {
    "LOAD_FAST",
    "LOAD_FAST_CHECK",
    "LOAD_DEREF",
    "LOAD_CLASSDEREF",
    "LOAD_FROM_DICT_OR_DEREF",
}
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_NO_DOCSTRING_FLAG = ~0x4000000  # CO_HAS_DOCSTRING, from 3.14


class Import(NamedTuple):
    """An import inside a function, which binds `variable` to `path` within `module`."""

    module: str
    level: int
    fromlist: tuple[str, ...]
    path: Chain
    variable: str


class Instruction(NamedTuple):
    offset: int
    operation: str
    argument: Any
    is_jump: bool = False


@dataclass
class Reading:
    """One code object, taken together with the functions and classes nested in it."""

    digest: str = ""
    globals: dict[str, set[Chain]] = field(default_factory=lambda: defaultdict(set))
    locals: dict[str, set[Chain]] = field(default_factory=lambda: defaultdict(set))
    imports: list[Import] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    strings: list[str] = field(default_factory=list)


@lru_cache(maxsize=8192)
def read(code: CodeType) -> Reading:
    reading = Reading(digest(code))
    for inner in nested(code):
        steps, cells = instructions(inner), inner.co_cellvars + inner.co_freevars
        reading.names.update(inner.co_names)
        reading.strings += [constant for constant in inner.co_consts if isinstance(constant, str)]
        for index, step in enumerate(steps):
            if step.operation in _GLOBAL:
                reading.globals[step.argument].add(_chain(steps, index))
            elif step.operation == "LOAD_FAST" and step.argument in cells:
                pass  # From 3.13, how a variable is handed to a closure, where its uses are seen.
            elif step.operation in _LOCAL:
                reading.locals[step.argument].add(_chain(steps, index))
            elif step.operation == "IMPORT_NAME":
                reading.imports += _imports(steps, index)
    return reading


@lru_cache(maxsize=512)
def instructions(code: CodeType) -> list[Instruction]:
    return list(_decode(code))


def _decode(code: CodeType) -> Iterator[Instruction]:
    """Instructions with names and values in place of table positions, which a docstring shifts."""
    for each in dis.get_instructions(code):
        if each.opname in _FUSED:
            for operation, name in zip(_FUSED[each.opname], each.argval, strict=True):
                yield Instruction(each.offset, operation, name)
        elif each.opcode in dis.hasconst:
            yield Instruction(each.offset, each.opname, code.co_consts[each.arg or 0])
        elif each.opname == "LOAD_COMMON_CONSTANT" and _is_literal(each):
            yield Instruction(each.offset, "LOAD_CONST", each.argval)
        elif each.opcode in dis.hasjrel:
            yield Instruction(each.offset, each.opname, each.argval, is_jump=True)
        elif each.opname not in _PADDING:
            argument = each.argval if isinstance(each.argval, str) else each.arg
            yield Instruction(each.offset, each.opname.removesuffix("_BORROW"), argument)


def _is_literal(common: dis.Instruction) -> bool:
    """From 3.15, `None`, `""` and a few more are loaded this way. 3.14 shows only a number."""
    return is_atom(common.argval) and common.argrepr == repr(common.argval)


@lru_cache(maxsize=8192)
def digest(code: CodeType) -> str:
    steps = instructions(code)
    offsets = [step.offset for step in steps]
    body: list[tuple[str, Any]] = []
    for step in steps:
        if step.operation == "STORE_NAME" and step.argument == "__firstlineno__":
            body.pop()
        argument = bisect_left(offsets, step.argument) if step.is_jump else step.argument
        body.append((step.operation, _constant(argument)))
    handlers = {
        index: (bisect_left(offsets, entry.target), entry.depth, entry.lasti)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        for index in range(bisect_left(offsets, entry.start), bisect_left(offsets, entry.end))
    }
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    flags = code.co_flags & _NO_DOCSTRING_FLAG
    return checksum((code.co_name, counts, code.co_varnames, flags, body, handlers))


def _constant(value: Any) -> Any:
    match value:
        case CodeType():
            return ["code", digest(value)]
        case tuple():
            return tuple(map(_constant, value))
        case frozenset():
            return ["set", sorted(checksum(_constant(element)) for element in value)]
        case slice():
            return ["slice", value.start, value.stop, value.step]
    return value


def _chain(steps: list[Instruction], index: int) -> Chain:
    following = (steps[later] for later in range(index + 1, len(steps)))
    return tuple(s.argument for s in takewhile(lambda s: s.operation in _ATTRIBUTE, following))


def _imports(steps: list[Instruction], index: int) -> Iterator[Import]:
    level, fromlist, module = (step.argument for step in steps[index - 2 : index + 1])
    path: Chain = ()
    remaining = len(fromlist) if fromlist else 1
    for step in steps[index + 1 :]:
        if step.operation == "IMPORT_FROM":
            path += (step.argument,)
        elif step.operation.startswith("STORE_"):
            yield Import(module, level, fromlist or (), path, step.argument)
            path = ()
            if not (remaining := remaining - 1):
                return
