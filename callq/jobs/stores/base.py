"""What a store is."""

from abc import ABC, abstractmethod
from typing import Any

from callq.jobs.errors import StoreError
from callq.jobs.operations import FORMAT

# A channel's id and the number of a request on it. A channel has one request under way at a time,
# so a store that remembers each channel's last reply can answer a repeat without acting again.
Receipt = tuple[str, int]


class Store(ABC):
    """Runs the operations in `callq.jobs.operations`. Safe to share between threads."""

    @abstractmethod
    def call(self, operation: str, *arguments: Any, receipt: Receipt | None = None) -> Any:
        """Run one operation atomically, and return once it is durable."""

    @abstractmethod
    def keep(self, queue: str, token: str, lease: float) -> None:
        """Show life for `token` while this process lives, with no need of the GIL."""

    @abstractmethod
    def drop(self, token: str) -> None:
        """Undo `keep`."""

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
