"""A global or a class attribute in the caller: its last pickle, and whether that is up to date.

Each variable has a pickle of its own, with a version. The fingerprint is taken from the very bytes
that are kept for sending, so a version describes them exactly, whatever other threads do. All that
is known about a version lies in one `Sent`, which a Ctrl-C cannot leave half written.

A version is a count of changes, followed by a digest. So processes that run one script give equal
values equal versions, and a worker that serves them all keeps what it has done to its copy.
"""

import itertools
import logging
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from callq import _compat
from callq.backend import Frame
from callq.errors import SerializationError
from callq.shipping.objects import imported
from callq.shipping.objects.fingerprints import Fingerprint, digest, held_by, identical, is_noise
from callq.shipping.objects.frozen import are_frozen, is_frozen
from callq.shipping.objects.pickling import Body, TooLarge
from callq.shipping.objects.replies import unsendable
from callq.shipping.objects.shared import SharedObject
from callq.shipping.script import aliases
from callq.shipping.script.aliases import Loan
from callq.shipping.script.picklers import GlobalPickler, Needs
from callq.wire.messages import LARGE

if TYPE_CHECKING:
    from callq.shipping.script.graph import Script

_COSTLY = 1.0  # seconds of checking, after which the user is warned
_WORTH_A_COUNTER = 1000  # items in a dict
_TRIES = 10
_serials = itertools.count(1)
thread_time = getattr(time, "thread_time", time.perf_counter)  # Pyodide has no clock for a thread


class Attempt:
    """One pickling of a value. The frames still alias the value's memory."""

    body: Body
    frames: list[Frame]
    error: Exception | None = None
    is_sent = False  # whether the bytes are those of the current version

    def __init__(self, pickler: GlobalPickler, loans: list[Loan]) -> None:
        self.pickler, self.loans = pickler, loans
        self.known = sum(len(loan.objects) for loan in loans)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self.body, self.frames, self.known)

    @cached_property
    def memo(self) -> Any:
        return self.pickler.memo.copy()

    @cached_property
    def members(self) -> dict[int, tuple[int, Any]]:
        return aliases.borrowable(self.memo, self.known)

    @property
    def needs(self) -> Needs:
        return [*(loan.lender for loan in self.loans), *self.pickler.needs]


class QuickCheck(NamedTuple):
    """How to tell that a value is unchanged without pickling it, and what it then needs."""

    read: list[tuple[Any, list[Any]]]
    counter: tuple[Any, int] | None  # a large dict's count of edits, and what it was
    members: list[Any]  # held, so that their ids are not reused
    needs: Needs

    def holds(self) -> bool:
        for holder, parts in self.read:
            if not identical(held_by(holder), parts):
                return False
        return self.counter is None or self.counter[0].value == self.counter[1]


class Sent(NamedTuple):
    version: int
    # Whether a value is the very object that was sent.
    is_same_object: Callable[[Any], bool]
    fingerprint: Fingerprint
    equivalent: Fingerprint  # one that differs at most in which equal strings are one object
    entry: tuple[Any, ...]  # see `updates.Entry`
    frames: list[SharedObject]
    loans: list[Loan]
    members: dict[int, int]
    watch: QuickCheck | None


class Checks:
    """The variables that one `submit` has checked. Each is checked once, however it is reached."""

    limit: int | None = None  # the largest pickle allowed, while optional nodes are being checked

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.done: dict[Variable, Attempt | QuickCheck] = {}
        self.active: set[Variable] = set()


class Variable:
    """A node whose value travels as a pickle of its own. A subclass says where the value lies."""

    kept = None
    sent: Sent | None = None
    is_fixed = False  # true of a library's bookkeeping, taken to change only by being rebound
    with_locks = True
    withheld: str | None = None  # why the value is not being sent
    _too_large: Callable[[Any], bool] | None = None
    _seconds = 0.0
    _changes = 0

    def __init__(self, script: "Script", slot: tuple[Any, Any], module: str, title: str) -> None:
        self._script, self.slot, self.module, self.title = script, slot, module, title

    def value(self) -> Any:
        raise NotImplementedError

    @property
    def version(self) -> int:
        return self.sent.version if self.sent else 0

    def next_version(self) -> int:
        """A version higher than any so far. Its low 128 bits are left for a digest."""
        self._script.note_change()
        self._changes += 1
        return self._changes << 128

    def refresh(self) -> Needs:
        return self._check().needs

    def is_unchanged(self) -> bool:
        """Whether the value is known to be unchanged without pickling it. Lenders are not asked."""
        sent = self.sent
        return bool(
            sent and sent.watch and sent.is_same_object(self.value()) and sent.watch.holds()
        )

    def is_rebound(self) -> bool:
        return self.sent is not None and not self.sent.is_same_object(self.value())

    def positions(self, objects: list[Any]) -> list[int | None]:
        if self not in self._script.checks.active and not self.is_rebound():
            with suppress(SerializationError):
                return self._positions(self._check(), objects)
        return [None] * len(objects)

    def _positions(self, check: Attempt | QuickCheck, objects: list[Any]) -> list[int | None]:
        if isinstance(check, QuickCheck):
            members = self.sent.members if self.sent else {}
            return [members.get(id(each)) for each in objects]
        if not check.is_sent:  # the worker's memo would be in another order
            self._keep(self.value(), check, None)
        return [entry and entry[0] for entry in map(check.memo.get, map(id, objects))]

    def _check(self) -> Attempt | QuickCheck:
        checks = self._script.checks
        if (check := checks.done.get(self)) is not None:
            return check
        value = self.value()
        if checks.limit is not None and self._too_large and self._too_large(value):
            raise SerializationError(f"{self.title} is too large")
        checks.active.add(self)
        began, is_repeated = (
            thread_time(),
            self.sent is not None and self.sent.is_same_object(value),
        )
        try:
            check = checks.done[self] = self._compare(value) or self._send(value)
        finally:
            checks.active.discard(self)
        if is_repeated and isinstance(check, Attempt):
            self._add_cost(thread_time() - began)
        return check

    def _compare(self, value: Any) -> Attempt | QuickCheck | None:
        """The check that shows the value to be unchanged, or None if it has changed."""
        sent = self.sent
        if (
            sent is None
            or not sent.is_same_object(value)
            or not all(loan.holds() for loan in sent.loans)
        ):
            return None
        if sent.watch and sent.watch.holds():
            return sent.watch
        counter = _counter(value)
        attempt = self._dump(value, sent.loans)
        if attempt.error or not self._is_same(sent, value, attempt):
            return None
        if sent.watch and self.sent and attempt.is_sent:
            self.sent = self.sent._replace(watch=self._watch(value, attempt, counter))
        return attempt

    def _is_same(self, sent: Sent, value: Any, attempt: Attempt) -> bool:
        old, new = sent.fingerprint, attempt.fingerprint
        attempt.is_sent = new == old
        if attempt.is_sent or new == sent.equivalent:
            return True
        if new.digests != old.digests:
            return False
        if attempt.pickler.may_vary:
            more = [self._dump(value, sent.loans) for _ in range(2)]
            if not any(each.error or each.fingerprint == new for each in more):
                return is_noise(old, [new, *(each.fingerprint for each in more)])
        if len(old.pickle) != len(new.pickle) < LARGE and is_noise(old, [new]):
            self.sent = sent._replace(equivalent=new)
            return True
        return False

    def _add_cost(self, seconds: float) -> None:
        before, self._seconds = self._seconds, self._seconds + seconds
        if before < _COSTLY <= self._seconds:
            logging.getLogger("callq").warning(
                "%s is checked for edits at each submit, which has cost %.1f s so far. If it does "
                "not change, bind that name to queue.share(...) of it, which is never checked.",
                self.title,
                self._seconds,
            )

    def _send(self, value: Any) -> Attempt:
        """Makes a new version.

        The value is pickled again until nothing more can be borrowed. An object that fails to
        pickle may be borrowed too.
        """
        counter = _counter(value)
        if imported.has_identity(value) or callable(value):
            imported.index.update(reread=not self.sent or not self.sent.is_same_object(value))
        loans = self._borrow([value], is_root=True)
        while True:
            attempt = self._dump(value, loans)
            more = self._borrow([each for _, each in attempt.members.values()], is_root=False)
            if attempt.error and not more and id(attempt.pickler.last) not in _ids(loans):
                more = self._borrow([attempt.pickler.last], is_root=True)
            if not more:
                break
            loans = loans + more
        if isinstance(attempt.error, TooLarge):
            self._too_large = _identity_test(value)
        if attempt.error:
            raise unsendable(self.title, "pickled", attempt.error) from attempt.error
        self._keep(value, attempt, counter)
        return attempt

    def _borrow(self, objects: list[Any], is_root: bool) -> list[Loan]:
        wanted: dict[Any, list[Any]] = {}
        for each in objects:
            if lender := self._script.lender_of(each, self, is_root):
                wanted.setdefault(lender, []).append(each)
        return [loan for item in wanted.items() if (loan := Loan.of(*item)).objects]

    def _dump(self, value: Any, loans: list[Loan]) -> Attempt:
        known = [each for loan in loans for each in loan.objects]
        for _ in range(_TRIES):
            attempt = Attempt(pickler := self._pickler(known), loans)
            pickler.root = value
            try:
                attempt.body, attempt.frames = pickler.pack(value, copy=False)
                pickler.needs += self._named_by(value)
            except Exception as error:
                attempt.error = error
                if type(error) is RuntimeError and "during iteration" in str(error):
                    continue  # another thread is editing the value
            break
        return attempt

    def _pickler(self, known: list[Any]) -> GlobalPickler:
        return GlobalPickler(self._script, known, self._script.checks.limit, self.with_locks)

    def _named_by(self, value: Any) -> Needs:
        """The globals that the value's strings name."""
        return []

    def _keep(self, value: Any, attempt: Attempt, counter: tuple[Any, int] | None) -> None:
        shared = [self._script.share_frame(frame) for frame in attempt.frames]
        frames = [each for each, _ in shared]
        copies = [copy for _, copy in shared]
        fingerprint = Fingerprint.of(attempt.body, copies, attempt.known)
        lent = tuple((loan.lender.slot, loan.positions) for loan in attempt.loans)
        sources = self.slot, lent, [loan.version for loan in attempt.loans]
        contents = digest(repr((sources, fingerprint.digests, digest(fingerprint.pickle))).encode())
        version = self.next_version() + int.from_bytes(contents)
        label = attempt.pickler.random and (self.module, self.title)
        entry = version, attempt.body, tuple(each.id for each in frames), lent, label
        watch = self._watch(value, attempt, counter)
        members = self._lasting_members(value, attempt)
        is_same_object = _identity_test(value)
        self.sent = Sent(
            version,
            is_same_object,
            fingerprint,
            fingerprint,
            entry,
            frames,
            attempt.loans,
            members,
            watch,
        )
        attempt.is_sent = True
        self._script.holders.add(self)

    def _watch(
        self, value: Any, attempt: Attempt, counter: tuple[Any, int] | None
    ) -> QuickCheck | None:
        pickler = attempt.pickler
        borrowed = _ids(attempt.loans)
        held = [part for _, parts in pickler.read for part in parts]
        frozen = counter or id(value) in borrowed or is_frozen(value)
        frozen = frozen and all(id(part) in borrowed or is_frozen(part) for part in held)
        if not self.is_fixed and (not frozen or pickler.has_registry):
            return None
        members = [each for _, each in attempt.members.values()]
        return QuickCheck(pickler.read, counter, members, attempt.needs)

    def _lasting_members(self, value: Any, attempt: Attempt) -> dict[int, int]:
        """The objects that this variable can lend, with their positions in the memo.

        Pickling twice weeds out the temporary objects that pickling itself makes.
        """
        members: Mapping[int, Any] = {} if self.is_fixed else attempt.members
        again = members
        # The pickler met more than plain containers.
        if members and attempt.pickler.last is not None:
            again = self._dump(value, attempt.loans).memo
        return {key: position for key, (position, _) in members.items() if key in again}


def _ids(loans: list[Loan]) -> set[int]:
    return {id(each) for loan in loans for each in loan.objects}


def _counter(value: Any) -> tuple[Any, int] | None:
    """The edit counter of a large dict of frozen values, and its count. Read it before pickling."""
    if type(value) is dict and len(value) >= _WORTH_A_COUNTER:
        counter = _compat.edit_counter(value)
        count = counter and counter.value
        with suppress(RuntimeError):  # another thread is editing the dict
            if count and are_frozen(value.values()) and are_frozen(value):
                return counter, count
    return None


def _identity_test(subject: Any) -> Callable[[Any], bool]:
    """A test for this very object.

    It holds the object weakly if it can, so that it can be freed.
    """
    try:
        reference = weakref.ref(subject)
    except TypeError:
        return lambda value: value is subject
    return lambda value: value is reference() and value is not None
