"""Letting one caller write its task to the socket, while the connection's thread sleeps.

That saves a thread switch in each round trip. As with a pool's `Loan`, it must be right wherever a
Ctrl-C stops the caller, so it rests on steps that are each one call into C: `setdefault` settles
who has the socket, and whichever thread takes the message from its iterator is the one to send it.
"""

import socket
from collections.abc import Callable, Iterator
from time import sleep

from callq.backend import Frame
from callq.named.line import AT_ONCE
from callq.named.messages import encode
from callq.wire.requests import Submit

_WHOLE = 2048  # a Unix socket takes all of a write this small, or none of it


class Shortcut:
    __slots__ = ("_claim", "_socket", "_wake")

    def __init__(self, end: socket.socket, wake: Callable[[], None]) -> None:
        self._socket, self._wake = end, wake
        self._claim: dict[None, tuple[Submit, Iterator[Frame], list[int]] | None] = {}

    def take(self, request: Submit) -> bool:
        """In a caller's thread. Returns whether the task is taken care of."""
        if self._claim or request.frames or request.items is not None:
            return False
        if len(pieces := encode((request,))) > 1 or len(pieces[0]) > _WHOLE:
            return False
        unsent, counts = iter(pieces), list[int]()
        claim = request, unsent, counts
        if self._claim.setdefault(None, claim) is not claim:
            return False
        try:
            counts.extend(map(self._socket.send, unsent, (AT_ONCE,)))
        except OSError:  # it is full, or the pool has died
            pass
        finally:
            counts.append(0)
        if not counts[0]:
            self._wake()
        return True

    def end(self) -> Submit | None:
        """In the connection's thread. Returns the task that took it, if one did."""
        claim = self._claim.setdefault(None, None)
        return None if claim is None else claim[0]

    def has_sent(self) -> bool:
        """After `end` has returned a task. If not, it never will."""
        claim = self._claim[None]
        assert claim is not None
        _, unsent, counts = claim
        if next(unsent, None) is not None:
            return False
        while not counts:  # the caller is inside the write
            sleep(0)
        return counts[0] > 0
