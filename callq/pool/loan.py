"""Lending an idle worker, so that a caller can write its task to it without waking the pool.

The scheduler still decides: it names the worker that would get the next task, and gets a `Lent`
event for the task before any other event.
"""

from collections.abc import Callable, Iterator

from callq.backend import Lender
from callq.pool.claim import Claim
from callq.wire.messages import CALL, encode
from callq.wire.requests import Submit


class Loan(Claim):
    __slots__ = ("_lender", "identity", "number")
    steps = 2

    def __init__(
        self, identity: int, number: int, lender: Lender, wake: Callable[[], None]
    ) -> None:
        Claim.__init__(self, wake)
        self.identity, self.number, self._lender = identity, number, lender

    def writes_for(self, request: Submit) -> Iterator[object] | None:
        terms = request.terms
        if request.kind != CALL or request.shared or terms.pin is not None:
            return None
        # Only the scheduler can keep a deadline, or find the worker for a key or an affinity.
        if request.expires is not None or terms.key or terms.affinity:
            return None
        head = CALL, request.client, 1, request.seed, None, terms.timeout, request.trace
        return self._lender((self.number, encode((*head, request.call)), request.frames))
