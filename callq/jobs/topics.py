"""The receiving end of a topic."""

import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, Self

from callq.jobs import checks, payloads
from callq.jobs.client import StoreClient
from callq.jobs.errors import StoreError, SubscriptionLost
from callq.jobs.ids import new_token
from callq.jobs.operations import Receive, Subscribe, Unsubscribe
from callq.jobs.rules import MAX_BACKLOG, SUBSCRIPTION_LEASE
from callq.jobs.stores.notices import Names
from callq.jobs.waiting import Waiter


class Subscription:
    """An iterator of the messages published since it was made, in order and each once."""

    def __init__(self, client: StoreClient, topic: str, timeout: float) -> None:
        self.topic = topic
        self._client = client
        self._token = new_token()
        self._deadline = time.monotonic() + timeout
        self._received = 0
        self._unread: deque[bytes] = deque()
        self._waiter = Waiter()
        # Garbage collection can run in the middle of a call to the store, so the finalizer only
        # stops renewing the lease.
        self._drop = weakref.finalize(self, client.store.drop, self._token)
        self._drop.atexit = False
        client.store.keep_alive(client.queue, self._token, SUBSCRIPTION_LEASE)
        client.store.run(Subscribe(client.queue, topic, self._token))
        client.subscriptions.add(self)

    def get(self, timeout: float | None = None) -> Any:
        """Return the next message, or None if none comes in time."""
        timeout = checks.timeout(timeout, "timeout")
        deadline = time.monotonic() + timeout
        with self._waiter:
            if timeout and not (self._unread or self._closed):
                self._waiter.watch(
                    self._client.store, self._client.queue, "messages", self._on_notice
                )
            while not self._poll() and (left := deadline - time.monotonic()) > 0:
                self._waiter.sleep(left)
        return payloads.decode(self._unread.popleft()) if self._unread else None

    def close(self) -> None:
        """Stop receiving. Messages that were already fetched can still be read."""
        if not self._closed:
            self._drop()
            self._waiter.wake()
            with suppress(StoreError):  # The lease ends it anyway.
                self._client.store.run(Unsubscribe(self._client.queue, self._token))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        message = self.get(max(self._deadline - time.monotonic(), 0))
        if time.monotonic() >= self._deadline:
            self._fetch()  # What came in time is still delivered, however slow the reader.
            self.close()
        if message is None and (message := self.get(0)) is None:
            raise StopIteration
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def _closed(self) -> bool:
        return not (self._drop.alive and self._client.usable)

    def _on_notice(self, topics: Names) -> None:
        if topics is None or self.topic in topics:
            self._waiter.wake()

    def _poll(self) -> bool:
        """Fetch messages if none is unread. Returns whether `get` can stop waiting."""
        if not self._unread:
            self._fetch()
        return bool(self._unread) or self._closed

    def _fetch(self) -> None:
        if self._closed:
            return
        messages = self._client.store.run(Receive(self._client.queue, self._token, self._received))
        if messages is None and not self._closed:
            raise SubscriptionLost(
                f"the subscription to {self.topic!r} was out of reach for {SUBSCRIPTION_LEASE} s, "
                f"or fell {MAX_BACKLOG:,} messages behind"
            )
        self._unread.extend(messages or ())
        self._received += len(messages or ())
