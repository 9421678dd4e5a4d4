"""Choosing the next task for each worker, sending ahead, and taking back."""

from dataclasses import dataclass

from callq.scheduler.backlog import Backlog
from callq.scheduler.model import (
    LAUNCHING,
    LEAVING,
    NEVER,
    READY,
    SENT,
    STARTING,
    WAITING,
    Action,
    Dismiss,
    Kill,
    Revoke,
    Send,
    Task,
    Worker,
)
from callq.scheduler.roster import Roster
from callq.scheduler.setups import Setups
from callq.scheduler.timers import Timers

# A worker is sent about this many seconds of work ahead, so long tasks are never sent ahead.
AHEAD_SECONDS = 0.005
# If it then finishes nothing for this long, it has met a long task, and the rest is taken back.
STALL_SECONDS = 0.02
# A timeout counts from when the function starts. Its imports and arguments get this long.
LOADING_SECONDS = 300.0


@dataclass(frozen=True)
class Policy:
    size: int
    minimum: int = 0
    idle_timeout: float | None = None
    most_tasks: int | None = None
    grace: float = 10.0
    window: int = 1  # the most tasks that a worker may hold
    prompt: bool = True  # whether a launched worker can be counted on to join soon


class Dispatcher:
    def __init__(self, policy: Policy, replay: list[Task]) -> None:
        self.policy = policy
        self.roster = Roster(policy.size, None if policy.idle_timeout is None else policy.minimum)
        self.setups = Setups(replay)
        self.timers = Timers()
        self.shared = Backlog()
        self.pinned: dict[int, Backlog] = {}  # only those with tasks
        self.idle: dict[Worker, None] = {}  # these take shared tasks; the newest first
        self.ahead: dict[Worker, None] = {}  # these may hold tasks that have not started
        self.touched: dict[Worker, None] = {}  # these need a decision
        self.revoking: set[Worker] = set()  # nothing is sent until these have answered
        self.actions: list[Action] = []
        self.now = 0.0
        self._lowest_ahead = NEVER  # of the priorities in `ahead`

    def enqueue(self, task: Task) -> None:
        task.state, task.worker = WAITING, None
        if task.pin is None:
            self.shared.add(task)
            if self.ahead and task.priority > self._lowest_ahead:
                for holder in list(self.ahead):
                    self.recall(holder)
            return
        if task.pin not in self.pinned:
            self.pinned[task.pin] = Backlog()
        self.pinned[task.pin].add(task)
        if worker := self.roster.at.get(task.pin):
            self.touched[worker] = None
            last = worker.sent[-1] if worker.sent else task
            if last.pin is None or last.priority < task.priority:
                self.recall(worker)

    def dequeue(self, task: Task) -> None:
        if (backlog := task.backlog) is not None:
            backlog.remove(task)
            if task.pin is not None and not backlog.size:
                del self.pinned[task.pin]

    def recall(self, worker: Worker) -> None:
        if worker in self.ahead:
            self.revoke(worker)

    def revoke(self, worker: Worker) -> None:
        self.ahead.pop(worker, None)
        worker.window = 1  # until it next finishes a task
        if worker not in self.revoking:
            self.revoking.add(worker)
            self.actions.append(Revoke(worker))

    def dismiss(self, worker: Worker) -> None:
        self.idle.pop(worker, None)
        if worker.state == LAUNCHING:
            self.kill(worker)
            return
        # An initializer whose work nobody will use is not worth the whole grace.
        grace = min(self.policy.grace, 1.0) if worker.sent else max(self.policy.grace, 1.0)
        self.roster.move(worker, LEAVING)
        worker.last_number += 1
        self.actions.append(Dismiss(worker, worker.last_number))
        self.timers.watch(worker, self.now + grace)

    def kill(self, worker: Worker, gently: bool = False) -> None:
        self.idle.pop(worker, None)
        self.roster.move(worker, LEAVING)
        self.timers.watch(worker, self.now + self.policy.grace if gently else NEVER)
        self.actions.append(Kill(worker, gently))

    def give(self, worker: Worker, task: Task) -> None:
        """Send to a worker that holds nothing."""
        self.idle.pop(worker, None)
        worker.last_number = task.number = worker.last_number + 1
        task.state, task.worker = SENT, worker
        worker.sent.append(task)
        worker.due = NEVER
        if task.timeout is not None:
            self.timers.watch(worker, self.now + task.timeout + LOADING_SECONDS)
        self.actions.append(Send(worker, [task]))

    def direct(self, worker: Worker) -> None:
        """Decide for a worker that holds nothing: its own duties first, else the shared backlog."""
        if worker.state != READY:
            if worker.state != STARTING:
                return
            if not worker.steps and not worker.unwanted:
                self.roster.move(worker, READY)
        most = self.policy.most_tasks
        surplus = worker.index >= self.roster.size
        if worker.unwanted:
            self.dismiss(worker)
        elif worker.steps:
            self.give(worker, worker.steps.popleft())
        elif worker in self.setups.begun:
            self.idle.pop(worker, None)  # it must not run tasks on a set-up that may yet fail
        elif most is not None and worker.finished >= most and not worker.sessions:
            self.dismiss(worker)
        elif self.pinned and (task := self._take_pinned(worker)):
            self.give(worker, task)
        elif surplus and not worker.sessions:
            self.dismiss(worker)
        elif surplus:
            self.idle.pop(worker, None)
        elif worker not in self.idle:
            self.idle[worker] = None
            wait = self.policy.idle_timeout
            worker.due = NEVER
            if wait is not None:
                self.timers.watch(worker, self.now + wait)

    def _take_pinned(self, worker: Worker, ahead: bool = False) -> Task | None:
        if (backlog := self.pinned.get(worker.index)) is None:
            return None
        task = backlog.take(1, ahead)
        if not backlog.size:
            del self.pinned[worker.index]
        return task

    def dispatch(self) -> None:
        """Give every worker that holds nothing a task, if there is one."""
        for worker in self.touched:
            if not worker.sent:
                self.direct(worker)
        idle, shared = self.idle, self.shared
        while idle and shared.size:
            task = shared.take(self.roster.size)
            assert task is not None
            self.give(idle.popitem()[0], task)
        if idle and self.ahead:
            for holder in self.ahead:
                if holder.sent[-1].pin is None:
                    self.revoke(holder)
                    break

    def send_ahead(self, worker: Worker) -> None:
        """Top up a busy worker, in batches, with no more than its share of the backlog."""
        sent = worker.sent
        if not sent or len(sent) * 2 > worker.window or sent[0].alone:
            return
        if worker.steps or worker.unwanted or worker.state != READY or sent[-1].stopping:
            return
        room, tasks = worker.window - len(sent), []
        pinned = worker.index in self.pinned
        if not pinned:
            if worker.index >= self.roster.size:
                return
            room = min(room, (self.shared.size + self.shared.extra_items) // self.roster.size)
        for _ in range(room):
            task = self._take_pinned(worker, True) if pinned else self.shared.take(1, True)
            if task is None:
                break
            worker.last_number = task.number = worker.last_number + 1
            task.state, task.worker = SENT, worker
            tasks.append(task)
        if tasks:
            lowest = self._lowest_ahead if self.ahead else NEVER
            self._lowest_ahead = lowest if pinned else min(lowest, tasks[-1].priority)
            sent.extend(tasks)
            self.ahead[worker] = None
            self.timers.watch(worker, self.now + STALL_SECONDS)
            self.actions.append(Send(worker, tasks))
