"""Items are gathered into batches, and each still has its own outcome."""

import os
from collections.abc import Callable
from typing import Any

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import Gate, Model, note


def noted(items: list[int]) -> list[int]:
    note(items)
    return [-item for item in items]


def hold(q: callq.TaskQueue, gate: Gate) -> None:
    """Keep the only worker busy, so that items gather."""
    q.submit(gate.hold)
    gate.wait_for()


class Batches(Base):
    def test_a_lone_item_does_not_wait(self, make: Make) -> None:
        q = make()
        embed = q.batched(q.resource(Model, "m").embed, max_size=8)
        assert embed.submit("text").result() == "m:text"
        assert list(embed.map("abc")) == ["m:a", "m:b", "m:c"]

    def test_a_batch_is_what_waits_when_a_worker_is_free(self, make: Make, gate: Gate) -> None:
        q = make(needs="background", max_pending=6)
        hold(q, gate)
        futures = [q.batched(noted, max_size=3).submit(n) for n in range(5)]
        urgent = q.options(priority=1).batched(noted, max_size=3).submit(9)
        with pytest.raises(callq.QueueFull):
            q.batched(noted, max_size=3).submit(10)
        assert futures.pop(1).cancel()
        assert q.status().pending == 5
        gate.open()
        assert [future.result() for future in (urgent, *futures)] == [-9, 0, -2, -3, -4]
        assert q.submit(note, None).result() == [[9, 0, 2], [3, 4], None]

    def test_max_wait_holds_items_until_the_batch_is_full(self, make: Make) -> None:
        q = make(needs="background")
        patient = q.batched(noted, max_size=2, max_wait=600)
        first = patient.submit(1)
        assert q.submit(note, "other").result() == ["other"]
        assert (patient.submit(2).result(), first.result()) == (-2, -1)
        assert q.batched(noted, max_size=2, max_wait=0.01).submit(3).result() == -3
        last = patient.submit(4)
        q.shutdown()
        assert last.result(0) == -4

    def test_one_bad_item_fails_alone(self, make: Make, gate: Gate) -> None:
        def invert(rows: list[list[int]]) -> list[Any]:
            numbers = [row.pop() for row in rows]  # so a second run needs its own copies
            return [KeyError(n) if n == 7 else 6 // n for n in numbers]

        q = make(needs="background")
        hold(q, gate)
        futures = [q.batched(invert, max_size=9).submit([n]) for n in (1, 0, 2, 7, 3, 0)]
        together = [q.batched(invert, max_size=9, isolate=False).submit([n]) for n in (1, 0)]
        assert q.status().pending == 8
        gate.open()
        outcomes = [type(future.exception() or future.result()) for future in futures + together]
        failed = ZeroDivisionError
        assert outcomes == [int, failed, int, KeyError, int, failed, failed, failed]
        assert [futures[n].result() for n in (0, 2, 4)] == [6, 3, 2]
        assert futures[5].exception().__context__ is None  # type: ignore[union-attr]

    @pytest.mark.parametrize("wrong", [lambda _: None, lambda _: "x", lambda x: x * 2, iter, set])
    def test_anything_but_one_result_each_is_refused(
        self, make: Make, wrong: Callable[[list[int]], Any]
    ) -> None:
        with pytest.raises(callq.BatchError, match="a sequence of 1 results"):
            make().batched(wrong, max_size=4).submit(1).result()

    def test_a_batch_is_interrupted_only_with_its_last_item(self, make: Make, gate: Gate) -> None:
        def wait(items: list[str]) -> list[str]:
            gate.mark(items[0])
            gate.wait_for(f"end {items[0]}")
            return items

        q = make(needs="interrupts")
        batched = q.batched(wait, max_size=2, max_wait=600)
        for name in ("some", "all"):
            one, other = batched.submit(name), batched.submit("other")
            gate.wait_for(name)
            assert (one.cancel(), q.status().running, one.interrupt()) == (False, 2, True)
            assert isinstance(one.exception(), callq.TaskInterrupted)
            other.interrupt() if name == "all" else gate.mark("end some")
            assert q.submit(abs, -1).result() == 1
            other.exception()  # a stopped task's future is ended by a thread of its own
            assert other.status == ("cancel" if name == "all" else "success")

    def test_a_crash_fails_the_batch_unless_it_is_retried(self, make: Make) -> None:
        def fragile(items: list[int]) -> list[int]:
            return os._exit(1) if 0 in items else items

        q = make(needs="processes")
        for view, expected in ((q, "crash"), (q.options(retries=1), "success")):
            batched = view.batched(fragile, max_size=3, max_wait=600)
            futures = [batched.submit(n) for n in (1, 0, 2)]
            assert isinstance(futures[1].exception(), callq.WorkerCrashed)
            q.options(priority=-1).submit(abs, 0).result()
            assert [(f.exception() and "crash") or "success" for f in futures[::2]] == [
                expected
            ] * 2
