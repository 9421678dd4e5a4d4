"""A store across a network: a pool of connections, repeats after a failure, and heartbeats."""

import dataclasses
import functools
import threading
import time
from typing import Any

from callq.jobs.errors import StoreLocked, StoreUnavailable
from callq.jobs.operations import Operation, Reply
from callq.jobs.stores.address import StoreAddress
from callq.jobs.stores.base import JobStore, Receipt
from callq.jobs.stores.connection import LISTEN_SECONDS, StoreConnection
from callq.jobs.stores.listeners import Listeners
from callq.jobs.stores.notices import Watcher
from callq.jobs.stores.renewer import LeaseRenewer

# Long enough for a server that is restarting, and short enough for a mistyped address.
_FIRST_CONTACT = 10
_LEAST_TIMEOUT = 5


class RemoteStore(JobStore):
    def __init__(self, address: StoreAddress, connection_type: type[StoreConnection]) -> None:
        timeout = min(max(address.patience / 2, _LEAST_TIMEOUT), 30)
        connect = functools.partial(connection_type, address)
        self._address = address
        self._connect = functools.partial(connect, timeout)
        self._listeners = Listeners(functools.partial(connect, LISTEN_SECONDS + _LEAST_TIMEOUT))
        self._idle: list[StoreConnection] = []
        self._reached = False
        self._impatient = False
        self._closed = False
        self._renewer: LeaseRenewer | None = None
        self._starting = threading.Lock()

    def run(
        self,
        operation: Operation[Reply],
        receipt: Receipt | None = None,
        asked_at: float | None = None,
    ) -> Reply:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        receipt = (receipt or connection.next_receipt()) if operation.needs_receipt else None
        try:
            reply = self._insist(connection, operation, receipt, asked_at)
        except BaseException:
            connection.close()  # It may be in the middle of a reply.
            raise
        finally:
            self._idle.append(connection)
            if self._closed:
                self.close()
        return operation.read_reply(reply)

    def watch(self, watcher: Watcher) -> None:
        self._listeners.add(watcher)

    def unwatch(self, watcher: Watcher) -> None:
        self._listeners.discard(watcher)

    def notice_other_processes(self) -> None:
        """The listeners hear of everything."""

    def keep(self, queue: str, token: str, lease: float) -> None:
        with self._starting:
            if self._closed:  # by another thread; a heartbeat started now would never be stopped
                return
            if self._renewer is None:
                self._renewer = LeaseRenewer.shared(dataclasses.replace(self._address, patience=0))
            renewer = self._renewer
        renewer.keep(queue, token, lease)

    def drop(self, token: str) -> None:
        if renewer := self._renewer:
            renewer.drop(token)

    def stop_waiting(self) -> None:
        self._impatient = True

    def close(self) -> None:
        self._closed = True
        self._renewer = None  # It stops when its last user lets go.
        self._listeners.close()
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _insist(
        self,
        connection: StoreConnection,
        operation: Operation[Any],
        receipt: Receipt | None,
        asked_at: float | None,
    ) -> Any:
        start = asked_at or time.monotonic()
        waiting_since: float | None = None
        while True:
            try:
                reply = connection.request(operation, receipt, start)
            except StoreUnavailable as error:
                if isinstance(error, StoreLocked) and not operation.waits_for_lock:
                    raise
                connection.close()
                if waiting_since is None:  # Perhaps only this connection is dead: repeat at once.
                    waiting_since = asked_at or time.monotonic()
                elif (waited := time.monotonic() - waiting_since) < self._patience():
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
