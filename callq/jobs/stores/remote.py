"""What the stores across a network share: channels, repeats and heartbeats."""

import dataclasses
import secrets
import threading
import time
from abc import ABC, abstractmethod
from typing import Any

from callq.jobs.errors import StoreUnavailable
from callq.jobs.operations import NEEDS_RECEIPT
from callq.jobs.stores.address import Address
from callq.jobs.stores.base import Receipt, Store
from callq.jobs.stores.keeper import Keeper

# Long enough for a server that is restarting, and short enough for a mistyped address.
_FIRST_CONTACT = 10
_LEAST_TIMEOUT = 5
_PIECE_BYTES = 1 << 18


def in_pieces(data: bytes) -> list[memoryview]:
    """A socket's timeout covers a whole `sendall`, so on a slow link a large one never ends."""
    view = memoryview(data)
    return [view[start : start + _PIECE_BYTES] for start in range(0, len(view), _PIECE_BYTES)]


class Channel(ABC):
    """A connection that carries one request at a time, and reopens itself after `close`."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.timeout = min(max(address.patience / 2, _LEAST_TIMEOUT), 30)
        self._id = secrets.token_hex(12)
        self._requests = 0

    def next_receipt(self) -> Receipt:
        self._requests += 1
        return self._id, self._requests

    @abstractmethod
    def request(self, operation: str, arguments: tuple[Any, ...], receipt: Receipt | None) -> Any:
        """Raise StoreUnavailable for whatever a repeat may cure."""

    @abstractmethod
    def close(self) -> None: ...


class RemoteStore(Store):
    def __init__(self, address: Address, channel_type: type[Channel]) -> None:
        self._address = address
        self._channel_type = channel_type
        self._idle: list[Channel] = []
        self._reached = False
        self._impatient = False
        self._closed = False
        self._keeper: Keeper | None = None
        self._starting = threading.Lock()

    def call(self, operation: str, *arguments: Any, receipt: Receipt | None = None) -> Any:
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = self._channel_type(self._address)
        receipt = (receipt or channel.next_receipt()) if operation in NEEDS_RECEIPT else None
        try:
            return self._insist(channel, operation, arguments, receipt)
        except BaseException:
            channel.close()  # It may be in the middle of a reply.
            raise
        finally:
            self._idle.append(channel)
            if self._closed:
                self.close()

    def keep(self, queue: str, token: str, lease: float) -> None:
        with self._starting:
            if self._closed:  # by another thread; a heartbeat started now would never be stopped
                return
            keeper = self._keeper or Keeper.shared(dataclasses.replace(self._address, patience=0))
            self._keeper = keeper
        keeper.keep(queue, token, lease)

    def drop(self, token: str) -> None:
        if keeper := self._keeper:
            keeper.drop(token)

    def stop_waiting(self) -> None:
        self._impatient = True

    def close(self) -> None:
        self._closed = True
        self._keeper = None  # It stops when its last user lets go.
        idle, self._idle = self._idle, []
        for channel in idle:
            channel.close()

    def _insist(
        self, channel: Channel, operation: str, arguments: tuple[Any, ...], receipt: Receipt | None
    ) -> Any:
        first_failure: float | None = None
        while True:
            try:
                reply = channel.request(operation, arguments, receipt)
            except StoreUnavailable as error:
                channel.close()
                if first_failure is None:  # Perhaps only this connection is dead: repeat at once.
                    first_failure = time.monotonic()
                elif (waited := time.monotonic() - first_failure) < self._patience():
                    time.sleep(min(0.01 + waited / 5, 0.25))
                else:
                    raise StoreUnavailable(f"cannot reach {self._address}: {error}") from error
            else:
                self._reached = True
                return reply

    def _patience(self) -> float:
        if self._impatient:
            return 0
        return (
            self._address.patience if self._reached else min(self._address.patience, _FIRST_CONTACT)
        )
