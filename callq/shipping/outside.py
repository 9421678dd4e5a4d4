"""Which names in one of the user's modules may differ from what a worker's import gives them.

Python has no hook for an assignment, and the queue may be made long after it. So the evidence is in
the texts of the script and of the user's other modules:

- they assign a name, as in `config.RATE = 5` or `monkeypatch.setattr(config, "RATE", 5)`;
- they edit an object, or call something for its effect on one. Any use by the script counts;
- the module computed a name from one of those as it was imported: `LIMIT = 2 * config.RATE`.

The texts only say where to look, and the values that are found there decide what travels. So they
are read loosely, by their words alone: a false alarm costs a comparison, and a miss a wrong result.
"""

import itertools
import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from callq.shipping import imported, paths
from callq.shipping.code import names_of
from callq.shipping.modules import applications, is_own

if TYPE_CHECKING:
    from callq.shipping.texts import How, Text

_serials = itertools.count()


class Change(NamedTuple):
    key: str  # a global's name, or a dotted path from one
    how: "How"
    module: str  # whose text makes it
    function: str = ""


def _script() -> dict[str, Any]:
    return imported.globals_of("__main__")


def cells() -> Sequence[str]:
    """A notebook's, in a list that grows as they run."""
    found = _script().get("In") if "get_ipython" in _script() else None
    return found if type(found) is list else ()


def source_of(values: dict[str, Any]) -> str:
    return "".join(linecache.getlines(str(values.get("__file__"))))


def text_of(source: str) -> "Text":
    from callq.shipping import texts  # a worker is spared `ast`

    return texts.read(source)


class Survey:
    """The user's texts as they stand. There is another once a module or a cell has been added."""

    def __init__(self, specs: dict[str, Any], count: int) -> None:
        self.specs, self.count, self.serial = specs, count, next(_serials)
        self.find = cache(self._find)
        self._direct: dict[str, list[Change]] = {}
        self._computed: dict[str, list[Change]] = {}

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        sources = {name: [source_of(imported.globals_of(name))] for name in self.specs}
        return sources | {"__main__": [source_of(_script()), *cells()[: self.count]]}

    def _find(self, pattern: str) -> set[tuple[str, str]]:
        """Each match, with the module in whose text it is."""
        texts = ((name, each) for name, sources in self._sources.items() for each in sources)
        return {(name, match) for name, text in texts for match in re.findall(pattern, text)}

    def changes(self, module: str) -> list[Change]:
        if module not in self._direct:
            self._direct[module] = list(self._made_by_others(module))
        if module not in self._computed:
            self._computed[module] = []  # modules may import each other
            self._computed[module] = list(self._computed_from_others(module))
        return self._direct[module] + self._computed[module]

    def _made_by_others(self, module: str) -> Iterator[Change]:
        target = _Target(module)
        for name, sources in self._sources.items():
            if name != module and any(map(target.pattern.search, sources)):
                yield from target.changes_by(name, list(map(text_of, sources)))

    def _computed_from_others(self, module: str) -> Iterator[Change]:
        from callq.shipping.texts import ANY, Binding

        values = imported.globals_of(module)
        text = text_of(source_of(values))
        homes = [sys.modules.get(x) for x in self.specs if x.rpartition(".")[2] in text.imported]
        bindings = [each for each in text.bindings() if each.words]
        if ANY in text.imported:
            bindings[:0] = (Binding([name], frozenset([name])) for name in list(values))

        def is_affected(words: frozenset[str], own: set[str]) -> bool:
            reach = imported.Reach([*homes, *map(values.get, words)], words)
            changed = own | {
                each.key.partition(".")[0]
                for other in reach.modules.keys() - {module}
                for each in self.changes(other)
                if each.how not in ("may edit", "reads") and each.module != module
            }
            return not changed.isdisjoint(reach.words)

        affected: set[str] = set()
        if is_affected(frozenset().union(*(each.words for each in bindings)), affected):
            for keys, words in bindings:
                if is_affected(words, affected):
                    affected.update(key.partition(".")[0] for key in keys)
                    yield from (Change(key, "may assign", module) for key in keys)


class _Target:
    """A module whose names other texts may change."""

    def __init__(self, module: str) -> None:
        self._name, self._short = module, module.rpartition(".")[2]
        self._values = values = imported.globals_of(module).copy()
        self._objects = {name for name, _ in imported.objects_of(module)}
        self._classes = {name for name, x in values.items() if paths.is_class_of(module, x)}
        words = map(re.escape, [self._short, *self._objects, *self._classes])
        self.pattern = re.compile(rf"\b({'|'.join(words)})\b")

    def changes_by(self, name: str, texts: list["Text"]) -> Iterator[Change]:
        aliases = {alias: words for text in texts for alias, words in text.aliases.items()}
        known = {word for text in texts for word in text.imported}
        for alias, value in imported.globals_of(name).copy().items():
            if value is sys.modules.get(self._name):
                aliases[alias] = (self._short,)
                known.add(self._short)
        if self._short in known:
            known.update(self._values)
        for use in (use for text in texts for use in text.uses):
            if use.how != "reads" or name == "__main__":
                for words in _spellings(use.words, aliases):
                    found = self._keys(words, use.how, known)
                    yield from (Change(key, how, name, use.function) for key, how in found)

    def _keys(
        self, words: tuple[str, ...], how: "How", known: set[str]
    ) -> Iterator[tuple[str, "How"]]:
        from callq.shipping.texts import ANY

        is_change = how in ("assigns", "edits")
        for word, after in zip(words, (*words[1:], ""), strict=True):
            if word == self._short and after == ANY and is_change:
                data = (item for item in self._values.items() if paths.is_data(*item))
                yield from ((key, "may assign") for key, _ in data)
            elif word == self._short and words[-2:] == (word, after) and how == "assigns":
                yield after, how
                return
            elif word not in known:
                continue
            elif word in self._objects:
                yield word, "edits" if is_change else how
            elif word in self._classes and after and is_change:
                yield f"{word}.{after}", "assigns"
            elif type(getter := self._values.get(word)) is FunctionType and is_change:
                yield from ((x, "edits") for x in self._objects & names_of(getter.__code__))


def _spellings(words: tuple[str, ...], aliases: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """As it is written, and then with each alias at its start spelled out."""
    seen = set()
    yield words
    while words[0] in aliases and words[0] not in seen:
        seen.add(words[0])
        yield (words := (*aliases[words[0]], *words[1:]))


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
            if values is not _script() and is_own(values.get("__file__"))
        }
        if is_stale or (specs, len(cells())) != (_survey.specs, _survey.count):
            _survey = Survey(specs, len(cells()))
        _sizes = sizes
    return _survey
