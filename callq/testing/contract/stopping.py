"""A running task can be stopped, and its worker kept."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import PATIENCE, Gate, eventually, load, model, note


class Stopping(Base):
    def test_an_interrupt_raises_inside_the_task(self, make: Make, gate: Gate) -> None:
        def stubborn() -> None:
            try:
                while True:
                    with suppress(Exception):
                        gate.hold()
            finally:
                note("finally")

        q = make(needs="interrupts")
        running, waiting = q.submit(stubborn), q.submit(note, "never")
        gate.wait_for()
        assert waiting.interrupt()
        assert running.interrupt()
        assert isinstance(running.exception(), callq.TaskInterrupted)
        assert (waiting.cancelled(), running.interrupt()) == (True, False)
        assert q.submit(note, "next").result() == ["finally", "next"]

    def test_a_timeout_counts_from_the_start(self, make: Make) -> None:
        q = make(needs="interrupts")
        q.submit(note, "kept")
        first = q.options(timeout=1.2).submit(time.sleep, 600)
        queued = q.options(timeout=1).submit(note, "queued for longer than its limit")
        assert isinstance(first.exception(), callq.TaskTimeout)
        assert queued.result() == ["kept", "queued for longer than its limit"]

    def test_a_task_that_will_not_stop_costs_its_worker(self, make: Make, gate: Gate) -> None:
        def ignore_interrupts() -> None:
            if sys.platform == "win32":
                signal.signal(signal.SIGBREAK, signal.SIG_IGN)
            else:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            gate.hold()

        q = make(needs="interrupts", grace=0.1, initializer=load, initargs=("m",))
        future = q.submit(ignore_interrupts)
        gate.wait_for()
        future.interrupt()
        assert isinstance(future.exception(), callq.TaskInterrupted)
        assert q.submit(model).result() == "m"

    @pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs /proc or job objects")
    def test_a_tasks_commands_end_and_a_setups_survive(self, make: Make, gate: Gate) -> None:
        sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]

        def start_server() -> None:
            load(subprocess.Popen(sleeper))

        def run_command() -> None:
            with subprocess.Popen(sleeper) as command:
                callq.current().state.command = command
                gate.mark("task")
                command.wait()

        def has_ended() -> bool:  # The exit code is 0 if the interrupt made `wait` lose it.
            return callq.current().state.command.poll() is not None

        q = make(needs="interrupts")
        q.setup(start_server)
        future = q.submit(run_command)
        gate.wait_for()
        future.interrupt()
        eventually(lambda: q.submit(has_ended).result())
        assert q.submit(lambda: model().poll()).result() is None

    def test_cancelling_an_await_stops_an_async_task(self, make: Make, gate: Gate) -> None:
        async def forever() -> None:
            try:
                gate.mark("task")
                await asyncio.Event().wait()
            finally:
                note("finally")

        async def main() -> None:
            waiter = asyncio.ensure_future(future)
            await asyncio.to_thread(gate.wait_for)
            waiter.cancel()
            with pytest.raises(asyncio.CancelledError):
                await waiter

        q = make(needs="interrupts")
        future = q.submit(forever)
        asyncio.run(main())
        assert isinstance(future.exception(), callq.TaskInterrupted)
        assert q.submit(note, "next").result() == ["finally", "next"]

    @pytest.mark.parametrize("limit", ["timeout", "deadline"])
    def test_what_overruns_times_out_even_if_it_cannot_be_stopped(
        self, make: Make, limit: str
    ) -> None:
        def slowly(value: Any) -> Any:
            time.sleep(0.3)
            return value

        q = make()
        brief, ample = q.options(**{limit: 0.1}), q.options(**{limit: 600})  # type: ignore[arg-type]
        model = ample.resource(list, "ab")
        for late in (
            lambda: brief.submit(slowly, 1).result(),
            lambda: brief.batched(slowly, max_size=2).submit(1).result(),
            lambda: list(brief.map(slowly, [1])),
            lambda: list(brief.stream(slowly, [1])),
            lambda: brief.swap(model, slowly, []).result(),
            lambda: brief.setup(slowly, 1).result(),
        ):
            with pytest.raises(callq.TaskTimeout):
                late()
            assert ample.submit(len, model).result() == 2
        assert list(ample.stream(range, 40)) == list(range(40))

    def test_a_task_that_times_out_is_retried(self, make: Make) -> None:
        def second_time() -> int:
            time.sleep(1.5 if (attempt := callq.current().attempt) == 1 else 0)
            return attempt

        assert make().options(timeout=1, retries=1).submit(second_time).result() == 2

    def test_a_thread_that_overruns_does_not_hold_its_future(self, make: Make, gate: Gate) -> None:
        q = make(needs="no interrupts")
        if q.submit(threading.get_ident).result() == threading.get_ident():
            pytest.skip("needs a backend with background")
        late = q.options(timeout=0.05).submit(gate.hold)
        assert isinstance(late.exception(PATIENCE), callq.TaskTimeout)
        assert q.status().crashes == 0
