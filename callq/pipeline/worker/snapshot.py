"""A copy of the values that a target can reach, from which to undo what a task does to them."""

import copy
import sys
from collections import deque
from contextlib import suppress
from typing import Any

from callq.pipeline.code.fingerprint import Fingerprint
from callq.shipping.modules import outlines


class Snapshot:
    def __init__(self, reach: Fingerprint) -> None:
        self._reach = reach
        self._values = {}
        copies = {id(each): each for each in reach.uncopyable}
        for label, slot in reach.slots.items():
            if slot.holds_data:
                # If a value with no copy changes, the next task that uses it is refused.
                with suppress(Exception):
                    self._values[label] = copy.deepcopy(slot.get(), copies)
        self._pairs = [(each, copies[id(each)]) for each in reach.objects if id(each) in copies]

    def restore(self, labels: list[str], now: Fingerprint) -> None:
        """Restore objects in place where possible, because other names may share them."""
        originals, altered = {id(each): each for each in self._reach.uncopyable}, []
        for original, clean in self._pairs:
            if self._is_intact(original, now):
                originals[id(clean)] = original
            elif _can_refill(original, clean):
                originals[id(clean)] = original
                altered.append((original, clean))
        for original, clean in altered:
            _refill(original, copy.deepcopy(copy.copy(clean), originals))
        for label in self._values.keys() & labels:
            self._reach.slots[label].set(copy.deepcopy(self._values[label], originals))

    def _is_intact(self, value: Any, now: Fingerprint) -> bool:
        try:
            return now.digest(value) == self._reach.digest(value)
        except Exception:  # The task put something in it that cannot be examined.
            return False


def _can_refill(original: Any, clean: Any) -> bool:
    kind: Any = type(original)
    if original is clean:
        return False
    if (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
        return bool(original.flags.writeable and original.shape == clean.shape)
    is_plain = kind.__reduce__ is object.__reduce__ and not hasattr(kind, "__slots__")
    is_container = isinstance(original, dict | set | list | deque | bytearray)
    return is_container or (is_plain and hasattr(original, "__dict__"))


def _refill(original: Any, clean: Any) -> None:
    if not outlines.refill(original, clean) and not hasattr(original, "__dict__"):
        original[...] = clean
    if hasattr(original, "__dict__") and vars(original) is not vars(clean):
        _refill(vars(original), vars(clean))
