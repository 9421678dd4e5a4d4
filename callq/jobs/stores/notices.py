"""Notices, which tell a waiter that a queue may have changed.

A notice is only a hint, and the store is the truth. A waiter starts to watch, then reads the store,
then sleeps until a notice comes, so no change can slip between the read and the sleep. A store that
may have lost notices says so, and its watchers read again.

    subject     is sent when                                          and names
    jobs        a job may be there to take, now or after a delay      (nothing)
    outcomes    a job ends, reports progress, or is on its last take  the job
    stops       a held job is asked to stop                           the job
    messages    something is published                                the topic
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

Subject = Literal["jobs", "outcomes", "stops", "messages"]
SUBJECTS: tuple[Subject, ...] = get_args(Subject)

# A waiter reads this often even without a notice, since a store's clock can be set forward.
LONGEST_SLEEP = 30

# The job ids or topics that notices name. None, or an empty name, means that any may have changed.
Names = list[str] | None


@dataclass(eq=False)
class Watcher:
    """`notify` is called from any thread, and must not block."""

    queue: str
    subject: Subject
    notify: Callable[[Names], None]
    pause: float = 0  # The seconds for which further notices may be held back after each one.


class Watchers:
    """A set of watchers. It has no lock: each step is one operation on a dict or set."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, Subject], set[Watcher]] = {}

    def add(self, watcher: Watcher) -> None:
        self._groups.setdefault((watcher.queue, watcher.subject), set()).add(watcher)

    def discard(self, watcher: Watcher) -> None:
        self._groups.get((watcher.queue, watcher.subject), set()).discard(watcher)

    def of(self, queue: str, subject: Subject) -> list[Watcher]:
        return list(self._groups.get((queue, subject), ()))

    def watched(self) -> list[tuple[str, Subject]]:
        return [key for key, group in self._groups.copy().items() if group]

    def notify(self, queue: str, subject: Subject, names: Names) -> None:
        if group := self._groups.get((queue, subject)):
            for watcher in list(group):
                watcher.notify(names if names and all(names) else None)
