"""Which supervisor runs which worker.

A launcher's workers are grouped into places, and each place has one supervisor that the queue
starts. Supervisors that were started by hand have no place, and take any worker up to their
capacity. This module only keeps the records and chooses; the relay acts.
"""

import secrets
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from callq.backend import Launch
from callq_backends.remote.notes import Unpacker


@dataclass(eq=False)
class Peer:
    """A supervisor, as the relay knows it. It was started either by the queue or by hand."""

    token: str | None = None  # identifies a supervisor that the queue started
    place: int | None = None
    link: Hashable = None  # None until it connects
    name: str = ""  # the machine's name; empty until the supervisor has said hello
    capacity: int = 0  # the most workers that a supervisor started by hand takes
    slots: set["Slot"] = field(default_factory=set)
    unpacker: Unpacker = field(default_factory=Unpacker)
    missed_beats: int = 0
    dismissed: bool = False


@dataclass(eq=False)
class Slot:
    """One worker, from its launch until it is lost."""

    launch: Launch
    peer: Peer | None = None
    last_sent: int = 0


class Placement:
    def __init__(self, place_of: Callable[[int], int | None]) -> None:
        self._place_of = place_of
        self.slots: dict[int, Slot] = {}  # by identity
        self.open: set[Slot] = set()  # slots that no supervisor has been told to launch
        self.started: dict[str, Peer] = {}  # by token
        self._places: dict[int, Peer] = {}
        self._manual: list[Peer] = []
        self.changed = False

    def add(self, launch: Launch) -> None:
        slot = self.slots[launch.identity] = Slot(launch)
        self.open.add(slot)
        self.changed = True

    def remove(self, slot: Slot) -> None:
        del self.slots[slot.launch.identity]
        self.open.discard(slot)
        if slot.peer is not None:
            slot.peer.slots.remove(slot)
        self.changed = True

    def arrive(self, peer: Peer) -> None:
        if peer.token is None:
            self._manual.append(peer)
        self.changed = True

    def close(self, peer: Peer) -> None:
        """Give this supervisor no more workers."""
        if peer in self._manual:
            self._manual.remove(peer)
        if peer.place is not None and self._places.get(peer.place) is peer:
            del self._places[peer.place]

    def is_closed(self, peer: Peer) -> bool:
        if peer.place is None:
            return peer not in self._manual
        return self._places.get(peer.place) is not peer

    def choose(self) -> Iterator[tuple[Slot, Peer]]:
        """A supervisor for each open slot, lowest index first. A connected one is preferred."""
        self.changed = False
        spare = [peer for peer in self._manual if len(peer.slots) < peer.capacity]
        for slot in sorted(self.open, key=lambda slot: slot.launch.worker):
            place = self._place_of(slot.launch.worker)
            peer = None if place is None else self._places.get(place)
            if spare and (peer is None or not peer.name):
                peer = min(spare, key=lambda peer: len(peer.slots) / peer.capacity)
                if len(peer.slots) + 1 == peer.capacity:
                    spare.remove(peer)
            elif peer is None and place is not None:
                token = secrets.token_hex(8)
                peer = self._places[place] = self.started[token] = Peer(token, place)
            if peer is not None:
                yield slot, peer

    def give(self, slot: Slot, peer: Peer) -> None:
        if slot.peer is not None:
            slot.peer.slots.remove(slot)
        slot.peer = peer
        peer.slots.add(slot)
        if peer.name:
            self.open.remove(slot)
