"""What a worker keeps for each of its clients, and puts in place when it switches to one.

Each client has its own settings. Clients that run the same script share that script's globals and
classes, so what one's set-up loaded is there for all. The globals of different scripts are kept
apart. A script's globals stay while a client runs it, or a session may hold objects of its classes.
"""

import os
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from importlib import reload
from types import ModuleType, SimpleNamespace
from typing import Any

from callq import _compat
from callq.shipping.importable import is_own
from callq.shipping.script.receiver import Common, Receiver
from callq.worker import logs, output, script, shared_memory
from callq.worker.context import process_name
from callq.worker.imports import when_imported
from callq.worker.interpreter import Interpreter
from callq.worker.seeds import Streams


class Clients:
    def __init__(self, own_process: bool, streams: Streams, on_rebind: Callable[[], None]) -> None:
        self.common = Common(own_process, on_rebind)
        self.current: int | None = None
        self._receivers: dict[Hashable, Receiver] = {}  # by script
        self._settings_of: dict[int, dict[str, Any]] = {}
        self._states: dict[int, SimpleNamespace] = {}  # by session
        self._sessions_of: dict[Hashable, set[int]] = {}  # by script
        self._streams, self._interpreter = streams, Interpreter()
        self._has_started = False

    def configure(self, client: int, settings: dict[str, Any], reloaded: Sequence[str]) -> None:
        self._settings_of[client] = settings
        self.current = None
        if self.common.own_process:
            self._interpreter.apply(settings, reloaded)

    def start(self, index: int, settings: dict[str, Any]) -> None:
        """Once, before the first set-up: name the process, and do as `mp_context` asks."""
        if self._has_started or not self.common.own_process:
            return
        self._has_started = True
        name, parent = process_name(index), settings.get("caller", ("MainProcess", os.getppid()))
        when_imported("multiprocessing", lambda _: _compat.name_process(name, index + 1, parent))
        if "caller" in settings:
            when_imported("multiprocessing.resource_tracker", shared_memory.report_to_pool)
        receiver, method = self._receivers[settings["script"]], settings.get("start_method")
        if method == "spawn" and settings["main"]:
            module, file = settings["main"]
            script.run(receiver.main, module, file, self._streams)
        elif method == "fork":
            for stale in filter(sys.modules.__contains__, settings["stale"]):
                reload(sys.modules[stale])
            self._streams.inherit(["__main__", *_own_modules()])
        if method is not None:
            self.common.merger.start()
            self.common.follower.options.start()
            self.common.follower.applied = "unknown"
            receiver.namespace(("__main__", 0))  # this records the script's present globals

    def switch_to(self, client: int) -> Receiver:
        settings = self._settings_of[client]
        if (receiver := self._receivers.get(key := settings["script"])) is None:
            adopt, method = partial(self._streams.adopt, key), settings.get("start_method")
            receiver = self._receivers[key] = Receiver(self.common, adopt, method)
        receiver.activate()
        if self.common.own_process:
            output.mark(client)
            logs.callers_hook = settings.get("log_hook")
            self._interpreter.apply(settings)
        self.current = client
        return receiver

    def unbind(self, handle: Hashable) -> None:
        """Drop whatever was loaded with the object that this handle stood for."""
        # A shared object keeps alive those inside it, so only a resource can go from under one.
        is_resource = isinstance(handle, tuple) and handle[0] == "resource"
        for shared in self.common.shared.values() if is_resource else ():
            shared.unbind(handle)
        for receiver in self._receivers.values():
            receiver.unbind(handle)

    def state_of(self, session: int, client: int) -> SimpleNamespace:
        self._sessions_of.setdefault(self._settings_of[client]["script"], set()).add(session)
        return self._states.setdefault(session, SimpleNamespace())

    def forget_sessions(self, sessions: Sequence[int]) -> None:
        for session in sessions:
            self._states.pop(session, None)
        for key, used in list(self._sessions_of.items()):
            used.difference_update(sessions)
            if not used:
                del self._sessions_of[key]
                self._drop_if_unused(key)

    def forget(self, client: int) -> None:
        self._drop_if_unused(self._settings_of.pop(client)["script"])

    def _drop_if_unused(self, key: Hashable) -> None:
        is_run = any(settings["script"] == key for settings in self._settings_of.values())
        if not is_run and key not in self._sessions_of:
            self._receivers.pop(key, None)


def _own_modules() -> list[str]:
    """The user's modules. A lazy one has its own class, and is skipped lest it be imported."""
    modules = [(name, x) for name, x in list(sys.modules.items()) if type(x) is ModuleType]
    return [name for name, module in modules if is_own(vars(module).get("__file__"))]
