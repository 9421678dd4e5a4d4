"""The set-ups that every worker replays, and the one that is being agreed on."""

from collections import deque

from callq.scheduler.model import Task, Worker


class Setups:
    """A new set-up is a barrier: it follows the tasks before it, and holds those after it."""

    def __init__(self, replay: list[Task]) -> None:
        self.replay = replay
        self.pending: Task | None = None
        self.held: deque[Task] = deque()  # tasks and further set-ups, in order
        self.begun: set[Worker] = set()
        self.done: set[Worker] = set()

    def commit(self) -> None:
        setup = self.pending
        assert setup is not None
        if setup.replaces:
            self.replay = [earlier for earlier in self.replay if earlier.key != setup.key]
        self.replay.append(setup)

    def clear(self) -> deque[Task]:
        """Returns what was held."""
        held, self.held = self.held, deque()
        self.pending = None
        self.begun, self.done = set(), set()
        return held
