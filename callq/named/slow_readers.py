"""Clients that are behind with their output, which pauses the workers that print for them.

A client that has read nothing for a while, and holds up another, is muted until it reads again. Its
prints and log records are then dropped. Its results, warnings and progress never are.
"""

import logging
from typing import Any

from callq.wire.messages import LOG
from callq.wire.notices import Logged, Output, Reported
from callq.wire.requests import Congested

STUCK_SECONDS = 10.0


class Readers:
    def __init__(self) -> None:
        self.behind: dict[int, float] = {}  # by client: when it last read
        self._muted: set[int] = set()

    def update(self, request: Congested, now: float) -> None:
        """A client that is behind says so again whenever it has read something."""
        self._muted.discard(request.client)
        self.behind.pop(request.client, None)
        if request.congested:
            self.behind[request.client] = now

    def find_stuck(self, now: float) -> list[int]:
        return [client for client, since in self.behind.items() if now - since >= STUCK_SECONDS]

    def mute(self, client: int) -> Logged:
        del self.behind[client]
        self._muted.add(client)
        message = (
            f"this process read none of its tasks' output for {STUCK_SECONDS:g} s while another "
            "client of the pool waited, so their prints and log records were dropped until it did"
        )
        return Logged(client, 0, logging.WARNING, message)

    def drops(self, notice: Any) -> bool:
        is_text = type(notice) is Output or (type(notice) is Reported and notice.kind == LOG)
        return is_text and notice.client in self._muted
