"""Deadlines, coroutines side by side, and workers that change without an outage."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import PATIENCE, Gate, eventually, load, model, note

visitor: ContextVar[int] = ContextVar("visitor")


async def meet(count: int, n: int) -> tuple[int, int]:
    """Ends only once `count` of these coroutines are running in this worker."""
    visitor.set(n)
    callq.current().progress(n)
    await vars(callq.current().state).setdefault(f"{count}", asyncio.Barrier(count)).wait()
    return visitor.get(), len(asyncio.all_tasks())


class Serving(Base):
    def test_a_deadline_includes_the_wait(self, make: Make, gate: Gate) -> None:
        def ignore_interrupts() -> None:
            try:
                gate.hold("deaf")
            finally:
                gate.hold("tidying")

        q = make(needs="interrupts")
        running = q.options(deadline=1.5).submit(ignore_interrupts)
        waiting = q.options(deadline=0.05).submit(note, "never")
        item = q.options(deadline=0.05).batched(note, max_size=2).submit("never")
        for future in (waiting, item, running):
            assert isinstance(future.exception(PATIENCE), callq.TaskTimeout)
        gate.wait_for("tidying")  # The task's future ended before its cleanup did.
        gate.open()
        assert q.options(deadline=PATIENCE).submit(note, "next").result() == ["next"]

    def test_coroutines_run_side_by_side_each_in_its_own_context(self, make: Make) -> None:
        q = make(needs="background", concurrency=5)
        futures = [q.submit(meet, 5, n) for n in range(15)]
        assert [future.result()[0] for future in futures] == list(range(15))
        assert [future.progress for future in futures] == list(range(15))
        assert max(future.result()[1] for future in futures) == 5

    def test_the_loop_runs_between_tasks_and_beside_streams(self, make: Make, gate: Gate) -> None:
        async def start() -> None:
            async def beat() -> None:
                await asyncio.to_thread(gate.wait_for, "idle")
                gate.mark("beat")

            load(asyncio.create_task(beat()))

        async def numbers() -> AsyncIterator[int]:
            for n in range(100):
                yield n

        q = make(needs="background", concurrency=3, initializer=start)
        gate.mark("idle")
        gate.wait_for("beat")
        one, other = q.stream(numbers), q.stream(numbers)
        assert q.submit(lambda: asyncio.run(asyncio.sleep(0, "plain"))).result() == "plain"
        assert list(zip(one, other, strict=True)) == [(n, n) for n in range(100)]

    def test_each_coroutine_is_stopped_on_its_own(self, make: Make, gate: Gate) -> None:
        async def hog() -> None:
            gate.hold("hog")

        q = make(needs="interrupts", concurrency=4)
        pid, bystander = q.submit(os.getpid).result(), q.submit(meet, 2, 0)
        late = q.options(timeout=0.05).submit(asyncio.sleep, 600)
        assert isinstance(late.exception(), callq.TaskTimeout)
        busy = q.submit(hog)
        gate.wait_for("hog")
        busy.interrupt()
        assert isinstance(busy.exception(), callq.TaskInterrupted)
        assert (q.submit(meet, 2, 1).result()[0], bystander.result()[0]) == (1, 0)
        assert q.submit(os.getpid).result() == pid

    def test_a_crash_fails_every_coroutine_of_its_worker(self, make: Make) -> None:
        q = make(needs="processes", concurrency=3)
        futures: list[Any] = [q.submit(asyncio.sleep, 600) for _ in range(2)]
        futures.append(q.submit(os._exit, 1))
        assert [type(future.exception()) for future in futures] == [callq.WorkerCrashed] * 3

    def test_sessions_take_their_turn_by_priority_and_age(self, make: Make, gate: Gate) -> None:
        q = make(needs="background")
        session = q.session()
        q.submit(gate.hold)
        gate.wait_for()
        q.submit(note, "older")
        last = session.submit(note, "session")
        q.options(priority=1).submit(note, "urgent")
        assert q.status().pending == 3
        gate.open()
        assert last.result() == ["urgent", "older", "session"]

    def test_a_stopped_tasks_threads_can_end_or_are_named(
        self, make: Make, gate: Gate, caplog: pytest.LogCaptureFixture
    ) -> None:
        def work() -> None:
            stopping = callq.current().stopping
            threading.Thread(target=lambda: gate.mark("ended") if stopping.wait() else None).start()
            threading.Thread(target=gate.hold, name="generate").start()
            time.sleep(600)

        q = make(needs="interrupts")
        future = q.submit(work)
        gate.wait_for()
        future.interrupt()
        gate.wait_for("ended")
        assert not q.submit(lambda: callq.current().stopping.is_set()).result()
        eventually(lambda: "threads running: generate." in caplog.text)

    def test_a_long_task_holds_up_a_setup_only_on_its_worker(self, make: Make, gate: Gate) -> None:
        q = make(2, needs="background", initializer=load, initargs=("old",))
        long = q.options(worker=0).submit(lambda: gate.hold() and model())
        behind = q.options(worker=0).submit(model)
        gate.wait_for()
        for name in ("new", "newer"):
            setup = q.setup(load, name)
            assert q.submit(model).result() == name
        assert not setup.done()
        gate.open()
        assert (long.result(), behind.result(), setup.result()) == ("old", "old", None)

    def test_a_setup_can_time_out_or_be_interrupted(self, make: Make, gate: Gate) -> None:
        q = make(2, needs="interrupts", initializer=load, initargs=("old",))
        late = q.options(timeout=0.05).setup(time.sleep, 600)
        assert isinstance(late.exception(), callq.TaskTimeout)
        stuck, later = q.setup(gate.hold), q.submit(model)
        gate.wait_for()
        assert stuck.interrupt()
        assert (type(stuck.exception()), later.result()) == (callq.TaskInterrupted, "old")

    @pytest.mark.parametrize("max_tasks", [None, 3])
    def test_workers_are_replaced_one_at_a_time(
        self, make: Make, gate: Gate, max_tasks: int | None
    ) -> None:
        def load_slowly() -> None:
            if gate.is_marked("slow"):
                gate.hold("loading")

        q = make(2, needs="processes", initializer=load_slowly, max_tasks_per_child=max_tasks)
        old = {worker.pid for worker in q.status().workers}
        gate.mark("slow")
        if max_tasks is None:
            q.restart()
        assert {q.submit(os.getpid).result() for _ in range(20)} <= old
        gate.wait_for("loading")
        assert len({q.submit(os.getpid).result() for _ in range(5)}) == 1
        gate.open()
        eventually(lambda: not old & {worker.pid for worker in q.status().workers})
        assert q.status().crashes == 0

    def test_a_worker_that_has_grown_is_replaced(self, make: Make) -> None:
        def grow() -> int:
            load(b"x" * 200_000_000)
            return os.getpid()

        q = make(needs="separate memory", max_memory=150_000_000)
        pid = q.submit(os.getpid).result()
        assert q.submit(grow).result() == pid
        assert (q.submit(os.getpid).result() != pid, q.status().crashes) == (True, 0)

    def test_a_replacement_outlasts_an_outage(self, make: Make, gate: Gate) -> None:
        def download() -> None:
            if gate.is_marked("down") and not gate.is_marked("up"):
                gate.mark(f"tried{len(list(gate.folder.glob('tried*')))}")
                raise ConnectionError("the store is down")

        q = make(needs="processes", initializer=download)
        gate.mark("down")
        q.submit(os._exit, 1)
        waiting = q.submit(abs, -1)
        gate.wait_for("tried1")
        gate.mark("up")
        assert waiting.result() == 1

    def test_sigterm_from_outside_lets_the_task_finish(self, make: Make, gate: Gate) -> None:
        q = make(needs="linux processes")
        pid, running = q.submit(os.getpid).result(), q.submit(gate.hold)
        gate.wait_for()
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: q.status().workers[0].state == "stopping")
        gate.open()
        assert running.result() == "task"
        assert (q.submit(os.getpid).result() != pid, q.status().crashes) == (True, 0)

    def test_terminating_ends_even_native_code_by_sigterm(self, make: Make, gate: Gate) -> None:
        def spin() -> int:
            gate.mark("task")
            return sum(range(10**15))

        q = make(needs="linux processes", grace=600)
        running = q.submit(spin)
        gate.wait_for()
        q.terminate_workers()
        error = running.exception(PATIENCE)
        assert isinstance(error, callq.WorkerCrashed)
        assert error.signal == signal.SIGTERM
