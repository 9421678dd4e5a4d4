"""The changes between two outlines of one place, each as small as can be made in a worker."""

from collections.abc import Iterator
from enum import IntEnum
from types import ModuleType
from typing import Any, NamedTuple

from callq.shipping.importable import Missing
from callq.shipping.modules.outlines import Form, Outline, Path, is_method, is_plain
from callq.wire.messages import TEXTS


class Action(IntEnum):
    PUT = 0  # the place has another value, or none
    REFILL = 1  # the place's value is the same object, with other contents
    COPY = 2  # the place has another object of the same class, whose differing parts follow


class Change(NamedTuple):
    path: Path
    action: Action
    outline: Any  # of the new value


def differ(old: Any, new: Any) -> bool:
    return any(changes(old, new))


def changes(old: Any, new: Any, path: Path = (), exact: bool = False) -> Iterator[Change]:
    """The changes that turn `old` into `new`, outermost first.

    With `exact`, replacing a mutable object by an equal one is a change too.
    """
    if old is new:
        return
    if type(old) is not Outline or type(new) is not Outline:
        if not _are_equal(old, new) and not _stands_for(old, new) and not _stands_for(new, old):
            yield Change(path, Action.PUT, new)
        return
    is_same = old.id == new.id and old.kind is new.kind
    whole = Change(path, Action.REFILL if is_same else Action.PUT, new)
    if Form.IDENTITY in (old.form, new.form):
        if not is_same or (old.form is Form.IDENTITY and old.content and old.content() is None):
            yield Change(path, Action.PUT, new)
    elif old.kind is not new.kind or old.form is not new.form:
        yield whole
    elif old.form is Form.DIGEST:
        (size, digest), (new_size, new_digest) = old.content, new.content
        if size != new_size or not (digest == new_digest if digest and new_digest else is_same):
            yield whole
    elif inner := _changes_inside(old, new, path, exact):
        if not _can_go_in_parts(old, new, inner, len(path)):
            yield whole
        else:
            yield from inner if is_same else [Change(path, Action.COPY, new), *inner]
    elif _is_reordered(old, new) or (not is_same and issubclass(new.kind, type)):
        yield whole
    elif exact and not is_same and not issubclass(new.kind, tuple | frozenset):
        yield Change(path, Action.COPY, new) if is_plain(new.kind) else whole


def _stands_for(known: Any, cls: Any) -> bool:
    """Whether `known` is the outline of `cls`. Away from its home, a class is its own outline."""
    return type(known) is Outline and known.id == id(cls) and known.kind is type(cls)


def _changes_inside(old: Outline, new: Outline, path: Path, exact: bool) -> list[Change]:
    before, after = old.content, new.content
    return [
        change
        for step in before | after
        if (was := before.get(step, Missing)) is not (now := after.get(step, Missing))
        for change in changes(was, now, (*path, step), exact)
    ]


def _can_go_in_parts(old: Outline, new: Outline, inner: list[Change], depth: int) -> bool:
    if old.id != new.id and (old.form is Form.ITEMS or not is_plain(new.kind)):
        return False
    if issubclass(new.kind, type):
        return old.id == new.id
    if old.form is Form.PARTS:
        return not _is_reordered(old, new)
    # A position names the same item only while no item has come or gone, and never in a set.
    of_items = (x for x in inner if type(x.path[depth]) is int)
    if issubclass(new.kind, set | frozenset):
        return not any(of_items)
    return all(x.action is Action.REFILL or len(x.path) > depth + 1 for x in of_items)


def _is_reordered(old: Outline, new: Outline) -> bool:
    """Whether a dict's keys are in an order that adding and deleting some would not give."""
    kept = [step for step in old.content if type(step) is tuple and step in new.content]
    return kept != [step for step in new.content if type(step) is tuple][: len(kept)]


def _are_equal(old: Any, new: Any) -> bool:
    """Compares immutable values. `==` alone would equate 1 with 1.0, and not NaN with NaN."""
    kind = type(old)
    if kind is not type(new) or callable(old) or is_method(old) or kind is ModuleType:
        return False
    return bool(old == new) if kind in (int, *TEXTS) else repr(old) == repr(new)
