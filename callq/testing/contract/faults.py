"""A fault costs one task, and none of a worker's output is lost."""

import logging
import os
import signal
import sys
import time
import warnings

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import Gate, eventually, load, model


class Faults(Base):
    def test_a_crash_costs_only_its_task(self, make: Make) -> None:
        def work(n: int) -> tuple[str, int]:
            if n == 5:
                print("last words", file=sys.stderr)
                os._exit(3)
            return model(), callq.current().attempt

        q = make(needs="processes", initializer=load, initargs=("m",))
        pid = q.status().workers[0].pid
        futures = [q.submit(work, n) for n in range(100)]
        error = futures.pop(5).exception()
        assert isinstance(error, callq.WorkerCrashed)
        assert (error.worker, error.pid, error.exitcode) == (0, pid, 3)
        assert "code 3" in str(error)
        assert "last words" in str(error)
        assert {future.result() for future in futures} == {("m", 1)}
        assert q.status().crashes == 1

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    def test_a_crash_is_seen_while_a_fork_holds_the_pipes(self, make: Make) -> None:
        def fork_and_die() -> None:
            if os.fork() == 0:
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGSEGV)

        error = make(needs="processes").submit(fork_and_die).exception()
        assert isinstance(error, callq.WorkerCrashed)
        assert error.signal == signal.SIGSEGV
        assert "SIGSEGV" in str(error)

    def test_an_idle_workers_death_costs_nothing(self, make: Make) -> None:
        q = make(needs="processes")
        pid = q.status().workers[0].pid
        assert pid is not None
        # On Windows, SIGTERM kills as SIGKILL does.
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        assert q.submit(os.getpid).result() != pid

    def test_a_crash_in_a_map_names_its_items(self, make: Make) -> None:
        q = make(needs="processes")
        results = q.map(lambda n: os._exit(1) if n == 5 else n, range(12), chunksize=4)
        assert [next(results) for _ in range(4)] == [0, 1, 2, 3]
        for _ in range(4):
            with pytest.raises(callq.WorkerCrashed, match="items 4 to 7"):
                next(results)
        assert list(results) == [8, 9, 10, 11]

    def test_retries_repeat_the_chosen_errors(self, make: Make) -> None:
        def flaky(error: type[Exception]) -> int:
            if callq.current().attempt < 3:
                raise error(callq.current().attempt)
            return callq.current().attempt

        q = make()
        picky = q.options(retries=callq.Retry(5, on=OSError, backoff=0.01))
        assert picky.submit(flaky, ConnectionError).result() == 3
        assert repr(picky.submit(flaky, KeyError).exception()) == "KeyError(1)"
        assert repr(q.options(retries=1).submit(flaky, KeyError).exception()) == "KeyError(2)"
        assert list(q.options(retries=2).map(flaky, [KeyError, OSError])) == [3, 3]

    def test_retries_repeat_a_crash(self, make: Make) -> None:
        view = make(needs="processes").options(retries=1)
        assert view.submit(lambda: callq.current().attempt == 2 or os._exit(1)).result() is True

    def test_output_arrives_before_the_future_ends(
        self, make: Make, capsys: pytest.CaptureFixture[str]
    ) -> None:
        def write_output() -> None:
            print("héllo")
            os.write(2, b"from C\n")
            print("no newline", end="")

        def write_and_die() -> None:
            print("bye")
            os._exit(1)

        q = make(needs="processes")
        capsys.readouterr()
        q.submit(write_output).result()
        out, err = capsys.readouterr()
        assert out == "[callq worker 0] héllo\n[callq worker 0] no newline\n"
        assert err == "[callq worker 0] from C\n"
        assert q.submit(write_and_die).exception()
        assert capsys.readouterr().out == "[callq worker 0] bye\n"

    def test_logs_and_warnings_follow_the_callers_settings(
        self, make: Make, caplog: pytest.LogCaptureFixture
    ) -> None:
        def log_and_warn() -> None:
            logging.getLogger("contract").debug("hidden")
            logging.getLogger("contract").info("shown %d", 1)
            warnings.warn("careful", FutureWarning, stacklevel=1)

        q = make(needs="processes")
        caplog.set_level(logging.INFO, "contract")
        with pytest.warns(FutureWarning, match="careful") as caught:
            q.submit(log_and_warn).result()
        records = [record for record in caplog.records if record.name == "contract"]
        assert [(r.getMessage(), vars(r)["worker"]) for r in records] == [("shown 1", 0)]
        assert len([each for each in caught if each.category is FutureWarning]) == 1

    def test_killing_the_workers_ends_every_future(self, make: Make, gate: Gate) -> None:
        q = make(needs="processes")
        running, waiting = q.submit(gate.hold), q.submit(abs, 1)
        gate.wait_for()
        q.terminate_workers()
        assert isinstance(running.exception(), callq.WorkerCrashed)
        assert waiting.cancelled()
        eventually(lambda: not q.status().workers)
