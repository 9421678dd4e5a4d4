"""Every operation at once, from several threads and an event loop, while workers are killed.

On a named queue each user is a client of its own, and the pool's process is killed too.
"""

import asyncio
import concurrent.futures
import itertools
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import pytest

import callq

pytestmark = pytest.mark.slow

EXPECTED = (
    callq.WorkerCrashed,
    callq.TaskInterrupted,
    callq.TaskTimeout,
    callq.StateLost,
    callq.ResourceError,
    callq.WorkerStartError,
    concurrent.futures.CancelledError,
)


def work(log, name, seconds=0.0):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, f"{name}\n".encode())
    finally:
        os.close(descriptor)
    time.sleep(seconds)
    return name


def remember(name):
    """Returns all that its session has been told."""
    told = vars(callq.current().session).setdefault("told", [])
    told.append(name)
    return told


def items(log, name):
    yield from [work(log, name)] * 40


class Swaps:
    """One at a time, each to a higher version."""

    def __init__(self):
        self.ended, self._versions, self._turn = 0, itertools.count(1), threading.Lock()

    def swap(self, q, model):
        with self._turn, suppress(*EXPECTED):
            q.swap(model, int, version := next(self._versions)).result()
            self.ended = version


class User:
    def __init__(self, q, log, seed, swaps):
        self.q, self.log, self.chance, self.swaps = q, log, random.Random(seed), swaps
        self.names = (f"{seed}-{n}" for n in itertools.count())
        self.futures, self.states, self.retried = {}, {}, set()
        self.model, self.versions = q.resource(int, 0), []
        self.stories = []  # for each session: what it was told, and each one's future
        self.open_session()

    def open_session(self):
        self.session = self.q.session()
        self.stories.append({})

    def tell(self):
        name = next(self.names)
        self.stories[-1][name] = self.session.submit(remember, name)

    def use_model(self):
        self.versions.append((self.swaps.ended, self.q.submit(int, self.model)))

    def submit(self):
        chance, name = self.chance, next(self.names)
        options = chance.choice(
            [{}, {}, {}, {"priority": chance.randint(-1, 1)}, {"timeout": 0.005}, {"retries": 1}]
        )
        view = chance.choice([self.q, self.q, self.session, self.q.options(worker=0)])
        if "retries" in options:
            self.retried.add(name)
        seconds = chance.choice([0, 0, 0, 0.001, 0.01])
        self.futures[name] = view.options(**options).submit(work, self.log, name, seconds)
        return self.futures[name]

    def look(self):
        name = self.chance.choice(list(self.futures)[-8:])
        future, seen = self.futures[name], self.states.setdefault(name, [])
        how = self.chance.choice(["running", "running", "cancel", "interrupt", "result"])
        if how == "result":
            with suppress(*EXPECTED, TimeoutError):
                future.result(0.01)
        elif how != "running":
            getattr(future, how)()
        running = future.running()
        seen.append("running" if running else "done" if future.done() else "pending")

    def read(self):
        with suppress(*EXPECTED):
            if self.chance.random() < 0.5:
                names = list(itertools.islice(self.names, 12))
                results = self.q.map(work, [self.log] * 12, names)
                assert list(itertools.islice(results, 8)) == names[:8]
            else:
                stream = self.q.stream(items, self.log, name := next(self.names))
                assert list(itertools.islice(stream, 20)) == [name] * 20

    def disturb(self):
        q, how = self.q, self.chance.randrange(9)
        if how < 2 and (pids := [each.pid for each in q.status().workers if each.pid]):
            with suppress(ProcessLookupError):
                os.kill(self.chance.choice(pids), signal.SIGKILL)
        elif how == 2:
            self.open_session()
        elif how == 3:
            q.setup(abs, 1, replace=True)
        elif how == 4:
            q.resize(self.chance.randint(1, 3))
        elif how == 5:
            self.swaps.swap(q, self.model)
        elif how == 6 and q.name:
            with suppress(*EXPECTED, ProcessLookupError):
                os.kill(q.submit(os.getppid).result(), signal.SIGKILL)
        else:
            q.restart()
            self.open_session()

    def step(self):
        actions = [self.submit, self.look, self.tell, self.use_model, self.read, self.disturb]
        self.chance.choices(actions, [45, 30, 14, 7, 3, 1])[0]()

    def run(self, steps):
        self.submit()
        for _ in range(steps):
            self.step()

    async def run_in_a_loop(self, steps):
        for _ in range(steps // 4):
            with suppress(*EXPECTED, TimeoutError, asyncio.CancelledError):
                await asyncio.wait_for(self.submit(), self.chance.choice([0.0005, 0.02]))
            self.step()


def check_story(story):
    """A session's tasks each see all before them, until its state is lost for good."""
    told, is_lost = [], False
    for name, future in story.items():
        if error := future.exception():
            assert isinstance(error, callq.StateLost | callq.WorkerCrashed | callq.WorkerStartError)
            is_lost |= isinstance(error, callq.StateLost) or bool(told)
        else:
            told.append(name)
            assert (future.result(), is_lost) == (told, False)
    return len(told)


@pytest.mark.parametrize("backend", ["subprocess", "zmq", "loky", "named"])
@pytest.mark.parametrize("seed", range(1, 6))
def test_every_future_ends_legally_and_nothing_runs_unasked(tmp_path, monkeypatch, backend, seed):
    (log := tmp_path / "ran").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path) if backend == "named" else None)
    with ExitStack() as stack:
        if backend == "named":
            queues = [stack.enter_context(callq.TaskQueue(2, name="mixture")) for _ in range(4)]
        else:
            queues = [stack.enter_context(callq.TaskQueue(2, backend=backend))] * 4
        swaps, pool = Swaps(), stack.enter_context(concurrent.futures.ThreadPoolExecutor(4))
        users = [User(q, str(log), seed * 10 + n, swaps) for n, q in enumerate(queues)]
        for user in users[1:] if backend != "named" else ():
            user.model = users[0].model
        runs = [pool.submit(user.run, 400) for user in users[1:]]
        runs.append(pool.submit(asyncio.run, users[0].run_in_a_loop(400)))
        for run in runs:
            run.result()
    ran = Counter(log.read_text().split())
    retried = {name for user in users for name in user.retried}
    assert all(count == 1 or (count == 2 and name in retried) for name, count in ran.items())
    statuses = Counter()
    for user in users:
        for name, future in user.futures.items():
            assert future.done()
            statuses[future.status] += 1
            seen = user.states.get(name, [])
            assert seen == sorted(seen, key=["pending", "running", "done"].index)
            if future.cancelled():
                assert name not in ran and "running" not in seen
            elif (error := future.exception()) is None:
                assert future.result() == name and name in ran
            else:
                assert isinstance(error, EXPECTED)
    assert statuses["success"] and statuses["cancel"]
    assert sum(check_story(story) for user in users for story in user.stories)
    for least, future in (each for user in users for each in user.versions):
        assert isinstance(future.exception(), EXPECTED) or future.result() >= least
