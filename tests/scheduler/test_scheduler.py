"""The scheduler against a model of workers, their token pipes and their delayed replies."""

from collections import Counter, deque

import hypothesis.strategies as st
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from callq.scheduler import Retry, Scheduler
from callq.scheduler.dispatch import Policy
from callq.scheduler.model import (
    ENDED,
    LEAVING,
    READINESS,
    READY,
    SENT,
    SETUP,
    STARTUP,
    USER,
    WAITING,
    Cause,
    Dismiss,
    End,
    Interrupt,
    Kill,
    Pace,
    Revoke,
    Send,
    Start,
    Task,
)

pick = st.integers(0, 50)


class Process:
    """Takes a token, then discards messages up to that token's."""

    def __init__(self, worker):
        self.worker = worker
        self.joined = self.doomed = False
        self.messages, self.tokens, self.replies = deque(), deque(), deque()
        self.granted = 0
        self.running = None
        self.applied = []  # the set-ups that it has run

    def send(self, number, task):
        assert self.joined
        assert number > self.granted
        self.granted = number
        self.messages.append((number, task, task and task.items))
        self.tokens.append(number)

    def drain(self):
        last_started = self.tokens[0] - 1 if self.tokens else self.granted
        self.tokens.clear()
        return last_started

    def take(self):
        token = self.tokens.popleft()
        while (message := self.messages.popleft())[0] != token:
            pass
        return message


class Pool(RuleBasedStateMachine):
    @initialize(
        size=st.integers(1, 3),
        window=st.sampled_from([1, 8, 8]),
        idle=st.sampled_from([None, None, 1.0]),
        most=st.sampled_from([None, None, None, 2]),
    )
    def start(self, size, window, idle, most):
        first = Task()
        first.name, first.key = "initializer", "initializer"
        policy = Policy(size, 0, idle, most, grace=2.0, window=1 if most else window)
        self.scheduler = Scheduler(policy, [first])
        self.processes, self.tasks, self.sessions = [], [], []
        self.units = set()  # (task name, item) of everything submitted
        self.starts, self.ends = Counter(), {}
        self.committed, self.setups = ["initializer"], []
        self.act()

    def act(self):
        while actions := self.scheduler.plan():
            for action in actions:
                self.carry_out(action)

    def carry_out(self, action):
        process = next((p for p in self.processes if p.worker is action[0]), None)
        match action:
            case Start(worker):
                assert all(p.worker.index != worker.index for p in self.processes)
                self.processes.append(Process(worker))
            case Send(_, tasks):
                for task in tasks:
                    process.send(task.number, task)
            case Revoke(worker):
                self.scheduler.revoked(worker, process.drain())
            case Dismiss(_, number):
                assert not process.worker.sessions or process.worker.unwanted or self.closing
                process.send(number, None)
            case Kill():
                process.doomed = True
            case Interrupt(_, number):
                assert number not in process.tokens
            case End(task, cause, _):
                if task.role is SETUP and cause is None:
                    self.committed.append(task.name)
                self.record_end(task, cause)

    @property
    def closing(self):
        return self.scheduler.closing

    def record_end(self, task, cause):
        for unit in units(task, task.items):
            assert unit not in self.ends
            self.ends[unit] = cause
            if task.role is USER and cause in (Cause.CANCELLED, Cause.STATE_LOST):
                assert not self.starts[unit] or task.retry
            if task.role is USER and cause is Cause.CRASHED:
                assert self.starts[unit]

    def enter(self, **attributes):
        task = Task()
        vars(task).update(attributes, name=len(self.tasks), after=list(self.setups))
        self.tasks.append(task)
        self.units.update(units(task, task.items))
        self.scheduler.submit(task)
        self.act()
        return task

    @precondition(lambda self: not self.closing)
    @rule(count=st.sampled_from([1, 6]), priority=st.sampled_from([0, 0, 0, 1, -1]))
    def submit(self, count, priority):
        for _ in range(count):
            self.enter(priority=priority)

    @precondition(lambda self: not self.closing)
    @rule(kind=st.sampled_from(["pin", "timeout", "retry", "map", "session", "ready"]), n=pick)
    def submit_special(self, kind, n):
        if kind == "session":
            if n % 2 or not self.sessions:
                self.sessions.append(self.scheduler.open_session())
            session = self.sessions[n % len(self.sessions)]
            self.enter(session=session, pin=session.index)
            return
        attributes = {
            "pin": {"pin": n % self.scheduler.roster.size},
            "timeout": {"timeout": 1.0, "alone": True},
            "retry": {"retry": Retry(1, backoff=n % 2)},
            "map": {"items": range(1 + n), "pace": Pace(), "alone": True},
            "ready": {"role": READINESS},
        }
        self.enter(**attributes[kind])

    @precondition(lambda self: not self.closing)
    @rule(what=st.sampled_from(["setup", "setup", "restart", "resize"]), size=st.integers(1, 3))
    def reshape(self, what, size):
        if what == "setup":
            self.setups.append(self.enter(role=SETUP).name)
        elif what == "restart":
            self.scheduler.restart()
        else:
            self.scheduler.resize(size)
        self.act()

    @precondition(lambda self: self.tasks)
    @rule(n=pick, cause=st.sampled_from([Cause.CANCELLED, Cause.INTERRUPTED]))
    def withdraw(self, n, cause):
        task = self.tasks[-1 - n % len(self.tasks)]
        if task.role is USER and task.items is None and (task.name, None) not in self.ends:
            started = self.starts[task.name, None]
            self.scheduler.withdraw(task, cause)
            self.act()
            assert (self.ends.get((task.name, None)) is Cause.CANCELLED) == (not started)

    @precondition(lambda self: self.processes)
    @rule(n=pick, steps=st.integers(1, 8), fail=st.sampled_from([False] * 5 + [True]))
    def work(self, n, steps, fail):
        process = self.processes[n % len(self.processes)]
        for _ in range(steps):
            if process in self.processes:
                self.step(process, fail)

    @rule(rounds=st.integers(1, 6))
    def everyone_works(self, rounds):
        for _ in range(rounds):
            for process in list(self.processes):
                self.step(process, False)
                self.hear(process)
                self.act()

    def step(self, process, fail):
        if process.doomed:
            self.lose(process)
        elif not process.joined:
            process.joined = True
            self.scheduler.joined(process.worker)
            self.act()
        elif process.running:
            _, task, items = process.running
            process.running = None
            done = 0 if items is None else (len(items) + 1) // 2
            self.starts.subtract(units(task, items[done:]) if items else ())  # handed back
            if task.role in (SETUP, STARTUP):
                process.applied.append(task.name)
            process.replies.append((("builtins.Exception",) if fail else None, done))
        elif process.tokens:
            self.begin(process, process.take())

    def begin(self, process, message):
        _, task, items = message
        if task is None:
            self.lose(process)
            return
        process.running = message
        if task.role is not USER:
            return
        assert task.pin in (None, process.worker.index)
        assert task.session is None or task.session.worker is process.worker
        assert process.applied == self.committed
        assert all((name, None) in self.ends for name in task.after)
        for unit in units(task, items):
            assert unit not in self.ends
            self.starts[unit] += 1
            assert self.starts[unit] <= (2 if task.retry else 1)
        if task.timeout:
            self.scheduler.started(process.worker)

    def hear(self, process):
        while process.replies:
            failure, done = process.replies.popleft()
            if task := self.scheduler.finished(process.worker, 1e-6, failure, done, "reply"):
                self.record_end(task, None)

    @precondition(lambda self: self.processes)
    @rule(n=pick)
    def replies_arrive(self, n):
        self.hear(self.processes[n % len(self.processes)])
        self.act()

    def lose(self, process):
        self.hear(process)
        self.scheduler.lost(process.worker, process.drain(), "loss")
        self.processes.remove(process)
        self.act()

    @precondition(lambda self: self.processes)
    @rule(n=pick)
    def crash(self, n):
        self.lose(self.processes[n % len(self.processes)])

    @rule(seconds=st.sampled_from([0.03, 1.5]))
    def time_passes(self, seconds):
        self.scheduler.now += seconds
        self.act()

    @precondition(lambda self: len(self.tasks) > 25)
    @rule(gently=st.booleans())
    def terminate(self, gently):
        self.scheduler.terminate(gently)
        self.act()

    @invariant()
    def is_consistent(self):
        scheduler = self.scheduler
        waiting, flying = scheduler.waiting(), scheduler.in_flight()
        assert all(task.state is WAITING for task in waiting)
        assert all(task.state is SENT for task in flying)
        held = [unit for task in waiting + flying for unit in units(task, task.items)]
        mine = {unit for unit in self.units if self.tasks[unit[0]].role is USER}
        assert sorted(held, key=str) == sorted(mine - self.ends.keys(), key=str)
        assert scheduler.unfinished == len(held)
        assert all(worker.state == READY and not worker.sent for worker in scheduler.idle)
        if scheduler.idle:  # nothing that it could run waits, in the backlog or at another worker
            assert not scheduler.shared.size
            for process in self.processes:
                behind = list(process.worker.sent)[1:]
                assert not any(t.pin is None and t.number in process.tokens for t in behind)
        for worker in scheduler.roster.workers.values():
            assert worker.state == LEAVING or len(worker.sent) <= scheduler.policy.window

    def teardown(self):
        """Whatever has happened, every task ends and every worker leaves."""
        if not hasattr(self, "scheduler"):
            return
        self.scheduler.close()
        self.act()
        for _ in range(3000):
            if self.scheduler.closed:
                break
            self.everyone_works(1)
            self.time_passes(0.1)
        assert self.scheduler.closed
        assert self.ends.keys() == self.units
        assert all(task.state is ENDED for task in self.tasks if task.role is USER)


def units(task, items):
    return [(task.name, item) for item in ([None] if items is None else items)]


TestPool = Pool.TestCase
TestPool.settings = settings(
    max_examples=120, stateful_step_count=60, deadline=None, derandomize=True, database=None
)
