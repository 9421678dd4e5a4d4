"""Keys that lead a task to a worker: affinity, and sessions by key."""

import os
from typing import Any

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import PATIENCE, Gate, Model, eventually


def where(*_: object) -> int:
    return callq.current().worker


def count() -> int:
    session = vars(callq.current().session)
    total: int = session.get("count", 0) + 1
    session["count"] = total
    return total


def homes(q: callq.TaskQueue, keys: int) -> list[int]:
    return [q.options(affinity=key).submit(where).result() for key in range(keys)]


class Keys(Base):
    def test_keys_are_spread_and_stay_with_their_workers(self, make: Make) -> None:
        def batch(items: list[int]) -> list[tuple[int, set[int]]]:
            return [(where(), set(items))] * len(items)

        q = make(2)
        first = homes(q, 6)
        assert first == [0, 1] * 3 or q.max_workers == 1
        assert homes(q, 6) == first
        for key in (1, 0, 1):
            batched = q.options(affinity=key).batched(batch, max_size=4, max_wait=PATIENCE)
            assert list(batched.map([key] * 4)) == [(first[key], {key})] * 4

    def test_a_task_that_has_waited_takes_its_key_to_an_idle_worker(
        self, make: Make, gate: Gate
    ) -> None:
        q = make(2, needs="background")
        hot = q.options(affinity="hot")
        holding = hot.submit(gate.hold)
        gate.wait_for()
        moved = hot.submit(where)
        assert moved.result(PATIENCE) != holding.worker and (moved.waited or 0) >= 0.1
        gate.open()
        holding.result()
        assert hot.submit(where).result() == moved.result()

    def test_a_crash_or_a_resize_moves_no_other_workers_keys(self, make: Make) -> None:
        q = make(3, needs="processes")
        first = homes(q, 6)
        crash: callq.Future[None] = q.options(worker=1).submit(os._exit, 1)
        assert isinstance(crash.exception(), callq.WorkerCrashed)
        q.ready().result(PATIENCE)
        assert homes(q, 6) == first == [0, 1, 2] * 2
        q.resize(2)
        after = homes(q, 6)
        assert (after[:2], after[3:5], {after[2], after[5]}) == ([0, 1], [0, 1], {0, 1})

    def test_a_key_gives_one_state_until_it_is_closed(self, make: Make) -> None:
        q = make(2)
        with q.session("chat") as chat:
            chat.submit(count)
        assert [q.session(key).submit(count).result() for key in ("chat", "Chat")] == [2, 1]
        last = q.session("chat").submit(count)
        q.session("chat").close()
        assert (q.session("chat").submit(count).result(), last.result()) == (1, 3)

    def test_a_keys_state_is_freed_after_its_ttl(self, make: Make, gate: Gate) -> None:
        def keep() -> int:
            callq.current().session.model = Model("state", gate)
            return count()

        q = make()
        assert q.session("kept").submit(count).result() == 1
        assert q.session("brief", ttl=0.05).submit(keep).result() == 1
        # The inline backend does nothing between calls.
        eventually(lambda: q.submit(abs, 1).result() and gate.is_marked("freed state"))
        assert [q.session(key).submit(count).result() for key in ("kept", "brief")] == [2, 1]

    def test_a_key_keeps_no_worker_and_its_loss_is_told_once(self, make: Make) -> None:
        q = make(max_tasks_per_child=3)
        tasks = [q.session("chat").submit(count) for _ in range(6)]
        assert isinstance(tasks.pop(3).exception(), callq.StateLost)
        assert [task.result() for task in tasks] == [1, 2, 3, 1, 2]

    def test_a_crash_loses_only_the_keys_that_had_state(self, make: Make, gate: Gate) -> None:
        def crash() -> None:
            gate.hold()
            os._exit(1)

        q = make(needs="processes")
        q.session("old").submit(count).result()
        crashed, new = q.submit(crash), q.session("new").submit(count)
        gate.open()
        assert isinstance(crashed.exception(), callq.WorkerCrashed) and new.result() == 1
        with pytest.raises(callq.StateLost, match="afresh"):
            q.session("old").submit(count).result()
        assert q.session("old").submit(count).result() == 1

    def test_bad_keys_are_refused(self, make: Make) -> None:
        q = make(ready=False)
        given: list[tuple[Any, Any]] = [(7, 1), ("", 1), ("x" * 1001, 1), ("a", 0), (None, 1)]
        for key, ttl in given:
            with pytest.raises((TypeError, ValueError), match=r"key|ttl"):
                q.session(key, ttl)
        with pytest.raises(TypeError, match="hashable"):
            q.options(affinity=[])  # type: ignore[arg-type]
        with pytest.raises(ValueError, match="its own worker"):
            q.session("a").options(worker=0)
