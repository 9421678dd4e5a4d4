"""The resources and shared objects that a named pool's clients hold together.

Clients that make the same call have one resource, and a fork has its parent's shared objects. Each
is freed once no client holds it and no set-up uses it. A resource waits a little longer, for the
web process that is about to replace the last one. In a `callq pool`, a resource whose last holder
has left is a spare: it waits for the next app until a new resource is made, which may need its
memory.

A shared object is known by its id, which is an integer, and a resource by its key, which is not.
"""

import sys
from collections.abc import Callable, Container, Hashable
from math import inf
from time import monotonic

LINGER_SECONDS = 5.0
_SPARE = sys.float_info.max  # in `unheld`, marks a spare; infinity marks what a set-up uses


class Holdings:
    def __init__(self) -> None:
        self.unheld: dict[Hashable, float] = {}  # when each may be freed
        self._holders: dict[Hashable, set[int]] = {}
        self._last_holders: dict[Hashable, int] = {}  # by unheld resource

    def __contains__(self, thing: Hashable) -> bool:
        return thing in self._holders or thing in self.unheld

    def hold(self, thing: Hashable, client: int) -> None:
        self._holders.setdefault(thing, set()).add(client)
        self.forget_unheld(thing)

    def forget_unheld(self, thing: Hashable) -> None:
        self.unheld.pop(thing, None)
        self._last_holders.pop(thing, None)

    def let_go(self, thing: Hashable, client: int) -> None:
        if client in (holders := self._holders.get(thing, set())):
            holders.remove(client)
            if not holders:
                del self._holders[thing]
                self.unheld[thing] = monotonic()
                if type(thing) is not int:
                    self.unheld[thing] += LINGER_SECONDS
                    self._last_holders[thing] = client

    def let_go_of_all(self, client: int) -> None:
        for thing in list(self._holders):
            self.let_go(thing, client)

    def keep_as_spares(self, client: int) -> None:
        """Keep the resources that this client held last, even if it dropped them before leaving."""
        self.unheld |= {
            thing: _SPARE for thing, last in self._last_holders.items() if last == client
        }

    def give_up_spares(self) -> None:
        """Free the spares after a delay: the app with the new resource may yet ask for them."""
        due = monotonic() + LINGER_SECONDS
        self.unheld |= {thing: due for thing, when in self.unheld.items() if when == _SPARE}

    def reconsider(self) -> None:
        """The set-ups have changed, so what was in use may no longer be."""
        self.unheld |= {thing: 0.0 for thing, when in self.unheld.items() if when == inf}

    def find_unwanted(self, find_used: Callable[[], Container[Hashable]]) -> list[Hashable]:
        """The things to free now; the caller then calls `forget_unheld`. Things in use stay."""
        now = monotonic()
        due = [thing for thing, when in self.unheld.items() if when <= now]
        used = find_used() if due else ()
        self.unheld |= {thing: inf for thing in due if thing in used}
        return [thing for thing in due if thing not in used]
