"""Letting one caller write its task itself, while the thread that would do so sleeps.

That saves a thread switch in each round trip, and a task starts at once even if its caller goes on
to hold the GIL. The sleeper makes a claim before it sleeps, and ends it as it wakes.

It must be right wherever a Ctrl-C stops the caller, so it rests on two steps that are each one call
into C. `setdefault` settles whether a caller took the claim before the sleeper ended it. And the
writes are an iterator, so each happens once, whichever of the two threads gets to it.
"""

from collections.abc import Callable, Iterator
from time import sleep
from typing import ClassVar

from callq.wire.requests import Submit


class Claim:
    __slots__ = ("_has_left", "_results", "_taken", "_wake")
    steps: ClassVar[int]  # how many writes a task takes

    def __init__(self, wake: Callable[[], None]) -> None:
        self._taken: dict[None, tuple[Submit, Iterator[object]] | None] = {}
        self._results: list[object] = []  # of the writes that have succeeded
        self._wake, self._has_left = wake, False

    def writes_for(self, request: Submit) -> Iterator[object] | None:
        """Steps that run no Python code, or None if this task must go the usual way."""
        raise NotImplementedError

    def take(self, request: Submit) -> bool:
        """In a caller's thread. Returns whether the task is taken care of."""
        if self._taken or (writes := self.writes_for(request)) is None:
            return False
        claim = request, writes
        if self._taken.setdefault(None, claim) is not claim:
            return False
        try:
            self._results.extend(writes)
        except OSError:
            self._wake()
        finally:
            self._has_left = True
        return True

    def end(self) -> Submit | None:
        """In the sleeper's thread. Returns the task that took it, if one did."""
        claim = self._taken.setdefault(None, None)
        return None if claim is None else claim[0]

    def finish(self) -> bool:
        """After `end` has returned a task: whether it was sent. If not, it never will be."""
        results, claim = self._results, self._taken[None]
        if len(results) < self.steps and claim is not None:
            due = self.steps
            try:
                results.extend(claim[1])
            except OSError:
                due -= 1  # an earlier write must land first, or the task would seem to have started
            while len(results) < due and not self._has_left:  # the caller is inside a write
                sleep(0)
        return len(results) == self.steps
