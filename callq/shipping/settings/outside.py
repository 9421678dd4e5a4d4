"""Which names in one of the user's modules may differ from what a worker's import gives them.

Python has no hook for an assignment, and the queue may be made long after it. So the evidence is in
the texts of the script and of the user's other modules:

- they assign a name, as in `config.RATE = 5` or `monkeypatch.setattr(config, "RATE", 5)`; or
- they edit an object, or call something for its effect on one. Any use by the script counts.

The texts only say where to look, and the values that are found there decide what travels. So they
are read loosely, by their words alone: a false alarm costs a comparison, and a miss a wrong result.
A project may be large, so a text is parsed only if it imports something that matters, and once.
"""

import itertools
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from callq.shipping.importable import applications, is_own
from callq.shipping.objects import imported, paths

if TYPE_CHECKING:
    from callq.shipping.settings.texts import How, Text, Use

SCRIPT = "__main__"

# The ways in which a text gets at another module.
_IMPORTS = r"from [\w.]+(?= import)|import(?: \([^)]*|.*)|patch\(\s*.*|setattr\(\s*.*"
_serials = itertools.count()

run_by_tasks: set[imported.Address] = set()  # the user's functions, each with its module


class Change(NamedTuple):
    key: str  # see `paths.py`
    how: "How"
    module: str  # whose text makes it
    function: str
    place: tuple[int, int]  # the cell, counting the file as the first, and the line
    literal: str
    is_optional: bool
    is_patch: bool


def cells() -> Sequence[str]:
    """A notebook's, in a list that grows as they run."""
    script = imported.globals_of(SCRIPT)
    found = script.get("In") if "get_ipython" in script else None
    return found if type(found) is list else ()


def source_of(values: dict[str, Any]) -> str:
    return "".join(linecache.getlines(str(file))) if (file := values.get("__file__")) else ""


@lru_cache(maxsize=1 << 15)
def _matches(pattern: str, source: str) -> frozenset[str]:
    return frozenset(re.findall(pattern, source))


@lru_cache(maxsize=1 << 13)
def _imports(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", " ".join(re.findall(_IMPORTS, source))))


def last_word(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def _package(module: str) -> str:
    return module.partition(".")[0]


class Survey:
    """The user's texts as they stand. There is another once a module or a cell has been added."""

    def __init__(self, specs: dict[str, Any], count: int) -> None:
        self.specs, self.count, self.serial = specs, count, next(_serials)
        self.find, self.changes = cache(self._find), cache(self._changes)
        self._uses = cache(self._uses_by_word)

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        sources = {name: [source_of(imported.globals_of(name))] for name in (*self.specs, SCRIPT)}
        sources[SCRIPT] += cells()[: self.count]
        return sources

    @cached_property
    def imports(self) -> dict[str, frozenset[str]]:
        """The words of each text's imports."""
        return {name: frozenset().union(*map(_imports, x)) for name, x in self.sources.items()}

    @cached_property
    def _program(self) -> set[str]:
        """The texts that count. What a package does that never uses callq is its own state."""
        packages = {_package(name) for name in self.specs if "." in name}
        packages -= set(map(_package, self.importers(["callq"])))
        return {name for name in self.sources if _package(name) not in packages}

    @cached_property
    def entry_points(self) -> set[str]:
        """Those that use callq, or that only the script imports."""
        imports = frozenset().union(*(x for name, x in self.imports.items() if name != SCRIPT))
        roots = {name for name in self._program if last_word(name) not in imports}
        return {SCRIPT, *self.importers(["callq"]), *roots}

    def importers(self, words: Iterable[str]) -> list[str]:
        wanted = set(words)
        return [name for name, each in self.imports.items() if not wanted.isdisjoint(each)]

    def _find(self, pattern: str) -> set[tuple[str, str]]:
        """Each match, with the module in whose text it is."""
        sources = ((name, each) for name in self._program for each in self.sources[name])
        return {(name, match) for name, source in sources for match in _matches(pattern, source)}

    def _changes(self, module: str) -> list[Change]:
        target, found = _Target(module), list[Change]()
        for name in {*self.importers(target.words), SCRIPT} & self._program - {module}:
            words, sources = self.imports[name], self.sources[name]
            known = target.words if name == SCRIPT or target.short in words else words
            if any(word in source for word in target.words & known for source in sources):
                uses = self._uses(name)
                for cell, use in {x for word in uses.keys() & target.words for x in uses[word]}:
                    rest = (
                        name,
                        use.function,
                        (cell, use.line),
                        use.literal,
                        use.is_optional,
                        use.is_patch,
                    )
                    found += (Change(key, how, *rest) for key, how in target.keys_in(use, known))
        return found

    def texts(self, name: str) -> list["Text"]:
        from callq.shipping.settings import texts

        return [texts.read(source, name == SCRIPT) for source in self.sources[name]]

    def _uses_by_word(self, name: str) -> dict[str, list[tuple[int, "Use"]]]:
        """Each is listed as it is written, and with its aliases spelled out."""
        read = self.texts(name)
        aliases = {alias: words for text in read for alias, words in text.aliases.items()}
        for alias, value in imported.globals_of(name).copy().items():
            if type(value) is ModuleType:
                aliases[alias] = (last_word(value.__name__),)
        by_word: dict[str, list[tuple[int, Use]]] = {}
        for cell, use in ((cell, use) for cell, text in enumerate(read) for use in text.uses):
            for words in _spellings(use.words, aliases):
                for word in words:
                    by_word.setdefault(word, []).append((cell, use._replace(words=words)))
        return by_word


class _Target:
    """A module whose names other texts may change."""

    def __init__(self, module: str) -> None:
        self.short, self._values = last_word(module), imported.globals_of(module).copy()
        self._objects = {name for name, _ in imported.objects_of(module)}
        self._classes = {name for name, x in self._values.items() if paths.is_class_of(module, x)}
        self._getters = {
            name: self._objects.intersection(value.__code__.co_names)
            for name, value in self._values.items()
            if type(value) is FunctionType and value.__module__ == module
        }
        self.words = {self.short, *self._objects, *self._classes}
        self.words.update(name for name, objects in self._getters.items() if objects)

    def keys_in(self, use: "Use", known: Iterable[str]) -> Iterator[tuple[str, "How"]]:
        """`known` are the words that can mean this module's names in that text."""
        from callq.shipping.settings.texts import ANY

        words, how, *_ = use
        is_change = how in ("assigns", "edits")
        for word, after in zip(words, (*words[1:], ""), strict=True):
            if word == self.short and after == ANY and is_change:
                data = (item for item in self._values.items() if paths.is_data(*item))
                yield from ((key, "may assign") for key, _ in data)
            elif word == self.short and words[-2:] == (word, after) and how == "assigns":
                yield after, how
                return
            elif word not in known:
                continue
            elif word in self._objects:
                yield word, "edits" if is_change else how
            elif word in self._classes and after and is_change:
                yield f"{word}.{after}", "assigns"
            elif is_change:
                yield from ((key, "edits") for key in self._getters.get(word, ()))


def _spellings(words: tuple[str, ...], aliases: dict[str, Any]) -> set[tuple[str, ...]]:
    found, seen = {words}, set()
    while words[0] in aliases and words[0] not in seen:
        seen.add(words[0])
        found.add(words := (*aliases[words[0]], *words[1:]))
    return found


_survey, _sizes = Survey({}, 0), (0, 0, 0)


def survey(is_stale: bool = False) -> Survey:
    """`is_stale` says that a module may have been reloaded."""
    global _survey, _sizes
    sizes = len(sys.modules), len(cells()), len(applications)
    if is_stale or sizes != _sizes:
        loaded = {name: imported.globals_of(name) for name in list(sys.modules)}
        specs = {
            name: values.get("__spec__")
            for name, values in loaded.items()
            if values is not loaded.get(SCRIPT) and is_own(values.get("__file__"))
        }
        is_same = specs.keys() == _survey.specs.keys() and sizes[1] == _survey.count
        if not is_same or any(spec is not _survey.specs[name] for name, spec in specs.items()):
            _survey = Survey(specs, sizes[1])
        _sizes = sizes
    return _survey
