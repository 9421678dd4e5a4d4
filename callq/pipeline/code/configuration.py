"""How the project configures the libraries that a target uses, in ways that no value shows.

A library may keep a setting or a registered class anywhere. So what counts is the cause: a
statement such as `xarray.set_options(...)` or `gym.register(...)` at the top of one of the user's
modules, with all that it names, and the environment variables that bear the library's name.

A worker imports those modules. Of a script, which it cannot import, it runs just the statements
that set something, from values that cannot have changed since.
"""

import ast
import copy
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib.util import decode_source, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from callq.pipeline.code import kinds, sources
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.shipping import imported, texts
from callq.shipping.changes import is_frozen
from callq.shipping.libraries import LIBRARIES
from callq.shipping.stdlib import LOCKS

# These say how fast a library works, where it keeps things or what it shows, and not what it gives.
INCIDENTAL = re.compile(
    r"(?i)(.*_)?(THREADS?|THREADING|CPUS?|CACHE|VERBOS[EITY]+|LOG|LOGGING|LOGLEVEL|DEBUG|COLORS?"
    r"|(COLOR)?TERM|PROGRESS|TE?MP(DIR)?|FMT|ALLOW_EXTENSION)(_.*)?"
    r"|(CALLQ|LOKY|JOBLIB|PYTHON|PYTEST|JUPYTER|JPY|XDG|CONDA|TTY).*"
    r"|HOME|PATH|USER|LOGNAME|SHELL|PWD|DISPLAY|COLUMNS|LINES|CI|VIRTUAL_ENV"
)
_SETTER = re.compile(r"(set(?!_?seed|_random)|use|config|register|enable|disable)")
_OF_ONE_PROCESS = re.compile(r"(?i)thread|cpu|_lock|cache|verbos|logg|log_?level|progress")
_BUILTINS = {"Exception", "bool", "dict", "float", "int", "list", "range", "set", "str", "tuple"}
_STARTS_COMMANDS = {"Popen", "run", "call", "check_call", "check_output", "system", "popen"}
_OF_THE_LOCALE = r"LANG|LC_(ALL|COLLATE|CTYPE|MONETARY|NUMERIC|TIME)"


def variables_for(reach: Fingerprint) -> list[str]:
    """Those that are set, of the ones that compiled code may read unseen."""
    patterns = ["TZ", *(rf"{re.escape(name.upper())}_\w+" for name in reach.libraries)]
    if "setlocale" in reach.names or not _STARTS_COMMANDS.isdisjoint(reach.names):
        patterns.append(_OF_THE_LOCALE)
    wanted = re.compile("|".join(patterns))
    return [x for x in sorted(os.environ) if wanted.fullmatch(x) and not INCIDENTAL.fullmatch(x)]


class Configuration(NamedTuple):
    """What one module's top level does to one library, with all else cut away."""

    module: str
    library: str
    text: str  # of every call and assignment
    names: list[str]  # the globals that are used by those which, by their names, set something
    setters: list[tuple[str, list[str]]]  # each of those that can be run again, with its globals


def configurations_for(reach: Fingerprint) -> list[Configuration]:
    """In the modules that the target reaches, the pipeline's own, and those that they import."""
    origins, found = reach.origins, list[Configuration]()
    if not (libraries := sorted(reach.libraries - LIBRARIES.keys())):  # those are read directly
        return []
    imported.index.update()
    modules = sorted({origins.home, *filter(None, reach.modules.values())})
    for name in modules:
        values = imported.globals_of(name)
        if origins.is_own(name) and (file := str(values.get("__file__"))).endswith(".py"):
            source = sources.read_source(Path(file))
            own = list(_configurations(name, source, libraries))
            earlier = sources.as_imported(name) or source
            if earlier != source and own != list(_configurations(name, earlier, libraries)):
                raise sources.stale(f"a statement of module `{name}`", name)
            found += own
            found += (
                x for x in _through_functions(name, earlier, origins) if x.library in libraries
            )
            modules += (x for x in dict.fromkeys(_imports(source, values)) if x not in modules)
    return sorted(found, key=lambda each: origins.short(each.module))


def _through_functions(module: str, source: bytes, origins: Origins) -> Iterator[Configuration]:
    """A call of the user's own `configure()` counts, whole, for each library that it sets up."""
    values = imported.globals_of(module)

    def libraries_set_by(words: tuple[str, ...]) -> list[str]:
        return sorted(_libraries_set_by(words, values, origins, set()))

    for statement in _prune(_parse(source).body, lambda words, _: bool(libraries_set_by(words))):
        calls = (texts.dotted(x) for x in ast.walk(statement) if isinstance(x, ast.Call))
        for words in calls:
            given = (x for x in _names_in(statement) if not kinds.is_pipeline(values.get(x)))
            names = [".".join(words), *given]
            for library in libraries_set_by(words):
                yield Configuration(module, library, ast.unparse(statement), names, [])


def _libraries_set_by(
    callee: tuple[str, ...], values: dict[str, Any], origins: Origins, seen: set[Any]
) -> set[str]:
    function = kinds.find(values, ".".join(callee)) if _is_plain(values, callee) else None
    if type(function) is not FunctionType or function in seen:
        return set()
    seen.add(function)
    code, inner, found = function.__code__, function.__globals__, set[str]()

    def note(words: tuple[str, ...], is_assigned: bool) -> bool:
        if words and _is_setter(words, is_assigned):
            is_imported_there = words[0] in code.co_varnames and words[0] in sys.modules
            found.add(words[0] if is_imported_there else _library_of(inner.get(words[0])))
        found.update(_libraries_set_by(words, inner, origins, seen))
        return False

    is_own = origins.is_own(str(function.__module__))
    for each in _parse(sources.read_source(Path(code.co_filename))).body if is_own else ():
        if isinstance(each, ast.FunctionDef) and each.name == code.co_name:
            _prune(each.body, note)
    return found - {""}


def _is_setter(words: tuple[str, ...], is_assigned: bool) -> bool:
    is_named_so = any(map(_SETTER.match, words[-2:]))
    return (is_assigned or is_named_so) and not _OF_ONE_PROCESS.search(words[-1])


def _is_plain(values: dict[str, Any], words: tuple[str, ...]) -> bool:
    """Whether looking it up runs no code: it is a name, or a name in a module."""
    return len(words) == 1 or (len(words) == 2 and type(values.get(words[0])) is ModuleType)


def digests(configurations: list[Configuration], origins: Origins) -> dict[str, str]:
    """By library."""
    contents: dict[str, list[Any]] = {}
    for each in configurations:
        used = [
            x for x in values_in(each.module, each.names).values() if not isinstance(x, ModuleType)
        ]
        parts = fingerprint(origins, [None, *used]).parts
        contents.setdefault(each.library, []).append([each.text, sorted(parts.items())])
    return {library: checksum(each) for library, each in contents.items()}


def values_in(module: str, names: list[str]) -> dict[str, Any]:
    values = imported.globals_of(module)
    known = (name for name in names if name.partition(".")[0] in values)
    return {name: kinds.find(values, name) for name in known}


_parse = lru_cache(maxsize=256)(texts.parse)


def _imports(source: bytes, values: dict[str, Any]) -> Iterator[str]:
    for statement in _parse(source).body:
        match statement:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level) if not level or values.get("__package__"):
                home = resolve_name("." * level + (module or ""), values.get("__package__"))
                inner = (f"{home}.{each.name}" for each in names)
                yield from filter(sys.modules.__contains__, (home, *inner))


def _configurations(module: str, source: bytes, libraries: list[str]) -> Iterator[Configuration]:
    values, body = imported.globals_of(module), _parse(source).body
    roots = {name: _library_of(value) for name, value in values.copy().items()}

    def pruned(library: str, only_setters: bool) -> list[ast.stmt]:
        def is_kept(words: tuple[str, ...], is_assigned: bool) -> bool:
            is_ours = bool(words) and roots.get(words[0]) == library
            return is_ours and (not only_setters or _is_setter(words, is_assigned))

        return _prune(body, is_kept)

    def is_settled(name: str) -> bool:
        value, text = values.get(name), texts.read(decode_source(source), False)
        is_fixed = is_frozen(value) and type(value) not in LOCKS and name in values
        return name in text.literals or (is_fixed and text.bound[name] <= 1) or name in _BUILTINS

    for library in filter(set(roots.values()).__contains__, libraries):
        if text := "\n".join(map(ast.unparse, pruned(library, False))):
            setters = [(ast.unparse(each), _names_in(each)) for each in pruned(library, True)]
            names = {x for _, used in setters for x in used if not kinds.is_pipeline(values.get(x))}
            settled = [each for each in setters if all(map(is_settled, each[1]))]
            yield Configuration(module, library, text, sorted(names), settled)


def _names_in(statement: ast.stmt) -> list[str]:
    return sorted({node.id for node in ast.walk(statement) if isinstance(node, ast.Name)})


def _prune(
    body: list[ast.stmt], is_kept: Callable[[tuple[str, ...], bool], bool]
) -> list[ast.stmt]:
    """What an import runs of the wanted statements, with the conditions and loops around them."""
    kept: list[ast.stmt] = []
    for statement in body:
        match statement:
            case ast.If(ast.Compare(ast.Name("__name__"))):
                pass
            case ast.If() | ast.For():
                inner = copy.copy(statement)
                first, inner.orelse = _prune(inner.body, is_kept), _prune(inner.orelse, is_kept)
                inner.body = first or [ast.Pass()]
                kept += [inner] if first or inner.orelse else []
            case ast.With():
                kept += _prune(statement.body, is_kept)
            case ast.Try() if tried := _prune(statement.body, is_kept):
                ignored = ast.ExceptHandler(ast.Name("Exception"), None, [ast.Pass()])
                kept.append(ast.Try(tried, [ignored], [], []))
            case ast.Expr(ast.Call() as call) if is_kept(texts.dotted(call), False):
                kept.append(statement)
            case ast.Assign([ast.Attribute() | ast.Subscript() as target]):
                kept += [statement] if is_kept(texts.dotted(target), True) else []
            case ast.ClassDef(name) | ast.FunctionDef(name):
                for each in statement.decorator_list:
                    if "register" in "".join(words := texts.dotted(each)) and is_kept(words, True):
                        kept.append(ast.Expr(ast.Call(each, [ast.Name(name)], [])))
    return kept


def _library_of(value: Any) -> str:
    """The package that a module, a function, a class or an imported object is from."""
    if issubclass(type(value), ModuleType):
        return str(value.__name__).partition(".")[0]
    if not issubclass(type(value), type | FunctionType):
        is_imported = imported.is_a_librarys(value) and not kinds.is_inert(value)
        return _library_of(type(value)) if is_imported else ""
    return str(value.__module__).partition(".")[0]
