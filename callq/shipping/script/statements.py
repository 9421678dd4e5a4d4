"""Sending a class as its `class` statement, for those that only their library can build.

An ORM's model is tied to mappers and registries, and a C structure is laid out as it is made. So
the statement is found in the source and wrapped in a function, which travels as any other does. The
worker calls it, and then lays the class's plain attributes, as they are now, over the result.
"""

import __future__

import abc
import ast
import dis
import enum
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, Generic, Protocol

from callq.errors import SerializationError
from callq.shipping.importable import globals_of
from callq.shipping.objects import classes, orm, strings
from callq.shipping.objects.classes import Step
from callq.shipping.objects.code import READS, analyse, parse
from callq.shipping.objects.frozen import is_frozen
from callq.shipping.script import receiver
from callq.wire.messages import SCALARS, TEXTS

_ORDINARY = {type, object, abc.ABCMeta, enum.EnumType, Generic, Protocol, type(Protocol)}


def is_needed(cls: type) -> bool:
    """Whether the class is certain to need its statement: a C structure or an ORM's model."""
    in_c = any(classes.is_native(meta) for meta in type(cls).__mro__[:-2])
    return in_c or orm.is_model(cls)


def is_built_by_library(cls: type) -> bool:
    hooked = [base for base in cls.__mro__[1:] if "__init_subclass__" in vars(base)]
    builders = {*hooked, *type(cls).__mro__} - _ORDINARY
    return not all(map(classes.goes_by_value, builders))


def attributes(cls: type) -> dict[str, Any]:
    """The user's attributes of a class. The library makes the private ones and the descriptors."""
    return {
        name: value
        for name, value in list(vars(cls).items())
        if not name.startswith("_") and not classes.is_slot(cls, value)
        if type(value) in (dict, list, set) or is_frozen(value)
    }


def restate(cls: type) -> Step:
    """Something that unpickles as a new copy of the class."""
    if (call := orm.base_call(cls)) is not None:
        return Step(_build, cls.__qualname__, {}, None, *call, after=orm.loose_tables(cls))
    values = globals_of(cls.__module__)
    for file, statement in _statements(cls, values):
        used = set(analyse(_wrap(statement, (), file, values)).reads)
        mentioned = {word for text in _annotation_texts(cls) for word in strings.words_in(text)}
        local = {name: value for name, value in _locals_of(cls).items() if name in used | mentioned}
        local.pop(cls.__name__, None)
        local = {
            name: value for name, value in local.items() if name in used or not orm.is_model(value)
        }
        code = _wrap(statement, tuple(local), file, values)
        first = {*_read_at_once(code), *(x for x in mentioned if not orm.is_model(values.get(x)))}
        bind = Step(receiver.bind_globals, cls.__module__, sorted(first & values.keys()))
        call = FunctionType(code, values), tuple(local.values())
        return Step(
            _build, cls.__qualname__, _traits(cls), bind, *call, after=orm.loose_tables(cls)
        )
    raise _refusal(cls.__qualname__, "its class statement cannot be found")


def _build(name: str, traits: dict[str, Any], _: None, make: Any, arguments: Any) -> type:
    try:
        cls: type = make(*arguments)
    except Exception as error:
        raise _refusal(name, f"running its class statement again raised {error!r}") from error
    cls.__qualname__ = name
    if different := [key for key, value in traits.items() if _traits(cls).get(key) != value]:
        raise _refusal(name, f"running its class statement again gives another {different[0]}")
    return cls


def _traits(cls: type) -> dict[str, Any]:
    """Attributes that would differ if the statement read a value that has since been rebound."""
    found = {n: v for n, v in vars(cls).items() if n[0] == "_" and type(v) in SCALARS | TEXTS}
    found.pop("__firstlineno__", None)
    if fields := vars(cls).get("_fields_"):
        found["_fields_"] = [(name, kind.__name__, *rest) for name, kind, *rest in fields]
    return found


def _refusal(name: str, reason: str) -> SerializationError:
    return SerializationError(
        f"the class {name} is built by a library and cannot be copied to a worker, because "
        f"{reason}; move it to a module that workers can import"
    )


def _locals_of(cls: type) -> dict[str, Any]:
    """The variables of the function that made the class, while that runs.

    Else the class's bases.
    """
    maker = cls.__qualname__.rpartition(".<locals>.")[0]
    frame = inspect.currentframe() if maker else None
    found = {base.__name__: base for base in cls.__bases__} if maker else {}
    while frame is not None:
        if frame.f_code.co_qualname == maker and frame.f_locals.get(cls.__name__) is cls:
            return dict(frame.f_locals)
        frame = frame.f_back
    return found


def _annotation_texts(cls: type) -> list[str]:
    return [text for text in inspect.get_annotations(cls).values() if isinstance(text, str)]


def _statements(cls: type, values: dict[str, Any]) -> Iterator[tuple[str, ast.ClassDef]]:
    """The statements that could have made the class, latest first. Cells are in `linecache`."""
    files = [values["__file__"]] if "__file__" in values else reversed(list(linecache.cache))
    of_modules = [globals_of(name).get("__file__") for name in list(sys.modules)]
    for file in files:
        text = "".join(linecache.getlines(file, values))
        is_cell = "__file__" in values or file not in of_modules
        if f"class {cls.__name__}" in text and is_cell:
            found = [each for name, each in _classes_in(text) if name == cls.__qualname__]
            fitting = [each for each in found if _fits(each, cls)]
            if len(fitting) > 1:
                raise _refusal(cls.__qualname__, "several class statements have its name")
            yield from ((file, each) for each in fitting)


def _fits(statement: ast.ClassDef, cls: type) -> bool:
    """Whether the class has every name that the statement's body assigns or annotates."""
    targets = [getattr(line, "target", None) for line in statement.body]
    targets += [target for line in statement.body for target in getattr(line, "targets", ())]
    names = {target.id for target in targets if isinstance(target, ast.Name)}
    known = {*dir(cls), *inspect.get_annotations(cls)}
    return len(statement.bases) in (len(cls.__bases__), 0) and names <= known


@lru_cache(maxsize=8)
def _classes_in(text: str) -> list[tuple[str, ast.ClassDef]]:
    found = []
    pending: list[tuple[str, ast.AST]] = [("", parse(text))]
    for prefix, parent in pending:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.ClassDef):
                found.append((prefix + node.name, node))
                pending.append((f"{prefix}{node.name}.", node))
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                pending.append((f"{prefix}{node.name}.<locals>.", node))
            elif not isinstance(node, ast.expr):
                pending.append((prefix, node))
    return found


def _wrap(
    statement: ast.ClassDef, parameters: tuple[str, ...], file: str, values: dict[str, Any]
) -> CodeType:
    """The code of a function that runs the statement and returns the class."""
    module: Any = parse(f"def make({', '.join(parameters)}): return {statement.name}")
    module.body[0].body.insert(0, statement)
    is_postponed = values.get("annotations") is __future__.annotations
    flags = __future__.annotations.compiler_flag if is_postponed else 0
    compiled = compile(module, file, "exec", flags, dont_inherit=True)
    return next(each for each in compiled.co_consts if isinstance(each, CodeType))


def _read_at_once(code: CodeType) -> Iterator[str]:
    """The globals that the statement itself reads, as opposed to its methods."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in READS)
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and not inner.co_flags & inspect.CO_OPTIMIZED:
            yield from _read_at_once(inner)
