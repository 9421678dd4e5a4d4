"""The queues of one build, and what a result owes to the queue that it ran on.

A result depends on its queue only if it used a variable that the queue's `env=` sets, or a program
that the queue's workers find elsewhere. Its inputs then have the queue's `identity`.

A build that runs nothing should open no queue, but only a `partial` of `TaskQueue` shows its `env=`
without being called. So the store keeps the names that each function's queue set, for as long as
the function's code and what it read stay the same. Where the names are unknown and a result could
depend on them, a build opens the queue to look. A check opens nothing, and doubts the result.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from types import FrameType
from typing import Any
from weakref import WeakSet

import callq
from callq.backend import Backend
from callq.pipeline.building.project import Project
from callq.pipeline.code.digest import checksum, is_atom
from callq.pipeline.code.environment import INCIDENTAL, variables_for
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.errors import DefinitionError
from callq.pipeline.graph import Target
from callq.pipeline.observed import frames, places, variables
from callq.pipeline.observed.access import Access, opened
from callq.pipeline.observed.inputs import FROM_QUEUE, Inputs, Inspector, PathInput
from callq.pipeline.observed.summary import MetadataQueries, summarise
from callq.pipeline.observed.watch import Observation, reap_tracers
from callq.pipeline.store.entries import QueueRecord
from callq.pipeline.store.store import ResultStore
from callq.pipeline.worker.bundle import can_dump
from callq.watching import package_of, watching

QueueFunction = Callable[[], "callq.TaskQueue"]
_READ_UNSEEN = "time", "datetime", "locale"  # the standard modules whose C code reads variables
_HAD_A_STAND_IN = QueueRecord("", "", [], [])
_returned: "WeakSet[callq.TaskQueue]" = WeakSet()  # by any queue's function


class Queue:
    """Where some targets run. This plain queue sets no variables, and is opened on first use.

    `stack` closes the queue as the build ends. A check has no stack, and opens nothing.
    """

    def __init__(self, name: str, function: QueueFunction, stack: ExitStack | None) -> None:
        self.name, self._function, self._stack = name, function, stack
        self._opened: callq.TaskQueue | None = None

    @property
    def is_fresh(self) -> bool:
        """Whether its workers were started for this build, and have run nothing else."""
        return self.open()._client.name is None  # Other clients share a queue that has a name.

    @property
    def identity(self) -> str:
        """The digests of its function's code and of its `env=`, with a space between them."""
        return ""

    @property
    def names(self) -> Iterable[str]:
        """The names of the variables that the queue sets for its workers."""
        return ()

    def open(self) -> "callq.TaskQueue":
        if self._opened is None:
            assert self._stack is not None
            self._stack.callback(reap_tracers)
            self._opened = self._stack.enter_context(self._make())
        return self._opened

    def close(self) -> None:
        """Shut down without waiting, since other queues may have work."""
        if self._opened is not None:
            self._opened.shutdown(wait=False)

    def discover(self) -> None:
        """In a build, open the queue if that is the only way to know `names` and `identity`."""

    def note_stand_in(self) -> None:
        """This build uses another queue in this one's place."""

    def is_cacheable_with(self, variable: str) -> bool:
        """Whether a result can be cached although its worker had another value for `variable`."""
        return self.is_fresh and (variable in INCIDENTAL or self.open()._client.backend.local)

    def used(self, inputs: Inputs, reach: Fingerprint, target: Target) -> list[str]:
        """The queue's variables that a task with these inputs depends on."""
        if not (names := set(self.names)):
            return []
        ignored = places.Ignored(target.ignore, ())
        read = {*inputs.variables, *variables_for(reach, names), *["PATH"] * inputs.ran_programs}
        read |= names - INCIDENTAL if variables.EVERY in read else set()
        return sorted(name for name in names & read if not ignored.has_variable(name))

    def change(self, inputs: Inputs, reach: Fingerprint, target: Target) -> str:
        """Why a result with these inputs would not be the same on this queue."""
        if inputs.queue:
            self.discover()
            return "" if self._is(inputs.queue) else f"its queue `{self.name}` changed"
        used = self.used(inputs, reach, target)
        return f"its queue `{self.name}` sets environment variable `{used[0]}`" if used else ""

    def add_dependencies(
        self, inputs: Inputs, used: list[str], programs: list[PathInput]
    ) -> Inputs:
        """Add what a task owes to the queue: variables, and programs that only its worker finds."""
        return inputs

    def _is(self, identity: str) -> bool:
        return identity == self.identity

    def _make(self) -> "callq.TaskQueue":
        try:
            return self._function()
        except ValueError as error:
            raise DefinitionError(str(error)) from error


class LentQueue(Queue):
    """A queue given to `make`. Its code is unknown, so no result that uses its `env=` is kept."""

    def __init__(self, name: str, queue: "callq.TaskQueue") -> None:
        self.name, self._queue = name, queue

    @property
    def is_fresh(self) -> bool:
        return False

    @property
    def names(self) -> Iterable[str]:
        given = (pair for each in self._queue._variables for pair in each.items())
        return {name for name, value in given if os.environ.get(name) != value}

    def open(self) -> "callq.TaskQueue":
        return self._queue

    def close(self) -> None:
        pass

    def add_dependencies(
        self, inputs: Inputs, used: list[str], programs: list[PathInput]
    ) -> Inputs:
        return inputs.unsure_of(used[0]) if used else inputs

    def _is(self, identity: str) -> bool:
        """A lent queue may stand in for the pipeline's own, if its `env=` is the same."""
        return identity.endswith(_digest_of_env(self._queue))


class OwnQueue(Queue):
    """A queue that a function in `Pipeline(queues=)` makes."""

    def __init__(
        self,
        name: str,
        function: QueueFunction,
        stack: ExitStack | None,
        project: Project,
        store: ResultStore,
        is_reading: bool,
    ) -> None:
        super().__init__(name, function, stack)
        self._project, self._store = project, store
        self._error: Exception | None = None
        self._reach = self._follow()  # now, before another queue's function changes a global
        self._code = _digest_of_code(self._reach)
        # As for a target, code that cannot be followed outdates nothing for `read`.
        self._unknown = "" if is_reading else next(iter(self._reach.unknown), "")

    @property
    def identity(self) -> str:
        return f"{self._record.code} {self._record.env}" if self._record else ""

    @property
    def names(self) -> Iterable[str]:
        return self._known_names() or ()

    def change(self, inputs: Inputs, reach: Fingerprint, target: Target) -> str:
        reads_unseen = reach.libraries or not reach.used.isdisjoint(_READ_UNSEEN)
        could_depend = inputs.uses_environment or reads_unseen
        if inputs.queue or (could_depend and self._known_names() is None):
            self.discover()
            if self._record is None and (doubt := self._doubt(inputs)):
                return doubt
        return super().change(inputs, reach, target)

    def _doubt(self, inputs: Inputs) -> str:
        """Why a check cannot vouch for a result, when the function has not shown its `env=`."""
        if not inputs.queue and self._store.queue(self._code) == _HAD_A_STAND_IN:
            return ""
        if self._unknown:
            return f"every `make` must look at its queue `{self.name}`, because {self._unknown}"
        if inputs.queue:  # `Queue.change` finds that the identity differs.
            return ""
        return f"its queue `{self.name}` may set a variable that it uses; `make` will look"

    def note_stand_in(self) -> None:
        """A check then doubts no result for want of a function that builds do not call."""
        if self._record is None:
            self._store.set_queue(self._code, _HAD_A_STAND_IN)

    def discover(self) -> None:
        if self._record is None and self._stack is not None:
            self.open()

    def is_cacheable_with(self, variable: str) -> bool:
        return variable in self.names or (self.is_fresh and variable in INCIDENTAL)

    def add_dependencies(
        self, inputs: Inputs, used: list[str], programs: list[PathInput]
    ) -> Inputs:
        if not used and not programs:
            return inputs
        given = inputs.variables | dict.fromkeys(used, FROM_QUEUE)
        return inputs._replace(paths=inputs.paths + programs, variables=given, queue=self.identity)

    def _make(self) -> "callq.TaskQueue":
        """The function is called once, even if it fails."""
        if self._error is None:
            try:
                return self._call()
            except Exception as error:
                error.add_note(f"This came from opening the queue `{self.name}`.")
                self._error = error
        raise self._error

    def _call(self) -> "callq.TaskQueue":
        assert self._stack is not None
        known, seen = self._record, Observation()
        # A `partial` of callq's own class reads nothing, so this process is spared an audit hook.
        with _noting_reads(seen) if self._reach.functions else nullcontext():
            queue = self._function()
        if not isinstance(queue, callq.TaskQueue):
            raise DefinitionError(f"a queue's function returns a callq.TaskQueue, not {queue!r}")
        if queue in _returned:
            raise DefinitionError(
                "a queue's function must make a new queue each time, since the build closes it; "
                "to use one queue under two names or in two builds, lend it with make(executor=)"
            )
        _returned.add(queue)
        names = sorted(set().union(*queue._variables))
        if known is None or known.names != names:
            read = self._inspector().record(seen, False, True).to_json()
            self._record = known = QueueRecord(self._code, _digest_of_env(queue), names, read)
        self._store.set_queue(self._code, known)
        # The build may change the function's globals, which must not count as an edit.
        self._stack.callback(lambda: self._store.set_queue(_digest_of_code(self._follow()), known))
        return queue

    def _known_names(self) -> Iterable[str] | None:
        if self._record:
            return self._record.names
        if type(function := self._function) is partial and function.func is callq.TaskQueue:
            env = function.keywords.get("env") or {}
            return env if isinstance(env, Mapping) else None
        return None

    @cached_property
    def _record(self) -> QueueRecord | None:
        """What the store knows of this function, unless that may be out of date."""
        record = self._store.queue(self._code)
        if self._unknown or record is None or record == _HAD_A_STAND_IN:
            return None
        return None if self._inspector().change(Inputs.from_json(record.inputs)) else record

    def _follow(self) -> Fingerprint:
        return fingerprint(self._project.origins, [self._function], kind=_OfQueue)

    def _inspector(self) -> Inspector:
        return Inspector(self._store.contents, self._store.folder, self._project.origins.roots, ())


class _OfQueue(Fingerprint):
    """Leaves out what differs from run to run: a backend's key, a launcher's jobs, a client."""

    def describe(self, value: Any) -> Any:
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if isinstance(value, Backend):
            return self.each([kind, getattr(value, "_launcher", None)])
        if package == "callq_backends":
            attributes = getattr(value, "__dict__", {}).values()
            return self.each([kind, *(x for x in attributes if is_atom(x) or type(x) is list)])
        is_librarys = package not in sys.stdlib_module_names and not self.origins.is_own(package)
        if is_librarys and not callable(value) and not can_dump(value):
            return self.digest(kind)
        return super().describe(value)


def _digest_of_code(reach: Fingerprint) -> str:
    return checksum(sorted(reach.parts.items()))


def _digest_of_env(queue: "callq.TaskQueue") -> str:
    """The same for any number of workers that all have the same variables."""
    return checksum(sorted({checksum(sorted(each.items())) for each in queue._variables}))


@contextmanager
def _noting_reads(seen: Observation) -> Iterator[None]:
    """The files and variables that the block reads, apart from those that callq does."""
    accesses: dict[tuple[str, int], Access] = {}

    def on_open(frame: FrameType, path: Any, _mode: Any, flags: int) -> None:
        packages = set(map(package_of, frames.library_frames(frame)))
        if packages.isdisjoint(("callq", "callq_backends")) and not frames.is_machinery(frame):
            access = opened(os.fsdecode(path), os.getcwd(), flags)
            accesses.setdefault((access.path, flags), access)

    def on_getenv(frame: FrameType, name: str) -> None:
        if frames.is_for_the_user(frame):
            seen.variables[name] = None

    with watching({"open": on_open, "getenv": on_getenv}, all_threads=False):
        yield
    files = summarise(accesses.values(), MetadataQueries(), lambda path: not places.is_pseudo(path))
    seen.files.uses = [use for use in files.uses if use.access.path not in files.written]
