"""What runs when, and what never runs."""

import concurrent.futures

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import PATIENCE, Gate, eventually, load, model, note


class Scheduling(Base):
    def test_a_task_that_has_not_started_can_be_cancelled(self, make: Make, gate: Gate) -> None:
        q = make(needs="background")
        warm_up = [q.submit(abs, n) for n in range(50)]  # so that the rest are sent ahead
        running = q.submit(gate.hold)
        waiting = [q.submit(note, n) for n in range(10)]
        gate.wait_for()
        concurrent.futures.wait(warm_up)
        assert running.running()
        assert not running.cancel()
        assert not waiting[0].running()
        assert all(future.cancel() for future in waiting[::2])
        assert len(concurrent.futures.wait(waiting[::2], timeout=0).done) == 5
        gate.open()
        assert waiting[-1].result() == [1, 3, 5, 7, 9]

    def test_short_tasks_do_not_wait_behind_a_long_one(self, make: Make, gate: Gate) -> None:
        q = make(2, needs="background")
        futures = [q.submit(abs, n) for n in range(300)]
        long = q.submit(gate.hold)
        futures += [q.submit(abs, n) for n in range(100)]
        assert not concurrent.futures.wait(futures, PATIENCE).not_done
        assert not long.done()

    def test_broadcasts_go_first_and_the_rest_by_priority_and_age(
        self, make: Make, gate: Gate
    ) -> None:
        q = make(needs="background")
        q.submit(gate.hold)
        gate.wait_for()
        last = q.options(priority=-1).submit(note, "low")
        q.submit(note, "plain")
        q.options(priority=5).submit(note, "urgent")
        q.broadcast(note, "broadcast")
        q.options(worker=0).submit(note, "pinned")
        status = q.status()
        assert (status.pending, status.running, status.workers[0].state) == (5, 1, "busy")
        gate.open()
        assert last.result() == ["broadcast", "urgent", "plain", "pinned", "low"]

    def test_each_worker_can_be_addressed(self, make: Make) -> None:
        q = make(2, needs="background")
        assert [f.result() for f in q.broadcast(lambda: callq.current().worker)] == [0, 1]
        assert set(q.options(worker=1).map(lambda _: callq.current().worker, range(20))) == {1}

    def test_any_valid_worker_is_taken_even_inline(self, make: Make) -> None:
        q = make(2)
        assert q.options(worker=1).submit(abs, -1).result() == 1
        with pytest.raises(ValueError, match="worker"):
            q.options(worker=2)

    def test_shutdown_finishes_what_was_submitted(self, make: Make) -> None:
        q = make(2, ready=False)
        futures = [q.submit(abs, -n) for n in range(50)]
        q.shutdown()
        assert [future.result(0) for future in futures] == list(range(50))
        assert q.status().workers == []
        with pytest.raises(RuntimeError, match="after shutdown"):
            q.submit(abs, 1)

    def test_shutdown_can_cancel_what_has_not_started(self, make: Make, gate: Gate) -> None:
        q = make(needs="background")
        futures = [q.submit(gate.hold, str(n)) for n in range(15)]
        gate.wait_for("0")
        q.shutdown(wait=False, cancel_futures=True)
        gate.open()
        assert len(list(concurrent.futures.as_completed(futures, PATIENCE))) == 15
        assert [future.cancelled() for future in futures] == [False] + [True] * 14

    def test_a_full_queue_refuses_tasks_but_not_maps(self, make: Make, gate: Gate) -> None:
        q = make(needs="background", max_pending=2)
        for _ in range(3):
            q.submit(gate.hold)
        with pytest.raises(callq.QueueFull):
            q.submit(abs, 1)
        results = q.map(abs, range(100))
        gate.open()
        assert list(results) == list(range(100))

    def test_a_full_queue_takes_what_an_idle_worker_can_start(self, make: Make, gate: Gate) -> None:
        q = make(2, needs="background", max_pending=2)
        hot = q.options(worker=0)
        for _ in range(3):
            hot.submit(gate.hold)
        with pytest.raises(callq.QueueFull):
            hot.submit(abs, 1)
        for view in (q.options(worker=1), q.options(priority=-1), q.session()):
            assert view.submit(abs, -1).result() == 1
        assert q.batched(note, max_size=4, max_wait=0.01).submit(1).result() == [1]

    def test_idle_workers_leave_and_come_back_set_up(self, make: Make) -> None:
        q = make(2, needs="background", idle_timeout=0.05, initializer=load, initargs=("m",))
        eventually(lambda: not q.status().workers)
        assert (q.submit(model).result(), q.status().crashes) == ("m", 0)

    def test_workers_are_recycled(self, make: Make) -> None:
        q = make(max_tasks_per_child=2)
        assert list(q.map(note, range(3))) == [[0], [0, 1], [2]]
        assert q.status().crashes == 0

    def test_resizing_lets_running_tasks_finish(self, make: Make, gate: Gate) -> None:
        q = make(needs="background")
        q.resize(2)
        running = q.options(worker=1).submit(gate.hold)
        gate.wait_for()
        q.resize(1)
        gate.open()
        assert running.result() == "task"
        eventually(lambda: [worker.index for worker in q.status().workers] == [0])
        assert q.status().crashes == 0
