"""The calls that a function makes, with those arguments that can be worked out without running it.

It follows the bytecode with a stack of values, and knows just enough to build a path: constants,
globals, variables that are set once, `/`, `+`, f-strings and a few pure functions. At any other
instruction it forgets the stack. So a newer Python can make it know less, but not something false.
"""

import builtins
import operator
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from callq.pipeline.code import bytecode
from callq.shipping.objects.code import nested

UNKNOWN: Any = object()

_PLAIN = str, int, float, PurePath, tuple, list, dict, type(None)
_PURE = str, Path, os.fspath, os.path.join, os.path.dirname, os.path.abspath, os.path.expanduser
_PURE_ATTRIBUTES = {
    *("format", "parent", "name", "stem", "joinpath", "with_name", "with_suffix"),
    *("resolve", "absolute", "expanduser", "as_posix"),
}
_MUTATORS = {"append", "extend", "insert", "update", "pop", "remove"}
_OPERATORS: dict[int, Callable[..., Any]] = {
    0: operator.add,
    6: operator.mod,
    11: operator.truediv,
    26: operator.getitem,
}
_WITHOUT_EFFECT = {"RESUME", "PRECALL", "PUSH_NULL", "MAKE_CELL", "COPY_FREE_VARS"}


class Named(NamedTuple):
    """A library's object or, with no `package`, an attribute of an unknown object."""

    package: str
    name: str


class CallSite(NamedTuple):
    """`arguments` is None where a function is mentioned but not seen to be called."""

    callee: Any
    """A `Named`, or a function of the user's."""
    arguments: list[Any] | None
    keywords: tuple[str, ...] = ()
    """The names of the last arguments."""


def calls(
    function: FunctionType, given: Mapping[str, Any], is_own: Callable[[str], bool]
) -> Iterator[CallSite]:
    """`given` are the parameters whose values are known."""
    variables = dict(given)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            variables[name] = cell.cell_contents
    return _Evaluator(function, function.__code__, variables, is_own).run()


class _Evaluator:
    def __init__(
        self,
        function: FunctionType,
        code: CodeType,
        variables: dict[str, Any],
        is_own: Callable[[str], bool],
    ) -> None:
        self._function, self._code, self._is_own = function, code, is_own
        reading = bytecode.read(function.__code__)
        instructions = [x for inner in nested(code) for x in bytecode.instructions(inner)]
        self._may_mutate = not _MUTATORS.isdisjoint(reading.names) or any(
            each.operation == "STORE_SUBSCR" for each in instructions
        )
        self._stores = Counter(
            each.argument
            for each in instructions
            if each.operation in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")
        )
        self._stores.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        self._stores.update(code.co_freevars)
        self._variables = {name: x for name, x in variables.items() if self._stores[name] == 1}
        self._imported = {each.variable: self._import(each) for each in reading.imports}
        self._stack: list[Any] = []
        self._keywords: tuple[str, ...] = ()
        self._calls: list[CallSite] = []

    def run(self) -> Iterator[CallSite]:
        instructions = bytecode.instructions(self._code)
        joins = {each.argument for each in instructions if each.is_jump}
        for each in instructions:
            if each.offset in joins:  # Another route leads here, with other values.
                self._pop(len(self._stack))
            self._execute(each.operation, each.argument)
        self._pop(len(self._stack))
        yield from self._calls
        for inner in self._code.co_consts:
            if isinstance(inner, CodeType):
                shared = {name: self._variables.get(name, UNKNOWN) for name in inner.co_freevars}
                yield from _Evaluator(self._function, inner, shared, self._is_own).run()

    def _execute(self, operation: str, argument: Any) -> None:
        match operation:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                self._push(argument)
            case "LOAD_GLOBAL" | "LOAD_NAME":
                value = self._function.__globals__.get(argument, vars(builtins).get(argument))
                self._push(UNKNOWN if self._stores[argument] else value)
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_DEREF":
                self._push(self._imported.get(argument, self._variables.get(argument, UNKNOWN)))
            case "STORE_FAST" | "STORE_DEREF":
                (value,) = self._pop(1)
                if self._stores[argument] == 1:
                    self._variables[argument] = value
            case "LOAD_ATTR" | "LOAD_METHOD":
                self._push(self._attribute(self._pop(1)[0], argument))
            case "BINARY_OP" if argument in _OPERATORS:
                self._apply(_OPERATORS[argument], 2)
            case "BINARY_SUBSCR":
                self._apply(operator.getitem, 2)
            case "FORMAT_SIMPLE" | "FORMAT_VALUE" if not argument:
                self._apply(format, 1)
            case "FORMAT_WITH_SPEC" | "FORMAT_VALUE" if argument in (None, 4):
                self._apply(format, 2)
            case "BUILD_STRING":
                self._apply(lambda *pieces: "".join(pieces), argument)
            case "BUILD_LIST":
                self._apply(lambda *items: [*items], argument)
            case "BUILD_TUPLE":
                self._apply(lambda *items: items, argument)
            case "LIST_EXTEND":
                self._apply(lambda items, more: [*items, *more], 2)
            case "BUILD_MAP" | "BUILD_CONST_KEY_MAP":
                self._pop(2 * argument if operation == "BUILD_MAP" else argument + 1)
                self._push(UNKNOWN)
            case "KW_NAMES":
                self._keywords = argument
            case "CALL" | "CALL_KW":
                self._call(argument, self._pop(1)[0] if operation == "CALL_KW" else self._keywords)
                self._keywords = ()
            case _ if operation not in _WITHOUT_EFFECT:
                self._pop(len(self._stack))

    def _call(self, count: int, keywords: tuple[str, ...]) -> None:
        arguments = self._pop(count)
        callee = self._stack.pop() if self._stack else UNKNOWN
        if _is_pure(callee) and not keywords:
            self._stack += arguments
            self._apply(callee, count)
            return
        if isinstance(callee, Named | FunctionType):
            self._calls.append(CallSite(callee, arguments, keywords))
        # What a library returns is the library's too, such as a connection.
        self._push(Named(callee.package, "") if isinstance(callee, Named) else UNKNOWN)

    def _apply(self, pure: Callable[..., Any], count: int) -> None:
        arguments, result = self._pop(count), UNKNOWN
        if all(isinstance(each, _PLAIN) and not isinstance(each, Named) for each in arguments):
            with suppress(Exception):  # The task will report the error, if it gets that far.
                result = pure(*arguments)
        self._push(result)

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Named):
            return Named(owner.package, name)
        if isinstance(owner, ModuleType):
            return vars(owner).get(name, UNKNOWN)
        if isinstance(owner, str | PurePath) and name in _PURE_ATTRIBUTES:
            return getattr(owner, name, UNKNOWN)
        return Named("", name)

    def _import(self, statement: bytecode.Import) -> Any:
        package = statement.module.partition(".")[0]
        if statement.level:
            return UNKNOWN
        if self._is_library(package):
            return Named(package, statement.path[-1] if statement.path else "")
        value = sys.modules.get(statement.module if statement.fromlist else package)
        for name in statement.path:
            value = self._attribute(value, name)
        return value

    def _push(self, value: Any) -> None:
        if isinstance(value, list | dict) and self._may_mutate:
            value = UNKNOWN
        elif isinstance(value, ModuleType) and self._is_library(value.__name__):
            value = Named(value.__name__.partition(".")[0], "")
        elif callable(value) and self._is_library(module := str(getattr(value, "__module__", ""))):
            value = Named(module.partition(".")[0], str(getattr(value, "__name__", "")))
        self._stack.append(value)

    def _pop(self, count: int) -> list[Any]:
        """Pop values. A function among them may later be called anywhere, with any arguments."""
        values = [self._stack.pop() if self._stack else UNKNOWN for _ in range(count)][::-1]
        self._calls += (CallSite(x, None) for x in values if isinstance(x, Named | FunctionType))
        return values

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        return package not in sys.stdlib_module_names and not self._is_own(module)


def _is_pure(callee: Any) -> bool:
    is_method = isinstance(getattr(callee, "__self__", None), str | PurePath)
    return is_method or any(callee is each for each in _PURE)
