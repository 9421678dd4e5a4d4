"""What a client has put in its pool, to be replayed to any pool that it joins later.

That happens in a fork, and after the pool's process was killed. The pool ignores what it already
has, so a resource that another client has swapped stays swapped. A `callq pool` has no state file,
so there each client also keeps the last swap of every resource, the ids of dropped set-ups, and the
keys of all sessions.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from callq.named import session_keys
from callq.named.messages import Dropped, Hello, Keys, KeysChanged, Step, Swapped
from callq.wire.messages import BUILD
from callq.wire.notices import Ended, Reply
from callq.wire.requests import Configure, Join, Release, SetUp, Share, Swap, Unshare


class History:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.initializer = Step(None, None, ())
        self.failure: Reply | None = None  # why there is no initializer
        self.swaps: dict[int, Swap] = {}  # swaps that have not ended
        self._swapped: dict[Hashable, Swapped] = {}  # by resource, the oldest first
        self._dropped: set[int] = set()
        self._keys: Keys | None = None
        self._settings: Any = None
        self._shares: dict[int, Share] = {}
        self._setups: dict[int, SetUp] = {}  # by id, with the builds of resources

    def hello(self, lineage: str | None) -> Hello:
        return Hello(0, self._settings, list(self._shares), lineage, self._keys)

    def replay(self, shares: Iterable[int]) -> list[Share | Dropped | Swapped | SetUp]:
        """The requests for a pool that lacks `shares`. Set-ups lose their original deadlines."""
        setups = (x._replace(task=replace(x.task, expires=None)) for x in self._setups.values())
        dropped = [Dropped(0, list(self._dropped))] if self._dropped else []
        return [*(self._shares[id] for id in shares), *dropped, *self._swapped.values(), *setups]

    def holds(self, resource: Hashable) -> bool:
        return any(setup.key == resource for setup in self._setups.values())

    def note(self, request: Any) -> None:
        """Noting a request twice does no harm."""
        match request:
            case Join(_, settings, setup, failure):
                shares = [self._shares[id] for id in (setup.task.shared if setup else ())]
                self.initializer, self.failure = Step(settings, setup, shares), failure
                self._settings = settings
            case Configure():
                self._settings = request.settings
            case Share():
                self._shares[request.id] = request
            case Unshare():
                self._shares.pop(request.id, None)
            case SetUp():
                self._setups[request.task.id] = request
            case Swap():
                self.swaps[request.task.id] = request
            case Release():
                self._setups.pop(request.id, None)
            case Swapped(step=Step(setup=SetUp(key=key))):
                if self._swapped.setdefault(key, request).serial < request.serial:
                    del self._swapped[key]
                    self._swapped[key] = request
            case Dropped():
                self._dropped.update(request.ids)
            case Keys():
                self._keys = request
            case KeysChanged() if self._keys is not None:
                session_keys.apply(self._keys.open, request.changes)
                self._keys = self._keys._replace(version=request.version)

    def note_end(self, ended: Ended) -> None:
        """A swap that worked is now the way to build its resource. It goes last, as in a pool."""
        if (swap := self.swaps.pop(ended.id, None)) is not None and ended.cause is None:
            for id in [id for id, setup in self._setups.items() if setup.key == swap.key]:
                self._setups[id] = self._setups.pop(id)._replace(task=swap.task)

    def forget(self, id: int) -> None:
        """A set-up has failed or been replaced. A resource stays for as long as its handle."""
        self.swaps.pop(id, None)
        if id in self._setups and self._setups[id].task.kind != BUILD:
            del self._setups[id]
