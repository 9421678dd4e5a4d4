"""The supervisor as a Dask worker starts it, with its link as standard input."""

import os
import sys

from callq.backend import Frame
from callq.errors import CallqError
from callq_backends.processes.streams import Writer
from callq_backends.remote.supervisor import Supervisor

_STDIN = 0


class SocketLink:
    def __init__(self) -> None:
        self.descriptors = [_STDIN]
        os.set_blocking(_STDIN, False)
        self._writer = Writer(_STDIN)

    def send(self, pieces: list[Frame]) -> None:
        self._writer.unsent += pieces

    def flush(self) -> bool:
        if self._writer.unsent:
            self._writer.flush()
        return not self._writer.unsent

    def receive(self) -> list[bytes]:
        try:
            data = os.read(_STDIN, 1 << 18)
        except BlockingIOError:
            return []
        if not data:
            raise EOFError
        return [data]


def main(token: str, workers: str, *path: str) -> None:
    try:
        Supervisor(SocketLink(), int(workers), token, path).run()
    except (CallqError, ConnectionError) as error:
        sys.exit(f"callq: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
