"""How the project configures the libraries that a target uses, in ways that no value shows.

A library may keep a setting or a registered class anywhere. So what counts is the cause: a
statement such as `gym.register(...)` at the top of one of the user's modules, or one that calls a
function of theirs which has such a statement. It counts with the values that it names, and with
the variables and the files of settings that its strings name.

A worker imports those modules. Of a script, which it cannot import, it runs just the statements
that call a library themselves, with names that have not been bound again.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from importlib.util import decode_source, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from callq.pipeline.code import environment, kinds, sources, statements
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.code.settings import Settings
from callq.pipeline.code.statements import Use, Wanted
from callq.shipping import imported, texts
from callq.shipping.libraries import LIBRARIES
from callq.shipping.modules import is_own
from callq.shipping.setters import OF_ONE_PROCESS
from callq.shipping.texts import Dotted

_SETTER = re.compile("set|use|config|register|enable|disable|add_")
_SETTER_WITH_A_RESULT = re.compile(r"(set|use|configure|register|enable|disable)(_|$|[A-Z]|err)")
# These change what `libraries.py` reads, or say where figures show.
_READ_DIRECTLY = re.compile(
    r"(?i)rc|options?\b|seterr|set_config|style|\buse$|cmap|default_d|grad|precision|determin|x64"
)
_UNPRUNED = {ast.While, ast.Match, ast.TryStar}
_CALLED_IMPLICITLY = {"__init__", "__post_init__", "__enter__", "__call__"}

_parse = lru_cache(maxsize=256)(texts.parse)


class Configuration(NamedTuple):
    """A statement at the top of a module, and a library that it may configure."""

    module: str
    library: str
    text: str
    names: list[str]  # the globals that it uses, if by its name it sets something
    strings: list[str]  # of it, and of the functions that it calls
    is_setter: bool
    can_be_repeated: bool


class Configurations:
    """As they stand at the start of one build or check."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._in_module = cache(self._read)

    def used_by(self, reach: Fingerprint) -> list[Configuration]:
        """In the modules that a target reaches, the pipeline's own, and those that they import."""
        origins, libraries, found = self._origins, reach.libraries, list[Configuration]()
        modules = sorted({origins.home, *filter(None, reach.modules.values())}) if libraries else []
        for name in modules:
            values = imported.globals_of(name)
            if origins.is_own(name) and (file := str(values.get("__file__"))).endswith(".py"):
                source = sources.read_source(Path(file))
                now, earlier = (
                    [each for each in self._in_module(name, text) if each.library in libraries]
                    for text in (source, sources.as_imported(name) or source)
                )
                if now != earlier:
                    raise sources.stale(f"a statement of module `{name}`", name)
                found += now
                modules += (x for x in dict.fromkeys(_imports(source, values)) if x not in modules)
        return sorted(found, key=lambda each: origins.short(each.module))

    def digests(self, configurations: list[Configuration], settings: Settings) -> dict[str, str]:
        """By library. `settings` are the values that could be read as well."""
        contents: dict[str, list[Any]] = {}
        for each in configurations:
            used = list(values_in(each.module, each.names).values())
            paths = (str(x) for x in used if isinstance(x, str | Path))
            outside = environment.named_by({*each.strings, *paths})
            parts = self._parts([x for x in used if not isinstance(x, ModuleType)])
            contents.setdefault(each.library, []).append([each.text, parts, outside])
        for module, values in sorted(settings.items()):
            contents.setdefault(module.partition(".")[0], []).append(self._parts([values]))
        return {library: checksum(each) for library, each in contents.items()}

    def _parts(self, values: list[Any]) -> list[tuple[str, str]]:
        return sorted(fingerprint(self._origins, [None, *values]).parts.items()) if values else []

    def _read(self, module: str, source: bytes) -> list[Configuration]:
        imported.index.update()
        top = _TopLevel(module, source)
        return [*top.calling_libraries(), *top.calling_functions()]


class _TopLevel:
    def __init__(self, module: str, source: bytes) -> None:
        self._module, self._values = module, imported.globals_of(module).copy()
        self._body, self._text = _parse(source).body, texts.read(decode_source(source), False)
        self._roots = _libraries_in(self._values, self._text, "")
        self._effects = cache(partial(_effects_of, self._values))

    def calling_libraries(self) -> Iterator[Configuration]:
        for library in sorted(set(self._roots.values()) - sys.stdlib_module_names):
            calls = self._using(library, self._body, lambda _, use: use == "effect")
            for each in calls if library not in LIBRARIES else ():  # those are known better
                yield Configuration(self._module, library, ast.unparse(each), [], [], False, False)
            for each in self._using(library, self._body, partial(_is_setter, library)):
                yield self._setter(library, each, set(), self._can_be_repeated(library, each))

    def _using(self, library: str, body: list[ast.stmt], is_wanted: Wanted) -> list[ast.stmt]:
        def is_ours(words: Dotted, use: Use) -> bool:
            return self._roots.get(words[0]) == library and is_wanted(words, use)

        return statements.prune(body, is_ours)

    def calling_functions(self) -> Iterator[Configuration]:
        def is_wanted(words: Dotted, use: Use) -> bool:
            return use != "assigned" and bool(self._effects(words))

        for each in statements.prune(self._body, is_wanted):
            effects = [self._effects(x) for x, use in statements.uses(each) if use != "assigned"]
            for library in sorted(set().union(*effects)):
                strings = set().union(*(found.get(library, ()) for found in effects))
                yield self._setter(library, each, strings, False)

    def _setter(
        self, library: str, statement: ast.stmt, strings: set[str], can_be_repeated: bool
    ) -> Configuration:
        names = {self._global(words) for words in statements.names_in(statement)}
        used = sorted(x for x in names if not kinds.is_pipeline(self._values.get(x)))
        text, strings = ast.unparse(statement), strings | statements.strings_in(statement)
        return Configuration(
            self._module, library, text, used, sorted(strings), True, can_be_repeated
        )

    def _global(self, words: Dotted) -> str:
        """As far as they lead through the user's modules."""
        value, count = self._values.get(words[0]), 1
        while (
            count < len(words) and type(value) is ModuleType and is_own(vars(value).get("__file__"))
        ):
            value, count = vars(value).get(words[count]), count + 1
        return ".".join(words[:count])

    def _can_be_repeated(self, library: str, statement: ast.stmt) -> bool:
        """Whether it does nothing else, and its names still stand for what they did."""
        nodes = list(ast.walk(statement))
        alone = self._using(library, [statement], lambda _, use: use != "result")
        if [*map(ast.dump, alone)] != [ast.dump(statement)] or _UNPRUNED & {*map(type, nodes)}:
            return False
        its_own = {x.id for x in nodes if type(x) is ast.Name and type(x.ctx) is ast.Store}
        return all(
            (name in self._values or name in vars(builtins))
            and self._text.bound[name] <= 1
            and not kinds.is_pipeline(self._values.get(name))
            for name in {words[0] for words in statements.names_in(statement)} - its_own
        )


def _effects_of(values: dict[str, Any], callee: Dotted) -> dict[str, set[str]]:
    """The libraries that a call of the user's code sets up, each with the strings on the way."""
    reach = imported.Reach([root := values.get(callee[0])], frozenset(callee))
    name = root.__name__ if type(root) is FunctionType else callee[-1]
    called, pending = {name, callee[-1], *_CALLED_IMPLICITLY}, set(reach.functions)
    libraries, strings = set[str](), set[str]()
    while due := {each for each in pending if each[1] in called}:
        pending -= due
        for module, function in due:
            own = reach.modules[module]
            source = sources.as_imported(module) or sources.read_source(Path(own["__file__"]))
            roots = _libraries_in(own, texts.read(decode_source(source), False), function)
            for node in _definitions(source).get(function, ()):
                strings |= statements.strings_in(node)
                for words, use in statements.uses(node):
                    called.add(words[-1])
                    if (library := roots.get(words[0])) and _is_setter(library, words, use):
                        libraries.add(library)
    return dict.fromkeys(libraries, strings)


@lru_cache(maxsize=256)
def _definitions(source: bytes) -> dict[str, list[ast.AST]]:
    found: dict[str, list[ast.AST]] = {}
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found.setdefault(node.name, []).append(node)
    return found


def _is_setter(library: str, words: Dotted, use: Use) -> bool:
    if OF_ONE_PROCESS.search(words[-1]):
        return False
    if library in LIBRARIES and _READ_DIRECTLY.search(".".join(words[1:] or words)):
        return False
    if use == "result":
        return bool(_SETTER_WITH_A_RESULT.match(words[-1]))
    return use == "assigned" or any(map(_SETTER.match, words[-2:]))


def _libraries_in(values: dict[str, Any], text: texts.Text, function: str) -> dict[str, str]:
    """For each name that stands for a part of one, as `context = gmpy2.get_context()` does too."""
    roots = {name: _library_of(value) for name, value in values.copy().items()}
    roots |= {x.name: x.words[0] for x in text.imports if function and x.function == function}
    for name, words in text.aliases.items():
        if words[-1].startswith("get_") and not roots.get(name):
            roots[name] = roots.get(words[0], "")
    return {name: library for name, library in roots.items() if library}


def _library_of(value: Any) -> str:
    """The package that a module, a function, a class or an imported object is from."""
    if issubclass(type(value), ModuleType):
        return str(value.__name__).partition(".")[0]
    if not issubclass(type(value), type | FunctionType):
        is_imported = imported.is_a_librarys(value) and not kinds.is_inert(value)
        return _library_of(type(value)) if is_imported else ""
    return str(value.__module__).partition(".")[0]


def values_in(module: str, names: list[str]) -> dict[str, Any]:
    values = imported.globals_of(module)
    known = (name for name in names if name.partition(".")[0] in values)
    return {name: kinds.find(values, name) for name in known}


def _imports(source: bytes, values: dict[str, Any]) -> Iterator[str]:
    for statement in _parse(source).body:
        match statement:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level) if not level or values.get("__package__"):
                home = resolve_name("." * level + (module or ""), values.get("__package__"))
                inner = (f"{home}.{each.name}" for each in names)
                yield from filter(sys.modules.__contains__, (home, *inner))
