"""A supervisor's worker processes."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from callq.backend import Event, Launch, Lost, Message
from callq_backends.processes.child import WorkerProcess
from callq_backends.remote.notes import BEATS
from callq_backends.subprocess import SubprocessBackend


class LocalWorkers(SubprocessBackend):
    """The default backend, whose `poll` also returns when one of `descriptors` is readable."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self.open()
        for descriptor in descriptors:
            self._watch(descriptor, lambda *_: None)
        self._frozen_beats: Counter[int] = Counter()
        self._last_sent: dict[int, int] = {}

    def launch(self, launch: Launch) -> None:
        try:
            super().launch(launch)
        except OSError as error:
            self._events.append(Lost(launch.identity, reason=f"could not be launched ({error})"))

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if identity in self._children and messages[-1][0]:
            self._last_sent[identity] = messages[-1][0]
        super().send(identity, messages)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        events = super().poll(timeout)
        return [self._explain(event) if isinstance(event, Lost) else event for event in events]

    def _explain(self, lost: Lost) -> Lost:
        """Fill in `last_started`. A message that never reached this supervisor has not started."""
        last_sent = self._last_sent.pop(lost.identity, 0)
        return lost._replace(last_started=last_sent) if lost.last_started is None else lost

    def kill_frozen(self, reason: str) -> None:
        """Call once a beat. A worker that is only busy, even in C code, is left alone."""
        frozen = (child.identity for child in self._children.values() if _is_stopped(child))
        self._frozen_beats = Counter({each: self._frozen_beats[each] + 1 for each in frozen})
        for identity, beats in self._frozen_beats.items():
            if beats >= BEATS:
                self._children[identity].reason = reason
                self.kill(identity)


def _is_stopped(child: WorkerProcess) -> bool:
    if (pid := child.process.pid) is None:
        return False
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:  # a fork is not our child
        return file.read().rpartition(b") ")[2].startswith(b"T")
    with suppress(AttributeError, ChildProcessError):  # macOS has no waitid before Python 3.13
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
