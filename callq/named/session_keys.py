"""Remembering the keys of sessions, so that each raises `StateLost` after the pool's process dies.

The scheduler reports each key that it opens or closes. The next process is given the keys that were
open, and opens each as a session whose worker has gone. A named pool keeps them in its state file.
A `callq pool` has no file, so each client keeps a copy, and brings it in its `Hello`.
"""

import os
from collections.abc import Iterable
from typing import Any

from callq.named.messages import KeyChanges, Keys, KeysChanged
from callq.named.state import State
from callq.wire.requests import LostKeys, OpenKeys


def apply(keys: OpenKeys, changes: KeyChanges) -> OpenKeys:
    for name, session in changes.items():
        if session is None:
            keys.pop(name, None)
        else:
            keys[name] = session
    return keys


class KeysInFile:
    """Changes are written as new parts of the state file.

    A new part takes in the earlier ones that are less than twice its size. So there are few parts,
    and a key is written only a few times however many there are.
    """

    def __init__(self, state: State, parts: Iterable[str]) -> None:
        self._state = state
        self.parts: dict[str, KeyChanges] = {name: state.get(name) for name in parts}
        self.unsaved: KeyChanges = {}

    def read(self) -> OpenKeys:
        keys: OpenKeys = {}
        for changes in self.parts.values():
            apply(keys, changes)
        return keys

    def write(self) -> None:
        """The changes last once an index has been saved with `parts`. Raises OSError."""
        if not self.unsaved:
            return
        parts, new = dict(self.parts), self.unsaved
        while parts and len(next(reversed(parts.values()))) < 2 * len(new):
            new = parts.popitem()[1] | new
        if not parts:  # no earlier part is left for a closed key to hide
            new = dict(apply({}, new))
        self._state.put(name := f"keys {os.urandom(8).hex()}", new)
        self.parts, self.unsaved = parts | {name: new}, {}


class KeysInClients:
    """A client is sent all the keys, and then each change.

    An idle fork, or a client that was cut off, has an outdated copy. So of the copies of one
    process's keys, the newest wins.
    """

    def __init__(self) -> None:
        self._process, self._version = os.urandom(8), 0
        self._open: OpenKeys = {}
        self._followers: set[int] = set()
        self._newest: dict[bytes, Keys] = {}  # by earlier process
        self._restored: set[int] = set()  # the ids of earlier processes' sessions

    def find_lost(self, client: int, copy: Keys | None) -> LostKeys:
        """The keys of an earlier process in a client's copy, unless another has brought them."""
        if copy is None or copy.process == self._process:
            return LostKeys(client, {})
        older = self._newest.setdefault(copy.process, copy)
        if older.version > copy.version:
            return LostKeys(client, {})
        self._newest[copy.process] = copy
        closed = [id for name, (id, _) in older.open.items() if name not in copy.open]
        lost = {name: each for name, each in copy.open.items() if each[0] not in self._restored}
        self._restored.update(id for id, _ in lost.values())
        return LostKeys(client, lost, closed)

    def follow(self, client: int, outgoing: list[Any]) -> None:
        self._followers.add(client)
        outgoing.append(Keys(client, self._process, self._version, dict(self._open)))

    def unfollow(self, client: int) -> None:
        self._followers.discard(client)

    def publish(self, changes: KeyChanges, outgoing: list[Any]) -> None:
        apply(self._open, changes)
        self._version += 1
        outgoing += [KeysChanged(client, self._version, changes) for client in self._followers]
