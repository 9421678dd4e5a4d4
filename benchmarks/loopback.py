"""Runs a benchmark's server on a free port of 127.0.0.1."""

import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Server(NamedTuple):
    port: int
    pid: int


@contextmanager
def serve(*arguments: str | Path) -> Iterator[Server]:
    """Run Python with these arguments, then `--port N`, and wait until it listens."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
    with subprocess.Popen([sys.executable, *arguments, "--port", str(port)]) as server:
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    sys.exit(f"the server did not start: {server.args!r}")
                time.sleep(0.1)
            yield Server(port, server.pid)
        finally:
            server.send_signal(signal.SIGINT)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
