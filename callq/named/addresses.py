"""Where a `callq pool` is, and the greeting that comes before any pickle.

The greeting is JSON, in the form of a remote worker's, so either is told if it has the wrong port.
"""

import json
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from callq.errors import CallqError
from callq.named.endpoint import Endpoint
from callq.wire import framing
from callq.wire.versions import mismatch, versions

# A scheme, or a host and a port: such an address must not be taken for a file's path.
_NETWORK = re.compile(r"\w+://.*|[^/]*:\d+", re.DOTALL)


class Address(NamedTuple):
    """Paths are absolute, since the program may change its folder before it connects again."""

    where: str
    key_file: str | None  # None for a Unix socket

    def __str__(self) -> str:
        return self.where


def parse(address: str | os.PathLike[str], key_file: str | os.PathLike[str] | None) -> Address:
    if not (text := os.fsdecode(address).strip()):
        raise ValueError("an address is a Unix socket's path or tcp://HOST:PORT, and not empty")
    if not _NETWORK.fullmatch(text):
        return Address(_absolute(text), None)
    where = str(tcp().addresses.parse(text))
    if key_file is None:
        raise CallqError(
            f"{where} needs a key file, since TCP is always encrypted: make one with "
            "`callq keygen FILE`, and give a copy to the pool and to each client"
        )
    return Address(where, _absolute(key_file))


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def tcp() -> Any:
    """The remote workers' transport. Like a backend, it is loaded only when it is used."""
    return import_module("callq_backends.zeromq.tunnel")


def greet(endpoint: Endpoint, on_wait: Callable[[], None]) -> None:
    """The client's side. Raises CallqError if the pool refuses, and EOFError if it hangs up."""
    about = {"host": socket.gethostname(), "token": None, "workers": 0, "client": True}
    _send(endpoint, "hello", about | {"versions": versions()})
    match _receive(endpoint, on_wait):
        case ["end", why]:
            raise CallqError(f"refused: {why}")
        case ["come in"]:
            return
    raise CallqError("what answers there is not a `callq pool`")


def answer(endpoint: Endpoint) -> str | None:
    """The pool's side. Returns the reason if the other end is refused."""
    why: str | None
    match _receive(endpoint, lambda: None):
        case ["hello", {"client": True, "host": host, "versions": dict(theirs)}]:
            why = mismatch(f"the client on {host}", theirs)
        case _:
            why = "this address is for the pool's clients; workers dial that of its backend"
    _send(endpoint, *(["end", why] if why else ["come in"]))
    return why


def _send(endpoint: Endpoint, *fields: Any) -> None:
    endpoint.unsent.append(framing.encode_small(0, json.dumps(fields).encode()))
    endpoint.flush()


def _receive(endpoint: Endpoint, on_wait: Callable[[], None]) -> Any:
    """The next greeting, or None for bytes that are not one."""
    with suppress(MemoryError, OverflowError, ValueError):
        while True:
            with suppress(TimeoutError):
                if received := endpoint.read_messages():
                    return json.loads(bytes(received[0][1]))
            on_wait()
    return None
