"""Unix sockets at paths of any length."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from callq import children
from callq.errors import CallqError

RESTORE_SECONDS = 0.4  # a pool listens again at a deleted path within this time

_LONGEST_ADDRESS = 103  # on macOS
_ADVICE = "choose a shorter path"


def listen(path: Path, advice: str = _ADVICE) -> socket.socket:
    """Returns a listening socket that only this user can connect to."""
    with ExitStack() as on_failure, _address(path, advice) as address:
        end = on_failure.enter_context(children.private(socket.socket(socket.AF_UNIX)))
        end.settimeout(None)
        end.bind(address)
        os.chmod(address, 0o600)
        end.listen(socket.SOMAXCONN)
        on_failure.pop_all()
    return end


def connect(path: Path, advice: str = _ADVICE) -> socket.socket:
    with ExitStack() as on_failure, _address(path, advice) as address:
        with children.no_forks:  # a copy in a fork would hide this process's death from the pool
            end = on_failure.enter_context(children.private(socket.socket(socket.AF_UNIX)))
        end.settimeout(0.05)
        end.connect(address)
        on_failure.pop_all()
    return end


@contextmanager
def _address(path: Path, advice: str) -> Iterator[str]:
    """A socket's path may have only about 100 bytes. Linux has a short way to any folder."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        short = f"/proc/self/fd/{folder}"
        address = f"{short}/{path.name}"
        if not os.path.isdir(short) or len(os.fsencode(address)) > _LONGEST_ADDRESS:
            raise CallqError(f"{path} is too long for a socket; {advice}")
        yield address
    finally:
        os.close(folder)
