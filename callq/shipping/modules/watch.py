"""A quick test that outlined values are as they were.

The test runs at every `submit`, where taking outlines again would cost too much. So it goes through
the objects level by level, as the garbage collector lists them, in loops that run in C. A watch
holds the numbers, texts and code that it saw. Of data it keeps only the ids, so that the data can
be freed.
"""

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, repeat
from operator import call, is_
from typing import Any

from callq.shipping.modules import outlines
from callq.shipping.modules.outlines import Outliner

_DATA = object()  # stands for an object that is not held


def _probe(values: Any) -> list[Any]:
    return [
        outlines.size_of(x) if outlines.is_large(x) else outlines.digest_of(x)[0] for x in values
    ]


# The checks on data, each for one group of objects. The parts of an opened object are in the next
# level, but a dict's keys are not listed there if they are all strings.
_CHECKS: list[Callable[[Any], list[Any]]] = [
    lambda known: list(map(id, known)),
    lambda opened: list(map(type, opened)),
    lambda containers: list(map(len, containers)),
    lambda dicts: list(chain.from_iterable(map(dict.keys, dicts))),
    _probe,
]


class _Level:
    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.held = 0
        # For each check, the positions of the objects that it applies to, and its results.
        self.groups: list[tuple[list[int], list[Any]]] = [([], []) for _ in _CHECKS]

    def parts(self, level: list[Any]) -> list[Any]:
        return gc.get_referents(*map(level.__getitem__, self.groups[1][0]))

    def extend(self, other: "_Level") -> None:
        shifted = len(self.objects).__add__
        self.objects += other.objects
        self.held += other.held
        for (positions, results), theirs in zip(self.groups, other.groups, strict=True):
            positions += map(shifted, theirs[0])
            results += theirs[1]


class Watch:
    def __init__(self) -> None:
        self._levels: list[_Level] = []
        self._references: list[weakref.ref[Any]] = []
        self._kept: list[Any] = []

    @classmethod
    def of(cls, level: list[Any], outliners: list[Outliner], keep: bool) -> "Watch":
        """A watch of the values in `level`, which `outliners` have outlined.

        With `keep`, it holds the objects that cannot be held weakly, so their ids are not reused.
        """
        watch, split = cls(), {key for each in outliners for key in each.opened}
        probed = {id(value) for each in outliners for value in each.digested}
        unopened, data = set(split), set(split)
        for value in (x for each in outliners for x in (*each.digested, *each.known)):
            data.add(id(value))
            try:
                watch._references.append(weakref.ref(value))
            except TypeError:
                watch._kept += [value] if keep else []
        while level:
            watch._levels.append(found := _Level())
            found.objects = level.copy()
            known, opened, sized, keyed, digested = (positions for positions, _ in found.groups)
            for at in [at for at, key in enumerate(map(id, level)) if key in data]:
                found.objects[at], key = _DATA, id(value := level[at])
                if key not in unopened:
                    known.append(at)
                    digested += [at] * (key in probed)
                    continue
                unopened.remove(key)
                opened.append(at)
                if key in split and outlines.is_a(value, outlines.CONTAINERS):
                    sized.append(at)
                    keyed += [at] * (outlines.is_a(value, dict) and {*map(type, value)} == {str})
                # A dict may hold its own attributes, or those of several objects.
                if (attributes := _dict_of(value)) is not None and id(attributes) not in data:
                    unopened.add(id(attributes))
                    data.add(id(attributes))
            found.held = len(level) - len(known) - len(opened)
            known += opened if len(watch._levels) == 1 else ()  # a global may get an equal object
            for check, (positions, results) in zip(_CHECKS, found.groups, strict=True):
                results += check(map(level.__getitem__, positions)) if positions else ()
            level = found.parts(level)
        return watch

    def extend(self, other: "Watch") -> None:
        """Adds another watch's values, after this watch's own."""
        self._references += other._references
        self._kept += other._kept
        self._levels += (_Level() for _ in other._levels[len(self._levels) :])
        for ours, theirs in zip(self._levels, other._levels, strict=False):
            ours.extend(theirs)

    def holds(self, level: list[Any]) -> bool:
        if self._references and any(map(is_, map(call, self._references), repeat(None))):
            return False
        with suppress(Exception):  # an id has passed to an object of another class
            for each in self._levels:
                if (
                    len(level) != len(each.objects)
                    or sum(map(is_, level, each.objects)) != each.held
                ):
                    return False
                for check, (positions, results) in zip(_CHECKS, each.groups, strict=True):
                    if positions and check(map(level.__getitem__, positions)) != results:
                        return False
                level = each.parts(level)
            return not level
        return False


def _dict_of(holder: Any) -> Any:
    """The dict that holds an instance's or a class's attributes, if it has one."""
    if issubclass(type(holder), type):
        return gc.get_referents(vars(holder))[0]
    return outlines.own_dict(holder) if type(holder).__dictoffset__ else None
