"""The queue's side of every remote backend. A subclass moves bytes and starts supervisors."""

import selectors
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from math import inf
from time import monotonic
from typing import Any

from callq.backend import (
    Backend,
    Event,
    Frame,
    Joined,
    Launch,
    Leaving,
    Lost,
    Message,
    Printed,
    Recalled,
    Spoke,
)
from callq.errors import describe_exit
from callq.queue import arguments
from callq.wire.versions import mismatch
from callq_backends.processes.system import Waker
from callq_backends.remote import notes
from callq_backends.remote.log_once import LogOnce
from callq_backends.remote.notes import BEATS, pack
from callq_backends.remote.placement import Placement, Post, Seat

# A supervisor outlasts its last worker by this long, so a replacement needs no new batch job.
_LINGER_SECONDS = 1.0
_FAREWELL_SECONDS = 1.0


class Relay(Backend):
    """A supervisor holds its workers' tokens. If it is lost, all that it was sent may have run."""

    can_interrupt = can_kill = can_recall = True
    local = False

    def __init__(self, liveness: float) -> None:
        self.liveness = arguments.seconds("liveness", liveness)
        if not 0.1 <= self.liveness <= 86400:
            raise ValueError(f"liveness must be between 0.1 and 86400 seconds, not {liveness!r}")

    # What a subclass provides. In return it calls `_heard`, `_closed` and `_failed`.

    @abstractmethod
    def _place(self, worker: int) -> int | None:
        """Workers with one place share a supervisor. None leaves the worker to volunteers."""

    @abstractmethod
    def _start(self, token: str, launch: Launch) -> None:
        """Start a supervisor for the place of this launch, without waiting for it."""

    @abstractmethod
    def _release(self, post: Post) -> None:
        """Hang up on a supervisor, and stop whatever was started for it."""

    @abstractmethod
    def _transmit(self, line: Any, pieces: list[Frame]) -> None:
        """Send without blocking."""

    def _exchange(self) -> None:
        """Move the bytes that can be moved now."""

    def _patience(self) -> float:
        """How long `_exchange` can wait if no descriptor turns readable."""
        return inf

    def _admit(self, post: Post) -> tuple[str | None, list[str]]:
        """It has said hello. Returns the folder and the module path that it should use."""
        return None, []

    # What the queue calls.

    def open(self) -> None:
        self._placement = Placement(self._place)
        self._lines: dict[Hashable, Post] = {}
        self._idle_since: dict[Post, float] = {}
        self._events: list[Event] = []
        self._errands: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._trouble = LogOnce()
        self._next_beat = 0.0
        self._waker = Waker()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._waker.reading, selectors.EVENT_READ, self._waker.clear)

    def launch(self, launch: Launch) -> None:
        self._placement.add(launch)

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if seat := self._placement.seats.get(identity):
            seat.last_sent = messages[-1][0] or seat.last_sent
            self._tell(identity, notes.pack_messages(identity, messages))

    def recall(self, identity: int) -> None:
        self._tell(identity, pack("recall", identity))

    def signal(self, identity: int, data: bytes) -> None:
        self._tell(identity, pack("signal", identity, frames=[data]))

    def pause_output(self, identity: int, paused: bool) -> None:
        self._tell(identity, pack("pause", identity, paused))

    def kill(self, identity: int, gently: bool = False) -> None:
        seat = self._placement.seats.get(identity)
        if seat is not None and seat in self._placement.open:
            self._vacate(seat, Lost(identity, reason="was no longer wanted"))
        else:
            self._tell(identity, pack("kill", identity, gently))

    def wake(self) -> None:
        self._waker.wake()

    def poll(self, timeout: float | None) -> Sequence[Event]:
        # Not at once when a worker is lost: its own index is about to be launched again.
        if self._placement.changed:
            self._fill_seats()
        wait = 0.0 if self._events else min(self._next_duty() - monotonic(), self._patience())
        for key, _ in self._selector.select(wait if timeout is None else min(wait, timeout)):
            if key.data is not None:
                key.data()
        self._exchange()
        for _ in range(len(self._errands)):
            errand, args = self._errands.popleft()
            errand(*args)
        self._keep_time(monotonic())
        events, self._events = self._events, []
        self._trouble.log()
        return events

    def close(self) -> None:
        for seat in list(self._placement.seats.values()):
            self._placement.remove(seat)
        for post in self._posts():
            self._dismiss(post)
        # Those that hang up may dial again at once, and are not waited for a second time.
        leaving, deadline = set(self._lines), monotonic() + _FAREWELL_SECONDS
        while not leaving.isdisjoint(self._lines) and (left := deadline - monotonic()) > 0:
            self.poll(left)
        for post in self._posts():
            self._forget(post, "")
        self._selector.close()
        self._waker.close()

    # What a subclass reports, on the pool's thread or by way of `_later`.

    def _later(self, errand: Callable[..., None], *args: Any) -> None:
        """Have the pool's thread do something. Safe in any thread."""
        self._errands.append((errand, args))
        self.wake()

    def _heard(self, line: Hashable, data: Frame) -> None:
        """Bytes from a peer that has proved who it is."""
        post = self._lines.get(line) or self._lines.setdefault(line, Post(line=line))
        if post.dismissed:
            return
        post.missed_beats = 0
        try:
            for fields, frames in post.unpacker.feed(data):
                if not post.name:
                    post = self._greet(post, **fields[1])
                elif not post.dismissed:
                    self._take_note(post, fields, frames)
        except (LookupError, MemoryError, OSError, OverflowError, TypeError, ValueError) as error:
            if not post.name:
                self._trouble.add(f"refused a worker that made no sense: {error}")
            self._forget(post, f"was lost: its supervisor made no sense ({error!r})")

    def _closed(self, line: Hashable) -> None:
        if post := self._lines.get(line):
            self._forget(post, f"was lost with its connection to {post.name}")

    def _failed(self, token: str, why: str) -> None:
        """What `_start` started has ended. Once it has connected, its line tells the rest."""
        if (post := self._placement.started.get(token)) and not post.name:
            self._trouble.add(f"a launch failed: {why}", about=post.place)
            self._forget(post, f"could not be launched: {why}")

    def _posts(self) -> set[Post]:
        return {*self._lines.values(), *self._placement.started.values()}

    def _tell(self, identity: int, pieces: list[Frame]) -> None:
        if (seat := self._placement.seats.get(identity)) and seat.post and seat.post.name:
            self._transmit(seat.post.line, pieces)

    def _greet(
        self, post: Post, host: str, versions: dict[str, str], token: str | None, **about: Any
    ) -> Post:
        if (started := self._placement.started.get(token or "")) and not started.name:
            started.line, started.unpacker = post.line, post.unpacker
            post = self._lines[post.line] = started
        post.name = host or "its machine"
        if about.get("client"):
            self._dismiss(post, "this address is for workers; use that of `callq pool --listen`")
        elif refusal := mismatch(f"the worker on {post.name}", versions):
            self._trouble.add(f"refused a worker: {refusal}")
            self._dismiss(post, refusal)
        elif token != post.token:
            self._dismiss(post, "the queue no longer wants this launch")
        else:
            post.room = int(about["workers"])
            self._transmit(post.line, pack("welcome", self.liveness, *self._admit(post)))
            self._placement.arrive(post)
        return post

    def _take_note(self, post: Post, fields: list[Any], frames: Sequence[Any]) -> None:
        match fields:
            case ["messages", identity] if self._holds(post, identity):
                self._events.append(Spoke(identity, frames))
            case ["recalled", identity, last] if self._holds(post, identity):
                self._events.append(Recalled(identity, last))
            case ["printed", identity, stream] if self._holds(post, identity):
                self._events.append(Printed(identity, stream, bytes(frames[0])))
            case ["joined", identity, pid] if self._holds(post, identity):
                self._events.append(Joined(identity, pid))
            case ["lost", identity, exitcode, last, reason] if self._holds(post, identity):
                reason = f"{reason or describe_exit(exitcode)} on {post.name}"
                self._vacate(
                    self._placement.seats[identity], Lost(identity, exitcode, last, reason)
                )
            case ["draining"]:
                self._placement.close(post)
                self._events += [Leaving(seat.launch.identity) for seat in post.seats]
                self._note_if_idle(post)

    def _holds(self, post: Post, identity: int) -> bool:
        return self._placement.seats.get(identity) in post.seats

    def _fill_seats(self) -> None:
        for seat, post in self._placement.choose():
            launch, passed_over = seat.launch, seat.post
            is_new = not post.seats and post not in self._idle_since
            self._idle_since.pop(post, None)
            self._placement.give(seat, post)
            if passed_over is not None:
                self._note_if_idle(passed_over)
            if post.name:
                # Nobody watches the streams of a supervisor that the queue started.
                capture = launch.capture or post.token is not None
                order = launch.identity, launch.worker, dict(launch.env), capture
                template = launch.preload, launch.generation
                note = pack("launch", *order, *template, frames=[launch.settings])
                self._transmit(post.line, note)
            elif is_new and post.token is not None:
                self._start(post.token, launch)

    def _vacate(self, seat: Seat, lost: Lost) -> None:
        self._placement.remove(seat)
        self._events.append(lost)
        if seat.post is not None:
            self._note_if_idle(seat.post)

    def _note_if_idle(self, post: Post) -> None:
        if not post.seats and self._placement.is_closed(post):
            self._dismiss(post)
        elif not post.seats and post.token is not None:
            self._idle_since[post] = monotonic()

    def _next_duty(self) -> float:
        longest_idle = next(iter(self._idle_since.values()), inf)
        return min(self._next_beat, longest_idle + _LINGER_SECONDS)

    def _keep_time(self, now: float) -> None:
        if now < self._next_duty():
            return
        for post, since in list(self._idle_since.items()):
            if now >= since + _LINGER_SECONDS:
                self._dismiss(post)
        if now >= self._next_beat:
            self._next_beat = now + self.liveness / BEATS
            for post in list(self._lines.values()):
                post.missed_beats += 1
                if post.missed_beats >= BEATS:
                    self._forget(post, f"was lost: {post.name} was silent for {self.liveness:g} s")

    def _dismiss(self, post: Post, why: str | None = None) -> None:
        """Ask a supervisor that runs no worker to exit. It is forgotten when it hangs up."""
        self._withdraw(post, f"was refused: {why}")
        if post.line is None:
            self._forget(post, "")
        elif not post.dismissed:
            post.dismissed = True
            self._transmit(post.line, pack("end", why))

    def _forget(self, post: Post, reason: str) -> None:
        self._withdraw(post, reason)
        self._lines.pop(post.line, None)
        self._placement.started.pop(post.token or "", None)
        self._release(post)

    def _withdraw(self, post: Post, reason: str) -> None:
        self._placement.close(post)
        self._idle_since.pop(post, None)
        for seat in list(post.seats):
            self._placement.remove(seat)
            self._events.append(Lost(seat.launch.identity, None, seat.last_sent, reason))
