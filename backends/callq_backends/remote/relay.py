"""The queue's side of every remote backend. A subclass moves bytes and starts supervisors.

`launch` adds a slot, and `poll` gives each open slot to a supervisor (a `Peer`), starting one if
need be; `placement.py` chooses. Once that supervisor has said hello, it is told to launch the
worker. From then on the pool's calls become notes to the supervisor, and its notes become events
(`notes.py`). When a link closes or falls silent, every worker of that supervisor is `Lost`.

All state belongs to the pool's thread. Other threads go through `_later`.
"""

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
from callq_backends.remote.placement import Peer, Placement, Slot

# A supervisor outlasts its last worker by this long, so a replacement needs no new batch job.
_LINGER_SECONDS = 1.0
_HANG_UP_SECONDS = 1.0


class Relay(Backend):
    """A supervisor holds its workers' tokens. If it is lost, all that it was sent may have run."""

    can_interrupt = can_kill = can_recall = True
    local = False

    def __init__(self, liveness: float) -> None:
        self.liveness = arguments.seconds("liveness", liveness)
        if not 0.1 <= self.liveness <= 86400:
            raise ValueError(f"liveness must be between 0.1 and 86400 seconds, not {liveness!r}")

    # What a subclass provides. In return it calls `_received`, `_closed` and `_failed`.

    @abstractmethod
    def _place(self, worker: int) -> int | None:
        """Workers with one place share a supervisor. None waits for one started by hand."""

    @abstractmethod
    def _start(self, token: str, launch: Launch) -> None:
        """Start a supervisor for the place of this launch, without waiting for it."""

    @abstractmethod
    def _release(self, peer: Peer) -> None:
        """Hang up on a supervisor, and stop whatever was started for it."""

    @abstractmethod
    def _transmit(self, link: Any, pieces: list[Frame]) -> None:
        """Send without blocking."""

    def _exchange(self) -> None:
        """Move the bytes that can be moved now."""

    def _longest_wait(self) -> float:
        """How long `_exchange` can wait if no descriptor turns readable."""
        return inf

    def _admit(self, peer: Peer) -> tuple[str | None, list[str]]:
        """Called at a supervisor's hello. Returns the folder and module path that it should use."""
        return None, []

    # What the queue calls.

    def open(self) -> None:
        self._placement = Placement(self._place)
        self._links: dict[Hashable, Peer] = {}
        self._idle_since: dict[Peer, float] = {}
        self._events: list[Event] = []
        self._callbacks: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._warnings = LogOnce()
        self._next_beat = 0.0
        self._waker = Waker()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._waker.reading, selectors.EVENT_READ, self._waker.clear)

    def launch(self, launch: Launch) -> None:
        self._placement.add(launch)

    def send(self, identity: int, messages: Sequence[Message]) -> None:
        if slot := self._placement.slots.get(identity):
            slot.last_sent = messages[-1][0] or slot.last_sent
            self._send_note(identity, notes.pack_messages(identity, messages))

    def recall(self, identity: int) -> None:
        self._send_note(identity, pack("recall", identity))

    def signal(self, identity: int, data: bytes) -> None:
        self._send_note(identity, pack("signal", identity, frames=[data]))

    def pause_output(self, identity: int, paused: bool) -> None:
        self._send_note(identity, pack("pause", identity, paused))

    def kill(self, identity: int, gently: bool = False) -> None:
        slot = self._placement.slots.get(identity)
        if slot is not None and slot in self._placement.open:
            self._free_slot(slot, Lost(identity, reason="was no longer wanted"))
        else:
            self._send_note(identity, pack("kill", identity, gently))

    def wake(self) -> None:
        self._waker.wake()

    def poll(self, timeout: float | None) -> Sequence[Event]:
        # Slots are filled here, not when a worker is lost: its index is about to be launched again.
        if self._placement.changed:
            self._fill_slots()
        wait = 0.0 if self._events else min(self._next_timer() - monotonic(), self._longest_wait())
        for key, _ in self._selector.select(wait if timeout is None else min(wait, timeout)):
            if key.data is not None:
                key.data()
        self._exchange()
        for _ in range(len(self._callbacks)):
            callback, args = self._callbacks.popleft()
            callback(*args)
        self._run_timers(monotonic())
        events, self._events = self._events, []
        self._warnings.log()
        return events

    def close(self) -> None:
        for slot in list(self._placement.slots.values()):
            self._placement.remove(slot)
        for peer in self._peers():
            self._dismiss(peer)
        # A supervisor that hangs up may dial again at once, and is not waited for a second time.
        leaving, deadline = set(self._links), monotonic() + _HANG_UP_SECONDS
        while not leaving.isdisjoint(self._links) and (left := deadline - monotonic()) > 0:
            self.poll(left)
        for peer in self._peers():
            self._forget(peer, "")
        self._selector.close()
        self._waker.close()

    # What a subclass reports, on the pool's thread or by way of `_later`.

    def _later(self, callback: Callable[..., None], *args: Any) -> None:
        """Have the pool's thread do something. Safe in any thread."""
        self._callbacks.append((callback, args))
        self.wake()

    def _received(self, link: Hashable, data: Frame) -> None:
        """Bytes from a peer that has proved who it is."""
        peer = self._links.get(link) or self._links.setdefault(link, Peer(link=link))
        if peer.dismissed:
            return
        peer.missed_beats = 0
        try:
            for fields, frames in peer.unpacker.feed(data):
                if not peer.name:
                    peer = self._on_hello(peer, **fields[1])
                elif not peer.dismissed:
                    self._on_note(peer, fields, frames)
        except (LookupError, MemoryError, OSError, OverflowError, TypeError, ValueError) as error:
            if not peer.name:
                self._warnings.add(f"refused a worker that made no sense: {error}")
            self._forget(peer, f"was lost: its supervisor made no sense ({error!r})")

    def _closed(self, link: Hashable) -> None:
        if peer := self._links.get(link):
            self._forget(peer, f"was lost with its connection to {peer.name}")

    def _failed(self, token: str, why: str) -> None:
        """A launch has ended. If its supervisor had connected, `_closed` reports that instead."""
        if (peer := self._placement.started.get(token)) and not peer.name:
            self._warnings.add(f"a launch failed: {why}", about=peer.place)
            self._forget(peer, f"could not be launched: {why}")

    def _peers(self) -> set[Peer]:
        return {*self._links.values(), *self._placement.started.values()}

    def _send_note(self, identity: int, pieces: list[Frame]) -> None:
        if (slot := self._placement.slots.get(identity)) and slot.peer and slot.peer.name:
            self._transmit(slot.peer.link, pieces)

    def _on_hello(
        self, peer: Peer, host: str, versions: dict[str, str], token: str | None, **about: Any
    ) -> Peer:
        if (started := self._placement.started.get(token or "")) and not started.name:
            started.link, started.unpacker = peer.link, peer.unpacker
            peer = self._links[peer.link] = started
        peer.name = host or "its machine"
        if about.get("client"):
            self._dismiss(peer, "this address is for workers; use that of `callq pool --listen`")
        elif refusal := mismatch(f"the worker on {peer.name}", versions):
            self._warnings.add(f"refused a worker: {refusal}")
            self._dismiss(peer, refusal)
        elif token != peer.token:
            self._dismiss(peer, "the queue no longer wants this launch")
        else:
            peer.capacity = int(about["workers"])
            self._transmit(peer.link, pack("welcome", self.liveness, *self._admit(peer)))
            self._placement.arrive(peer)
        return peer

    def _on_note(self, peer: Peer, fields: list[Any], frames: Sequence[Any]) -> None:
        match fields:
            case ["messages", identity] if self._holds(peer, identity):
                self._events.append(Spoke(identity, frames))
            case ["recalled", identity, last] if self._holds(peer, identity):
                self._events.append(Recalled(identity, last))
            case ["printed", identity, stream] if self._holds(peer, identity):
                self._events.append(Printed(identity, stream, bytes(frames[0])))
            case ["joined", identity, pid] if self._holds(peer, identity):
                self._events.append(Joined(identity, pid))
            case ["lost", identity, exitcode, last, reason] if self._holds(peer, identity):
                reason = f"{reason or describe_exit(exitcode)} on {peer.name}"
                self._free_slot(
                    self._placement.slots[identity], Lost(identity, exitcode, last, reason)
                )
            case ["draining"]:
                self._placement.close(peer)
                self._events += [Leaving(slot.launch.identity) for slot in peer.slots]
                self._note_if_idle(peer)

    def _holds(self, peer: Peer, identity: int) -> bool:
        return self._placement.slots.get(identity) in peer.slots

    def _fill_slots(self) -> None:
        for slot, peer in self._placement.choose():
            launch, passed_over = slot.launch, slot.peer
            is_new = not peer.slots and peer not in self._idle_since
            self._idle_since.pop(peer, None)
            self._placement.give(slot, peer)
            if passed_over is not None:
                self._note_if_idle(passed_over)
            if peer.name:
                # Nobody watches the streams of a supervisor that the queue started.
                capture = launch.capture or peer.token is not None
                order = launch.identity, launch.worker, dict(launch.env), capture
                template = launch.preload, launch.generation
                note = pack("launch", *order, *template, frames=[launch.settings])
                self._transmit(peer.link, note)
            elif is_new and peer.token is not None:
                self._start(peer.token, launch)

    def _free_slot(self, slot: Slot, lost: Lost) -> None:
        self._placement.remove(slot)
        self._events.append(lost)
        if slot.peer is not None:
            self._note_if_idle(slot.peer)

    def _note_if_idle(self, peer: Peer) -> None:
        if not peer.slots and self._placement.is_closed(peer):
            self._dismiss(peer)
        elif not peer.slots and peer.token is not None:
            self._idle_since[peer] = monotonic()

    def _next_timer(self) -> float:
        longest_idle = next(iter(self._idle_since.values()), inf)
        return min(self._next_beat, longest_idle + _LINGER_SECONDS)

    def _run_timers(self, now: float) -> None:
        if now < self._next_timer():
            return
        for peer, since in list(self._idle_since.items()):
            if now >= since + _LINGER_SECONDS:
                self._dismiss(peer)
        if now >= self._next_beat:
            self._next_beat = now + self.liveness / BEATS
            for peer in list(self._links.values()):
                peer.missed_beats += 1
                if peer.missed_beats >= BEATS:
                    self._forget(peer, f"was lost: {peer.name} was silent for {self.liveness:g} s")

    def _dismiss(self, peer: Peer, why: str | None = None) -> None:
        """Ask a supervisor that runs no worker to exit. It is forgotten when it hangs up."""
        self._withdraw(peer, f"was refused: {why}")
        if peer.link is None:
            self._forget(peer, "")
        elif not peer.dismissed:
            peer.dismissed = True
            self._transmit(peer.link, pack("end", why))

    def _forget(self, peer: Peer, reason: str) -> None:
        self._withdraw(peer, reason)
        self._links.pop(peer.link, None)
        self._placement.started.pop(peer.token or "", None)
        self._release(peer)

    def _withdraw(self, peer: Peer, reason: str) -> None:
        self._placement.close(peer)
        self._idle_since.pop(peer, None)
        for slot in list(peer.slots):
            self._placement.remove(slot)
            self._events.append(Lost(slot.launch.identity, None, slot.last_sent, reason))
