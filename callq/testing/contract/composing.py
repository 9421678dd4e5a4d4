"""A future among a task's arguments arrives as its result."""

from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import PATIENCE, note, throw


def later() -> Any:
    """A future that the test ends itself."""
    return Future()


class Composing(Base):
    def test_futures_arrive_as_results_anywhere_in_the_arguments(self, make: Make) -> None:
        class Point:
            def __init__(self, x: Any) -> None:
                self.x = x

        q, other, slow = make(), make(), later()
        with ThreadPoolExecutor(1) as threads:
            large = threads.submit(bytearray, 1 << 20)
            nested: list[Any] = [other.submit(Point, 1), {"large": large}, Point(slow), slow]
            task = q.submit(lambda *args, last: (args, last), *nested, last=q.submit(abs, -4))
        nested[1].clear()  # too late, since the arguments were copied
        assert q.submit(abs, -5).result() == 5  # no worker is held meanwhile
        assert (task.done(), task.running(), q.status().pending) == (False, False, 1)
        slow.set_result([3])
        (first, second, third, fourth), last = task.result(PATIENCE)
        assert (type(first), first.x, second, last) == (Point, 1, {"large": bytes(1 << 20)}, 4)
        assert third.x is fourth == [3]

    def test_batches_streams_and_maps_take_futures(self, make: Make) -> None:
        def count(stop: Any) -> Iterator[int]:
            yield from range(stop)

        def sums(rows: list[list[int]]) -> list[int]:
            return [sum(row) for row in rows]

        q, three, failed = make(), later(), later()
        item = q.batched(sums, max_size=4).submit([three, 1])
        stream = q.stream(count, three)
        powers, items = q.map(partial(pow, three), [1, 2]), q.map(pow, [failed, three], [2, 3])
        failed.set_exception(KeyError("no input"))
        three.set_result(3)
        assert (list(stream), item.result(), list(powers)) == ([0, 1, 2], 4, [3, 9])
        with pytest.raises(KeyError, match="no input"):
            next(items)
        assert list(items) == [27]

    def test_a_task_ends_as_its_input_has(self, make: Make) -> None:
        q, cancelled, failing, unused = make(), later(), later(), later()
        failed: Future[Any] = q.submit(throw, KeyError("no input"))
        first, second = q.submit(note, [unused, failing]), q.submit(note, cancelled)
        failing.set_exception(error := failed.exception())
        cancelled.cancel()
        for task in (first, q.submit(note, first), q.submit(note, failed)):
            assert (task.exception(PATIENCE), task.status) == (error, "error")
        for task in (second, q.submit(note, second)):
            with pytest.raises(CancelledError):
                task.result(PATIENCE)
        assert (q.submit(note, "first to run").result(), unused.done()) == (["first to run"], False)

    def test_a_waiting_task_can_be_stopped_and_its_input_goes_on(self, make: Make) -> None:
        q, slow = make(), later()
        tasks = [q.submit(note, slow) for _ in range(2)]
        late = q.options(deadline=0.05).submit(note, slow)
        assert tasks[0].cancel() and tasks[1].interrupt()
        assert (type(late.exception(PATIENCE)), late.status) == (callq.TaskTimeout, "timeout")
        tasks.append((view := q.options()).submit(note, slow))
        assert view.cancel_all() == 1
        assert not wait(tasks, PATIENCE).not_done and all(task.cancelled() for task in tasks)
        slow.set_result("only once")
        assert q.submit(note, slow).result() == ["only once"]

    def test_a_seed_is_decided_at_submit(self, make: Make) -> None:
        def seed(_: object) -> int | None:
            return callq.current().seed

        q, slow = make(), later()
        plain, held = q.options(seed=1), q.options(seed=1)
        tasks = [held.submit(seed, slow), held.submit(seed, 0)]
        tasks[1].result()
        slow.set_result(0)
        assert [task.result() for task in tasks] == list(plain.map(seed, [0, 0]))

    def test_a_sessions_tasks_keep_their_order(self, make: Make) -> None:
        q, slow = make(), later()
        with q.session() as session:
            session.submit(note, slow)
            last = session.submit(note, "second")
            session.close()
            slow.set_result("first")
        assert last.result(PATIENCE) == ["first", "second"]

    def test_shutdown_waits_for_it_or_cancels_it(self, make: Make) -> None:
        q, other, slow = make(), make(), later()
        task, unwanted = q.submit(abs, q.submit(abs, slow)), other.submit(abs, slow)
        q.shutdown(wait=False)
        other.shutdown(cancel_futures=True)
        slow.set_result(-1)
        q.shutdown()
        assert (task.result(0), unwanted.cancelled()) == (1, True)
