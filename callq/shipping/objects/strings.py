"""Which globals a function names in its strings, where its bytecode does not show them.

Some libraries look names up in their caller's frame: pandas for `df.query("x > @CUTOFF")`, patsy
and formulaic for `"y ~ dose(x)"`, duckdb for `"select * from RATES"`, and `typing` for a postponed
annotation. A word counts only in a string that has the form of one of these, and only where that
language would look it up. So a message that happens to mention a global does not bring it along.
"""

import dis
import inspect
import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from callq.shipping.objects.functions import cell_values

Name = tuple[str, ...]
"""A dotted name, split: `np.log` is `("np", "log")`."""

_DOTTED = r"[^\W\d]\w*(?:\.\w+)*"
_WORD = re.compile(rf"(?<![\w.])({_DOTTED})")
_MARKED = re.compile(rf"(?<!\w)@({_DOTTED})")
_FORMULA = re.compile(r"~(?![/\\])")  # Not a home folder.
_STATEMENTS = "from", "join", "describe", "summarize", "pivot", "unpivot", "copy", "table"
_SQL = re.compile(
    rf"(?is)(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+"
    rf"(?:(?:with|insert|create|explain|update|delete)\b.*\b(?:select|from)|select|{'|'.join(_STATEMENTS)})\b"
)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\b(?:and|or|not|in|is|if|else|for|lambda)\b""")
_PROSE = re.compile(r"[\w?!]\s+[\w@]")  # an expression has an operator between any two words
_OPERATOR = re.compile(r"[-+*/(<>=~]")
_OPEN_END = re.compile(r"[-+*~(]\s*$|^\s*[+*(]|[{%]")
_TABLE = re.compile(rf"""(?i)(?:\b(?:using|{"|".join(_STATEMENTS)})\s|,)[\s("]*(\w+)""")
# These take an expression, or a formula that has no `~`.
_EVALUATORS = {"eval", "evaluate", "dmatrix", "dmatrices", "model_matrix", "Formula"}
_TAKE_TABLES = {"sql", "table"}
# Anything larger is data, not a formula or a path.
_LONGEST = 100_000
_MOST_ITEMS = 1000
_DEEPEST = 3
_CONTAINERS = frozenset({list, tuple, set, frozenset, dict})


class _Mentions(NamedTuple):
    strings: tuple[str, ...]
    names: frozenset[str]
    variables: frozenset[str]


def named_globals(function: FunctionType) -> list[Name]:
    """The globals that the function's strings name, other than those that its variables hide."""
    namespace, mentions = function.__globals__, _mentions(function.__code__)
    expressions, tables = _parse(tuple(strings_of(function)), mentions.names)
    data = {name for name in tables if _may_be_a_table(namespace.get(name[0]))}
    return sorted(
        name
        for name in expressions | data
        if name[0] in namespace and name[0] not in mentions.variables
    )


def names_in(texts: Sequence[str]) -> set[Name]:
    """What these strings would look up, in whichever function they are handed to."""
    if not any("@" in text or "~" in text or _SQL.match(text) for text in texts):  # most are data
        return set()
    expressions, tables = _parse(tuple(texts), frozenset())
    return expressions | tables


def words_in(text: str) -> list[str]:
    """The names that an expression would look up."""
    return [name[0] for name in _find(_WORD, text)]


def strings_of(function: FunctionType) -> list[str]:
    """The strings and paths in a function's code, and in its globals, defaults and cells."""
    mentions = _mentions(function.__code__)
    values = [function.__globals__.get(name) for name in sorted(mentions.names)]
    modules = [vars(each) for each in values if isinstance(each, ModuleType)]
    values += [
        module[name]
        for module in modules
        for name in sorted(mentions.names)
        if isinstance(module.get(name), str)
    ]
    values += function.__defaults__, function.__kwdefaults__, *cell_values(function.__closure__)
    return [*mentions.strings, *(text for value in values for text in strings_in(value))]


def strings_in(value: Any) -> list[str]:
    """The strings and paths that a value is, or holds in small containers.

    The search goes level by level for speed, since it sees every argument of a script's task.
    """
    found: list[str] = []
    level = [value]
    for _ in range(_DEEPEST + 1):
        kinds, below = set(map(type, level)), list[Any]()
        if texts := {kind for kind in kinds if issubclass(kind, str) or _is_path(kind)}:
            paths = [os.fspath(each) for each in level if type(each) in texts]
            found += [text for text in paths if len(text) <= _LONGEST]
        for each in () if kinds.isdisjoint(_CONTAINERS) else level:
            if (kind := type(each)) in _CONTAINERS and len(each) <= _MOST_ITEMS:
                below += each.values() if kind is dict else each
        if not (level := below):
            break
    return found


def _is_path(kind: type) -> bool:
    return str(kind.__module__).startswith("pathlib") and hasattr(kind, "__fspath__")


def annotation_globals(definition: Any) -> Iterator[tuple[dict[str, Any], Name]]:
    """The names in a function's or class's annotations that are still text, with their globals."""
    module = sys.modules.get(getattr(definition, "__module__", ""))
    namespace = getattr(definition, "__globals__", None) or getattr(module, "__dict__", {})
    pending = list(inspect.get_annotations(definition).values())
    for each in pending:
        if isinstance(text := getattr(each, "__forward_arg__", each), str):
            names = _find(_WORD, re.sub(r"Literal\[.*?\]", "", text))
            yield from ((namespace, name) for name in names if name[0] in namespace)
        elif get_origin(each) not in (None, Literal):
            pending += get_args(each)[: 1 if get_origin(each) is Annotated else None]


@lru_cache(maxsize=256)
def _parse(texts: tuple[str, ...], used: frozenset[str]) -> tuple[set[Name], set[Name]]:
    """The names in expressions, and those of tables. An f-string arrives in pieces."""
    terms = [text for text in texts if not _PROSE.search(_QUOTED.sub("+", text))]
    is_formula, is_evaluated = any(map(_FORMULA.search, terms)), not _EVALUATORS.isdisjoint(used)
    is_sql = not _TAKE_TABLES.isdisjoint(used) or any(map(_SQL.match, texts))
    expressions: set[Name] = set()
    tables: set[Name] = set()
    # A lone word is a term only if some piece of the formula leaves a hole for one.
    has_a_hole = is_formula and any(map(_OPEN_END.search, terms))
    for text in terms:
        has_names = has_a_hole or ((is_formula or is_evaluated) and _OPERATOR.search(text))
        expressions.update(_find(_WORD if has_names else _MARKED, text))
    for text in texts if is_sql else ():
        tables.update([(text,)] if text.isidentifier() else _find(_TABLE, text))
    return expressions, tables


def _find(pattern: re.Pattern[str], text: str) -> list[Name]:
    return [tuple(name.split(".")) for name in pattern.findall(text)]


def _may_be_a_table(value: object) -> bool:
    return not callable(value) and not isinstance(value, ModuleType | str | bytes | int | float)


@lru_cache(maxsize=8192)
def _mentions(code: CodeType) -> _Mentions:
    """The code's strings, names and variables.

    Only loaded constants count, so no docstring does.
    """
    strings: list[str] = []
    names, variables = set(code.co_names), {*code.co_varnames, *code.co_cellvars}
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            inner = _mentions(each.argval)
            strings += inner.strings
            names |= inner.names
        elif each.opname == "LOAD_CONST":
            strings += strings_in(each.argval)
    return _Mentions(tuple(strings), frozenset(names), frozenset(variables))
