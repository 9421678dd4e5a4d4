"""Where a library's function, such as `xarray.set_options`, keeps what it sets.

Calling it again in the workers could do anything, and nobody knows what it was given. So its code
is read instead, with that of its helpers: the dicts that they name, and the globals and attributes
that they assign. A compiled function has no such code, but often a getter beside it.

The places are named as `places.py` reads them.
"""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache, reduce
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from callq.shipping.objects import imported
from callq.shipping.objects.code import analyse
from callq.shipping.objects.imported import Address

SETTER = r"(?:set|use|config|enable|disable|update)"
# Each process has its own of these, or they record what one has done.
OF_ONE_PROCESS = re.compile(
    r"(?i)thread|cpu|cache|seed|random|rng|verbos|logg|log_?level|progress"
    r"|(^|[._])(lock|pid|memo|seen|warned|initiali[sz]ed|installed|patched|registered)(_|$)"
)

_CALLED_IMPLICITLY = "__init__", "__enter__", "__call__"
_TEST = re.compile("JUMP.*IF|TO_BOOL|UNARY_NOT|_OP")
_DEEPEST = 3

_analyse = lru_cache(maxsize=1024)(analyse)


class Group(NamedTuple):
    """Places in one module that are set together, so that none is any good without the others."""

    module: str
    places: frozenset[str]
    words: frozenset[str] = frozenset()  # the keys that count, in a dict


def peek(holder: Any, name: str) -> Any:
    """An attribute, without running any of the library's code."""
    found = inspect.getattr_static(holder, name, None)
    return found.__func__ if type(found) in (classmethod, staticmethod) else found


def set_by(module: str, path: tuple[str, ...]) -> set[Group]:
    """For the function, the class or the method at this path in a library's module."""
    *owners, name = path
    holder = reduce(peek, owners, sys.modules[module])
    if OF_ONE_PROCESS.search(name):
        return set()
    receiver = _Named((module, ".".join(owners)), holder)
    if _is_compiled(setter := peek(holder, name)):
        return set(_with_getter(receiver, name))
    return set(_Reader(module.partition(".")[0]).read(setter, receiver if owners else None, 0))


def _with_getter(holder: "_Named", name: str) -> Iterator[Group]:
    getters = f"get{name[3:]}", f"is{name[3:]}", name.replace("setUse", "use")
    found = [x for x in getters if x != name and _is_compiled(peek(holder.value, x))]
    if found and name.startswith("set"):
        (module, getter), (_, setter) = (holder.attribute(x).address for x in (found[0], name))
        yield Group(module, frozenset([f"{getter}/{setter}"]))


def _is_compiled(value: Any) -> bool:
    return type(value).__name__ in ("builtin_function_or_method", "cython_function_or_method")


class _Named(NamedTuple):
    address: Address
    value: Any

    def attribute(self, name: str) -> "_Named":
        if issubclass(type(self.value), ModuleType):
            return _Named((self.value.__name__, name), peek(self.value, name))
        return _Named((self.address[0], f"{self.address[1]}.{name}"), peek(self.value, name))


class _Reader:
    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: set[tuple[int, int]] = set()

    def read(self, code: Any, receiver: _Named | None, depth: int) -> Iterator[Group]:
        """`receiver` is what a method is called on, unless that is made for the call."""
        if depth > _DEEPEST or (id(code), depth) in self._seen:
            return
        self._seen.add((id(code), depth))
        if type(code) is not FunctionType:
            for name in _CALLED_IMPLICITLY if issubclass(type(code), type) else ():
                yield from self.read(peek(code, name), None, depth)
            return
        yield from self.read(vars(code).get("__wrapped__"), receiver, depth)
        if self._is_ours(str(code.__globals__.get("__name__"))):
            yield from self._read_function(code, receiver, depth)

    def _read_function(
        self, function: FunctionType, receiver: _Named | None, depth: int
    ) -> Iterator[Group]:
        values, (reads, writes, words, _) = function.__globals__, _analyse(function.__code__)
        home = values["__name__"]
        defaults = {*map(id, function.__defaults__ or ())}
        names = [x for x, value in list(values.items()) if x in reads or id(value) in defaults]
        named = [_Named((home, name), values[name]) for name in names]
        holders = [each for each in (*named, receiver) if each and self._may_hold(each.value)]
        parts = [(x, None) for x in named] + [(x.attribute(y), x) for x in holders for y in words]
        for (address, value), holder in parts:
            name = address[1].rpartition(".")[2]
            if name.startswith("__") or OF_ONE_PROCESS.search(name):
                continue
            if issubclass(type(value), dict):
                yield Group(address[0], frozenset([f"{address[1]}:"]), _keys_in(function.__code__))
            elif _is_compiled(value) and holder:
                yield from _with_getter(holder, name)
            elif name.startswith("_") or re.match(SETTER, name):
                yield from self.read(value, holder, depth + 1)
        if not depth or re.match(f"_*{SETTER}", function.__name__):
            assigned = _assigned(function.__code__)
            places = {(home, name) for name in assigned & writes}
            for each in holders:
                held = (x for x in assigned - writes if _has(each.value, x))
                places.update(each.attribute(name).address for name in held)
            for module in {module for module, _ in places}:
                yield Group(module, frozenset(path for x, path in places if x == module))

    def _is_ours(self, module: str) -> bool:
        return module.partition(".")[0] == self._package and module in sys.modules

    def _may_hold(self, value: Any) -> bool:
        if type(value) is ModuleType:
            return self._is_ours(value.__name__)
        return issubclass(type(value), type) or imported.has_identity(value)


def _keys_in(code: CodeType) -> frozenset[str]:
    """Its strings, and the keywords of its calls."""
    constants = [x for each in code.co_consts for x in (each if type(each) is tuple else [each])]
    return frozenset(x for x in constants if type(x) is str and x.isidentifier())


def _has(holder: Any, name: str) -> bool:
    return inspect.getattr_static(holder, name, _has) is not _has


@lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> set[str]:
    """The globals and attributes. None, if the code first tests one to see what is left to do."""
    written, tested = set[str](), set[str]()
    steps = list(dis.get_instructions(code))
    for position, each in enumerate(steps):
        following = " ".join(x.opname for x in steps[position + 1 : position + 3])
        if each.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            written.add(each.argval)
        elif each.opname in ("LOAD_GLOBAL", "LOAD_ATTR") and _TEST.search(following):
            tested |= {each.argval} - written
    return written if written.isdisjoint(tested) else set()
