"""Arguments, results and errors arrive whole."""

import asyncio
import pickle
import random
import threading
import traceback
from typing import Any

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import PickyError, Unloadable, throw


class Values(Base):
    def test_functions_closures_and_local_classes_run(self, make: Make) -> None:
        class Point:
            def __init__(self, x: int) -> None:
                self.x = x

        q, offset = make(), [10]
        assert q.submit(pow, 2, 8).result() == 256
        assert q.submit(dict, fn=1, timeout=2).result() == {"fn": 1, "timeout": 2}
        moved = q.submit(lambda point: Point(point.x + offset[0]), Point(1)).result()
        assert type(moved) is Point
        assert moved.x == 11

    def test_arguments_are_captured_at_submit(self, make: Make) -> None:
        q, small, large = make(ready=False), [1], bytearray(b"a" * 3_000_000)
        future = q.submit(lambda s, b: (s, bytes(b).count(b"a")), small, pickle.PickleBuffer(large))
        small.append(2)
        large[:] = b"b" * len(large)
        assert future.result() == ([1], 3_000_000)

    def test_large_buffers_arrive_whole_and_writable(self, make: Make) -> None:
        def change(buffer: Any, blob: bytes) -> Any:
            memoryview(buffer)[0] = 7
            return pickle.PickleBuffer(buffer), blob[::-1]

        blob = random.Random(1).randbytes(5_000_001)
        back, mirrored = make().submit(change, pickle.PickleBuffer(bytearray(blob)), blob).result()
        assert not memoryview(back).readonly
        assert (bytes(back) == b"\7" + blob[1:], mirrored == blob[::-1]) == (True, True)

    def test_an_error_keeps_its_type_attributes_cause_and_traceback(self, make: Make) -> None:
        def failing_task() -> None:
            try:
                throw(KeyError("key"))
            except KeyError as cause:
                raise PickyError(404, "gone") from cause

        error = make().submit(failing_task).exception()
        assert type(error) is PickyError
        assert (error.code, str(error), type(error.__cause__)) == (404, "404: gone", KeyError)
        assert traceback.extract_tb(error.__traceback__)[-1].name == "failing_task"

    def test_exiting_exceptions_fail_only_their_task(self, make: Make) -> None:
        q = make()
        exit_error = q.submit(throw, SystemExit(3)).exception()
        assert isinstance(exit_error, SystemExit)
        assert exit_error.code == 3
        assert type(q.submit(throw, KeyboardInterrupt()).exception()) is KeyboardInterrupt
        assert (q.submit(abs, -1).result(), q.status().crashes) == (1, 0)

    def test_what_cannot_travel_fails_one_task_with_its_cause(self, make: Make) -> None:
        q = make()
        cases: list[tuple[callq.Future[Any], str]] = [
            (q.submit(id, threading.Lock()), "lock"),
            (q.submit(lambda: threading.Lock()), "lock"),
            (q.submit(lambda: throw(ValueError(threading.Lock()))), "lock"),
            (q.submit(id, Unloadable()), "cannot be loaded"),
            (q.submit(Unloadable), "cannot be loaded"),
            (q.submit(lambda: throw(ValueError(Unloadable()))), "cannot be loaded"),
        ]
        for future, cause in cases:
            error = future.exception()
            assert isinstance(error, callq.SerializationError)
            assert cause in str(error)
            assert cause in str(error.__cause__)
        assert q.submit(abs, -1).result() == 1

    def test_map_keeps_order_and_goes_on_after_an_error(self, make: Make) -> None:
        q = make(2)
        assert list(q.map(pow, range(3000), [2] * 3000)) == [n * n for n in range(3000)]
        results = q.map(lambda item: 6 // item[0], [[1], [2], [0], [3]])
        assert [next(results), next(results)] == [6, 3]
        with pytest.raises(ZeroDivisionError):
            next(results)
        assert list(results) == [2]

    def test_a_shared_object_arrives_as_itself_once_and_read_only(self, make: Make) -> None:
        def look(nested: Any) -> tuple[int, bool, int]:
            view = memoryview(nested["data"][0])
            return id(nested["data"]), view.readonly, view[-1]

        q = make()
        handle = q.share([pickle.PickleBuffer(bytearray(b"x" * 2_000_000))])
        first, second = (q.submit(look, {"data": handle}).result() for _ in range(2))
        assert first == second
        assert first[1:] == (True, ord("x"))
        q.restart()
        assert q.submit(look, {"data": handle}).result()[1:] == (True, ord("x"))

    def test_seeds_depend_on_the_order_of_submission_alone(self, make: Make) -> None:
        def draw(_: int) -> tuple[int | None, float]:
            return callq.current().seed, random.random()

        q = make(1, seed=42)
        submitted = [q.submit(draw, n).result() for n in range(20)]
        assert [random.Random(seed).random() for seed, _ in submitted] == [x for _, x in submitted]
        assert len(set(submitted)) == 20
        with callq.TaskQueue(0, seed=42) as inline:
            assert list(inline.map(draw, range(20))) == submitted
        assert list(make(1, seed=42).map(draw, range(20), chunksize=7)) == submitted

    def test_async_tasks_share_one_loop_and_futures_can_be_awaited(self, make: Make) -> None:
        async def same_loop() -> bool:
            await asyncio.sleep(0)
            loop = asyncio.get_running_loop()
            return vars(callq.current().state).setdefault("loop", loop) is loop

        async def main() -> list[bool]:
            return [await q.submit(same_loop), await q.submit(same_loop)]

        q = make()
        assert asyncio.run(main()) == [True, True]
