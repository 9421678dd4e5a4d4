"""Items and progress arrive while a task runs."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import Gate, eventually, note
from callq.wire.messages import STREAM_WINDOW


class Streams(Base):
    def test_an_error_comes_after_the_items_before_it(self, make: Make) -> None:
        def numbers() -> Iterator[list[int]]:
            yield from ([n] for n in range(100))
            raise KeyError("end")

        items = []
        with pytest.raises(KeyError):
            for item in make().stream(numbers):
                items.append(item)
        assert items == [[n] for n in range(100)]

    def test_a_crash_comes_after_the_items_before_it(self, make: Make) -> None:
        def numbers() -> Iterator[int]:
            yield from range(3)
            os._exit(1)

        stream = make(needs="processes").stream(numbers)
        assert [next(stream) for _ in range(3)] == [0, 1, 2]
        with pytest.raises(callq.WorkerCrashed):
            next(stream)

    def test_leaving_the_loop_stops_a_stream_that_kept_pace(self, make: Make) -> None:
        def endless() -> Iterator[int]:
            made = 0
            try:
                for made in itertools.count(1):
                    yield made
            finally:
                note(made)

        q = make()
        stream = q.stream(endless)
        for item in stream:
            if item == 40:
                break
        made, _ = q.submit(note, None).result()
        assert 40 <= made <= 40 + STREAM_WINDOW

    def test_async_generators_and_async_for(self, make: Make) -> None:
        async def numbers() -> AsyncIterator[int]:
            try:
                for n in itertools.count():
                    await asyncio.sleep(0)
                    yield n
            finally:
                note("closed")

        async def main() -> list[Any]:
            items: list[Any] = []
            async for item in q.session().stream(numbers):
                items.append(item)
                if item == 30:
                    break
            return items + await q.submit(note, "next")

        q = make()
        assert asyncio.run(main()) == [*range(31), "closed", "next"]

    def test_progress_is_coalesced_and_its_last_value_arrives(self, make: Make, gate: Gate) -> None:
        def work() -> None:
            for step in range(1, 100_001):
                callq.current().progress(step)
            gate.hold()

        seen: list[int] = []
        future = make(needs="background").submit(work)
        future.add_progress_callback(seen.append)
        eventually(lambda: seen[-1:] == [100_000])
        assert (future.progress, future.done()) == (100_000, False)
        assert seen == sorted(seen)
        assert len(seen) < 10_000
