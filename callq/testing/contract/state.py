"""Workers keep their state, and get it back."""

import os
from typing import Any

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import Gate, load, model, note, throw


class State(Base):
    def test_a_scripts_globals_last(self, make: Make) -> None:
        script: dict[str, Any] = {"__name__": "script"}
        exec("N, STEP = 0, 1\ndef count():\n    global N\n    N += STEP\n    return N", script)
        q = make()
        assert [q.submit(script["count"]).result() for _ in range(3)] == [1, 2, 3]
        script["STEP"] = 10
        assert (q.submit(script["count"]).result(), script["N"]) == (13, 0)

    def test_a_failing_initializer_fails_what_waits(self, make: Make) -> None:
        q = make(2, ready=False, initializer=throw, initargs=(ValueError("no model"),))
        for error in (q.ready().exception(), q.submit(abs, 1).exception()):
            assert isinstance(error, callq.WorkerStartError)
            assert repr(error.__cause__) == "ValueError('no model')"

    def test_a_setup_comes_between_earlier_and_later_tasks(self, make: Make) -> None:
        q = make(2, initializer=load, initargs=("old",))
        before = [q.submit(model) for _ in range(30)]
        swap = q.setup(load, "new")
        after = [q.options(priority=1).submit(model) for _ in range(30)]
        assert swap.result() is None
        assert [future.result() for future in before + after] == ["old"] * 30 + ["new"] * 30

    def test_setups_are_replayed_in_order(self, make: Make) -> None:
        def first() -> None:
            note("initializer")

        def other() -> None:
            note("other")

        q = make(initializer=first)
        q.setup(note, "small")
        q.setup(other)
        q.setup(note, "large", replace=True).result()
        q.restart()
        assert q.submit(note, "task").result() == ["initializer", "other", "large", "task"]

    def test_a_failed_setup_leaves_no_mix(self, make: Make, gate: Gate) -> None:
        def swap() -> None:
            load("new")
            gate.mark(f"loaded{callq.current().worker}")
            if callq.current().worker == 1:
                gate.wait_for("loaded0")
                raise MemoryError("too big")

        q = make(2, needs="background", initializer=load, initargs=("old",))
        setup = q.setup(swap)
        with pytest.raises(MemoryError, match="too big"):
            setup.result()
        later = [q.submit(model) for _ in range(10)] + q.broadcast(model)
        assert {future.result() for future in later} == {"old"}
        assert q.status().crashes == 0

    def test_sessions_keep_state_apart_and_free_it(self, make: Make, gate: Gate) -> None:
        class Memory(list[str]):
            def __del__(self) -> None:
                gate.mark(self[0])

        def remember(word: str) -> list[str]:
            session = callq.current().session
            if not hasattr(session, "words"):
                session.words = Memory()
            session.words.append(word)
            return list(session.words)

        q = make()
        closed, dropped = q.session(), q.session()
        closed.submit(remember, "a")
        assert dropped.submit(remember, "x").result() == ["x"]
        last = closed.submit(remember, "b")
        closed.close()
        del dropped
        assert last.result() == ["a", "b"]
        q.submit(abs, 0)  # the inline backend does nothing between calls
        gate.wait_for("a")
        gate.wait_for("x")

    def test_a_session_never_starts_again_from_empty(self, make: Make) -> None:
        q = make(2, needs="processes")
        lost, kept = q.session(), q.session()
        kept.submit(note, 1)
        crash: callq.Future[None] = lost.options(retries=1).submit(os._exit, 1)
        queued = lost.submit(note, 1)
        assert isinstance(crash.exception(), callq.WorkerCrashed)
        assert isinstance(queued.exception(), callq.StateLost)
        assert isinstance(lost.submit(note, 1).exception(), callq.StateLost)
        assert kept.submit(note, 2).result() == [1, 2]

    def test_each_worker_has_its_own_environment(self, make: Make) -> None:
        q = make(2, needs="processes", env=lambda index: {"CALLQ_GPU": f"gpu '{index}'"})
        assert [f.result() for f in q.broadcast(os.getenv, "CALLQ_GPU")] == ["gpu '0'", "gpu '1'"]
