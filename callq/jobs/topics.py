"""The receiving end of a topic."""

import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, Self

from callq.jobs import checks, payloads
from callq.jobs.errors import StoreError, SubscriptionLost
from callq.jobs.ids import new_token
from callq.jobs.link import Link
from callq.jobs.operations import MAX_BACKLOG, SUBSCRIPTION_LEASE
from callq.jobs.polling import poll


class Subscription:
    """An iterator of the messages published since it was made, in order and each once."""

    def __init__(self, link: Link, topic: str, timeout: float) -> None:
        self.topic = topic
        self._link = link
        self._token = new_token()
        self._deadline = time.monotonic() + timeout
        self._received = 0
        self._unread: deque[bytes] = deque()
        # Collection can happen in the middle of a call to the store, so it only ends the lease.
        self._drop = weakref.finalize(self, link.store.drop, self._token)
        self._drop.atexit = False
        link.store.keep(link.queue, self._token, SUBSCRIPTION_LEASE)
        link.call("subscribe", topic, self._token)
        link.subscriptions.add(self)

    def get(self, timeout: float | None = None) -> Any:
        """Return the next message, or None if none comes in time."""
        if poll(self._has_news, checks.timeout(timeout, "timeout")) and self._unread:
            return payloads.decode(self._unread.popleft())
        return None

    def close(self) -> None:
        if self._drop.alive and self._link.usable:
            self._drop()
            with suppress(StoreError):  # The lease ends it anyway.
                self._link.call("unsubscribe", self._token)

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
        return not (self._drop.alive and self._link.usable)

    def _has_news(self) -> bool:
        if not self._unread:
            self._fetch()
        return bool(self._unread) or self._closed

    def _fetch(self) -> None:
        if self._closed:
            return
        messages = self._link.call("receive", self._token, self._received)
        if messages is None and not self._closed:
            raise SubscriptionLost(
                f"the subscription to {self.topic!r} was out of reach for {SUBSCRIPTION_LEASE} s, "
                f"or fell {MAX_BACKLOG:,} messages behind"
            )
        self._unread.extend(messages or ())
        self._received += len(messages or ())
