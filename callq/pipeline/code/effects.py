"""Which top-level statements count as a target's code, and whether its workers run them.

A library may keep a setting or a registration anywhere, so what counts is the cause. A statement
counts, with all that it reaches, for the targets that use a library which it reaches. A library's
decorator counts only for the users of that library.

Workers get the effects by importing the modules, and the pipeline's own file if that is safe. They
never run a notebook's cells, a guarded block or another script. Those statements do not count, and
are only named.
"""

import ast
import builtins
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from inspect import unwrap
from math import inf
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from callq.pipeline.code import bytecode, environment, kinds, sources, statements
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.home import Home, running_line, source_of
from callq.pipeline.code.origins import Origins, travels_by_name
from callq.pipeline.code.statements import Statement
from callq.shipping.importable import globals_of, is_own
from callq.shipping.modules import outlines
from callq.shipping.modules.bytecode import imports_of
from callq.shipping.objects import imported, strings
from callq.shipping.objects.code import nested

# A call of these packages, or a store to them, changes no result. Nor does `print`.
_EXEMPT = {"pprint", "rich", "IPython", "ipykernel", "logging", "loguru", "structlog", "warnings"}
_EXEMPT |= {"callq", "functools", "dataclasses", "typing"}
_SEEDERS = ("random", "seed"), ("numpy.random", "seed"), ("torch", "manual_seed")
_MOST_ITEMS = 1000  # of a container that is looked through for the libraries in it


class Effect(NamedTuple):
    module: str
    statement: Statement
    libraries: frozenset[str]
    is_counted: bool
    is_in_workers: bool


class Effects:
    """The top-level statements as they stand at the start of one build or check."""

    def __init__(self, origins: Origins, home: Home, setup: Any, targets: Iterable[Any]) -> None:
        self._origins, self._home, self._setup = origins, home, setup or object()
        self._targets = {x.__code__ for x in map(unwrap, targets) if type(x) is FunctionType}
        self._in_module, self._in_driver = cache(self._read), cache(self._read_driver)
        self._reach, self._modules_under = cache(self._reach_of), cache(self._imported_by)

    def used_by(self, reach: Fingerprint) -> list[Effect]:
        """A target's effects: in the modules it reaches, the pipeline's, and those they import."""
        used, found = reach.used | reach.libraries, list[Effect]()
        modules = sorted({self._home.name, *filter(None, reach.modules.values())})
        for name in modules:
            if self._origins.is_own(name) and (source := source_of(self._globals(name))):
                now, earlier = (
                    [x for x in self._in_module(name, text) if not x.libraries.isdisjoint(used)]
                    for text in (source, sources.as_imported(name) or source)
                )
                if [x.statement.text for x in now] != [x.statement.text for x in earlier]:
                    raise sources.stale(f"a statement of module `{name}`", name)
                found += now
                modules += (each for each in self._modules_under(name) if each not in modules)
        found += (each for each in self._in_driver() if not each.libraries.isdisjoint(used))
        return sorted(found, key=lambda each: self._origins.short(each.module))

    def parts(self, effects: list[Effect], reach: Fingerprint) -> dict[str, str]:
        """The parts that the effects add to a target's fingerprint: one for each library."""
        digests: dict[str, list[Any]] = {}
        for each in (each for each in effects if each.is_counted):
            names = each.libraries & (reach.used | reach.libraries)
            digests.setdefault(min(names), []).append([self._digest(each), each.is_in_workers])
        return {f"the configuration of `{name}`": checksum(x) for name, x in digests.items()}

    def seeds(self, effects: list[Effect]) -> list[str]:
        """The digests of the effects that seed a library's default generator."""
        counted = (each for each in effects if each.is_counted)
        return [self._digest(each) for each in counted if seeds(self._reach(each))]

    def _digest(self, effect: Effect) -> str:
        reach = self._reach(effect)
        texts = [text for each in reach.functions for text in strings.strings_of(each)]
        values = self._globals(effect.module)
        named = environment.named_by(texts, str(Path(values.get("__file__", "")).parent))
        # A statement may take from a container, as `pop` does, so its assignment counts too.
        own = (x for x in reach.slots.values() if x.holder is values)
        names = {x.key for x in own if outlines.is_a(x.get(), (dict, list, set, deque))}
        assignments = statements.read(source_of(values)).assignments if names else []
        made = [ast.unparse(node) for bound, node in assignments if bound & names]
        return checksum([sorted(reach.parts.items()), named, made])

    def _reach_of(self, effect: Effect) -> Fingerprint:
        function = self._function(effect.statement.text, effect.module)
        return fingerprint(self._origins, [function], kind=partial(_OfStatement, self._targets))

    def _read(self, module: str, source: bytes) -> list[Effect]:
        home, found = self._home, []
        is_home = module == home.name
        is_imported = home.is_importable if is_home else travels_by_name(module)
        for each in statements.read(source).statements:
            if not each.is_guarded and (not is_home or each.line < home.last_line):
                found.append(self._effect(module, each, True, is_imported))
            elif is_home and each.is_guarded and each.line < home.guarded_line:
                found.append(self._effect(module, each, False, False))
        return [each for each in found if each.libraries]

    def _read_driver(self) -> list[Effect]:
        """The effects in a notebook's cells (`In`), or in a script that imports the file."""
        script, found = globals_of("__main__"), list[Statement]()
        if "get_ipython" in script and type(cells := script.get("In")) is list:
            found = [x for cell in dict.fromkeys(cells) for x in statements.read(cell).statements]
        elif script is not self._home.values and is_own(script.get("__file__")):
            line = running_line(script) or inf
            found = [x for x in statements.read(source_of(script)).statements if x.line < line]
        effects = (self._effect("__main__", each, False, False) for each in found)
        return [each for each in effects if each.libraries]

    def _effect(self, module: str, statement: Statement, counts: bool, is_run: bool) -> Effect:
        subjects = [_resolve(words, self._globals(module)) for words in statement.subjects]
        packages: set[str] = set()
        if statement.is_decorator:
            package = _package_of(subjects[0])
            # `contextlib` only wraps.
            is_exempt = self._origins.is_own(package) or package == "contextlib"
            packages = set() if is_exempt else {package}
        elif not all(each is self._setup or _is_exempt(each) for each in subjects):
            # The subject may be part of a library, as after `context = lib.get_context()`.
            is_data = all(map(outlines.is_array, subjects))
            texts = [statement.text, *(() if is_data else statement.makers)]
            imported.index.update()
            found = _Libraries(self._targets, self._origins)
            found.follow([self._function(text, module) for text in texts])
            # What drives the pipeline from a script, as `main()` does, is not there for targets.
            packages = set() if found.has_pipeline and not is_run else found.used
        packages -= {*_EXEMPT, "builtins"}
        # Other libraries' requirements name a library by its distribution.
        releases = (name for x in packages for name in list(self._origins.versions(x) or ())[:1])
        return Effect(module, statement, frozenset([*packages, *releases]), counts, is_run)

    def _imported_by(self, module: str) -> list[str]:
        values = self._globals(module)
        code = statements.compiled(source_of(values))
        return [x for x, _ in imports_of(code, values.get("__package__") or "") if x in sys.modules]

    def _globals(self, module: str) -> dict[str, Any]:
        return self._home.values if module == self._home.name else globals_of(module)

    def _function(self, text: str, module: str) -> FunctionType:
        """A function that is never called. It only leads a fingerprint to the code's globals."""
        return FunctionType(statements.compiled(text), self._globals(module))


class _OfStatement(Fingerprint):
    """To define a target is not to run it, so the code of `targets` is left out."""

    def __init__(self, targets: set[CodeType], origins: Origins) -> None:
        super().__init__(origins)
        self._targets = targets
        self.has_pipeline = False

    def describe(self, value: Any) -> Any:
        if kinds.is_pipeline(value):
            self.has_pipeline = True
            return None
        if type(value) is not FunctionType or self._targets.isdisjoint(nested(value.__code__)):
            return super().describe(value)
        if value.__code__ in self._targets:
            return None
        parts = value.__globals__, value.__name__, value.__defaults__, value.__closure__
        return self.digest(FunctionType(self._without_targets(value.__code__), *parts))

    def _without_targets(self, code: CodeType) -> CodeType:
        kept = [None if type(x) is CodeType and x in self._targets else x for x in code.co_consts]
        inner = (self._without_targets(x) if type(x) is CodeType else x for x in kept)
        return code.replace(co_consts=tuple(inner))


class _Libraries(_OfStatement):
    """Finds only the libraries that a statement reaches. Data may be large, and is in none."""

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if imported.is_a_librarys(value):  # As after `from matplotlib import rcParams`.
            self.used.add(imported.index.libraries[id(value)][0].partition(".")[0])
        if callable(value) or isinstance(value, ModuleType) or kinds.process_wide(value):
            return super().describe(value)
        if kinds.is_pipeline(value) or (kind in (list, tuple, dict) and len(value) <= _MOST_ITEMS):
            return super().describe(value)
        if self.origins.is_own(str(kind.__module__)):
            return self.each([kind, getattr(value, "__dict__", None)])
        return None if outlines.is_array(value) else self.digest(kind)


def _resolve(words: tuple[str, ...], values: dict[str, Any]) -> Any:
    """The object that a dotted name stands for, following attributes only through modules."""
    found = values.get(words[0], vars(builtins).get(words[0])) if words else None
    for word in words[1:]:
        if not isinstance(found, ModuleType) or word not in vars(found):
            break
        found = vars(found)[word]
    return found


def _package_of(value: Any) -> str:
    """A function that a library has wrapped is still of the module that defined it."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    if isinstance(value, partial):
        return _package_of(value.func)
    if isinstance(value, MethodType | BuiltinMethodType) and value.__self__ is not None:
        return _package_of(value.__self__)
    module = getattr(value if callable(value) else type(value), "__module__", "")
    return str(module).partition(".")[0]


def _is_exempt(subject: Any) -> bool:
    is_printing = any(subject is each for each in (print, sys.stdout, sys.stderr))
    return is_printing or _package_of(subject) in _EXEMPT


def seeds(reach: Fingerprint) -> bool:
    """Whether the code reaches one of `_SEEDERS`, directly or as `transformers.set_seed` does."""
    seeders = [globals_of(module).get(name) for module, name in _SEEDERS if module in sys.modules]
    found = list(_called(reach))
    for each in [each for each in found if type(each) is FunctionType]:
        chains = bytecode.read(each.__code__).globals
        found += (_resolve((x, *y), each.__globals__) for x in chains for y in chains[x])
    return any(each is seeder for each in found for seeder in seeders)


def _called(reach: Fingerprint) -> Iterator[Any]:
    yield from (slot.get() for slot in reach.slots.values())
    for module, chain in reach.attributes:
        yield _resolve((module, *chain), sys.modules)
