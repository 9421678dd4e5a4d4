"""The interface that every store implements."""

from abc import ABC, abstractmethod

from callq.jobs.errors import StoreError
from callq.jobs.operations import Operation, Reply
from callq.jobs.rules import FORMAT
from callq.jobs.stores.notices import Watcher

# A connection's id and the number of a request on it. A connection has one request under way at a
# time, so a store that remembers its last reply can answer a repeat without acting again.
Receipt = tuple[str, int]


class JobStore(ABC):
    """Runs the operations in `callq.jobs.operations`. Safe to share between threads."""

    # Whether watchers miss the changes that other processes make, so that waiters must poll.
    is_polled = False

    @abstractmethod
    def run(
        self,
        operation: Operation[Reply],
        receipt: Receipt | None = None,
        asked_at: float | None = None,
    ) -> Reply:
        """Run one operation atomically, and return once it is durable.

        Leases are judged as of `asked_at`, a time on the monotonic clock that is now by default:
        whatever has delayed this operation since then may have delayed their renewals too.
        The wait for a store that is out of reach also counts from then.
        """

    @abstractmethod
    def watch(self, watcher: Watcher) -> None:
        """Tell `watcher` of every change from now on."""

    @abstractmethod
    def unwatch(self, watcher: Watcher) -> None:
        """Undo `watch`."""

    @abstractmethod
    def notice_other_processes(self) -> None:
        """If the store is polled, tell its watchers of what other processes have done."""

    @abstractmethod
    def keep_alive(self, queue: str, token: str, lease: float) -> None:
        """Keep `token`'s lease from lapsing while this process lives, even if the GIL is held."""

    @abstractmethod
    def drop(self, token: str) -> None:
        """Undo `keep_alive`."""

    @abstractmethod
    def stop_waiting(self) -> None:
        """From now on, fail at once when the store is out of reach."""

    @abstractmethod
    def close(self) -> None: ...


def unknown_format(place: object, found: object) -> StoreError:
    return StoreError(
        f"{place} has job format {found}, newer than this callq's format {FORMAT}. "
        "Upgrade callq; nothing was changed"
    )
