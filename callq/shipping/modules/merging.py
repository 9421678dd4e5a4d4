"""Giving the caller's changes to the modules of a worker.

Both sides may have changed a value: a set-up fills `MODELS`, and the caller sets `settings.rate`.
So a part is given only while it is as the worker's own import left it, and is taken back only while
it is as it was given. Any other part is the worker's, and stays.

A module that the worker has not yet imported gets its changes as its import ends. During an import,
the other modules show only the changes that the same import saw in the caller.
"""

import copy
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from callq.shipping.importable import Address, Missing
from callq.shipping.modules import comparing, outlines
from callq.shipping.modules.comparing import Action
from callq.shipping.modules.history import history
from callq.shipping.modules.outlines import Form, Outline, Outliner, Path, Step


class Part(NamedTuple):
    """One change, as it arrives."""

    action: Action
    value: Any
    identity: int  # the value's id in the caller
    is_early: bool  # whether the change was made to a literal, before the baseline was taken


Parts: TypeAlias = dict[Path, Part]
View: TypeAlias = dict[Address, Parts]


@dataclass
class _Given:
    part: Part
    value: Any  # the object that the place was given, or that was refilled
    outline: Any  # of `value`, as it was given
    first: Any  # the outline of `value` as it was unpickled
    original: Any  # what the place held before, or a copy of that if it was refilled
    is_refilled: bool
    is_shown: bool = True  # false while the part is taken back


class Merger:
    """Applies the caller's changes to one worker's modules, and takes them back.

    Attributes:
        seen: For each module, the changes that its import saw in the caller.
    """

    def __init__(self) -> None:
        self.seen: dict[str, View] = {}
        self._wanted: View = {}
        self._shown = self._wanted  # the view in force, which differs during an import
        self._is_repeating = False
        self._given: dict[Address, dict[Path, _Given]] = {}
        self._own: set[tuple[Address, Path]] = set()
        self._inherited: set[Address] = set()

    def want(self, address: Address, parts: Parts) -> None:
        """Makes these the only changed parts of one global."""
        self._wanted[address] = parts
        self._reconcile(address)
        given = self._given.get(address, {})
        for path in [path for path in given.keys() - parts.keys() if not given[path].is_shown]:
            del given[path]

    def hide(self, addresses: Iterable[Address]) -> None:
        """Takes back these globals' parts until `want` brings new ones, but keeps their objects."""
        for address in self._wanted.keys() & addresses:
            self._wanted[address] = {}
            self._reconcile(address)

    def lacks(self, address: Address, paths: Iterable[Path]) -> bool:
        return self._wanted.get(address, {}).keys() != set(paths)

    def stale(self, changed: Collection[Address]) -> list[Address]:
        """The globals that were given changes, and that are unchanged for this call's queue."""
        return [each for each in self._wanted if each not in changed]

    def forget(self, address: Address) -> None:
        del self._wanted[address]
        self._reconcile(address)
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
            with history.importing(name):  # which must not count given parts as the import's edits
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
                # The caller's import made the same edit to this part, so it still counts as given.
                if given.is_shown and not self._is_as_given(address, path, given):
                    given.outline = _outline(address, path)
        self._shown = view
        for address in [*self._given, *view]:
            self._reconcile(address)

    def _reconcile(self, address: Address) -> None:
        """Makes a global match the view in force.

        An object that several globals hold may have been given a part through any of them. So all
        such globals start again from their imports' values, and those that get new objects go
        first.
        """
        if address not in history.homes.shared:
            self._reconcile_one(address, self._shown.get(address, {}))
        elif self._is_behind(address):
            self._given.setdefault(address, {})
            group = [each for each in self._given if each in history.homes.shared]
            for each in reversed(group):
                self._reconcile_one(each, {})
            for each in sorted(group, key=lambda each: not _replaces(self._shown.get(each, {}))):
                self._reconcile_one(each, self._shown.get(each, {}))
                self._given[each] = self._given.pop(each)  # to be taken back before the others

    def _is_behind(self, address: Address) -> bool:
        wanted, given = self._shown.get(address, {}), self._given.get(address, {})
        shown = {path: each.part for path, each in given.items() if each.is_shown}
        is_same = shown.keys() == wanted.keys()
        return not is_same or not all(_is_same(part, wanted[x]) for x, part in shown.items())

    def _reconcile_one(self, address: Address, wanted: Parts) -> None:
        if history.baseline(address[0]) is None:
            return
        given = self._given.setdefault(address, {})
        shown = {path: each for path, each in given.items() if each.is_shown}
        stale = [path for path, each in shown.items() if not _is_same(each.part, wanted.get(path))]
        # The parts of a copy lie in that copy, so they come and go with it.
        if _copies(wanted) != _copies({path: each.part for path, each in shown.items()}):
            stale = list(shown)
        for path in sorted(stale, key=len, reverse=True):
            self._take_back(address, path, given[path])
        holders = {path[:-1] for path in stale if path and type(path[-1]) is tuple}
        self._reorder(address, holders, {})
        for path, part in wanted.items():
            if not (path in given and given[path].is_shown) and self._may_give(address, path, part):
                self._give(address, path, part)
        self._reorder(address, holders, wanted)

    def may_need(self, address: Address, path: Path, part: Part) -> bool:
        """False only if the part is the worker's own, even once other parts are taken back."""
        others = (x for at, x in self._given.get(address, {}).items() if at != path)
        is_covered = address in history.homes.shared or any(each.is_shown for each in others)
        return is_covered or self._may_give(address, path, part)

    def _may_give(self, address: Address, path: Path, part: Part) -> bool:
        """Whether the part, and all that it lies in, are as the import left them or were given."""
        baseline, given = history.baseline(address[0]), self._given.get(address, {})
        if (address, path) in self._own:
            return False
        if baseline is None:
            return True
        if path in given and given[path].is_shown:
            return self._is_as_given(address, path, given[path])
        for above in (path[:length] for length in range(len(path))):
            expected = _as_imported(address, above)
            if above in given and given[above].is_shown and given[above].part.action is Action.COPY:
                expected = given[above].outline
            if type(expected) is not Outline or expected.id != id(
                outlines.value_at(address, above)
            ):
                return False
        if part.is_early:
            literal = outlines.outline_at(baseline.as_literal(address[1]), path)
            return not comparing.differ(literal, _outline(address, path))
        return _is_untouched(_as_imported(address, path), address, path, part.action)

    def _is_as_given(self, address: Address, path: Path, given: _Given) -> bool:
        return _is_untouched(given.outline, address, path, given.part.action)

    def _give(self, address: Address, path: Path, part: Part) -> None:
        live, last = outlines.value_at(address, path), self._given[address].get(path)
        value, outline, original = part.value, Missing, live
        is_again = last and (last.part.action, last.part.identity) == (part.action, part.identity)
        if part.action is Action.COPY:
            value = last.value if last and last.part.action is Action.COPY else live
            value = value if is_again else _copy(value)
        elif part.action is Action.REFILL:
            kept = _copy(live) if type(live) is type(value) else None
            value, original = (live, kept) if _refill(live, value) else (value, live)
        elif last and is_again and self._is_merged_elsewhere(address, value):
            pass  # the two globals hold one object
        elif last and is_again and last.part.value is value:
            value, outline = last.value, last.outline
        elif last and is_again and part.identity:  # the caller has edited the object that it sent
            # Raised if too little was kept to rebuild the first version.
            with suppress(LookupError):
                value = outlines.rebuild(last.first) if value is last.value else value
            value, outline = _update(last.value, last.outline, value, address, path)
        elif outlines.is_a(live, dict) and type(live) is type(value):
            outline = _outline_of(value, address, path)
            _carry_over(address, path, value)
        _put(address, path, value)
        outline = _outline(address, path) if outline is Missing else outline
        is_refilled = part.action is Action.REFILL and value is live
        first = last.first if last and last.value is value else outline
        self._given[address][path] = _Given(part, value, outline, first, original, is_refilled)

    def _is_merged_elsewhere(self, address: Address, value: Any) -> bool:
        """Whether `value` is the object into which another global's later versions were merged."""
        others = (x[()] for other, x in self._given.items() if other != address and () in x)
        return any(each.value is value and each.part.value is not value for each in others)

    def _take_back(self, address: Address, path: Path, given: _Given) -> None:
        given.is_shown = False
        if not self._is_as_given(address, path, given):
            self._own.add((address, path))
        elif given.is_refilled:
            _refill(given.value, given.original)
        else:
            _put(address, path, given.original)

    def _reorder(self, address: Address, holders: set[Path], wanted: Parts) -> None:
        """Restores dicts' order: an old key goes where it was, new ones in the caller's order."""
        whole = wanted.keys() - _copies(wanted).keys()
        for path in holders:
            original, live = _as_imported(address, path), outlines.value_at(address, path)
            is_split = type(original) is Outline and original.form is Form.PARTS
            is_given = any(path[: len(each)] == each for each in whole)
            if outlines.is_a(live, dict) and is_split and not is_given:
                added = (each[-1] for each in wanted if each and each[:-1] == path)
                _sort(live, [*original.content, *added])

    def start(self) -> None:
        """Counts the present values as imported, after a fork or an import of the script."""
        self.seen, self._given, self._own = {}, {}, set()
        self._wanted = self._shown = {}
        self._inherited = history.changed_places()
        history.start_afresh()

    def has_its_own(self, address: Address, path: Path) -> bool:
        """Whether the worker has its own value for a part, and needs none from the caller."""
        stand_in = Part(Action.PUT, None, 0, is_early=False)
        return address in self._inherited or not self._may_give(address, path, stand_in)


def _is_same(one: Part, other: Part | None) -> bool:
    if other is None or one.action is not other.action:
        return False
    return one.value is other.value and one[2:] == other[2:]


def _replaces(parts: Parts) -> bool:
    return () in parts and parts[()].action is not Action.REFILL


def _copies(parts: Parts) -> dict[Path, int]:
    return {path: part.identity for path, part in parts.items() if part.action is Action.COPY}


def _as_imported(address: Address, path: Path) -> Any:
    """A part's outline in the baseline.

    Modules that import each other may give an object another home here than in the caller, so each
    step goes to the home.
    """
    baseline = history.baseline(address[0])
    outline = history.homes.at_home(
        baseline.outlines.get(address[1], Missing) if baseline else Missing
    )
    for step in path:
        outline = history.homes.at_home(outlines.outline_at(outline, (step,)))
    return outline


def _outline(address: Address, path: Path) -> Any:
    return _outline_of(outlines.value_at(address, path), address, path)


def _outline_of(value: Any, address: Address, path: Path) -> Any:
    return Outliner(address, history.homes, outlines.by_size).outline(value, path)


def _is_untouched(expected: Any, address: Address, path: Path, action: Action) -> bool:
    """Whether a part is as expected. An edit inside an object does not touch the object itself."""
    if type(expected) is Outline and expected.form is Form.PARTS and action is not Action.REFILL:
        return expected.id == id(outlines.value_at(address, path))
    return not comparing.differ(expected, _outline(address, path))


def _put(address: Address, path: Path, value: Any) -> None:
    if value is not outlines.value_at(address, path):
        holder = outlines.value_at(address, path[:-1]) if path else sys.modules[address[0]]
        outlines.put(holder, path[-1] if path else address[1], value)


def _carry_over(address: Address, path: Path, new: Any) -> None:
    """Copies the items that the worker has changed in an imported dict into its replacement."""
    own = comparing.changes(_as_imported(address, path), _outline(address, path))
    for step in {step for each in own for step in each.path[:1]}:
        if type(step) is tuple:
            outlines.put(new, step, outlines.value_at(address, (*path, step)))


def _copy(value: Any) -> Any:
    """A shallow copy.

    An instance is copied part by part, since its own hooks may leave some out.
    """
    if outlines.is_a(value, outlines.CONTAINERS) or not _has_parts(value):
        return copy.copy(value)
    made = object.__new__(type(value)) if type(value) is not SimpleNamespace else SimpleNamespace()
    _refill(made, value)
    return made


def _has_parts(value: Any) -> bool:
    return outlines.form_of(value) is Form.PARTS


def _refill(live: Any, new: Any) -> bool:
    """Gives `live` the contents of `new`, in place. False if that cannot be done."""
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
    """The function that importing a module defined, even if its name has since been reassigned."""
    found = import_module(module)
    baseline = history.baseline(module)
    return baseline.outline_at(names) if baseline else reduce(getattr, names, found)


here = Merger()
