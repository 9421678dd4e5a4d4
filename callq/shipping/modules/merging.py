"""Giving the caller's changes to the modules of a worker.

Both sides may have changed a value: a set-up fills `MODELS`, and the caller sets `settings.rate`.
So a part is given only while it is as the worker's own import left it, and is taken back only
while it is as it was given. Any other part is the worker's, and stays.

A module that the worker has not imported gets its changes when it is. While a module is imported,
the others have the changes that its import saw in the caller, and no more.
"""

import copy
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from callq.shipping.importable import Address, Missing
from callq.shipping.modules import comparing, outlines
from callq.shipping.modules.baselines import history
from callq.shipping.modules.comparing import Action
from callq.shipping.modules.outlines import Form, Outline, Outliner, Path, Step


class Part(NamedTuple):
    """One change, as it arrives."""

    action: Action
    value: Any
    identity: int  # the value's id in the caller
    is_early: bool  # it was made before the baseline, to a literal


Parts: TypeAlias = dict[Path, Part]
View: TypeAlias = dict[Address, Parts]


@dataclass
class _Given:
    part: Part
    value: Any  # the object that the place was given, or that was refilled
    outline: Any  # of that, as it was given
    original: Any  # what the place held, or a copy of that if it was refilled
    is_refilled: bool
    is_shown: bool = True


class Merger:
    """That of one worker.

    Attributes:
        seen: For each module, the changes that its import saw in the caller.
    """

    def __init__(self) -> None:
        self.seen: dict[str, View] = {}
        self._wanted: View = {}
        self._shown = self._wanted  # another while a module is imported
        self._is_repeating = False
        self._given: dict[Address, dict[Path, _Given]] = {}
        self._own: set[tuple[Address, Path]] = set()
        self._inherited: set[Address] = set()

    def want(self, address: Address, parts: Parts) -> None:
        self._wanted[address] = parts
        self._settle(address)

    def lacks(self, address: Address, paths: Iterable[Path]) -> bool:
        return self._wanted.get(address, {}).keys() != set(paths)

    def stale(self, changed: Collection[Address]) -> list[Address]:
        """The places that were given something, and that do not differ for a call's queue."""
        return [each for each in self._wanted if each not in changed]

    def forget(self, address: Address) -> None:
        del self._wanted[address]
        self._settle(address)
        self._given.pop(address, None)

    def is_repeating(self, name: str, is_loading: bool) -> bool:
        """Whether the caller has made this import too. If not, the module sees every change."""
        return is_loading or self._is_repeating or name in self.seen

    @contextmanager
    def importing(self, name: str, is_loading: bool) -> Iterator[None]:
        if history.package_importing(name):
            with history.importing(name):
                yield
            return
        outer, was_repeating = self._shown, self._is_repeating
        self._show({})
        self._is_repeating = self.is_repeating(name, is_loading)
        try:
            with history.importing(name):  # which must not take what was given for its doing
                self._show(self.seen.get(name, {}) if self._is_repeating else outer)
                try:
                    yield
                finally:
                    self._show({})
        finally:
            self._is_repeating = was_repeating
            self._show(outer)

    def _show(self, view: View) -> None:
        for address, parts in self._given.items() if self._is_repeating else ():
            for path, given in parts.items():
                # What an import does to a given part, the caller's did too, and that has been sent.
                if given.is_shown and not self._is_as_given(address, path, given):
                    given.outline = _outline(address, path)
        self._shown = view
        for address in [*self._given, *view]:
            self._settle(address)

    def _settle(self, address: Address) -> None:
        if history.baseline(address[0]) is None:
            return
        wanted, given = self._shown.get(address, {}), self._given.setdefault(address, {})
        shown = {path: each for path, each in given.items() if each.is_shown}
        stale = [path for path, each in shown.items() if not _is_same(each.part, wanted.get(path))]
        # The parts of a copy lie in that copy, so they come and go with it.
        if _copies(wanted) != _copies({path: each.part for path, each in shown.items()}):
            stale = list(shown)
        for path in sorted(stale, key=len, reverse=True):
            self._take_back(address, path, given[path])
        for path in given.keys() - wanted.keys() - self._wanted.get(address, {}).keys():
            del given[path]
        for path, part in wanted.items():
            if not (path in given and given[path].is_shown) and self.may_give(address, path, part):
                self._give(address, path, part)
        for holder in {path[:-1] for path in stale if path and type(path[-1]) is tuple}:
            self._reorder(address, holder, wanted)

    def may_give(self, address: Address, path: Path, part: Part) -> bool:
        """Whether the part, and all that it lies in, are as the import left them or were given."""
        baseline, given = history.baseline(address[0]), self._given.get(address, {})
        if (address, path) in self._own:
            return False
        if baseline is None:
            return True
        if path in given and given[path].is_shown:
            return self._is_as_given(address, path, given[path])
        original = baseline.outlines.get(address[1], Missing)
        for above in (path[:length] for length in range(len(path))):
            expected = outlines.outline_at(original, above)
            if above in given and given[above].is_shown and given[above].part.action is Action.COPY:
                expected = given[above].outline
            if type(expected) is not Outline or expected.id != id(
                outlines.value_at(address, above)
            ):
                return False
        if part.is_early:
            literal = outlines.outline_at(baseline.as_literal(address[1]), path)
            return not comparing.differ(literal, _outline(address, path))
        return _is_untouched(outlines.outline_at(original, path), address, path, part.action)

    def _is_as_given(self, address: Address, path: Path, given: _Given) -> bool:
        return _is_untouched(given.outline, address, path, given.part.action)

    def _give(self, address: Address, path: Path, part: Part) -> None:
        live, last = outlines.value_at(address, path), self._given[address].get(path)
        value, outline, original = part.value, Missing, live
        is_again = last and (last.part.action, last.part.identity) == (part.action, part.identity)
        if part.action is Action.COPY:
            value = last.value if last and last.part.action is Action.COPY else _copy(live)
        elif part.action is Action.REFILL:
            kept = _copy(live) if type(live) is type(value) else None
            value, original = (live, kept) if _refill(live, value) else (value, live)
        elif last and is_again and last.part.value is value:
            value, outline = last.value, last.outline
        elif last and is_again and part.identity:  # the caller has edited the object that it sent
            value, outline = _update(last.value, last.outline, value, address, path)
        _put(address, path, value)
        outline = _outline(address, path) if outline is Missing else outline
        is_refilled = part.action is Action.REFILL and value is live
        self._given[address][path] = _Given(part, value, outline, original, is_refilled)

    def _take_back(self, address: Address, path: Path, given: _Given) -> None:
        given.is_shown = False
        if not self._is_as_given(address, path, given):
            self._own.add((address, path))
        elif given.is_refilled:
            _refill(given.value, given.original)
        else:
            _put(address, path, given.original)

    def _reorder(self, address: Address, path: Path, wanted: Parts) -> None:
        """A key that comes back goes where it was, and new ones follow in the caller's order."""
        baseline, live = history.baseline(address[0]), outlines.value_at(address, path)
        original = baseline and outlines.outline_at(baseline.outlines.get(address[1]), path)
        if outlines.is_a(live, dict) and type(original) is Outline and original.form is Form.PARTS:
            steps = [
                *original.content,
                *(each[-1] for each in wanted if each and each[:-1] == path),
            ]
            _sort(live, steps)

    def start(self) -> None:
        """The worker has imported the script, or is a fork. What it finds is not its own."""
        self.seen, self._given, self._own = {}, {}, set()
        self._wanted = self._shown = {}
        self._inherited = history.changed_places()
        history.start_afresh()

    def has_its_own(self, address: Address, path: Path) -> bool:
        """Whether it needs no value from the caller there."""
        stand_in = Part(Action.PUT, None, 0, is_early=False)
        return address in self._inherited or not self.may_give(address, path, stand_in)


def _is_same(one: Part, other: Part | None) -> bool:
    if other is None or one.action is not other.action:
        return False
    return one.action is Action.COPY or (one.value is other.value and one[2:] == other[2:])


def _copies(parts: Parts) -> set[Path]:
    return {path for path, part in parts.items() if part.action is Action.COPY}


def _outline(address: Address, path: Path) -> Any:
    return _outline_of(outlines.value_at(address, path), address, path)


def _outline_of(value: Any, address: Address, path: Path) -> Any:
    return Outliner(address, history.homes, outlines.by_size).outline(value, path)


def _is_untouched(expected: Any, address: Address, path: Path, action: Action) -> bool:
    """An edit of one of an object's parts makes that part the worker's, and not the object."""
    if type(expected) is Outline and expected.form is Form.PARTS and action is not Action.REFILL:
        return expected.id == id(outlines.value_at(address, path))
    return not comparing.differ(expected, _outline(address, path))


def _put(address: Address, path: Path, value: Any) -> None:
    if value is not outlines.value_at(address, path):
        holder = outlines.value_at(address, path[:-1]) if path else sys.modules[address[0]]
        outlines.put(holder, path[-1] if path else address[1], value)


def _copy(value: Any) -> Any:
    """An instance is copied part by part, since its own hooks may leave some out."""
    if outlines.is_a(value, outlines.CONTAINERS) or not _has_parts(value):
        return copy.copy(value)
    made = object.__new__(type(value)) if type(value) is not SimpleNamespace else SimpleNamespace()
    _refill(made, value)
    return made


def _has_parts(value: Any) -> bool:
    return outlines.form_of(value) is Form.PARTS


def _refill(live: Any, new: Any) -> bool:
    """Give `live` the contents of `new`, for all who hold it. False if that cannot be done."""
    kind: Any = type(live)
    if kind is not type(new) or live is new:
        return live is new
    if outlines.refill(live, new):
        return True
    if kind.__name__ in ("DataFrame", "Series"):
        live.__setstate__(new.__getstate__())
    elif outlines.is_array(live) and hasattr(kind, "shape"):
        if (live.shape, live.dtype) != (new.shape, new.dtype):
            return False
        live[...] = new
    elif _has_parts(live) and not outlines.is_a(live, outlines.CONTAINERS):
        old, parts = outlines.parts_of(live)[1], outlines.parts_of(new)[1]
        for step in old | parts:
            outlines.put(live, step, parts.get(step, Missing))
    else:
        return False
    return True


def _update(live: Any, given: Any, new: Any, address: Address, path: Path) -> tuple[Any, Any]:
    """Merge a later copy into the object that was given. Returns the value, and its new outline."""
    outline = _outline_of(new, address, path)
    if type(given) is not Outline or type(outline) is not Outline or given[:2] != outline[:2]:
        return new, outline
    if given.form is not Form.PARTS:
        is_refilled = given.form is not Form.IDENTITY and _refill(live, new)
        return (live, _outline_of(live, address, path)) if is_refilled else (new, outline)
    own, parts, content = outlines.parts_of(live)[1], outlines.parts_of(new)[1], {}
    for step in given.content | parts:
        was, part, below = given.content.get(step, Missing), own.get(step, Missing), (*path, step)
        is_split = type(was) is Outline and was.form is Form.PARTS
        if (
            was.id == id(part)
            if is_split
            else not comparing.differ(was, _outline_of(part, address, below))
        ):
            value, was = _update(part, was, parts.get(step, Missing), address, below)
            if value is not part:
                outlines.put(live, step, value)
        if was is not Missing:
            content[step] = was
    _sort(live, parts)
    return live, given._replace(content=content)


def _sort(live: Any, steps: Iterable[Step]) -> None:
    """Put a dict's keys in the order of these steps."""
    keys = dict.fromkeys(x[0] for x in steps if type(x) is tuple and x[0] in live)
    for key in keys if keys and list(keys) != [key for key in live if key in keys] else ():
        live[key] = live.pop(key)


def original(module: str, names: list[str]) -> Any:
    """The function that importing a module defined, though its name may have another now."""
    found = import_module(module)
    baseline = history.baseline(module)
    return baseline.outline_at(names) if baseline else reduce(getattr, names, found)


here = Merger()
