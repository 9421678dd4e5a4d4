"""Which statements at the top of a module may configure a library, as their names suggest."""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from importlib.util import decode_source
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from callq.pipeline.code import kinds, sources, statements
from callq.pipeline.code.statements import Use, Wanted
from callq.shipping.importable import is_own
from callq.shipping.objects import imported
from callq.shipping.settings import attributes, texts
from callq.shipping.settings.libraries import LIBRARIES
from callq.shipping.settings.setters import OF_ONE_PROCESS
from callq.shipping.settings.texts import Dotted

_SETTER = re.compile("set|use|config|register|enable|disable|add_")
_SETTER_WITH_A_RESULT = re.compile(r"(set|use|configure|register|enable|disable)(_|$|[A-Z]|err)")
# Of the libraries whose settings are read directly, only these change anything else.
_BEYOND_SETTINGS = re.compile(r"register|^config\.update|enable_\w+_sdp|flush_denormal")
_SHOWS = re.compile(r"tbl_|fmt_|display|print|render|^(structlog|loguru|logfire|sentry_sdk) ")
_THEMES = {"seaborn"}  # these only set matplotlib's parameters
_UNPRUNED = {ast.While, ast.Match, ast.TryStar}
_CALLED_IMPLICITLY = {"__init__", "__post_init__", "__enter__", "__call__"}

parse = lru_cache(maxsize=256)(texts.parse)


class Configuration(NamedTuple):
    """A statement, and a library that it may configure."""

    module: str
    library: str
    text: str
    names: tuple[str, ...]  # the globals that count with it
    strings: frozenset[str]  # that may name what it reads, or what the functions that it calls do
    can_be_repeated: bool = False
    is_needed: bool = False  # it sets something that workers get in no other way
    is_callers_own: bool = False  # it is a notebook's, or under the `__main__` guard

    @property
    def is_counted(self) -> bool:
        """In the fingerprint of all that uses the library. An accessor is in its own users'."""
        return not (
            self.is_callers_own or re.search(r"register_\w+_(accessor|namespace)", self.text)
        )


class _Effects(NamedTuple):
    """Of a call of the user's own code."""

    setters: set[tuple[str, str]]  # each with its library, and its text
    strings: set[str]
    called: set[str]


class Reader:
    """Knows the modules as they stand at the start of one build or check."""

    def __init__(self) -> None:
        self.libraries = cache(_libraries_in)
        self._effects_in = cache(self._read_function)

    def effects(self, module: str, callee: Dotted) -> _Effects:
        """Those of every function that it calls by name, to any depth."""
        root = imported.globals_of(module).get(callee[0])
        name = root.__name__ if type(root) is FunctionType else callee[-1]
        found = _Effects(set(), set(), {name, callee[-1], *_CALLED_IMPLICITLY})
        pending = imported.Reach([root], frozenset(callee)).functions
        while due := {each for each in pending if each[1] in found.called}:
            pending -= due
            for each in due:
                for total, part in zip(found, self._effects_in(*each), strict=True):
                    total.update(part)  # type: ignore[attr-defined]
        return found

    def _read_function(self, module: str, function: str) -> _Effects:
        """A setting that can be read is left out: its value says more than its cause."""
        file = Path(str(imported.globals_of(module).get("__file__")))
        source = decoded(sources.as_imported(module) or sources.read_source(file))
        imports = (x for x in texts.read(source, False).imports if x.function == function)
        roots = self.libraries(module, source) | {x.name: x.words[0] for x in imports}
        found = _Effects(set(), set(), set())
        for node in _definitions(source).get(function, ()):
            found.strings.update(_strings(module, node))
            for words, use, subject in statements.uses(node):
                found.called.add(words[-1])
                if (library := roots.get(words[0])) and _is_unreadable(module, library, words, use):
                    found.setters.add((library, ast.unparse(subject)))
        return found


class TopLevel:
    def __init__(self, reader: Reader, module: str, source: str) -> None:
        self._module, self._values = module, imported.globals_of(module).copy()
        self._body, self._text = parse(source).body, texts.read(source, False)
        self._roots = reader.libraries(module, source)
        self._effects = cache(partial(reader.effects, module))

    def of_a_file(self) -> Iterator[Configuration]:
        for library in sorted(set(self._roots.values()) - LIBRARIES.keys()):
            yield from self._calls(library)
        yield from self._setters(self._body)
        for each in self._body:
            if isinstance(each, ast.If) and texts.is_main_guard(each):
                yield from self._callers_own(each.body)

    def of_a_cell(self) -> Iterator[Configuration]:
        return self._callers_own(self._body)

    def _callers_own(self, body: list[ast.stmt]) -> Iterator[Configuration]:
        needed = (each for each in self._setters(body) if each.is_needed)
        return (each._replace(can_be_repeated=False, is_callers_own=True) for each in needed)

    def _calls(self, library: str) -> Iterator[Configuration]:
        """Any may change something, as SQL does. Most only show something, so few values count."""
        for each in self._using(library, self._body, lambda _, use: use.startswith("effect")):
            found = self._configuration(library, each)
            yield found._replace(names=tuple(x for x in found.names if x in self._text.literals))

    def _setters(self, body: list[ast.stmt]) -> Iterator[Configuration]:
        for library in sorted(set(self._roots.values())):
            is_unreadable = partial(_is_unreadable, self._module, library)
            for each in self._using(library, body, partial(_is_setter, library)):
                yield self._configuration(library, each)._replace(
                    can_be_repeated=self._can_be_repeated(library, each),
                    is_needed=bool(self._using(library, [each], is_unreadable)),
                )
        yield from self._through_functions(body)

    def _through_functions(self, body: list[ast.stmt]) -> Iterator[Configuration]:
        def is_wanted(words: Dotted, use: Use) -> bool:
            return use != "assigned" and bool(self._effects(words).setters)

        for each in statements.prune(body, is_wanted):
            effects = [self._effects(x) for x, use, _ in statements.uses(each) if is_wanted(x, use)]
            setters = sorted({setter for x in effects for setter in x.setters})
            for library, inner in groupby(setters, itemgetter(0)):
                found = self._configuration(library, each)
                yield found._replace(
                    text=f"{found.text}  # {'; '.join(text for _, text in inner)}",
                    strings=found.strings.union(*(x.strings for x in effects)),
                    is_needed=True,
                )

    def _using(self, library: str, body: list[ast.stmt], is_wanted: Wanted) -> list[ast.stmt]:
        def is_ours(words: Dotted, use: Use) -> bool:
            return self._roots.get(words[0]) == library and is_wanted(words, use)

        return statements.prune(body, is_ours)

    def _configuration(self, library: str, statement: ast.stmt) -> Configuration:
        names = {_global(self._values, words) for words in statements.names_in(statement)}
        used = sorted(x for x in names if not kinds.is_pipeline(self._values.get(x)))
        strings = frozenset(_strings(self._module, statement))
        return Configuration(self._module, library, ast.unparse(statement), tuple(used), strings)

    def _can_be_repeated(self, library: str, statement: ast.stmt) -> bool:
        """Whether it does nothing else, and its names still stand for what they did."""
        alone = self._using(library, [statement], lambda _, use: use in ("effect", "assigned"))
        is_pruned = _UNPRUNED.isdisjoint(map(type, ast.walk(statement)))
        if not is_pruned or [*map(ast.dump, alone)] != [ast.dump(statement)]:
            return False
        used = {words[0] for words in statements.names_in(statement)}
        changed = statements.changed_in(self._body) - self._roots.keys()
        return all(
            (name in self._values or name in vars(builtins))
            and self._text.bound[name] <= 1
            and not (name in changed or kinds.is_pipeline(self._values.get(name)))
            for name in used - statements.bound_in(statement)
        )


def decoded(source: bytes) -> str:
    try:
        return decode_source(source)
    except (SyntaxError, ValueError):  # the file has been broken since
        return ""


def _global(values: dict[str, Any], words: Dotted) -> str:
    """As far as they lead through the user's modules."""
    value, count = values.get(words[0]), 1
    while words[count:] and type(value) is ModuleType and is_own(vars(value).get("__file__")):
        value, count = vars(value).get(words[count]), count + 1
    return ".".join(words[:count])


def _strings(module: str, node: ast.AST) -> set[str]:
    """Its own, and those that its globals hold."""
    values, (names, strings) = imported.globals_of(module), statements.inputs_in(node)
    named = (kinds.find(values, _global(values, words)) for words in names)
    return strings | {str(each) for each in named if issubclass(type(each), str | Path)}


@lru_cache(maxsize=256)
def _definitions(source: str) -> dict[str, list[ast.AST]]:
    found: dict[str, list[ast.AST]] = {}
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found.setdefault(node.name, []).append(node)
    return found


def _is_setter(library: str, words: Dotted, use: Use) -> bool:
    is_incidental = OF_ONE_PROCESS.search(words[-1]) or _SHOWS.search(f"{library} {words[-1]}")
    if use.endswith("on a value") or is_incidental or library in sys.stdlib_module_names:
        return False
    if library in LIBRARIES:
        return use != "assigned" and bool(_BEYOND_SETTINGS.search(".".join(words[1:] or words)))
    if use == "result":
        return bool(_SETTER_WITH_A_RESULT.match(words[-1]))
    return use == "assigned" or any(map(_SETTER.match, words[-2:]))


def _is_unreadable(module: str, library: str, words: Dotted, use: Use) -> bool:
    """Whether it sets something that is not among the values which `settings.py` reads."""
    if not _is_setter(library, words, use) or library in _THEMES:
        return False
    return not attributes.is_followed(module, ".".join(words))


def _libraries_in(module: str, source: str) -> dict[str, str]:
    """For each name that stands for a part of one, as `context = gmpy2.get_context()` does too."""
    imported.index.update()
    roots = {name: _library_of(x) for name, x in imported.globals_of(module).copy().items()}
    for name, root in _gotten(source):
        roots[name] = roots.get(name) or roots.get(root, "")
    return {name: x for name, x in roots.items() if x and x not in sys.stdlib_module_names}


@lru_cache(maxsize=256)
def _gotten(source: str) -> list[tuple[str, str]]:
    found = []
    for node in ast.walk(parse(source)):
        match node:
            case ast.Assign([ast.Name(name)], value) if statements.is_getter(value):
                found += [(name, root) for root in texts.dotted(value)[:1]]
    return found


def _library_of(value: Any) -> str:
    """The package that a module, a function, a class or an imported object is from."""
    if issubclass(type(value), ModuleType):
        return str(value.__name__).partition(".")[0]
    if not issubclass(type(value), type | FunctionType):
        is_imported = imported.is_a_librarys(value) and not kinds.is_inert(value)
        return _library_of(type(value)) if is_imported else ""
    return str(value.__module__).partition(".")[0]
