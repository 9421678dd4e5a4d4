"""A worker's stdout and stderr, and the marks in them that say which client the output is for."""

import io
import os
import sys
from contextlib import suppress
from typing import Any

from callq.wire.messages import OUTPUT_MARK
from callq.worker import context

_output_client = 0  # the client to which the pool now sends the output
_pipes: list[int] = []  # copies, since a task may point descriptors 1 and 2 elsewhere


class _Stream(io.BufferedWriter):
    def write(self, data: Any) -> int:
        # Coroutines of several clients take turns without any order in between.
        if (running := context.running()) is not None and not running._reporter.muted:
            mark(running._client)
        return super().write(data)


def prepare() -> None:
    """The process starts unbuffered for the sake of C's stdio. Python's lines are kept whole."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        # `open` knows the Windows console.
        buffered = _Stream(open(descriptor, "wb", buffering=0, closefd=False))  # noqa: SIM115
        stream = io.TextIOWrapper(buffered, "utf-8", "backslashreplace", line_buffering=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def connect() -> None:
    """Descriptors 1 and 2 are now the ones that the pool reads."""
    global _output_client
    _output_client, _pipes[:] = 0, map(os.dup, (1, 2))


def mark(client: int) -> None:
    """The first client needs no mark, so a queue with only one never writes any."""
    global _output_client
    if client and client != _output_client:
        for pipe in _pipes if _output_client else ():
            with suppress(OSError):
                os.write(pipe, OUTPUT_MARK % client)
        _output_client = client
