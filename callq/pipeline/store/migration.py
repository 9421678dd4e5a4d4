"""Brings the entries of a format 1 journal up to date. Its objects need no change.

Those of format 2 are read as they are: format 3 adds the archive, and a field that has a default.

An entry is known by its length, not by the `format` file, so one cut short can be taken up.
"""

from typing import Any

from callq.pipeline.store.journal import Key
from callq.pipeline.store.records import NO_BRANCHES, Attempt, Result

_FIELDS_IN_FORMAT_1 = 5


def migrate(entries: dict[Key, Any]) -> bool:
    """In place. Returns whether anything changed."""
    old = [key for key, entry in entries.items() if entry and len(entry) == _FIELDS_IN_FORMAT_1]
    results = [key for key in old if key[0] == "result"]
    attempts = [key for key in old if key[0] == "attempt"]
    for key in results:
        entries[key] = [*entries[key], "", None, None]
    for key in attempts:
        attempt = Attempt._make([*entries[key], None])
        entries[key] = list(attempt._replace(value=_value(key[1], attempt, entries)))
    return bool(results or attempts)


def _value(target: str, attempt: Attempt, entries: dict[Key, Any]) -> str | list[str] | None:
    """A build that failed later did not take the results away, though format 1 hid them."""
    results = [entries.get(("result", target, branch)) for branch in attempt.branches]
    if not all(results) or not (results or attempt.finished):
        return None
    objects = [Result._make(each).object for each in results if each]
    return objects[0] if attempt.branches == [NO_BRANCHES] else objects
