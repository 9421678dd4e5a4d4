"""Which supervisor runs which worker."""

import secrets
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from callq.backend import Launch
from callq_backends.remote.notes import Unpacker


@dataclass(eq=False)
class Post:
    """A supervisor, as the relay knows it: one that it started, or a volunteer."""

    token: str | None = None  # by which one that was started says who it is
    place: int | None = None
    line: Hashable = None  # None until it connects
    name: str = ""  # of its machine; empty until it has said hello
    room: int = 0  # the most workers that a volunteer takes
    seats: set["Seat"] = field(default_factory=set)
    unpacker: Unpacker = field(default_factory=Unpacker)
    missed_beats: int = 0
    dismissed: bool = False


@dataclass(eq=False)
class Seat:
    """A launch, until it is lost."""

    launch: Launch
    post: Post | None = None
    last_sent: int = 0


class Placement:
    def __init__(self, place_of: Callable[[int], int | None]) -> None:
        self._place_of = place_of
        self.seats: dict[int, Seat] = {}  # by identity
        self.open: set[Seat] = set()  # no supervisor has been told of these
        self.started: dict[str, Post] = {}  # by token
        self._places: dict[int, Post] = {}
        self._volunteers: list[Post] = []
        self.changed = False

    def add(self, launch: Launch) -> None:
        seat = self.seats[launch.identity] = Seat(launch)
        self.open.add(seat)
        self.changed = True

    def remove(self, seat: Seat) -> None:
        del self.seats[seat.launch.identity]
        self.open.discard(seat)
        if seat.post is not None:
            seat.post.seats.remove(seat)
        self.changed = True

    def arrive(self, post: Post) -> None:
        if post.token is None:
            self._volunteers.append(post)
        self.changed = True

    def close(self, post: Post) -> None:
        """Give it no more workers."""
        if post in self._volunteers:
            self._volunteers.remove(post)
        if post.place is not None and self._places.get(post.place) is post:
            del self._places[post.place]

    def is_closed(self, post: Post) -> bool:
        if post.place is None:
            return post not in self._volunteers
        return self._places.get(post.place) is not post

    def choose(self) -> Iterator[tuple[Seat, Post]]:
        """A supervisor for each open seat, lowest index first. One that is here beats waiting."""
        self.changed = False
        spare = [post for post in self._volunteers if len(post.seats) < post.room]
        for seat in sorted(self.open, key=lambda seat: seat.launch.worker):
            place = self._place_of(seat.launch.worker)
            post = None if place is None else self._places.get(place)
            if spare and (post is None or not post.name):
                post = min(spare, key=lambda post: len(post.seats) / post.room)
                if len(post.seats) + 1 == post.room:
                    spare.remove(post)
            elif post is None and place is not None:
                token = secrets.token_hex(8)
                post = self._places[place] = self.started[token] = Post(token, place)
            if post is not None:
                yield seat, post

    def give(self, seat: Seat, post: Post) -> None:
        if seat.post is not None:
            seat.post.seats.remove(seat)
        seat.post = post
        post.seats.add(seat)
        if post.name:
            self.open.remove(seat)
