"""Executors that are tied to one worker, and have state of their own there."""

from callq.queue.client import CLOSED
from callq.queue.view import View
from callq.wire import requests
from callq.wire.requests import SessionKey, Terms


class Session(View):
    """An Executor whose tasks all run on one worker, where `current().session` holds their state.

    See `TaskQueue.session`.

    Attributes:
        key: Its key, or None.
    """

    def __init__(self, queue: View, key: SessionKey | None = None) -> None:
        client, terms = queue._client, Terms(key=key)
        queue._refuse_if_closed()
        self.key = None if key is None else key.name
        if key is None:  # the pool opens a keyed session at its first task
            self._closing = requests.CloseSession(client.id, id := next(client.ids))
            client.mailbox.post_when_dropped(self, self._closing)
            if (index := client.ask(requests.OpenSession(client.id, id))) is None:
                raise RuntimeError(CLOSED)
            terms = Terms(pin=index, session=id)
        super().__init__(queue, terms)

    @property
    def worker(self) -> int:
        """The index of its worker. A session with a key has none of its own: ask a future."""
        if self._terms.pin is None:
            raise AttributeError("a session with a key may change its worker: see `future.worker`")
        return self._terms.pin

    def close(self) -> None:
        """Take no more tasks, and free the state once those submitted have ended."""
        self.shutdown(wait=False)
        if self.key is not None and not self._client.forked:
            self._client.post(requests.CloseKey(self._client.id, self.key))
            self._client.settle(patient=False)  # so that no other client still finds the state

    def _on_closed(self) -> None:
        if self.key is None:
            self._client.post(self._closing)
