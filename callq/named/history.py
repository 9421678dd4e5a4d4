"""What a client has put in its pool, so that it can say it all again to one that it joins later.

That happens in a fork, and after the pool's process was killed. The pool ignores what it already
has, so a resource that another client has swapped stays swapped.
"""

from collections.abc import Hashable
from typing import Any

from callq.named.messages import Step
from callq.wire.messages import BUILD
from callq.wire.requests import Configure, Join, Release, SetUp, Share, Swap, Unshare


class History:
    def __init__(self) -> None:
        self.settings: Any = None
        self.shares: dict[int, Share] = {}
        self.setups: dict[int, SetUp] = {}  # by id, with the builds of resources
        self.first_step = Step(None, None, ())
        self._swaps: dict[int, Swap] = {}  # that have not ended

    def note(self, request: Any) -> None:
        """Noting a request twice does no harm."""
        match request:
            case Join(_, settings, initializer):
                needed = initializer.task.shared if initializer else ()
                self.first_step = Step(settings, initializer, [self.shares[id] for id in needed])
                self.settings = settings
            case Configure():
                self.settings = request.settings
            case Share():
                self.shares[request.id] = request
            case Unshare():
                self.shares.pop(request.id, None)
            case SetUp():
                self.setups[request.task.id] = request
            case Swap():
                self._swaps[request.task.id] = request
            case Release():
                self.setups.pop(request.id, None)

    def holds(self, resource: Hashable) -> bool:
        return any(setup.key == resource for setup in self.setups.values())

    def note_end(self, id: int, has_failed: bool) -> None:
        """A swap that worked is now the way to build its resource."""
        if (swap := self._swaps.pop(id, None)) is not None and not has_failed:
            for first, setup in list(self.setups.items()):
                if setup.key == swap.key:
                    del self.setups[first]
                    self.setups[first] = setup._replace(task=swap.task, uses=swap.uses)

    def forget(self, id: int) -> None:
        """A set-up has failed or been replaced. A resource stays for as long as its handle."""
        self._swaps.pop(id, None)
        if id in self.setups and self.setups[id].task.kind != BUILD:
            del self.setups[id]
