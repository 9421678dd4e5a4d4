"""An Executor that is tied to one worker."""

from callq.queue.client import CLOSED
from callq.queue.view import View
from callq.wire import requests
from callq.wire.requests import Terms


class Session(View):
    """An Executor whose tasks all run on one worker, where `current().session` holds their state.

    The state is freed once the session is closed or dropped and its tasks have ended. If the worker
    is replaced, its tasks fail with `StateLost`.

    Attributes:
        worker: The index of its worker.
    """

    def __init__(self, queue: View) -> None:
        client = queue._client
        queue._refuse_if_closed()
        self._closing = requests.CloseSession(client.id, id := next(client.ids))
        client.mailbox.post_when_dropped(self, self._closing)
        if (index := client.ask(requests.OpenSession(client.id, id))) is None:
            raise RuntimeError(CLOSED)
        super().__init__(queue, Terms(pin=index, session=id))
        self.worker: int = index

    def close(self) -> None:
        """Take no more tasks, and free the state once those submitted have ended."""
        self.shutdown(wait=False)

    def _on_closed(self) -> None:
        self._client.post(self._closing)
