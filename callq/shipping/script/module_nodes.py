"""The nodes for what a worker imports itself: a module's code, its objects, and changes to them."""

from types import FunctionType
from typing import TYPE_CHECKING, Any

from callq.errors import SerializationError
from callq.shipping.importable import Address, Missing, goes_by_name
from callq.shipping.modules import comparing, merging, outlines
from callq.shipping.modules.comparing import Action
from callq.shipping.modules.history import history
from callq.shipping.modules.plans import Root, title
from callq.shipping.modules.reach import PlannedChange
from callq.shipping.objects import imported
from callq.shipping.objects.frozen import is_frozen
from callq.shipping.objects.stdlib import LOCKS, CachedFunction
from callq.shipping.script.aliases import Loan
from callq.shipping.script.picklers import GlobalPickler, Needs
from callq.shipping.script.variables import Attempt, QuickCheck, Variable

if TYPE_CHECKING:
    from callq.shipping.script.graph import Script


class Code(Root):
    """Code that may read the user's modules. One plan covers all such nodes of a call."""

    kept = None
    version = "code"

    def refresh(self) -> Needs:
        return []


class Import(Variable):
    """An object that a script took from a module. A worker takes the one in its own module."""

    with_locks = False  # an object with a lock is a resource, and each worker has its own
    _assigned: "PartNode | None" = None  # set if the caller has assigned the object to the module

    def __init__(self, script: "Script", address: Address) -> None:
        super().__init__(script, address, address[0], f"the global {'.'.join(address)!r}")
        self._code = [Code(address=address, is_held=True)] if script.planner else []
        self._source: Any = None

    def value(self) -> Any:
        return imported.value_at(self.slot)

    @property
    def is_lacking(self) -> bool:
        """Whether the caller has assigned the module an object that cannot be sent."""
        return self._assigned is not None and self._assigned.withheld is not None

    def is_rebound(self) -> bool:
        return False  # this node stands for whatever the module holds

    def _check(self) -> Attempt | QuickCheck:
        planner = self._script.planner
        place = planner and planner.place(*self.slot)
        whole = [x for x in place.current() if not x.change.path] if place else []
        self._assigned = self._script.part(whole[0]) if whole else None
        if self._assigned is not None and self._assigned not in self._script.checks.active:
            self._assigned.refresh()
        if self._source != (source := self._assigned and self._assigned.version):
            self._source, self.sent = source, None
        return super()._check()

    def _positions(self, check: Attempt | QuickCheck, objects: list[Any]) -> list[int | None]:
        return [-1 if each is self.value() else None for each in objects]

    def _borrow(self, objects: list[Any], is_root: bool) -> list[Loan]:
        return []

    def _dump(self, value: Any, loans: list[Loan]) -> Attempt:
        """Sends no object, except plain data for a remote worker, which may lack the module."""
        attempt = None
        if not self._script.is_local and type(value) in (dict, list, set, bytearray):
            attempt = super()._dump((self._source, value), loans)
        if attempt is None or attempt.error or attempt.pickler.needs:
            attempt = super()._dump((self._source, Missing), loans)
        attempt.pickler.needs += self._code
        return attempt

    def _watch(self, value: Any, attempt: Attempt, counter: Any) -> QuickCheck | None:
        return QuickCheck([], None, [], attempt.needs) if self._script.is_local else None

    def _lasting_members(self, value: Any, attempt: Attempt) -> dict[int, int]:
        return {}


class PartNode(Variable):
    """The new value of one part of a module's global. The plan says when that value has changed."""

    def __init__(self, script: "Script", planned: PlannedChange) -> None:
        address, path = planned.address, planned.change.path
        super().__init__(script, planned.slot, address[0], title(address, path))
        self.planned, self._rebuilt = planned, Missing
        self._checked = 0  # the serial of the last `submit` that took this part's pickle
        self._is_behind = False
        # Parts of other globals that this value holds, with their outlines. The value's own outline
        # leaves those out.
        self._copied: dict[int, tuple[Any, Any]] = {}

    def follow(self, planned: PlannedChange) -> None:
        old, new = self.planned.change, planned.change
        differs = new is not old and (
            old.action != new.action or not _is_same(old.outline, new.outline)
        )
        differs |= any(comparing.differ(was, _in_full(x)) for x, was in self._copied.values())
        # If another thread edits the value during a `submit`, that call keeps the pickle it took.
        self._is_behind = differs and self._checked == self._script.checks.serial
        if differs and not self._is_behind:
            self._script.note_change()
            self.sent, self.withheld, self._rebuilt, self._copied = None, None, Missing, {}
        self.planned = self.planned if self._is_behind else planned

    def value(self) -> Any:
        address, (path, action, outline), _, importer = self.planned
        if action is Action.COPY:
            return None
        if importer and self._rebuilt is Missing:
            self._rebuilt = outlines.rebuild(outline)
        return self._rebuilt if importer else outlines.value_at(address, path)

    def refresh(self) -> Needs:
        """A value that cannot be pickled is not tried again until it changes."""
        self._checked = self._script.checks.serial
        try:
            return [] if self.withheld else super().refresh()
        except (SerializationError, LookupError) as error:
            self.sent, self.withheld = None, str(error)
            return []

    def is_unchanged(self) -> bool:
        return bool(self.sent or self.withheld) and not self._is_behind

    def _borrow(self, objects: list[Any], is_root: bool) -> list[Loan]:
        """An object that an import made is not copied: the worker uses its own."""
        wanted: dict[Any, list[Any]] = {}
        for each in objects:
            home = outlines.home_of(each, history.homes)
            if home and not home[1] and home[0] != self.planned.address and has_state(each):
                wanted.setdefault(self._script.import_node(home[0]), []).append(each)
            elif lender := self._script.holders.find(id(each)):
                wanted.setdefault(lender, []).append(each)
            elif home and home[1]:
                self._copied[id(each)] = each, _in_full(each)
        loans = (Loan.of(*item) for item in wanted.items())
        return [
            x for x in loans if x.objects and not (type(x.lender) is Import and x.lender.is_lacking)
        ]

    def _pickler(self, known: list[Any]) -> GlobalPickler:
        return _PartPickler(self._script, known, None, self.with_locks)

    def _watch(self, value: Any, attempt: Attempt, counter: Any) -> QuickCheck | None:
        return QuickCheck([], None, [], attempt.needs)

    def _lasting_members(self, value: Any, attempt: Attempt) -> dict[int, int]:
        return {}


class _PartPickler(GlobalPickler):
    """Refers to a module's original functions even if the caller has reassigned their names."""

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        is_function = kind is FunctionType or kind is CachedFunction
        if not (is_function or issubclass(kind, type)) or not self._script.planner:
            return super().reduce(obj)
        module, path = str(obj.__module__), str(getattr(obj, "__qualname__", "")).split(".")
        if (baseline := self._script.planner.baseline(module)) is None:
            return super().reduce(obj)
        original = baseline.outline_at(path)
        if original is obj and is_function:
            self.needs += self._script.module_code(obj)
            return merging.original, (module, path)
        if outlines.identity(original) == id(obj) or not goes_by_name(obj):
            return super().reduce(obj)
        if not is_function:
            raise TypeError(f"the class {obj.__qualname__} is not the one that its module defines")
        return self._define(obj)


def _in_full(value: Any) -> Any:
    return outlines.Outliner(("", ""), {}, outlines.by_size).outline(value)


def _is_same(old: Any, new: Any) -> bool:
    """Whether a pickle still serves.

    An object that gains or loses a home is pickled differently.
    """
    if type(old) is type(new) is outlines.Outline and old.form is not new.form:
        return False
    return outlines.identity(old) == outlines.identity(new) and not comparing.differ(old, new)


def has_state(value: Any) -> bool:
    """Whether a copy of the value could come to differ from the original."""
    return imported.has_identity(value) and (type(value) in LOCKS or not is_frozen(value))
