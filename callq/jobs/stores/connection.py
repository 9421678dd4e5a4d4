"""What a store across a network needs of a connection to it."""

import secrets
from abc import ABC, abstractmethod
from typing import Any

from callq.jobs.operations import Operation
from callq.jobs.stores.address import StoreAddress
from callq.jobs.stores.base import Receipt
from callq.jobs.stores.notices import Names, Subject

LISTEN_SECONDS = 25  # Less than the idle timeout of most proxies.
_PIECE_BYTES = 1 << 18


class StoreConnection(ABC):
    """Carries one request at a time, and reopens itself after `close`.

    Its methods raise StoreUnavailable for whatever a repeat may cure, such as `timeout` seconds
    of silence.
    """

    def __init__(self, address: StoreAddress, timeout: float) -> None:
        self.address = address
        self._id = secrets.token_hex(12)
        self._requests = 0

    def next_receipt(self) -> Receipt:
        self._requests += 1
        return self._id, self._requests

    @abstractmethod
    def request(self, operation: Operation[Any], receipt: Receipt | None, asked_at: float) -> Any:
        """Return the operation's reply as plain data."""

    @abstractmethod
    def listen(self, queue: str, subject: Subject, cursor: str) -> tuple[str, Names]:
        """Wait up to LISTEN_SECONDS for notices after `cursor`. Returns a cursor and their names.

        For a cursor that is empty or has fallen too far behind, the names are None, at once.
        """

    @abstractmethod
    def abort(self) -> None:
        """From another thread, make a `listen` that is under way fail."""

    @abstractmethod
    def close(self) -> None: ...


def in_pieces(data: bytes | memoryview) -> list[memoryview]:
    """Split data for sending. A socket's timeout covers a whole `sendall`, however large."""
    view = memoryview(data)
    return [view[start : start + _PIECE_BYTES] for start in range(0, len(view), _PIECE_BYTES)]
