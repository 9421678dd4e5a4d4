"""What a worker keeps for each of its clients, and puts in place when it turns to one.

Each client has its own settings. Clients that run the same script share that script's globals and
classes, so what one's set-up loaded is there for all. Those of different scripts are kept apart.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from callq.shipping.script.namespaces import Common, Receiver
from callq.worker import logs, output
from callq.worker.seeds import Streams
from callq.worker.settings import Settings


class Clients:
    def __init__(self, own_process: bool, streams: Streams, on_rebind: Callable[[], None]) -> None:
        self.common = Common(own_process, on_rebind)
        self.current: int | None = None
        self._receivers: dict[Hashable, Receiver] = {}  # by script
        self._settings_of: dict[int, dict[str, Any]] = {}
        self._streams, self._settings = streams, Settings()

    def configure(self, client: int, settings: dict[str, Any], reloaded: Sequence[str]) -> None:
        self._settings_of[client] = settings
        self.current = None
        if self.common.own_process:
            self._settings.apply(settings, reloaded)

    def turn_to(self, client: int) -> Receiver:
        settings = self._settings_of[client]
        if (receiver := self._receivers.get(script := settings["script"])) is None:
            adopt = partial(self._streams.adopt, script)
            receiver = self._receivers[script] = Receiver(self.common, adopt)
        receiver.activate()
        if self.common.own_process:
            output.mark(client)
            logs.callers_hook = settings.get("log_hook")
            self._settings.apply(settings)
        self.current = client
        return receiver

    def unbind(self, handle: Hashable) -> None:
        """Drop whatever was loaded with the object that this handle stood for."""
        for shared in self.common.shared.values():
            shared.unbind(handle)
        for receiver in self._receivers.values():
            receiver.unbind(handle)

    def forget(self, client: int) -> None:
        script = self._settings_of.pop(client)["script"]
        if all(settings["script"] != script for settings in self._settings_of.values()):
            self._receivers.pop(script, None)
