"""Which of the caller's changes to a module came before the import of another that uses it.

An import may compute something from such a value, be that `LIMIT = 2 * config.RATE` or a
connection. So a worker lets each import see the changes that it saw in the caller, and no others.

The order is read from the texts of the entry points, and from `sys.modules`. A statement in a
function counts where that function is first called. Where neither tells, the import came first.

A value that was changed again afterwards is gone, unless the text shows it as a literal. Then what
the import computed from it travels instead. So it does for a module that only functions import.
"""

import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from traceback import walk_stack
from typing import NamedTuple, TypeAlias

from callq.shipping.objects.imported import Address
from callq.shipping.settings import outside
from callq.shipping.settings.outside import SCRIPT, Change, Survey, last_word

Place: TypeAlias = tuple[int, int]

_INDENTED_IMPORT = r"(?m)(?:^[ \t]+|: )(?:from|import) .*"


class Earlier(NamedTuple):
    is_edit: bool
    is_replaced: bool = False  # by a change after the import
    literal: str = ""  # the value that was replaced, if the text shows it


class _Time(NamedTuple):
    root: str  # a function that the text never calls, or "" for its top level
    places: list[Place]  # of the calls on the way, and then of the statement

    def is_after(self, other: "_Time") -> bool:
        return self.places > other.places if self.root == other.root else not other.root


class _Timeline:
    """Of one entry point."""

    def __init__(self, survey: Survey, name: str) -> None:
        texts = enumerate(survey.texts(name))
        steps = sorted(((cell, x.line), x) for cell, text in texts for x in text.steps)
        calls = [(".".join(x.words), at, x) for at, x in steps[::-1] if not x.is_import]
        self.calls = {callee: (x.function, at) for callee, at, x in calls}  # the first of each
        self.sure_calls = {callee for callee, _, x in calls if not x.is_optional}
        self._order = list(survey.specs)
        self._imports = [(x.words, self.time(x.function, at)) for at, x in steps if x.is_import]

    def time(self, function: str, place: Place) -> _Time:
        places, seen = [place], {""}
        while function not in seen and function in self.calls:
            seen.add(function)
            function, place = self.calls[function]
            places.insert(0, place)
        return _Time(function, places)

    def imported_after(self, time: _Time) -> list[str]:
        order = self._order
        ends = {False: 0, True: 0 if time.root else len(order)}  # of the imports before, and after
        positions = {last_word(name): position + 1 for position, name in enumerate(order)}
        for words, when in self._imports:
            is_after = when.is_after(time)
            ends[is_after] = max(ends[is_after], *(positions.get(word, 0) for word in words))
        return order[ends[False] : ends[True]]


def has_run(change: Change) -> bool:
    """Whether this thread, or the import of its module, has gone past the statement.

    One under a condition counts only at a script's top level.
    """
    if change.is_optional and change.function:
        return False
    lines: dict[str, int] = {}
    for frame, line in walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == change.module:
            lines.setdefault(frame.f_code.co_name.removeprefix("<module>"), line)
    timeline = _timeline(survey := outside.survey(), change.module)
    calls = {name: call for name, call in timeline.calls.items() if name in timeline.sure_calls}
    function, place = change.function, change.place
    while function not in lines and function in calls:
        function, place = calls.pop(function)
    if function:
        return place[1] < lines.get(function, 0)
    return change.module == SCRIPT and place < (survey.count, lines.get("", sys.maxsize))


def changes_before(module: str) -> dict[Address, Earlier]:
    return all_changes(outside.survey()).get(module, {})


@lru_cache(1)
def all_changes(survey: Survey) -> dict[str, dict[Address, Earlier]]:
    """For each module that was imported after any."""
    found: dict[str, dict[Address, Earlier]] = {}
    wanted = frozenset().union(*map(survey.imports.__getitem__, survey.entry_points))
    for origin in [name for name in survey.specs if last_word(name) in wanted]:
        dependants = dependants_of(survey, origin)
        changes = [x for x in survey.changes(origin) if x.how != "reads"] if dependants else []
        latest: dict[tuple[str, str], Change] = {}
        for each in sorted(changes, key=lambda change: change.place):
            later = set(_imported_after(survey, each))
            for name in dependants - {each.module}:
                if name in later:
                    latest[name, each.key] = each
                    found.setdefault(name, {})[origin, each.key] = Earlier("edit" in each.how)
                elif first := latest.get((name, each.key)):
                    found[name][origin, each.key] = Earlier(
                        "edit" in first.how, True, first.literal
                    )
    return found


def computed_from_lost_values(survey: Survey, module: str) -> set[str]:
    """The names that a module bound, as it was imported, from values that are gone."""
    changes = all_changes(survey).get(module, {}).items()
    lost = {last_word(key) for (_, key), each in changes if each.is_replaced and not each.literal}
    if _is_imported_late(survey, module):
        origins = (x for x in survey.specs if last_word(x) in survey.imports.get(module, ()))
        others = (x for origin in origins for x in survey.changes(origin) if x.module != module)
        lost |= {last_word(each.key) for each in others if each.how in ("assigns", "edits")}
    found: set[str] = set()
    for name, words in survey.texts(module)[0].computed if lost else ():
        if not words.isdisjoint(lost | found):
            found.add(name)
    return found


@lru_cache(maxsize=1024)
def dependants_of(survey: Survey, module: str) -> set[str]:
    found, latest = set[str](), {module}
    while latest := set(survey.importers(map(last_word, latest))) - found - {SCRIPT}:
        found |= latest
    return found - {module}


def _imported_after(survey: Survey, change: Change) -> Iterator[str]:
    timeline = _timeline(survey, change.module)
    time = timeline.time(change.function, change.place)
    if change.module in survey.entry_points:
        yield from timeline.imported_after(time)
    script = _timeline(survey, SCRIPT)
    callees = f"{last_word(change.module)}.{time.root}", time.root
    if call := next(filter(None, map(script.calls.get, callees)), None):
        yield from script.imported_after(script.time(*call))


def _is_imported_late(survey: Survey, module: str) -> bool:
    """Whether only functions in other modules import it, at a time that no text shows."""
    if (word := last_word(module)) not in imported_by_functions(survey):
        return False
    texts = ((name, text) for name in survey.importers([word]) for text in survey.texts(name))
    imports = [
        (name, x) for name, text in texts for x in text.steps if x.is_import and word in x.words
    ]
    return bool(imports) and all(name != SCRIPT and step.function for name, step in imports)


@lru_cache(1)
def imported_by_functions(survey: Survey) -> set[str]:
    """The last word of each module that may be."""
    return set(re.findall(r"\w+", " ".join(line for _, line in survey.find(_INDENTED_IMPORT))))


_timeline = lru_cache(maxsize=64)(_Timeline)
