"""Walking the graph of what a call needs, and writing the table that goes in front of it.

Code that travels by value names globals, which hold more code. A table has the version and pickle
of every variable that the call reaches, and a worker loads those on which it is behind. So no
message depends on an earlier one having arrived. It also lists the names that the caller has
rebound, so that a worker drops its old values even of those that the call does not reach.
"""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from callq.errors import SerializationError
from callq.shipping.modules.outlines import identity
from callq.shipping.modules.plans import Plan, Planner
from callq.shipping.modules.reach import PlannedChange
from callq.shipping.objects.shared import SharedObject
from callq.shipping.resources import Resource
from callq.shipping.script.class_nodes import Attribute, Class, Methods
from callq.shipping.script.graph import Global, Mentioned, Origin, Recipe, Script
from callq.shipping.script.module_nodes import Code, Import, PartNode
from callq.shipping.script.picklers import Needs, Node, Wanted
from callq.shipping.script.updates import Contents, ModuleChanges
from callq.shipping.script.variables import Checks, Variable
from callq.wire.messages import LARGE

_SMALL = 1 << 18  # the most bytes of a pickle that is sent in case lasting code reads it
_MOST_REMEMBERED = 64


class Table(NamedTuple):
    message: bytes | int | None  # a large table is a shared object, and this is its id
    shared: Sequence[int]
    kept: Sequence[Any]


NO_TABLE = Table(None, (), ())


class Walk:
    """Refreshes each node that a call reaches, and lists it after the nodes that it needs."""

    def __init__(self, script: Script, roots: Needs, is_setup: bool) -> None:
        self._script, self._is_setup = script, is_setup
        self.reached: dict[Node, bool] = {}  # each node, and whether the call requires it
        # False once an optional node has failed.
        self.is_whole = True
        wanted: list[Wanted] = []
        self._visit(roots, set(), self.reached, wanted)
        self._try(wanted)
        self.origins = {
            n.origin for n in self.reached if isinstance(n, Global | Recipe | Mentioned)
        }
        if is_setup or any(type(node) is Recipe and node.may_stay for node in self.reached):
            for node in self.reached:
                if type(node) is Global and not node.is_lasting:
                    script.note_change()
                    node.is_lasting = True
                    if not node.origin.key[1]:
                        script.with_lasting_code[node.origin] = None
        self._try([wanted for origin in self.origins for wanted in self._sweep(origin)])
        self.plan: Plan | None = None
        self._unsent: dict[PartNode, str] = {}  # each part, with why it was not sent, or ""
        if script.planner is not None:
            self._follow_modules(script.planner)

    def _follow_modules(self, planner: Planner) -> None:
        """Add the changes in the user's modules. A changed value may hold more code in turn."""
        roots: list[Code] = []
        while roots != (roots := [node for node in self.reached if type(node) is Code]):
            self.plan = planner.plan(roots)
            self._script.drop_parts(self.plan.reach.places)
            for part in map(self._script.part, self.plan.parts()):
                self._unsent[part] = self._try([Wanted(part)]) or part.withheld or ""
        if self._is_setup:
            planner.keep(roots)

    def _visit(
        self, needs: Sequence[Any], seen: set[Node], found: dict[Node, bool], wanted: list[Wanted]
    ) -> None:
        for need in needs:
            if type(need) is Wanted:
                wanted.append(need)
            elif need not in seen and need not in self.reached:
                seen.add(need)
                if inner := need.refresh():
                    self._visit(inner, seen, found, wanted)
                found[need] = found is self.reached

    def _try(self, wanted: list[Wanted]) -> str:
        """Adds each optional node with all it needs, or not at all. Returns the first's error."""
        checks, failures = self._script.checks, {}
        for node, only_if_small in wanted:
            found: dict[Node, bool] = {}
            more: list[Wanted] = []
            checks.limit = _SMALL if only_if_small and not self._is_setup else None
            try:
                self._visit([node], set(), found, more)
            except SerializationError as error:
                self.is_whole, failures[node] = False, str(error)
                continue
            self.reached |= found
            wanted += [Wanted(each.node, each.only_if_small or only_if_small) for each in more]
        return failures.get(wanted[0].node, "") if wanted else ""

    def _sweep(self, origin: Origin) -> list[Wanted]:
        """Retires rebound globals. Returns those that lasting code reads, to be sent anew."""
        for node in list(origin.nodes.values()):
            if node.is_rebound() and node not in self.reached:
                node.retire()
        rebound = map(origin.node, origin.rebound)
        return [Wanted(node, True) for node in rebound if node.is_lasting]

    def contents(self) -> Contents:
        variables = [node for node in self.reached if isinstance(node, Variable)]
        recipes = [node for node in self.reached if type(node) is Recipe]
        assigned = {name for recipe in recipes for name in recipe.assigned_first}
        named = [node for node in variables if type(node) is Global and node.name not in assigned]
        read = [*named, *(node for node in variables if type(node) is Attribute)]
        definitions = {n.whole: flag for n, flag in self.reached.items() if type(n) is Methods}
        for node, flag in self.reached.items():
            if type(node) is Class:
                definitions[node] = flag or definitions.get(node, False)
        # Functions, modules and constants first: unpickling the rest may call on them.
        bound = [node for node in variables if node.sent and type(node) in (Global, Import)]
        bound.sort(key=_waits_for_others)
        return Contents(
            sorted({module.__name__ for recipe in recipes for module in recipe.submodules()}),
            self._module_changes(),
            sorted(origin.key for origin in self.origins if origin.is_mirrored),
            {node.slot: node.sent.entry for node in variables if node.sent},
            [(node.slot, self.reached[node]) for node in bound],
            {n.key: (list(n.attributes), flag) for n, flag in definitions.items()},
            {origin.key: origin.rebound for origin in self.origins if origin.rebound},
            [(*n.slot, n.withheld) for n in read if n.withheld and self.reached[n]],
            {node.key: node.place for node in definitions if node.place},
        )

    def _module_changes(self) -> tuple[Any, ...] | None:
        if (plan := self.plan) is None or plan.is_empty:
            return None

        def listed(parts: list[PlannedChange]) -> list[Any]:
            sent = (each for each in parts if not self._unsent[self._script.part(each)])
            return [
                (x.slot, int(x.change.action), identity(x.change.outline), x.is_early) for x in sent
            ]

        refused = [
            (each.address, each.change.path, _refusal(part.title, reason))
            for parts in plan.changes.values()
            for each in parts
            if (reason := self._unsent[part := self._script.part(each)])
            if plan.is_required(each)
        ]
        changes = {address: listed(parts) for address, parts in plan.changes.items()}
        seen = {module: listed(parts) for module, parts in plan.seen.items()}
        return tuple(ModuleChanges(changes, seen, plan.imports, refused))

    def summary(self) -> tuple[Any, ...]:
        """A key that is equal for two walks only if their contents are equal."""
        versions = [node.version for node in self.reached]
        withheld = [node.withheld for node in self.reached if isinstance(node, Variable)]
        rebound = [(each.key, *item) for each in self.origins for item in each.rebound.items()]
        return (
            *versions,
            *self.reached.values(),
            *withheld,
            *rebound,
            self.plan and self.plan.serial,
        )


def _refusal(title: str, reason: str) -> str:
    return (
        f"the caller has assigned something to {title} that cannot be sent, so assign it in each "
        f"worker with a set-up: {reason}"
    )


def _waits_for_others(node: Variable) -> bool:
    watch = node.sent and node.sent.watch
    return not watch or any(isinstance(need, Class | Variable) for need in watch.needs)


class Shortcut:
    """A table that can be used again without a walk, while no node that it reached has changed."""

    def __init__(self, script: Script, walk: Walk, table: Table) -> None:
        self._script, self._generation, self.table = script, script.generation, table
        self._watched = [node for node in walk.reached if isinstance(node, Variable | Class)]
        self._watched += [node.whole for node in walk.reached if type(node) is Methods]
        nodes = [node for origin in walk.origins for node in list(origin.nodes.values())]
        self._others = [node for node in nodes if node.sent and node not in walk.reached]
        # A new name in any of these globals may add to the needs.
        self._sizes = [(origin.values, len(origin.values)) for origin in walk.origins]
        self._plan = walk.plan

    def holds(self) -> bool:
        for values, size in self._sizes:
            if len(values) != size:
                return False
        for node in self._watched:
            if not node.is_unchanged():
                return False
        if self._plan is not None and not self._plan.holds():
            return False
        if self._others and any(map(Global.is_rebound, self._others)):
            return False
        # Last, since the checks above may change it.
        return self._script.generation == self._generation


class Tables:
    """Makes the tables of one queue. The `Sender` holds a lock around each call of `table`."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._messages: dict[tuple[Any, ...], bytes | SharedObject] = {}
        self._shortcuts: dict[tuple[Any, ...], Shortcut] = {}

    def table(self, needs: Needs, is_setup: bool) -> Table:
        if Resource not in map(type, needs):
            return self._table(needs, is_setup)
        # A shortcut must not hold a resource, which could then never be freed.
        resources = [need for need in needs if type(need) is Resource]
        needs = [need for need in needs if type(need) is not Resource]
        needs += [need for each in resources for need in each.refresh()]
        message, shared, kept = self._table(needs, is_setup) if needs else NO_TABLE
        return Table(message, shared, [*kept, *resources])

    def _table(self, needs: Needs, is_setup: bool) -> Table:
        roots = tuple(needs) if len(needs) < 8 else tuple(dict.fromkeys(needs))
        if (shortcut := self._shortcuts.get(roots)) and not is_setup and shortcut.holds():
            return shortcut.table
        script, outer = self._script, self._script.checks  # pickling may itself submit
        try:
            script.checks = Checks()
            walk = Walk(script, list(roots), is_setup)
            table = self._write(walk)
            if walk.is_whole and not table.shared and not is_setup:
                self._remember(roots, walk, table)
            return table
        finally:
            script.checks = outer

    def _write(self, walk: Walk) -> Table:
        if all(type(node) is Code for node in walk.reached) and walk.plan and walk.plan.is_empty:
            return NO_TABLE
        if (message := self._messages.get(summary := walk.summary())) is None:
            if len(self._messages) >= _MOST_REMEMBERED:
                self._messages.clear()
            blob = marshal.dumps(tuple(walk.contents()), 2)
            message = blob if len(blob) < LARGE else self._script.share_frame(blob)[0]
            self._messages[summary] = message
        kept = [node.kept for node in walk.reached if node.kept is not None]
        for node in walk.reached:
            kept += node.sent.frames if isinstance(node, Variable) and node.sent else ()
        kept += [message] if isinstance(message, SharedObject) else ()
        shared = list({each.id: None for each in kept if isinstance(each, SharedObject)})
        return Table(message if isinstance(message, bytes) else message.id, shared, kept)

    def _remember(self, roots: tuple[Any, ...], walk: Walk, table: Table) -> None:
        if len(self._shortcuts) >= _MOST_REMEMBERED:
            self._shortcuts.clear()
        is_code = all(isinstance(kept, type) for kept in table.kept)
        if is_code and (shortcut := Shortcut(self._script, walk, table)).holds():
            self._shortcuts[roots] = shortcut

    def clear(self) -> None:
        self._messages.clear()
        self._shortcuts.clear()
