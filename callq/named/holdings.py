"""The resources and shared objects that a named pool's clients hold together.

Clients that make the same call have one resource, and a fork has its parent's shared objects. Each
is freed once no client holds it and no set-up uses it. A resource waits a little longer, for the
web process that is about to replace the last one.

A shared object is known by its id, which is an integer, and a resource by its key, which is not.
"""

from collections.abc import Callable, Container, Hashable
from math import inf
from time import monotonic

LINGER_SECONDS = 5.0


class Holdings:
    def __init__(self) -> None:
        self.unheld: dict[Hashable, float] = {}  # when each may be freed
        self._holders: dict[Hashable, set[int]] = {}

    def __contains__(self, thing: Hashable) -> bool:
        return thing in self._holders or thing in self.unheld

    def hold(self, thing: Hashable, client: int) -> None:
        self._holders.setdefault(thing, set()).add(client)
        self.unheld.pop(thing, None)

    def let_go(self, thing: Hashable, client: int) -> None:
        if client in (holders := self._holders.get(thing, set())):
            holders.remove(client)
            if not holders:
                del self._holders[thing]
                self.unheld[thing] = monotonic() + (0 if type(thing) is int else LINGER_SECONDS)

    def let_go_of_all(self, client: int) -> None:
        for thing in list(self._holders):
            self.let_go(thing, client)

    def reconsider(self) -> None:
        """The set-ups have changed, so what was in use may no longer be."""
        self.unheld |= {thing: 0.0 for thing, when in self.unheld.items() if when == inf}

    def find_unwanted(self, find_used: Callable[[], Container[Hashable]]) -> list[Hashable]:
        """What should now be freed, and taken from `unheld`. What is in use stays there."""
        now = monotonic()
        due = [thing for thing, when in self.unheld.items() if when <= now]
        used = find_used() if due else ()
        self.unheld |= {thing: inf for thing in due if thing in used}
        return [thing for thing in due if thing not in used]
