"""How the project configures the libraries that a target uses, in ways that no value shows.

A library may keep a setting or a registered class anywhere. So what counts is the cause: a
statement such as `xarray.set_options(...)` or `gym.register(...)` at the top of one of the user's
modules, with all that it names, and the environment variables that bear the library's name.
"""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from callq.pipeline.code import kinds, sources
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.shipping import imported, texts
from callq.shipping.libraries import LIBRARIES

# These say how fast a library works, where it keeps things or what it shows, and not what it gives.
INCIDENTAL = re.compile(
    r"(?i).*(THREAD|CPU|CACHE|VERBOS|LOG|DEBUG|COLOR|TERM|PROGRESS|TE?MP|_FMT_|ALLOW_EXTENSION).*"
    r"|(CALLQ|LOKY|JOBLIB|PYTHON|PYTEST|JUPYTER|JPY|XDG|CONDA|TTY).*"
    r"|HOME|PATH|USER|LOGNAME|SHELL|PWD|DISPLAY|COLUMNS|LINES|CI|VIRTUAL_ENV"
)
_STARTS_COMMANDS = {"Popen", "run", "call", "check_call", "check_output", "system", "popen"}
_OF_THE_LOCALE = r"LANG|LC_(ALL|COLLATE|CTYPE|MONETARY|NUMERIC|TIME)"


def variables_for(reach: Fingerprint) -> list[str]:
    """Those that are set, of the ones that compiled code may read unseen."""
    patterns = ["TZ", *(rf"{re.escape(name.upper())}_\w+" for name in reach.libraries)]
    if "setlocale" in reach.names or not _STARTS_COMMANDS.isdisjoint(reach.names):
        patterns.append(_OF_THE_LOCALE)
    wanted = re.compile("|".join(patterns))
    return [x for x in sorted(os.environ) if wanted.fullmatch(x) and not INCIDENTAL.fullmatch(x)]


class Statement(NamedTuple):
    module: str
    library: str
    text: str
    names: list[str]  # the globals that it uses or defines


def statements_for(reach: Fingerprint) -> list[Statement]:
    """In the modules that the target reaches, the pipeline's own, and those that they import."""
    origins, found = reach.origins, list[Statement]()
    modules = sorted({origins.home, *filter(None, reach.modules.values())}, key=origins.short)
    for name in modules:
        values = imported.globals_of(name)
        if origins.is_own(name) and str(file := values.get("__file__")).endswith(".py"):
            tree = _parse(sources.read_source(Path(str(file))))
            own = list(_statements(name, tree, reach.libraries))
            earlier = sources.as_imported(name)
            if earlier and own != list(_statements(name, _parse(earlier), reach.libraries)):
                raise sources.stale(f"a statement of module `{name}`", name)
            found += own
            modules += (x for x in dict.fromkeys(_imports(tree, values)) if x not in modules)
    return sorted(found, key=lambda each: origins.short(each.module))


def digests(statements: list[Statement], origins: Origins) -> dict[str, str]:
    """By library."""
    contents: dict[str, list[Any]] = {}
    for module, library, text, names in statements:
        values = [
            x for x in map(imported.globals_of(module).get, names) if not kinds.is_pipeline(x)
        ]
        used = [each for each in values if not isinstance(each, ModuleType)]
        parts = fingerprint(origins, [None, *used]).parts
        contents.setdefault(library, []).append([text, sorted(parts.items())])
    return {library: checksum(each) for library, each in contents.items()}


@lru_cache(maxsize=256)
def _parse(source: bytes) -> list[tuple[ast.stmt, list[ast.expr]]]:
    return list(_top_level(texts.parse(source).body, []))


def _top_level(
    body: list[ast.stmt], conditions: list[ast.expr]
) -> Iterator[tuple[ast.stmt, list[ast.expr]]]:
    """The simple statements that an import may run, each with what decides whether it does."""
    for statement in body:
        match statement:
            case ast.If(ast.Compare(ast.Name("__name__"))):
                pass
            case ast.If(test) | ast.For(_, test):
                yield from _top_level(statement.body + statement.orelse, [*conditions, test])
            case ast.With() | ast.Try():
                yield from _top_level(statement.body, conditions)
            case _:
                yield statement, conditions


def _imports(tree: list[tuple[ast.stmt, Any]], values: dict[str, Any]) -> Iterator[str]:
    for statement, _ in tree:
        match statement:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level) if not level or values.get("__package__"):
                home = resolve_name("." * level + (module or ""), values.get("__package__"))
                inner = (f"{home}.{each.name}" for each in names)
                yield from filter(sys.modules.__contains__, (home, *inner))


def _statements(
    module: str, tree: list[tuple[ast.stmt, list[ast.expr]]], libraries: set[str]
) -> Iterator[Statement]:
    values = imported.globals_of(module)
    for statement, conditions in tree:
        for subject, node, defined in _effects(statement):
            library = _library_of(values.get("".join(texts.dotted(subject)[:1])))
            if library in libraries and library not in LIBRARIES:  # whose settings can be read
                nodes = [*conditions, node]
                names = sorted({*defined, *texts.words_in(nodes)} & values.keys())
                yield Statement(module, library, "\n".join(map(ast.unparse, nodes)), names)


def _effects(statement: ast.stmt) -> Iterable[tuple[ast.expr, ast.AST, list[str]]]:
    """What it calls or assigns, the part of it that does so, and the name that it defines."""
    match statement:
        case ast.Expr(ast.Call() as subject) | ast.Assign(
            [ast.Attribute() | ast.Subscript() as subject]
        ):
            return [(subject, statement, [])]
        case ast.ClassDef(name) | ast.FunctionDef(name):
            decorators = statement.decorator_list
            return [(x, x, [name]) for x in decorators if "register" in "".join(texts.dotted(x))]
    return []


def _library_of(value: Any) -> str:
    if issubclass(type(value), ModuleType):
        return str(value.__name__).partition(".")[0]
    is_code = issubclass(type(value), type | FunctionType)
    is_imported = is_code or (not kinds.is_inert(value) and imported.is_a_librarys(value))
    return str((value if is_code else type(value)).__module__).partition(".")[0] * is_imported
