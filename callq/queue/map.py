"""`map`: feeding items in, and handing results out.

A map's input goes to the pool in one piece or, if it is paced, a stretch at a time as results are
read. The pool cuts each stretch into chunks, which end in any order and wait in an inbox.
"""

from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice, repeat
from time import monotonic
from typing import Any

from callq import shipping
from callq.backend import Frame
from callq.errors import SerializationError, TaskInterrupted, Verdict
from callq.queue import arguments
from callq.queue.calls import VERDICTS, Call
from callq.queue.client import Client
from callq.queue.failures import explain
from callq.queue.map_items import capture
from callq.queue.submitter import Submitter, name_of
from callq.queue.waiting import SignalSafeEvent
from callq.shipping.handles import call_with_row
from callq.wire import messages
from callq.wire.notices import Cause, Ended, Reply
from callq.worker.control import Interrupt


class Inbox:
    """Finished chunks, by their first item.

    An outcome is `(encoded results, whether all are plain, frames)`, a function that gives the
    error of the whole chunk, or None if the chunk was cancelled.
    """

    seconds = float("inf")  # how long an item last took

    def __init__(self) -> None:
        self.calls: dict[int, None] = {}  # the stretches that have not ended
        self._chunks: OrderedDict[int, tuple[int, Any]] = OrderedDict()
        self._arrived = SignalSafeEvent()

    def put(self, items: range, outcome: Any) -> None:
        self._chunks[items.start] = len(items), outcome
        self._arrived.set()

    def wait(self, start: int | None, deadline: float | None) -> None:
        """Wait for the chunk that begins at `start`, or with None for any chunk."""
        while not (self._chunks if start is None else start in self._chunks):
            if not self._arrived.wait(None if deadline is None else deadline - monotonic()):
                raise TimeoutError("the map's next result was not ready in time")
            self._arrived.clear()

    def take(self, start: int | None) -> tuple[int, Any]:
        return self._chunks.popitem(last=False)[1] if start is None else self._chunks.pop(start)


class MapCall(Call):
    """A stretch of a map's items."""

    kind = messages.CHUNK
    _status: Verdict = "success"  # for its span, until an item fails

    def __init__(self, client: Client, inbox: Inbox, items: range) -> None:
        super().__init__(client)
        self._inbox, self._items = inbox, items
        self._delivered: list[range] = []
        self._left = len(items)

    def count_unfinished(self) -> int:
        return self._left

    def on_end(self, ended: Ended) -> None:
        if ended.items is not None:
            self._left -= len(ended.items)
            super().on_end(replace(ended, items=self._items[ended.items.start : ended.items.stop]))
        elif self._left:  # the stretch never reached the pool
            self.abort(None)

    def complete(self, ended: Ended) -> None:
        cause, detail, items = ended.cause, ended.detail, ended.items
        assert items is not None
        outcome: Any = None if cause is Cause.CANCELLED else partial(explain, ended, self.terms)
        if cause is None and isinstance(detail, Reply) and type(detail.outcome) is not dict:
            outcome = *detail.outcome, detail.frames
            self._inbox.seconds = detail.seconds / len(items)
        if self.span is not None or self.client.observers.functions:
            self._report(ended, _verdicts(ended, outcome))
        self._inbox.put(items, outcome)
        self._delivered.append(items)
        if not self._left and sum(map(len, self._delivered)) == len(self._items):
            self.release()

    def _report(self, ended: Ended | None, verdicts: Sequence[Verdict]) -> None:
        for status, run in groupby(verdicts):
            self._status = self._status if status == "success" else status
            if self.client.observers.functions:
                self.observe(status, ended, len(list(run)))

    def abort(self, error: BaseException | None) -> None:
        self._end_the_rest(error, "crash" if error else "cancel")

    def fail(self, error: BaseException | None, waited: float) -> None:
        self._end_the_rest(error or CancelledError(), "error" if error else "cancel")

    def _end_the_rest(self, error: BaseException | None, verdict: Verdict) -> None:
        start, end = self._items.start, range(self._items.stop, self._items.stop)
        for items in (*sorted(self._delivered, key=lambda items: items.start), end):
            if start < items.start:
                self._report(None, [verdict] * (items.start - start))
                self._inbox.put(range(start, items.start), error and (lambda: error))
            start = items.stop
        self.release()

    def release(self) -> None:
        if self.span is not None:
            self.end_span(self._status, None, None)
        self._inbox.calls.pop(self.id, None)
        super().release()


class Results(chain[Any]):
    """Yields at the speed of C, and goes on to the next item after one has raised."""

    run: "MapRun"
    chunks: Generator[Iterable[Any], None, None]

    def close(self) -> None:
        """Cancel the items that have not started."""
        self.chunks.close()
        self.run.cancel(wait=True)
        for _ in range(self.run.chunk_length):
            try:
                next(self)
            except StopIteration:
                break
            except Exception:
                continue


class MapRun:
    chunk_length = 0  # the size of the chunk that is being read
    _fed = _taken = _step = 0
    _ended = False  # the results have been read to their end, or were given up on purpose
    _raised = False  # an item's error has reached the reader
    _cut_short: Exception | None = None  # why feeding stopped; raised after the last result

    def __init__(self, view: Submitter, fn: Any, chunksize: int | None) -> None:
        self._expires = view._terms.deadline and monotonic() + view._terms.deadline
        self._client, self._chunksize = view._client, chunksize
        self._inbox, self._name = Inbox(), name_of(fn)
        # The input that is still unread, and what it takes to submit it.
        self._source: tuple[Submitter, Any, Iterator[tuple[Any, ...]]] | None = view, fn, iter(())

    def start(self, iterables: Sequence[Iterable[Any]], ahead: int | None) -> None:
        """Read `ahead` items at first, or with None all of them."""
        assert self._source is not None
        if ahead is None:
            self._feed(*self._source[:2], _columns(iterables))
            self._source = None
            return
        # Fixed steps, so that which seed an item gets never depends on timing.
        self._step = max(ahead // 8, self._chunksize or 1)
        self._source = *self._source[:2], zip(*iterables, strict=False)
        self.feed_rows(ahead)
        self._raise_if_cut_short()

    def feed_rows(self, count: int | None) -> None:
        if self._source is None:
            return
        view, fn, unread = self._source
        rows: list[tuple[Any, ...]] = []
        try:
            try:
                rows += islice(unread, count)
            finally:
                self._feed(view, fn, [list(column) for column in zip(*rows, strict=True)])
        except Exception as error:
            self._cut_short = error
        if self._cut_short is not None or count is None or len(rows) < count:
            self._source = None
            self._client.unread_maps.pop(self, None)

    def _raise_if_cut_short(self) -> None:
        try:
            if self._cut_short is not None:
                raise self._cut_short
        finally:
            self._cut_short = None  # the error's traceback holds `self`

    def _feed(self, view: Submitter, fn: Any, columns: list[Sequence[Any]]) -> None:
        if not columns or not columns[0]:
            return
        inbox, span = self._inbox, range(self._fed, self._fed + len(columns[0]))
        needs: list[Any] = []
        if (items := capture(self._client.sender, columns, needs)) is None:
            for row in zip(*columns, strict=True):  # each item then waits for its own futures
                self._feed(view, partial(call_with_row, fn, row), [range(1)])
            return
        try:
            packed = self._client.sender.pack_call(fn, (), {}, needs, columns)
        except SerializationError as error:
            view._skip(len(span))
            inbox.put(span, lambda error=error: error)
        else:
            call = MapCall(self._client, inbox, span)
            inbox.calls[call.id], call.expires, call.name = None, self._expires, self._name
            items = items._replace(chunksize=self._chunksize, seconds=inbox.seconds)
            view._submit(call, packed, items)
        self._fed = span.stop

    def results(self, deadline: float | None, ordered: bool) -> Results:
        chunks = self._chunks(deadline, ordered)
        results = Results(chain.from_iterable(chunks), iter(self._check_whole, None))
        results.run, results.chunks = self, chunks
        return results

    def _chunks(
        self, deadline: float | None, ordered: bool
    ) -> Generator[Iterable[Any], None, None]:
        self._client.unread_maps.pop(self, None)
        try:
            while self._taken < self._fed:
                start = self._taken if ordered else None
                try:
                    self._inbox.wait(start, deadline)
                except KeyboardInterrupt as interrupt:  # the reader may catch it, and read on
                    yield map(_throw, [interrupt])
                    continue
                self.chunk_length, outcome = self._inbox.take(start)
                left, step = self.chunk_length, self._step
                values = self._open(outcome, left)
                del outcome
                while left:
                    count = min(left, step - self._taken % step) if step else left
                    self._taken += count
                    left -= count
                    yield islice(values, count) if type(values) is not map else _next(values, count)
                    if step and self._taken % step == 0:
                        self.feed_rows(step)
            self._ended = True
            self._raise_if_cut_short()
        except GeneratorExit:
            if not self._raised:  # else it was the error that ended the reader's loop
                self.cancel(wait=False)
            raise
        except TimeoutError:
            self.cancel(wait=True)
            raise
        except CancelledError:
            self._ended = True
            raise

    def _check_whole(self) -> None:
        """Raise if an interrupt ended `_chunks`, which would otherwise look like a normal end."""
        if not self._ended:
            self.cancel(wait=True)
            raise TaskInterrupted("the map's results were cut short by an earlier interrupt")

    def _open(self, outcome: Any, count: int) -> Iterator[Any]:
        if outcome is None:
            raise CancelledError
        if callable(outcome):
            return map(self._raise, repeat(outcome(), count))
        encoded, plain, frames = outcome
        return iter(encoded) if plain else map(self._decode, encoded, repeat(iter(frames)))

    def _decode(self, encoded: Any, frames: Iterator[Frame]) -> Any:
        if type(encoded) is dict:
            self._raise(shipping.replies.decode_error(encoded))
        try:
            own = list(islice(frames, encoded[1])) if type(encoded) is list else ()
            return shipping.replies.decode_result(encoded, own)
        except SerializationError as error:
            self._raise(error)

    def _raise(self, error: BaseException) -> None:
        self._raised = True
        try:
            if isinstance(error, StopIteration):  # it would silently cut the results short
                raise RuntimeError("an item of the map raised StopIteration") from error
            raise error
        finally:
            del error  # or its traceback would form a cycle with it

    def cancel(self, wait: bool) -> None:
        self._source, self._ended = None, True
        self._client.unread_maps.pop(self, None)
        if (ids := list(self._inbox.calls)) and not self._client.forked:
            self._client.withdraw(ids, wait)


def start_map(
    view: Submitter,
    fn: Any,
    iterables: Sequence[Iterable[Any]],
    timeout: float | None,
    chunksize: int | None,
    buffersize: int | None,
    ordered: bool,
) -> Results:
    deadline = None if timeout is None else monotonic() + timeout
    if buffersize is not None and not isinstance(buffersize, int):
        raise TypeError("buffersize must be an integer or None")
    if buffersize is not None and buffersize < 1:
        raise ValueError("buffersize must be None or > 0")
    if chunksize is not None:
        chunksize = arguments.integer("chunksize", chunksize, 1)
    view._refuse_if_closed()
    client, run = view._client, MapRun(view, fn, chunksize)
    ahead = buffersize and buffersize * (chunksize or 1)
    is_lazy = not any(isinstance(each, Sized) for each in iterables)
    if ahead is None and client.max_pending is not None and is_lazy:
        ahead, client.unread_maps[run] = client.max_pending, view._scopes
    try:
        run.start(iterables, ahead)
        return run.results(deadline, ordered)
    except (KeyboardInterrupt, Interrupt):
        run.cancel(wait=False)
        raise


def _verdicts(ended: Ended, outcome: Any) -> list[Verdict]:
    if type(outcome) is tuple:
        return ["error" if type(each) is dict else "success" for each in outcome[0]]
    return [VERDICTS.get(ended.cause, "error")] * len(ended.items or ())


def _throw(error: BaseException) -> None:
    raise error


def _next(values: Iterator[Any], count: int) -> Iterator[Any]:
    """The next `count` values. Unlike `islice`, it goes on after an exception."""
    fetch: Callable[[Iterator[Any]], Any] = next
    return map(fetch, repeat(values, count))


def _columns(iterables: Sequence[Iterable[Any]]) -> list[Sequence[Any]]:
    if len(iterables) == 1:
        only = iterables[0]
        return [only if isinstance(only, range) else list(only)]
    return [list(column) for column in zip(*zip(*iterables, strict=False), strict=True)]
