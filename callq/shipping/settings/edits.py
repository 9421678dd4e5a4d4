"""Hiding, for the length of an import, edits that the caller made only after that import.

A worker may first need a module long after it has merged the caller's edits into an object that
the module computes from. So each merge notes the first value of every part that it replaces.
"""

from collections import deque
from collections.abc import Container
from typing import Any

from callq.shipping.objects.imported import Address
from callq.shipping.objects.paths import Missing

WHOLE = object()  # in place of a key, for all that a container holds

_MOST_PARTS = 1000


class Edits:
    """Those of one object."""

    def __init__(self) -> None:
        self._others: dict[tuple[int, Any], tuple[Any, Any]] = {}  # each with its container
        self._are_hidden = False

    def note(self, container: Any, key: Any, value: Any) -> None:
        if len(self._others) < _MOST_PARTS:
            self._others.setdefault((id(container), key), (container, value))

    def hide(self, are_hidden: bool) -> None:
        if are_hidden is not self._are_hidden:
            self._are_hidden = are_hidden
            for place, (container, value) in self._others.items():
                self._others[place] = container, _exchange(container, place[1], value)


def _exchange(container: Any, key: Any, value: Any) -> Any:
    if key is WHOLE:
        held = container.copy()
        refill_container(container, value)
        return held
    held = container.get(key, Missing)
    if value is Missing:
        container.pop(key, None)
    else:
        container[key] = value
    return held


def refill_container(container: Any, items: Any) -> bool:
    """Exchange what a built-in container holds. False if it is something else."""
    if not isinstance(container, dict | set | list | deque | bytearray):
        return False
    container.clear()
    fill = container.update if isinstance(container, dict | set) else container.extend
    fill(items)
    return True


made: dict[Address, Edits] = {}


def show(visible: Container[Address] | None) -> None:
    """Hide all others. None shows all."""
    for address, edits in list(made.items()):
        edits.hide(visible is not None and address not in visible)
