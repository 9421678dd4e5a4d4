"""Cuts a worker's output into lines, and keeps the last ones for a crash report."""

import sys

_TAIL_BYTES, _TAIL_LINES = 8192, 40
_LONGEST_LINE = 1 << 16


class Lines:
    def __init__(self) -> None:
        self.partial = b""
        self.recent = b""
        self._cut_short = False

    def feed(self, data: bytes) -> bytes:
        """Returns the lines that are now complete."""
        self.recent = (self.recent + data)[-_TAIL_BYTES:]
        data = self.partial + data
        if sys.platform == "win32":  # the caller's own stream puts the "\r" back
            data = data.replace(b"\r\n", b"\n")
        if self._cut_short and data:
            data, self._cut_short = data.removeprefix(b"\n"), False
        end = data.rfind(b"\n") + 1
        complete, self.partial = data[:end], data[end:]
        if len(self.partial) > _LONGEST_LINE and self.partial[-1:].isascii():
            complete += self.flush()
        return complete

    def flush(self) -> bytes:
        partial, self.partial = self.partial, b""
        self._cut_short = self._cut_short or bool(partial)
        return partial and partial + b"\n"

    def tail(self) -> str:
        return "\n".join(self.recent.decode(errors="replace").splitlines()[-_TAIL_LINES:])
