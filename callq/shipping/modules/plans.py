"""Which changes in the user's modules go with one call. This is the caller's side.

A plan is made for the code that a call reaches, and is kept for as long as its watch holds. Code
that a set-up or a factory has left in the workers counts as reached by every later plan.

A call that does not reach a place says nothing of its value. But each call names the places that
differ for its queue, so a worker drops what it was given for another client, or for a later call.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, count, starmap
from operator import getitem
from typing import Any, Self

from callq.shipping.importable import Address, Missing
from callq.shipping.modules import comparing, marks, outlines
from callq.shipping.modules.baselines import Baseline
from callq.shipping.modules.comparing import Action, Change
from callq.shipping.modules.history import history
from callq.shipping.modules.reach import CodeBody, Place, PlannedChange, Reach
from callq.shipping.modules.watch import Watch
from callq.shipping.objects import refusals

_MOST_PLANS = 256

_log = logging.getLogger("callq")


@dataclass(eq=False, frozen=True)
class Root:
    """Where a call's reach starts."""

    value: Any = None
    address: Address | None = None  # a global that the call itself names
    words: tuple[str, ...] = ()  # methods that the call itself names
    is_held: bool = False  # the script holds the global's value, so a worker must have that one


class Planner:
    """Makes the plans of one queue. The `Sender` holds a lock around all but `is_known_empty`.

    `baselines` replace the history's, for workers that did not start by importing the modules
    afresh.

    Attributes:
        changed: The places for which some change has been sent, and that still differ.
        version: Changes whenever `changed` or `lasting` does.
    """

    def __init__(self, baselines: dict[str, Baseline]) -> None:
        self._baselines = baselines
        self._places: dict[Address, Place] = {}
        self._plans: dict[tuple[Root, ...], Plan] = {}
        # The code that set-ups and factories have left in the workers.
        self.lasting: tuple[Root, ...] = ()
        self.changed: tuple[Address, ...] = ()
        self.version, self.serials = 0, count()

    def baseline(self, module: str) -> Baseline | None:
        found, at_start = history.baseline(module), self._baselines.get(module)
        return at_start if found and at_start and at_start.values is found.values else found

    def place(self, module: str, name: str) -> Place | None:
        """The up-to-date record of a global, or None if its module has no baseline."""
        place = self._places.get((module, name))
        if place is not None and place.version == history.version:
            place.refresh()
        elif (baseline := self.baseline(module)) is None:
            return None
        elif place is not None and place.baseline is baseline:
            place.refresh()
        else:
            place = self._places[module, name] = Place(baseline, name)
        return place

    def plan(self, roots: Sequence[Root]) -> "Plan":
        """The plan for a call. A class that the other roots reach anyway makes no new plan."""
        classes = [each for each in roots if issubclass(type(each.value), type)]
        plan = self._plan(tuple(each for each in roots if each not in classes), None)
        for most in (1, None):  # in a large library, the first class may reach the rest
            if new := [each for each in classes if id(each.value) not in plan.reach.seen][:most]:
                plan = self._plan((*plan.roots, *new), plan.reach)
        return plan

    def _plan(self, roots: tuple[Root, ...], start: "_CallReach | None") -> "Plan":
        """A cached plan or a new one. `start` is the reach of the first few roots, to build on."""
        plan = self._plans.get(roots)
        if plan is None or not plan.holds():
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            if plan is not None and plan.reach.still_fits():
                reach = plan.reach
            else:
                reach = (start.copy() if start else _CallReach(self)).extended(roots)
            plan = self._plans[roots] = Plan(self, reach)
        return plan

    def is_known_empty(self, roots: tuple[Root, ...]) -> bool:
        """Whether it is certain, without planning, that nothing need go with this code."""
        plan = self._plans.get(roots)
        return plan is not None and plan.is_empty and plan.holds()

    def versions(self) -> object:
        """Everything that a reach depends on, besides its places."""
        return history.version, self.lasting, history.homes.shared.intersection(self.changed)

    def keep(self, roots: Iterable[Root]) -> None:
        if new := [each for each in roots if each not in self.lasting]:
            self.lasting, self.version = (*self.lasting, *new), self.version + 1

    def note(self, differing: Iterable[Address], restored: Iterable[Address]) -> None:
        changed = tuple(sorted({*self.changed, *differing}.difference(restored)))
        if changed != self.changed:
            self.changed, self.version = changed, self.version + 1

    def clear(self) -> None:
        self._places.clear()
        self._plans.clear()


class _CallReach(Reach):
    """All that one call reaches, and the part of that code whose stores mark places."""

    def __init__(self, planner: Planner) -> None:
        super().__init__(planner.place)
        self._planner, self._versions = planner, planner.versions()
        self.roots: tuple[Root, ...] = ()
        # The words that the call's own code has, and not lasting code.
        self.own_words: set[str] = set()
        self._edges: list[set[Any]] = []

    def extended(self, roots: tuple[Root, ...]) -> Self:
        self._forget_derived()
        before, self.roots = set(self.words), roots
        self._add_roots(self, roots)
        self.own_words |= self.words - before
        self._add_roots(self, self._planner.lasting if roots else ())
        self._add_aliases()
        self.sizes = list(map(len, self.modules.values()))
        self._edges += (place.edges() for place in list(self.places.values())[len(self._edges) :])
        return self

    def _add_aliases(self) -> None:
        """Adds the changed globals that share an object with what is reached.

        A worker may have been given a part of a reached object through another global. And an
        import that takes an assigned object must take the copy that later edits go to.
        """

        def first_id(address: Address) -> int:
            baseline = self._planner.baseline(address[0])
            return outlines.identity(baseline and baseline.outlines.get(address[1]))

        if sent := history.homes.shared.intersection(self._planner.changed) - self.places.keys():
            reached = set(map(first_id, history.homes.shared.intersection(self.places)))
            sent = {x for x in sent if first_id(x) in reached or x in self.at_import.places}
            self.add((), sorted(sent))
            self._forget_derived()

    def _forget_derived(self) -> None:
        """Drops the cached reaches, which were computed from fewer places."""
        for name in ("named", "at_import", "named_at_import"):
            vars(self).pop(name, None)

    @staticmethod
    def _add_roots(reach: Reach, roots: Iterable[Root]) -> None:
        for root in roots:
            reach.name([*root.words, *(root.address or ())[1:]])
            reach.add([root.value], filter(None, [root.address]))

    def still_fits(self) -> bool:
        """Reads the places again. False if they now lead to other code or places."""
        if self._versions != self._planner.versions():
            return False
        for place, edges in zip(self.places.values(), self._edges, strict=True):
            place.refresh()
            if place.edges() != edges:
                return False
        return self.sizes == list(map(len, self.modules.values()))

    @cached_property
    def named(self) -> Reach:
        """The code whose stores mark places: a method counts only if reached code names it."""
        methods, roots = {name: list(each) for name, each in self.methods.items()}, []
        for root in self.roots:
            if type(root.value) is CodeBody and (
                name := marks.method_name(root.value.code.co_qualname)
            ):
                methods.setdefault(name, []).append(root.value)
            else:
                roots.append(root)
        self._add_roots(reach := _named_only_reach(self._planner, methods), roots)
        return reach

    @cached_property
    def at_import(self) -> Reach:
        """What importing the reached modules reaches, for imports that may depend on others."""
        reach, done, first = Reach(self._planner.place), set[str](), history.first_dependent
        loaded = {*self.modules, *self.imported, *self.registrars}
        while first is not None and (due := (loaded | reach.imported | self.editors(reach)) - done):
            done |= due
            reach.imported.update(name.rpartition(".")[0] for name in due if "." in name)
            for each in filter(None, map(self._planner.baseline, sorted(due))):
                if not each.is_late and each.order >= first:
                    reach.add([CodeBody(each.code, each.values, is_import=True)])
        reach.imported |= done
        return reach

    def editors(self, at_import: Reach) -> set[str]:
        """The modules whose imports have changed what is reached."""
        places = *self.places.values(), *at_import.places.values()
        return {name for x in places for name in x.baseline.editors.get(x.name, ())}

    @cached_property
    def named_at_import(self) -> Reach:
        reach = _named_only_reach(self._planner, self.at_import.methods)
        reach.add(body for body in self.at_import.bodies.values() if body.is_import)
        return reach


def _named_only_reach(planner: Planner, methods: dict[str, list[Any]]) -> Reach:
    """A reach in which only named methods count. Any call may run `__call__`, so that is named."""
    reach = Reach(planner.place, {name: x for name, x in methods.items() if name != "__init__"})
    reach.name(["__call__"])
    return reach


class Plan:
    """The changes that go with one call.

    Attributes:
        changes: For each place that the call reaches and that differs, the parts to send.
        seen: For each module that the call may import, the changes that its import saw.
        imports: The modules to import first, each with whether the call requires it.
    """

    def __init__(self, planner: Planner, reach: _CallReach) -> None:
        self._planner, self.reach, self.roots = planner, reach, reach.roots
        self._history, self.serial = history.version, next(planner.serials)
        places = list(reach.places.values())
        self._watch_places(places)
        differing = [place for place in places if place.changes or place.early]
        found = {place.address: list(self._to_send(place)) for place in differing}
        restored = reach.places.keys() - found.keys()
        planner.note((address for address, parts in found.items() if parts), restored)
        self.changes = {key: parts for key, parts in found.items() if key in planner.changed}
        self.seen = dict(self._seen())
        self.imports = self._imports()
        self.is_empty = not (self.changes or self.seen or self.imports)
        self._version = planner.version

    def _watch_places(self, places: list[Place]) -> None:
        """Prepares `holds`. A name that is now unbound is watched through its module's size."""
        self._plain: list[tuple[dict[str, Any], str, Any]] = []
        self._data: list[tuple[dict[str, Any], str]] = []
        self._watch = Watch()
        for place in places:
            if place.watch is not None:
                self._data.append((place.baseline.values, place.name))
                self._watch.extend(place.watch)
            elif place.outline is not Missing:
                self._plain.append((place.baseline.values, place.name, place.outline))
        self._sizes = list(zip(self.reach.modules.values(), self.reach.sizes, strict=True))

    def parts(self) -> Iterator[PlannedChange]:
        return chain(*self.changes.values(), *self.seen.values())

    def holds(self) -> bool:
        if self._history != history.version or self._version != self._planner.version:
            return False
        try:
            for values, name, value in self._plain:
                if values[name] is not value:
                    return False
            for values, size in self._sizes:
                if len(values) != size:
                    return False
            return not self._data or self._watch.holds([*starmap(getitem, self._data)])
        except KeyError:
            return False

    def _to_send(self, place: Place) -> Iterator[PlannedChange]:
        is_held = any(root.is_held and root.address == place.address for root in self.roots)
        for each in place.current():
            is_kept = is_held and not each.change.path and each.change.action is not Action.REFILL
            is_mock = refusals.is_mock(outlines.value_at(place.address, each.change.path))
            if is_kept or is_mock or not _is_held_back(place, each.change, self.reach.named):
                yield each

    def _seen(self) -> Iterator[tuple[str, list[PlannedChange]]]:
        """Each module that the call may import, with the changes that its import saw.

        A module that saw none is listed only if a worker may have changes to hide from it.
        """
        reach = self.reach.at_import
        early = [
            PlannedChange(x.address, change, True)
            for x in reach.places.values()
            for change in x.early
        ]

        @cache
        def markers(address: Address, path: outlines.Path, action: Action) -> list[CodeBody]:
            change = Change(path, action, None)
            return list(marks.markers(reach.places[address], change, self.reach.named_at_import))

        def is_reached(planned: PlannedChange, importer: Baseline) -> bool:
            """Whether the change is reached, and marked only by other modules' top levels."""
            return planned.address in reach.places and all(
                each.is_import and _order_of(each) != importer.order
                for each in markers(planned.address, *planned.change[:2])
            )

        for name in sorted(reach.imported | self.reach.imported):
            if (baseline := self._planner.baseline(name)) is None:
                continue
            found = [
                PlannedChange(key, x) for key, changes in baseline.seen.items() for x in changes
            ]
            found += early if not baseline.is_late else []
            found = [_as_seen(x, name) for x in found if is_reached(x, baseline)]
            if found or (self._planner.changed and name in self.reach.imported):
                yield name, found

    def _imports(self) -> list[tuple[str, bool]]:
        """The imports to make, in the caller's order, so that each sees the edits it saw there."""
        editors = self.reach.editors(self.reach.at_import)
        needed = editors | self.reach.registrars
        found = filter(
            None, map(history.baseline, {*needed, *(self.reach.modules if editors else ())})
        )
        ordered = sorted((x.order, x.name) for x in found if x.is_repeatable)
        while ordered and ordered[-1][1] not in needed:
            ordered.pop()
        return [(name, name in needed) for _, name in ordered]

    def is_required(self, planned: PlannedChange) -> bool:
        """Whether a call must fail if this value cannot be pickled.

        It must if the worker's own value would make it a different program.
        """
        (module, name), (path, action, _), is_early, _ = planned
        if refusals.is_mock(outlines.value_at(planned.address, path)):
            return True
        holder = outlines.value_at(planned.address, path[:-1])
        if is_early or action is not Action.PUT or (path and not issubclass(type(holder), type)):
            return False
        word, baseline = path[-1] if path else name, self._planner.baseline(module)
        is_named = word in self.reach.own_words or word in self.reach.named.words
        return baseline is not None and is_named and word not in baseline.stores[bool(path)]


def _order_of(body: CodeBody) -> int | None:
    baseline = history.baseline(str(body.values.get("__name__")))
    return baseline.order if baseline else None


def _as_seen(planned: PlannedChange, importer: str) -> PlannedChange:
    """Tags a change with its importer if the value has changed again since that import saw it."""
    (path, action, outline), address = planned.change, planned.address
    outliner = outlines.Outliner(address, history.homes, outlines.by_size)
    now = outliner.outline(outlines.value_at(address, path), path)
    is_gone = outlines.identity(outline) != outlines.identity(now) or comparing.differ(outline, now)
    is_gone |= action is Action.COPY  # the same object may go whole by now
    return planned._replace(importer=importer) if is_gone else planned


def _is_held_back(place: Place, change: Change, named: Reach) -> bool:
    if is_marked := any(marks.markers(place, change, named)):
        _log.debug(
            "%s stays each worker's own, since the task stores to it",
            title(place.address, change.path),
        )
    return is_marked


def title(address: Address, path: outlines.Path) -> str:
    steps = (
        f".{x}" if type(x) is str else repr(list(x) if type(x) is tuple else [x]) for x in path
    )
    return ".".join(address) + "".join(steps)
