"""Writing a key where a worker will find it, and reading the end of a log."""

import os
from typing import BinaryIO

_TAIL_BYTES = 4096


def write_private(path: str | os.PathLike[str], text: str) -> None:
    """A new file, which nobody else can read at any moment."""
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text + "\n")


def read_tail(log: BinaryIO) -> str:
    start = max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES)
    return os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace").strip()


def with_stderr(what_happened: str, stderr: str) -> str:
    return f"{what_happened}:\n{stderr}" if stderr else what_happened
