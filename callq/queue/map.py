"""`map`: feeding items in, and handing results out."""

from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import CancelledError
from itertools import chain, islice, repeat
from time import monotonic
from typing import TYPE_CHECKING, Any, Self, cast

from callq.backend import Frame
from callq.errors import SerializationError
from callq.queue.batches import Batch, ChunkJob
from callq.queue.engine import UNLIMITED, Engine
from callq.queue.flag import Flag
from callq.queue.scope import Scope, is_within
from callq.scheduler.model import Pace
from callq.wire.replies import unseal, unseal_error

if TYPE_CHECKING:
    from callq.queue.view import View


class Inbox:
    """Finished chunks, by their first item.

    An outcome is `(sealed results, whether all are plain, frames)`, a function that gives the
    error of the whole chunk, or None if the chunk was cancelled.
    """

    def __init__(self) -> None:
        self._chunks: OrderedDict[int, tuple[int, Any]] = OrderedDict()
        self._arrived = Flag()

    def put(self, items: range, outcome: Any) -> None:
        self._chunks[items.start] = len(items), outcome
        self._arrived.set()

    def take(self, start: int | None, deadline: float | None) -> tuple[int, Any]:
        """The chunk that begins at `start`, or for None the first to have finished."""
        chunks = self._chunks
        while not (chunks if start is None else start in chunks):
            if not self._arrived.wait(None if deadline is None else deadline - monotonic()):
                raise TimeoutError("the map's next result was not ready in time")
            self._arrived.clear()
        return chunks.popitem(last=False)[1] if start is None else chunks.pop(start)


class Results(chain[Any]):
    """Yields at the speed of C, and goes on to the next item after one has raised."""

    run: "MapRun"
    chunks: Generator[Iterable[Any], None, None]

    def close(self) -> None:
        """Cancel the items that have not started."""
        self.chunks.close()
        self.run.cancel()
        for _ in range(self.run.in_hand):
            try:
                next(self)
            except StopIteration:
                break
            except Exception:
                continue


class MapRun:
    fed = 0
    taken = 0
    in_hand = 0  # the size of the chunk that is being read
    raised = False  # an item's error has reached the reader
    _cut_short: Exception | None = None  # why no more could be fed, for after the last result

    def __init__(self, view: "View", fn: Any, chunksize: int | None) -> None:
        self._view, self._fn = view, fn
        self._engine, self.scope = view._engine, view._scope
        self._pace = Pace(chunksize)
        self._inbox = Inbox()
        self._rows: Iterator[tuple[Any, ...]] | None = None  # the input that is still unread
        self._step = 0

    def start(self, iterables: Sequence[Iterable[Any]], buffersize: int | None) -> Self:
        limit = self._engine.max_pending
        self._view._refuse_if_closed()
        if buffersize is not None:
            ahead = buffersize * (self._pace.fixed or 1)
        elif limit != UNLIMITED and not any(isinstance(each, Sized) for each in iterables):
            ahead = limit
            self._engine.unread_maps[self] = None
        else:
            self._feed(_columns(iterables))
            return self
        # Fixed steps, so that which seed an item gets never depends on timing.
        self._step = max(ahead // 8, self._pace.fixed or 1)
        self._rows = zip(*iterables, strict=False)
        self.feed_rows(ahead)
        self._raise_if_cut_short()
        return self

    def feed_rows(self, count: int | None) -> None:
        if self._rows is None:
            return
        rows: list[tuple[Any, ...]] = []
        try:
            try:
                rows += islice(self._rows, count)
            finally:
                self._feed([list(column) for column in zip(*rows, strict=True)])
        except Exception as error:
            self._cut_short = error
        if self._cut_short is not None or count is None or len(rows) < count:
            self._stop_feeding()

    def _raise_if_cut_short(self) -> None:
        try:
            if self._cut_short is not None:
                raise self._cut_short
        finally:
            self._cut_short = None  # its traceback holds this

    def _stop_feeding(self) -> None:
        self._rows = None
        self._engine.unread_maps.pop(self, None)

    def _feed(self, columns: list[Sequence[Any]]) -> None:
        if not columns or not columns[0]:
            return
        view, items = self._view, range(self.fed, self.fed + len(columns[0]))
        try:
            batch = Batch(view._sender, self._fn, columns, view._seeds is not None)
        except SerializationError as error:
            self._inbox.put(items, lambda error=error: error)
            view._skip_seeds(len(items))
        else:
            job = ChunkJob(self._engine, *batch.packed)
            job.batch, job.first, job.items, job.inbox = batch, items.start, items, self._inbox
            job.pace, self._pace.most = self._pace, batch.most
            limited = self._engine.max_pending != UNLIMITED  # chunks sent ahead would count
            job.alone = self._pace.fixed is None or bool(batch.item_frames) or limited
            view._enter(job)
        self.fed = items.stop

    def results(self, deadline: float | None, ordered: bool) -> Results:
        chunks = self._chunks(deadline, ordered)
        results = cast(Results, Results.from_iterable(chunks))
        results.run, results.chunks = self, chunks
        return results

    def _chunks(
        self, deadline: float | None, ordered: bool
    ) -> Generator[Iterable[Any], None, None]:
        self._engine.unread_maps.pop(self, None)
        try:
            while self.taken < self.fed:
                self.in_hand, outcome = self._inbox.take(self.taken if ordered else None, deadline)
                values = self._open(outcome, self.in_hand)
                del outcome
                left = self.in_hand
                while left:
                    count = min(left, self._step - self.taken % self._step) if self._step else left
                    self.taken += count
                    left -= count
                    yield islice(values, count) if type(values) is not map else _next(values, count)
                    if self._step and self.taken % self._step == 0:
                        self.feed_rows(self._step)
            self._raise_if_cut_short()
        except GeneratorExit:
            if not self.raised:  # else it was the error that ended the reader's loop
                self.cancel()
            raise
        except TimeoutError:
            self.cancel()
            raise

    def _open(self, outcome: Any, count: int) -> Iterator[Any]:
        if outcome is None:
            raise CancelledError
        if callable(outcome):
            return map(self._raise, repeat(outcome(), count))
        sealed, plain, frames = outcome
        return iter(sealed) if plain else map(self._unseal, sealed, repeat(iter(frames)))

    def _unseal(self, sealed: Any, frames: Iterator[Frame]) -> Any:
        if type(sealed) is dict:
            self._raise(unseal_error(sealed))
        try:
            return unseal(sealed, list(islice(frames, sealed[1])) if type(sealed) is list else ())
        except SerializationError as error:
            self._raise(error)

    def _raise(self, error: BaseException) -> None:
        self.raised = True
        try:
            if isinstance(error, StopIteration):  # it would silently cut the results short
                raise RuntimeError("an item of the map raised StopIteration") from error
            raise error
        finally:
            del error  # or its traceback would form a cycle with it

    def cancel(self) -> None:
        self._stop_feeding()
        engine, inbox = self._engine, self._inbox
        if self.taken < self.fed and not engine.forked:
            engine.change(engine.cancel_where, lambda job: getattr(job, "inbox", None) is inbox)


def feed_unread_maps(engine: Engine, scope: Scope | None = None) -> None:
    """Before a shutdown: no reader has asked for the rest of their input, yet it must run."""
    for run in list(engine.unread_maps):
        if is_within(run.scope, scope):
            run.feed_rows(None)


def _next(values: Iterator[Any], count: int) -> Iterator[Any]:
    """Unlike `islice`, this outlasts an exception."""
    fetch: Callable[[Iterator[Any]], Any] = next
    return map(fetch, repeat(values, count))


def _columns(iterables: Sequence[Iterable[Any]]) -> list[Sequence[Any]]:
    if len(iterables) == 1:
        only = iterables[0]
        return [only if isinstance(only, range) else list(only)]
    return [list(column) for column in zip(*zip(*iterables, strict=False), strict=True)]
