"""The client of a `callq pool`: connecting, and reconnecting whenever the pool is lost.

A client reconnects even while idle, since a restarted pool gets its swaps and keys from clients.
"""

import logging
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from callq.errors import CallqError
from callq.named import addresses, sockets
from callq.named.addresses import Address
from callq.named.connection import Connection
from callq.named.endpoint import Endpoint, Handshake
from callq.named.messages import (
    Dropped,
    Hello,
    Imported,
    Keys,
    KeysChanged,
    Refusal,
    Swapped,
    Tick,
    Welcome,
    encode,
)
from callq.pool import can_wait
from callq.shipping import sources
from callq.shipping.importable import is_own
from callq.wire import requests

_RETRY_SECONDS, _REFUSED_SECONDS = 0.1, 1.0  # between tries: pool absent, and pool refusing
_LEAST_SECONDS = 1.0  # how long a shutdown waits, since the pool may yet need a `restart` request
_TUNNEL_SECONDS = 1.0  # for the tunnel's thread to end


class Dialler:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._key: Any = None  # read once, since a fork may become a user who cannot
        self._tunnel: Any = None

    def dial(self, hello: Hello, timeout: float, on_wait: Callable[[], None]) -> Handshake:
        """Raises CallqError: at once if the pool refuses, and otherwise when the time is up."""
        until, last_error = time.monotonic() + timeout, None

        def wait() -> None:
            on_wait()
            if time.monotonic() > until:
                raise CallqError(last_error or f"it has not answered in {timeout:g} s")

        while True:
            try:
                return self._try(hello, wait)
            except OSError as error:
                last_error = error.strerror or str(error)
            time.sleep(max(min(_RETRY_SECONDS, until - time.monotonic()), 0))
            wait()

    def _try(self, hello: Hello, wait: Callable[[], None]) -> Handshake:
        """Raises OSError for a failure that is worth another try."""
        with ExitStack() as on_failure:
            endpoint = Endpoint(on_failure.enter_context(self._open()))
            try:
                addresses.greet(endpoint, wait)
                received = endpoint.ask(hello, wait)
            except (EOFError, ConnectionError):
                if (failure := self._tunnel and self._tunnel.failure) is None:
                    raise ConnectionError("it closed the connection") from None
                raise failure.__cause__ or failure from None
            if type(received[0]) is Refusal:
                raise ConnectionError("it is stopping")
            on_failure.pop_all()
        return endpoint, received

    def _open(self) -> socket.socket:
        if self.address.key_file is None:
            return sockets.connect(Path(self.address.where))
        self._key = self._key or addresses.tcp().Key.load(self.address.key_file)
        self._tunnel = addresses.tcp().TunnelClient(self.address.where, self._key)
        end: socket.socket = self._tunnel.socket
        end.settimeout(0.05)
        return end

    def finish(self) -> None:
        """Wait for the tunnel's thread. Call this after closing the last endpoint."""
        if self._tunnel is not None:
            self._tunnel.thread.join(_TUNNEL_SECONDS)

    def explain(self, cause: Exception) -> str:
        return f"cannot connect to the pool at {self.address}: {cause}"

    @contextmanager
    def look(self, timeout: float) -> Iterator[tuple[Endpoint, Welcome]]:
        """Connect as an observer, which the pool does not count as a client. Raises CallqError."""
        try:
            endpoint, received = self.dial(Hello(0), timeout, lambda: None)
        except CallqError as cause:
            raise CallqError(self.explain(cause)) from None
        try:
            yield endpoint, received[0]
        finally:
            endpoint.socket.close()
            self.finish()


class ServiceConnection(Connection):
    on_welcome: Callable[[Welcome], None]

    def __init__(self, dialler: Dialler, timeout: float, is_lazy: bool) -> None:
        """With `is_lazy`, the first connection is made only once something waits for the pool."""
        super().__init__()
        self._dialler, self._timeout, self._is_lazy = dialler, timeout, is_lazy
        self._module_check = _ModuleCheck(dialler.address)

    def open(self) -> None:
        pass

    def _needs_pool(self, request: Any) -> bool:
        return super()._needs_pool(request) and not (self._is_lazy and can_wait(request))

    def _join(self, on_wait: Callable[[], None]) -> Handshake:
        began, is_idle = time.monotonic(), not self._requests

        def wait() -> None:
            on_wait()
            if is_idle and self._requests:
                raise CallqError("a request comes first, and has its own time to wait")
            if time.monotonic() > began + _LEAST_SECONDS and self._is_unwanted():
                raise CallqError("this queue was shut down first")

        try:
            return self._dialler.dial(self._history.hello(None), self._timeout, wait)
        except CallqError:
            has_waited = time.monotonic() >= began + self._timeout
            self._reconnect_at = time.monotonic() + (0 if has_waited else _REFUSED_SECONDS)
            raise

    def _is_unwanted(self) -> bool:
        """Whether a shutdown waits for the pool, and no task does."""
        has_tasks = False
        for request in self._requests.copy():
            match request:
                case requests.Terminate() | requests.Close(cancel=True):
                    return True
                case requests.Close() if not has_tasks:
                    return True
            task = getattr(request, "task", request)
            if type(task) is requests.Submit and not can_wait(request):
                has_tasks |= task.expires is None or task.expires > time.monotonic()
        return False

    def _explain(self, cause: Exception) -> str:
        return self._dialler.explain(cause)

    def _on_welcome(self, welcome: Welcome) -> list[Any]:
        assert welcome.about is not None
        self._is_lazy = False
        self.on_welcome(welcome)
        return [Tick(0, welcome.about.at, time.monotonic())]

    def _receive(self, received: list[Any]) -> bool:
        self._module_check.compare()
        return super()._receive(received)

    def _on_other_notice(self, notice: Any) -> None:
        match notice:
            case Tick() if self._endpoint is not None:
                self._endpoint.unsent += encode([notice._replace(clients=time.monotonic())])
                self._flush(self._endpoint)
            case Swapped() | Dropped() | Keys() | KeysChanged():
                self._history.note(notice)
            case Imported():
                self._module_check.add(notice)

    def _on_disconnect(self) -> str:
        self._reconnect_at = 0.0
        return f"the pool at {self._dialler.address} has stopped, or cannot be reached"

    def _leave(self) -> None:
        self._dialler.finish()


class _ModuleCheck:
    """Compares this process's modules with those that the pool's workers have loaded."""

    def __init__(self, address: Address) -> None:
        self._address, self._count = address, len(sys.modules)
        self._ours = sources.loaded()  # now, while they are the files that were imported
        self._theirs: dict[str, str] = {}
        self._logged: set[str] = set()

    def add(self, theirs: Imported) -> None:
        self._theirs |= {each.module: each.stamp for each in theirs.sources}
        self._count = 0
        self.compare()

    def compare(self) -> None:
        if not self._theirs or self._count == len(sys.modules):
            return
        self._count = len(sys.modules)
        self._ours += sources.loaded(self._ours)
        for name, path, stamp in self._ours:
            if self._theirs.get(name, stamp) != stamp and name not in self._logged and is_own(path):
                self._logged.add(name)
                logging.getLogger("callq").warning(
                    "this process's copy of the module %s (%s) differs from that of the pool at "
                    "%s. Tasks run the pool's",
                    *(name, path, self._address),
                )
