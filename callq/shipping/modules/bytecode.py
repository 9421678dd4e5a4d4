"""What a piece of code imports, what it stores to, and which names it binds to literals."""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from inspect import CO_OPTIMIZED
from itertools import accumulate
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from callq.shipping.importable import Missing, globals_of
from callq.shipping.objects.code import nested

ANY_KEY = (Missing,)  # the step to an item whose key is not a constant

# The methods of dict, list, set and deque that edit one.
_EDITS = {"add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert"}
_EDITS |= {
    "pop",
    "popitem",
    "popleft",
    "remove",
    "reverse",
    "rotate",
    "setdefault",
    "sort",
    "update",
}
_EDITS |= {"difference_update", "intersection_update", "symmetric_difference_update", "move_to_end"}
_OF_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"}
_SKIPPED = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME"}
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_IMPORT_FLAGS = 2 if sys.version_info >= (3, 15) else 0  # low bits, which say whether it is lazy


class Chain(NamedTuple):
    """A name, and the attributes and items that are taken from it, as the steps of a path."""

    name: str
    is_global: bool
    steps: tuple[Any, ...]
    is_stored: bool  # whether the last step is assigned, or is any item of an edited container
    by_method: bool = False


class Uses(NamedTuple):
    chains: list[Chain]
    stored_globals: set[str]
    stored_attributes: set[str]
    imported_as: set[str]  # the local variables that imports bind


def code_of(spec: Any) -> CodeType:
    """A module's bytecode. It is empty if its loader has none to give."""
    with suppress(Exception):
        if type(code := spec.loader.get_code(spec.name)) is CodeType:
            return code
    return compile("", "", "exec")


def imports_of(code: CodeType, package: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module that this code may import, with the names taken from it. Not for nested code."""
    for written, taken in _imports(code):
        with suppress(ImportError):  # a relative import outside any package
            *packages, name = accumulate(resolve_name(written, package).split("."), "{}.{}".format)
            yield from ((each, ()) for each in packages)
            yield name, taken
            values = globals_of(name)
            for each in taken if "__path__" in values else ():
                if issubclass(type(values.get(each, sys)), ModuleType):
                    yield f"{name}.{each}", ()


def _imports(code: CodeType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each import in this code alone: the module as it is written, and the names taken from it.

    Only the three instructions of each import are read, since `dis` is too slow for a large
    package.
    """
    raw, at = code.co_code, -1
    operations = raw[::2]
    while (at := operations.find(_IMPORT_NAME, at + 1)) >= 0:
        operands, position = [], at
        for _ in range(3):
            operation, argument, shift = operations[position], raw[2 * position + 1], 8
            while operations[position := position - 1] == dis.EXTENDED_ARG:
                argument, shift = argument | raw[2 * position + 1] << shift, shift + 8
            operands.append(code.co_consts[argument] if operation in dis.hasconst else argument)
        name, taken, level = operands
        yield (
            "." * level + code.co_names[name >> _IMPORT_FLAGS],
            taken if type(taken) is tuple else (),
        )


def run_at_import(code: CodeType) -> Iterator[CodeType]:
    """A module's code, and the bodies of its classes."""
    yield code
    for inner in code.co_consts:
        if type(inner) is CodeType and not inner.co_flags & CO_OPTIMIZED:
            yield from run_at_import(inner)


def functions_in(module: CodeType) -> Iterator[CodeType]:
    return (each for each in nested(module) if each.co_flags & CO_OPTIMIZED)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _SKIPPED]


@lru_cache(maxsize=1 << 12)
def uses(code: CodeType) -> Uses:
    """What this code loads and stores, leaving out the functions nested in it."""
    found, steps = Uses([], set(), set(), set()), _instructions(code)
    for at, each in enumerate(steps):
        name = each.argval
        if each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.stored_globals.add(name)
        elif each.opname in ("STORE_ATTR", "DELETE_ATTR"):
            found.stored_attributes.add(name)
        elif each.opname.startswith("STORE_") and steps[at - 1].opname.startswith("IMPORT_"):
            found.imported_as.add(name[0] if type(name) is tuple else name)
        if each.opname in _OF_GLOBALS:
            found.chains.append(Chain(name, True, *_follow(steps, at, 0)))
        elif "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF":
            # From 3.13 one instruction may load two variables, or store one and load another.
            names = name[each.opname.startswith("STORE_") :] if type(name) is tuple else (name,)
            for above, loaded in enumerate(reversed(names)):
                found.chains.append(Chain(loaded, False, *_follow(steps, at, above)))
    return found


def _follow(steps: list[dis.Instruction], at: int, above: int) -> tuple[Any, ...]:
    """The rest of a `Chain`, for the value that instruction `at` loads.

    `above` is the number of values that already lie above it on the stack.
    """
    chain: list[Any] = []
    key, target = ANY_KEY, 0
    for position in range(at + 1, len(steps)):
        each = steps[position]
        operation = each.opname
        if each.offset < target:
            continue
        if above == 0 and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if each.argval in _EDITS:
                return (*chain, ANY_KEY), True, True
            chain.append(each.argval)
        elif above == 0 and operation in ("STORE_ATTR", "DELETE_ATTR"):
            return (*chain, each.argval), True
        elif above == 0 and operation == "COPY" and steps[position + 1].opname == "LOAD_ATTR":
            return (*chain, steps[position + 1].argval), True  # as in `a.b += 1`
        elif above == 1 and (operation == "BINARY_SUBSCR" or each.argrepr == "[]"):
            chain, above = [*chain, key], 0
        elif above == 1 and (operation.endswith("_SUBSCR") or _is_augmented(steps, position)):
            return (*chain, key), True
        elif above == 2 and operation == "STORE_SLICE":
            return (*chain, ANY_KEY), True
        elif operation == "JUMP_FORWARD":
            target = each.argval
        else:
            key = (each.argval,) if above == 0 and operation in _CONSTANTS else ANY_KEY
            above += dis.stack_effect(each.opcode, each.arg, jump=False)
            # A condition inside a key leaves the value on top again. Any other instruction that
            # does so has consumed the value.
            if above < 0 or (above == 0 and "POP" not in operation):
                break
    return tuple(chain), False


def _is_augmented(steps: list[dis.Instruction], at: int) -> bool:
    """`a[k] += 1` starts by copying both `a` and `k`."""
    return [(each.opname, each.arg) for each in steps[at : at + 2]] == [("COPY", 2)] * 2


def literals(module: CodeType) -> dict[tuple[str, ...], Any]:
    """The values of the names, and the classes' attributes, that an import binds only to a literal.

    A name that the import goes on to edit, or that a function which it calls assigns, has none.
    """
    found: dict[tuple[str, ...], Any] = {}
    for code in run_at_import(module):
        owner = () if code is module else tuple(code.co_qualname.split("."))
        for name, value in _bindings(code):
            is_same = repr(found.get((*owner, name), value)) == repr(value)
            found[*owner, name] = value if is_same and repr(Missing) not in repr(value) else Missing
    chains = uses(module).chains
    called = {each.name for each in chains}
    functions = (x for x in module.co_consts if type(x) is CodeType and x.co_name in called)
    computed = {each.name for each in chains if each.is_stored}
    for each in map(uses, functions):
        computed |= each.stored_globals | {x.name for x in each.chains if x.is_stored}
    return {key: x for key, x in found.items() if x is not Missing and key[0] not in computed}


def _bindings(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Each name that the code stores, with its literal or `Missing`."""
    stack: list[Any] = []
    for each in _instructions(code):
        if each.is_jump_target:
            stack.clear()
        if each.opname in ("STORE_NAME", "STORE_GLOBAL"):
            yield each.argval, stack.pop() if stack else Missing
            continue
        try:
            _build(stack, each)
        except (AttributeError, LookupError, TypeError, ValueError):
            stack.clear()


def _build(stack: list[Any], instruction: dis.Instruction) -> None:
    """Carries out an instruction that literals compile to. Any other result is `Missing`."""
    operation, argument = instruction.opname, instruction.argval

    def take(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    match operation:
        case _ if operation in _CONSTANTS and type(argument) not in (CodeType, type):
            stack.append(argument)
        case "BUILD_LIST" | "BUILD_SET" | "BUILD_TUPLE":
            kind = {"BUILD_LIST": list, "BUILD_SET": set, "BUILD_TUPLE": tuple}[operation]
            stack.append(kind(take(argument)))
        case "BUILD_MAP":
            items = take(2 * argument)
            stack.append(dict(zip(items[::2], items[1::2], strict=True)))
        case "BUILD_CONST_KEY_MAP":
            *values, keys = take(argument + 1)
            stack.append(dict(zip(keys, values, strict=True)))
        case "LIST_EXTEND" | "LIST_APPEND":
            last = stack.pop()
            stack[-argument].extend(last if operation == "LIST_EXTEND" else [last])
        case "SET_UPDATE" | "DICT_UPDATE" | "MAP_ADD":
            last = [take(2)] if operation == "MAP_ADD" else stack.pop()
            stack[-argument].update(last)
        case "UNPACK_SEQUENCE":
            stack += reversed(stack.pop())
        case "COPY":
            stack.append(stack[-argument])
        case "SWAP":
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        case "LOAD_NAME" | "PUSH_NULL":
            stack.append(Missing)
        case "LOAD_ATTR" | "LOAD_METHOD" | "PRECALL" | "CALL" | "CALL_KW" | "BINARY_OP":
            effect = dis.stack_effect(instruction.opcode, instruction.arg)
            stack[min(effect, 0) - 1 :] = [Missing] * (max(effect, 0) + 1)
        case _:
            stack.clear()
