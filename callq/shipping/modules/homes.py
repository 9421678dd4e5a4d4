"""Where each object in the user's modules was first seen, which is its home.

Several globals may hold one object, as after `from config import settings`. The object is outlined
at its home alone, and anywhere else is known by identity. So an edit of it is one change, and it
stays one object in a worker.
"""

from collections.abc import Iterable
from typing import Any

from callq.shipping.importable import Address, globals_of
from callq.shipping.modules import outlines
from callq.shipping.modules.baselines import Baseline
from callq.shipping.modules.comparing import Action, Change
from callq.shipping.modules.outlines import Homes, Outline


class HomeIndex(Homes):
    """The homes of one process, by id. Each `Baseline` adds those of its own objects."""

    def __init__(self, baselines: dict[str, Baseline]) -> None:
        self._baselines = baselines
        self.shared: set[Address] = set()  # globals that began with an object in common
        self._borrowed: Homes = {}  # the first home of each such object

    def add_borrowed(self, baseline: Baseline) -> None:
        self.shared |= baseline.sharing
        self._borrowed |= baseline.borrowed

    def add_taken(self, others: Iterable[Baseline], importers: list[str]) -> None:
        """An assigned object gets a home once an import takes it, so that workers share it too."""
        changed = [each for each in others if each.changes()]
        taken = {id(x) for name in importers for x in globals_of(name).values()} if changed else ()
        for latest in (each.latest_homes for each in reversed(changed)):  # the earliest module wins
            places = {latest[key][0] for key in latest.keys() & taken}
            self.update({key: home for key, home in latest.items() if home[0] in places})

    def at_home(self, outline: Any) -> Any:
        """The outline at an object's home, in place of a baseline's that only refers to it."""
        is_known = type(outline) is Outline and outline.form is outlines.Form.IDENTITY
        if is_known and (home := self._borrowed.get(outline.id)):
            (module, name), path = home
            found = module in self._baselines and self._baselines[module].outlines.get(name)
            found = outlines.outline_at(found, path)
            if type(found) is Outline and found[1:3] == outline[1:3]:
                return found
        return outline

    def whole_if_taken(self, changes: list[Change]) -> list[Change]:
        """An assigned object that an import has taken must stay one object, so it goes whole."""
        first = changes[0] if changes else None
        if first and first[:2] == ((), Action.COPY) and first.outline.id in self._borrowed:
            return [first._replace(action=Action.PUT)]
        return changes
