"""A running task can be stopped, and its worker kept."""

import asyncio
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import Gate, eventually, load, model, note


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
        def deaf() -> None:
            if sys.platform == "win32":
                signal.signal(signal.SIGBREAK, signal.SIG_IGN)
            else:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            gate.hold()

        q = make(needs="interrupts", grace=0.1, initializer=load, initargs=("m",))
        future = q.submit(deaf)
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

        def has_ended() -> bool:  # with 0, if the interrupt made `wait` lose the exit code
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

    def test_a_backend_that_cannot_interrupt_says_so(self, make: Make) -> None:
        with pytest.raises(callq.Unsupported, match="cannot interrupt"):
            make(needs="no interrupts").options(timeout=1)
