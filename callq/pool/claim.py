"""Lets one caller write its task itself, while the thread that would write it sleeps.

That saves a thread switch in each round trip, and a task starts at once even if its caller goes on
to hold the GIL. The sending thread makes a claim before it sleeps, and ends the claim as it wakes.

A Ctrl-C may stop the caller anywhere, so a claim rests on two steps that are each one call into C.
`setdefault` settles whether a caller took the claim before the sending thread ended it. And the
writes are an iterator, so each happens once, whichever of the two threads gets to it.
"""

from collections.abc import Callable, Iterator
from time import sleep
from typing import ClassVar

from callq.wire.requests import Submit


class Claim:
    __slots__ = ("_caller_is_done", "_results", "_taken", "_wake")
    steps: ClassVar[int]  # how many writes a task takes

    def __init__(self, wake: Callable[[], None]) -> None:
        self._taken: dict[None, tuple[Submit, Iterator[object]] | None] = {}
        self._results: list[object] = []  # one for each write that has succeeded
        self._wake, self._caller_is_done = wake, False

    def writes_for(self, request: Submit) -> Iterator[object] | None:
        """The task's writes, which run no Python code, or None if it must go the usual way."""
        raise NotImplementedError

    def take(self, request: Submit) -> bool:
        """In a caller's thread. Returns False if the caller must still post the task."""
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
            self._caller_is_done = True
        return True

    def end(self) -> Submit | None:
        """In the sending thread. Returns the task that took the claim, or None."""
        claim = self._taken.setdefault(None, None)
        return None if claim is None else claim[0]

    def finish(self) -> bool:
        """Complete the writes of the task that `end` returned. False if it can never be sent."""
        results, claim = self._results, self._taken[None]
        if len(results) < self.steps and claim is not None:
            due = self.steps
            try:
                results.extend(claim[1])
            except OSError:
                due -= 1  # an earlier write must land first, or the task would seem started
            while len(results) < due and not self._caller_is_done:  # the caller is inside a write
                sleep(0)
        return len(results) == self.steps
