"""Brings the entries of an earlier journal up to date. Its objects need no change.

Nor does a new field that has a default. An old entry is known by its length, and not by the
`format` file, so a migration that was cut short can be resumed.
"""

from typing import Any

from callq.pipeline.store.entries import NO_BRANCHES, Attempt, Result, timing_of
from callq.pipeline.store.journal import Key

_FIELDS_IN_FORMAT_1 = 5


def migrate(entries: dict[Key, Any]) -> bool:
    """Migrate `entries` in place, and return whether anything changed."""
    results = _shorter("result", _FIELDS_IN_FORMAT_1 + 1, entries)
    attempts = _shorter("attempt", len(Attempt._fields), entries)
    for key in results:
        entries[key] = [*entries[key], "", None, None]
    for key in attempts:
        entries[key] = list(_completed(key[1], entries[key], entries))
    return bool(results or attempts)


def _shorter(kind: str, fields: int, entries: dict[Key, Any]) -> list[Key]:
    return [
        key for key, entry in entries.items() if key[0] == kind and 0 < len(entry or ()) < fields
    ]


def _completed(target: str, entry: list[Any], entries: dict[Key, Any]) -> Attempt:
    """The attempt with its value and timing, as far as the branches' results show them."""
    attempt = Attempt._make([*entry, None, None][: len(Attempt._fields)])
    found = [entries.get(("result", target, branch)) for branch in attempt.branches]
    results, value = [Result(*each) for each in found if each], attempt.value
    # A build that failed later did not take the results away, though format 1 hid them.
    if len(entry) == _FIELDS_IN_FORMAT_1 and all(found) and (found or attempt.finished):
        objects = [each.object for each in results]
        value = objects[0] if attempt.branches == [NO_BRANCHES] else objects
    used = {value} if isinstance(value, str) else set(value or ())
    return attempt._replace(value=value, timing=timing_of(x for x in results if x.object in used))
