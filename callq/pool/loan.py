"""Lending an idle worker, so that a caller can write its task to it without waking the pool.

That saves a thread switch in each round trip, and a task starts at once even if its caller goes on
to hold the GIL. The scheduler still decides: it names the worker that would get the next task, and
hears of the task before it hears of anything else.

It must be right wherever a Ctrl-C stops the caller, so it rests on two steps that are each one call
into C. `setdefault` settles whether a caller took the loan before the pool ended it. And the writes
are an iterator, so each happens once, whichever of the two threads gets to it.
"""

from collections.abc import Callable, Iterator
from time import sleep

from callq.backend import Lender
from callq.wire.messages import CALL, encode
from callq.wire.requests import Submit

_LEFT = object()  # among the results of the writes: the caller has stopped making them


class Loan:
    __slots__ = ("_claim", "_lender", "_wake", "error", "identity", "number")

    def __init__(
        self, identity: int, number: int, lender: Lender, wake: Callable[[], None]
    ) -> None:
        self.identity, self.number, self._lender, self._wake = identity, number, lender, wake
        self.error: OSError | None = None  # of a write, after which the worker is of no more use
        self._claim: dict[None, tuple[Submit, Iterator[object], list[object]] | None] = {}

    def take(self, request: Submit) -> bool:
        """In a caller's thread. Returns whether the task has been sent."""
        terms = request.terms
        if self._claim or request.kind != CALL or request.shared:
            return False
        if terms.pin is not None or request.expires is not None:  # only the pool keeps a deadline
            return False
        timed = terms.timeout is not None
        head = encode(
            (CALL, request.client, 1, request.seed, None, timed, request.trace, request.call)
        )
        if (writes := self._lender((self.number, head, request.frames))) is None:
            return False
        results: list[object] = []
        claim = request, writes, results
        if self._claim.setdefault(None, claim) is not claim:
            return False
        try:
            results.extend(writes)
        except OSError as error:  # the loss of the worker will settle the task
            self.error = error
            self._wake()
        finally:
            results.append(_LEFT)
        return True

    def end(self) -> Submit | None:
        """In the pool's thread. Returns the task that was sent, once it has been."""
        if (claim := self._claim.setdefault(None, None)) is None:
            return None
        request, writes, results = claim
        if len(results) < 2:
            try:
                results.extend(writes)
                while len(results) < 2 and _LEFT not in results:  # the caller is inside a write
                    sleep(0)
            except OSError as error:
                self.error = error
        return request
