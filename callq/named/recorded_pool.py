"""A named queue's pool, which starts from the files in its folder, and keeps them up to date."""

import logging
import pickle
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from callq import shipping
from callq.errors import CallqError
from callq.named.messages import Founding, Imported, KeyChanges, Welcome
from callq.named.record import Record
from callq.named.session_keys import KeysInFile
from callq.named.shared_pool import SharedPool
from callq.named.state import FOUNDING, Index, State
from callq.plugins import make_backend
from callq.shipping.sources import Source
from callq.wire.notices import Logged, Reply
from callq.wire.requests import Join, LostKeys, Request, SetUp, Swap


class RecordedPool(SharedPool):
    def __init__(self, state: State, record: Record) -> None:
        index = state.load()
        founding: Founding = state.get(FOUNDING)
        recipe = founding.plan.backend
        backend = make_backend(recipe) if isinstance(recipe, str) else pickle.loads(recipe)
        super().__init__(backend, founding.plan, founding.project)
        self._state, self._record, self._is_saved = state, record, True
        self._unread: deque[Logged] = deque(maxlen=100)  # this process's log, until a client comes
        self._seen, self._resize = index.seen, index.resize
        self._keys = KeysInFile(state, index.keys)
        self._opening = self._open(founding, index)

    def _open(self, founding: Founding, index: Index) -> list[Request]:
        """The requests that restore the state. A resource stays until some client has held it."""
        opening: list[Any] = [Join(self.owner, founding.settings, None, founding.failure)]
        opening += [] if index.resize is None else [index.resize]
        opening.append(LostKeys(self.owner, self._keys.read()))
        setups = {}
        for id in (*index.steps, *index.shelved):
            self._settings_for[id], setups[id], shares = self._state.get(id)
            opening += shares
            for share in shares:
                self._holdings.hold(share.id, self.owner)
        self._holdings.let_go_of_all(self.owner)
        self._shelved = {setups[id].key: setups[id] for id in index.shelved}
        return [*opening, *self._restoring([setups[id] for id in index.steps])]

    def _needs_review(self) -> bool:
        return super()._needs_review() or bool(self._record.unsaved) or not self._is_saved

    def _review(self, outgoing: list[Any]) -> None:
        self._record.add(())
        if not self._is_saved:
            self._note_setups()
        super()._review(outgoing)

    def _admit(self, request: Any, outgoing: list[Any]) -> list[Any]:
        admitted = []
        match request:
            case Imported():
                self._record.add(request.sources)
            case Logged():
                self._unread.append(request)
            case _:
                admitted = super()._admit(request, outgoing)
        while self._unread and self.clients:
            outgoing.append(self._route(self._unread.popleft()))
        return admitted

    def _describe(self, client: int, missing: list[int]) -> Welcome:
        opened = {name: getattr(self.backend, name) for name in self.backend.known_once_open}
        welcome = super()._describe(client, missing)
        return welcome._replace(unsaved=list(self._record.unsaved), opened=opened)

    def _note_sources(self, found: Iterable[Sequence[str]]) -> None:
        self._record.add(Source(*each) for each in found)

    def _write_ahead(self, request: SetUp | Swap) -> Reply | None:
        """A set-up that cannot be saved for the next process must not begin."""
        try:
            self._state.put(
                request.task.id, self._step_of(request, self.clients.get(request.client))
            )
        except OSError as cause:
            error = CallqError(f"the pool could not record it in the temporary folder: {cause}")
            return Reply(0, 0, 0, 0.0, (), 0, shipping.replies.encode_error(error))
        return None

    def _note_keys(self, changes: KeyChanges, outgoing: list[Any]) -> None:
        self._keys.unsaved |= changes
        if self._is_saved:  # otherwise the next review tries
            self._note_setups()

    def _note_setups(self) -> None:
        """Save the state. A resource that does not fit is left to its clients, which replay it."""
        super()._note_setups()
        setups, error = self._scheduler.setups, None
        for setup in (each for each in setups if each.task.id not in self._state):
            try:
                self._state.put(id := setup.task.id, self._step_of(setup, self._settings_for[id]))
            except OSError as cause:
                error = cause
        steps = [setup.task.id for setup in setups if setup.task.id in self._state]
        shelved = [setup.task.id for setup in self._shelved.values()]
        try:
            self._keys.write()
        except OSError as cause:
            error = cause
        index = Index(steps, shelved, self._seen, self._resize, list(self._keys.parts))
        try:
            self._state.save(index, {*self._settings_for, *index.keys})
        except OSError as cause:
            error = cause
        if error and self._is_saved:
            logging.getLogger("callq").error("the pool's state could not be saved: %s", error)
        self._is_saved = error is None
