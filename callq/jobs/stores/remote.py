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
_FIRST_CONNECT_SECONDS = 10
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
        self._has_stopped_waiting = False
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
            reply = self._request_with_retries(connection, operation, receipt, asked_at)
        except BaseException:
            connection.close()  # The connection may be in the middle of a reply.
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
        """Nothing to do: the listeners receive every notice."""

    def keep_alive(self, queue: str, token: str, lease: float) -> None:
        with self._starting:
            # Another thread closed the store. A heartbeat started now would never be stopped.
            if self._closed:
                return
            if self._renewer is None:
                self._renewer = LeaseRenewer.shared(dataclasses.replace(self._address, patience=0))
            renewer = self._renewer
        renewer.keep_alive(queue, token, lease)

    def drop(self, token: str) -> None:
        if renewer := self._renewer:
            renewer.drop(token)

    def stop_waiting(self) -> None:
        self._has_stopped_waiting = True

    def close(self) -> None:
        self._closed = True
        self._renewer = None  # The renewer stops when its last user drops it.
        self._listeners.close()
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _request_with_retries(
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
                elif (waited := time.monotonic() - waiting_since) < self._retry_seconds():
                    time.sleep(min(0.01 + waited / 5, 0.25))
                else:
                    raise StoreUnavailable(f"cannot reach {self._address}: {error}") from error
            else:
                self._reached = True
                return reply

    def _retry_seconds(self) -> float:
        if self._has_stopped_waiting:
            return 0
        if self._reached:
            return self._address.patience
        return min(self._address.patience, _FIRST_CONNECT_SECONDS)
