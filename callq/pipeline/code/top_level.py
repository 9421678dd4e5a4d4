"""Which statements at the top of a module may configure a library, as their names suggest."""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from importlib.util import decode_source
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from callq.pipeline.code import kinds, sources, statements
from callq.pipeline.code.statements import Use, Wanted
from callq.shipping import attributes, imported, texts
from callq.shipping.libraries import LIBRARIES
from callq.shipping.modules import is_own
from callq.shipping.setters import OF_ONE_PROCESS
from callq.shipping.texts import Dotted

_SETTER = re.compile("set|use|config|register|enable|disable|add_")
_SETTER_WITH_A_RESULT = re.compile(r"(set|use|configure|register|enable|disable)(_|$|[A-Z]|err)")
# Of the libraries whose settings are read directly, only these change anything else.
_BEYOND_SETTINGS = re.compile(r"register|^config\.update|enable_\w+_sdp|flush_denormal")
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
    strings: frozenset[str]  # of it, and of the functions that it calls
    can_be_repeated: bool = False
    is_needed: bool = False  # it sets something that workers get in no other way


class TopLevel:
    def __init__(self, module: str, source: bytes) -> None:
        imported.index.update()
        self._module, self._values = module, imported.globals_of(module).copy()
        self._body, self._text = parse(source).body, texts.read(decode_source(source), False)
        self._roots = _libraries_in(self._values, source, "")
        self._effects = cache(partial(_effects_of, self._values))

    def configurations(self) -> Iterator[Configuration]:
        for library in sorted(set(self._roots.values()) - LIBRARIES.keys()):
            yield from self._calls(library)
        yield from self._setters(self._body)
        guarded = (x for each in self._body if texts.is_main_guard(each) for x in each.body)  # type: ignore[attr-defined]
        yield from self.callers_own(list(guarded))

    def callers_own(self, body: list[ast.stmt]) -> Iterator[Configuration]:
        """For code that no worker runs. Its text counts, since a target may run in this process."""
        for each in filter(attrgetter("is_needed"), self._setters(body)):
            yield each._replace(names=(), strings=frozenset(), can_be_repeated=False)

    def _setters(self, body: list[ast.stmt]) -> Iterator[Configuration]:
        for library in sorted(set(self._roots.values())):
            yield from self._direct(library, body)
        yield from self._through_functions(body)

    def _calls(self, library: str) -> Iterator[Configuration]:
        """Any may change something, as SQL does. Most only show something, so few values count."""
        for each in self._using(library, self._body, lambda _, use: use == "effect"):
            names = tuple(x for x in self._names(each) if x in self._text.literals)
            strings = statements.strings_in(each)
            yield Configuration(self._module, library, ast.unparse(each), names, strings)

    def _direct(self, library: str, body: list[ast.stmt]) -> Iterator[Configuration]:
        is_setter = partial(_is_setter, library)

        def is_unreadable(words: Dotted, use: Use) -> bool:
            return is_setter(words, use) and not _is_readable(library, self._module, words)

        for each in self._using(library, body, is_setter):
            yield Configuration(
                *(self._module, library, ast.unparse(each), self._names(each)),
                statements.strings_in(each),
                self._can_be_repeated(library, each),
                is_needed=bool(self._using(library, [each], is_unreadable)),
            )

    def _through_functions(self, body: list[ast.stmt]) -> Iterator[Configuration]:
        def is_wanted(words: Dotted, use: Use) -> bool:
            return use != "assigned" and bool(self._effects(words))

        for each in statements.prune(body, is_wanted):
            effects = [self._effects(x) for x, use, _ in statements.uses(each) if use != "assigned"]
            for library in sorted(set().union(*effects)):
                found = [x[library] for x in effects if library in x]
                strings = statements.strings_in(each).union(*(x.strings for x in found))
                inner = sorted(set().union(*(x.setters for x in found)))
                text = f"{ast.unparse(each)}  # {'; '.join(inner)}"
                yield Configuration(
                    self._module, library, text, self._names(each), strings, is_needed=True
                )

    def _using(self, library: str, body: list[ast.stmt], is_wanted: Wanted) -> list[ast.stmt]:
        def is_ours(words: Dotted, use: Use) -> bool:
            return self._roots.get(words[0]) == library and is_wanted(words, use)

        return statements.prune(body, is_ours)

    def _names(self, statement: ast.stmt) -> tuple[str, ...]:
        names = {_global(self._values, words) for words in statements.names_in(statement)}
        return tuple(sorted(x for x in names if not kinds.is_pipeline(self._values.get(x))))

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


def _global(values: dict[str, Any], words: Dotted) -> str:
    """As far as they lead through the user's modules."""
    value, count = values.get(words[0]), 1
    while words[count:] and type(value) is ModuleType and is_own(vars(value).get("__file__")):
        value, count = vars(value).get(words[count]), count + 1
    return ".".join(words[:count])


class _Effect(NamedTuple):
    setters: set[str]  # their texts
    strings: set[str]  # of every function on the way


def _effects_of(values: dict[str, Any], callee: Dotted) -> dict[str, _Effect]:
    """What a call of the user's code does to each library.

    A setting that can be read is left out: its value says more than its cause.
    """
    reach = imported.Reach([root := values.get(callee[0])], frozenset(callee))
    name = root.__name__ if type(root) is FunctionType else callee[-1]
    called, pending = {name, callee[-1], *_CALLED_IMPLICITLY}, set(reach.functions)
    effects, strings = dict[str, _Effect](), set[str]()
    while due := {each for each in pending if each[1] in called}:
        pending -= due
        for module, function in due:
            own = reach.modules[module]
            source = sources.as_imported(module) or sources.read_source(Path(own["__file__"]))
            roots = _libraries_in(own, source, function)
            for node in _definitions(source).get(function, ()):
                named = (kinds.find(own, _global(own, x)) for x in statements.names_in(node))
                strings |= {str(x) for x in named if isinstance(x, str | Path)}
                strings |= statements.strings_in(node)
                for words, use, subject in statements.uses(node):
                    called.add(words[-1])
                    library = roots.get(words[0], "")
                    if (
                        library
                        and _is_setter(library, words, use)
                        and not _is_readable(library, module, words)
                    ):
                        effects.setdefault(library, _Effect(set(), strings)).setters.add(
                            ast.unparse(subject)
                        )
    return effects


@lru_cache(maxsize=256)
def _definitions(source: bytes) -> dict[str, list[ast.AST]]:
    found: dict[str, list[ast.AST]] = {}
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found.setdefault(node.name, []).append(node)
    return found


def _is_setter(library: str, words: Dotted, use: Use) -> bool:
    if use == "on a value" or OF_ONE_PROCESS.search(words[-1]):
        return False
    if library in LIBRARIES:
        return use != "assigned" and bool(_BEYOND_SETTINGS.search(".".join(words[1:] or words)))
    if use == "result":
        return bool(_SETTER_WITH_A_RESULT.match(words[-1]))
    return use == "assigned" or any(map(_SETTER.match, words[-2:]))


def _is_readable(library: str, module: str, words: Dotted) -> bool:
    """Whether what it has set is among the values that `settings.py` reads."""
    return library in _THEMES or attributes.is_followed(module, ".".join(words))


def _libraries_in(values: dict[str, Any], source: bytes, function: str) -> dict[str, str]:
    """For each name that stands for a part of one, as `context = gmpy2.get_context()` does too."""
    roots = {name: _library_of(value) for name, value in values.copy().items()}
    imports = texts.read(decode_source(source), False).imports
    roots |= {x.name: x.words[0] for x in imports if function and x.function == function}
    for name, root in _gotten(source):
        roots[name] = roots.get(name) or roots.get(root, "")
    return {name: x for name, x in roots.items() if x and x not in sys.stdlib_module_names}


@lru_cache(maxsize=256)
def _gotten(source: bytes) -> list[tuple[str, str]]:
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
