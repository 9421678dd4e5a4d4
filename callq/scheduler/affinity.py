"""Which worker last had each key of `options(affinity=)`.

A task with such a key waits in a lane of its home worker's, which takes it in its turn. Once it has
waited `AFFINITY_WAIT_SECONDS`, a worker with nothing else to do may take it, and becomes the key's
home. The record is by index, so a replacement that can be counted on inherits a worker's keys.
"""

from collections import OrderedDict

from callq.scheduler.roster import Roster

AFFINITY_WAIT_SECONDS = 0.1
MOST_KEYS = 100_000


class Affinities:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._homes: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        self._turn = 0  # the index that is next to get a new key

    def home_of(self, key: bytes) -> int:
        """New keys go to the workers in turn, and so do those of a worker that has left."""
        roster, home = self._roster, self._homes.get(key)
        if home is None or home >= roster.size or (roster.ready and roster.is_doubtful(home)):
            choices = roster.serving() or [self._turn]
            home = min(choices, key=lambda index: (index - self._turn) % roster.size)
            home, self._turn = home % roster.size, home + 1
        self.note(key, home)
        return home

    def note(self, key: bytes, index: int) -> None:
        self._homes[key] = index
        self._homes.move_to_end(key)
        if len(self._homes) > MOST_KEYS:
            self._homes.popitem(last=False)
