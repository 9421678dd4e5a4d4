"""Watches one task in its worker, and says what it read."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, NamedTuple

from callq.pipeline.code import bytecode
from callq.pipeline.code.environment import INCIDENTAL
from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.observed import hooks, mentions, places, traits, variables
from callq.pipeline.observed.access import ABSENT, Access, absolute, accessed
from callq.pipeline.observed.events import task_accesses
from callq.pipeline.observed.readers import Readers
from callq.pipeline.observed.summary import Aspect, Curiosity, Summary, Use, summarise
from callq.shipping.objects.strings import strings_in, strings_of

if TYPE_CHECKING:
    from callq.pipeline.observed.tracer import Tracer

_ASKS_PRESENCE = {"exists", "lexists", "isfile", "is_file", "FileNotFoundError"}
_ASKS_SIZE = {"getsize", "st_size", "stat", "lstat"}
_ASKS_TIME = {
    *("getmtime", "st_mtime", "st_mtime_ns", "ST_MTIME"),
    *("st_birthtime", "cmp", "cmpfiles", "dircmp"),
}


class WatchSettings(NamedTuple):
    """How to watch the tasks of one target."""

    store: str
    ignore: tuple[str, ...]
    trace: bool
    copies_for_commands: bool
    """Whether the code copies the environment only to give it to a command."""


@dataclass
class Observation:
    files: Summary = field(default_factory=Summary)
    variables: dict[str, str | None] = field(default_factory=dict)
    """The digest of what the task got, or None where that was not seen."""
    unpickled: set[tuple[str, str]] = field(default_factory=set)
    """What it loaded by name: from a pickle, or through a library that was given the name."""
    unknown: str = ""
    """Why this may not be all that the result depends on."""
    writes_unseen: bool = False
    spells_root: bool = False
    """Whether the project's folder is written out in the code or in a variable."""

    def add(self, other: "Observation") -> None:
        """Depend on what another task read, too."""
        known = {(use.aspect, use.access.path) for use in self.files.uses}
        self.files.uses += [x for x in other.files.uses if (x.aspect, x.access.path) not in known]
        self.variables = other.variables | self.variables
        self.unpickled |= other.unpickled
        self.unknown = self.unknown or other.unknown
        self.spells_root |= other.spells_root


@cache
def tracer() -> "Tracer | None":
    """This process's tracer, started on first use. None where there can be none."""
    if sys.platform != "linux":
        return None
    from callq.pipeline.observed.tracer import Tracer

    try:
        return Tracer()
    except OSError:
        return None


class TaskWatcher:
    """Calls a target's function. `is_alone` says that nothing else runs in this process."""

    def __init__(self, scope: WatchSettings, reach: Fingerprint, is_alone: bool) -> None:
        self._scope, self._reach = scope, reach
        self._folder = os.getcwd()
        self._tracer = tracer() if scope.trace and is_alone else None
        self._traits = traits.named_in(reach.names)
        self._is_curious = bool(self._traits) or self._probed != "presence"
        seeks_files = self._is_curious or not _ASKS_PRESENCE.isdisjoint(reach.names)
        self._notes = hooks.Notes(self._tracer is not None, is_alone, seeks_files)
        self._arguments: Mapping[str, Any] = {}

    def call(
        self, function: Any, arguments: Mapping[str, Any], input_types: set[str]
    ) -> tuple[Any, Observation]:
        notes, self._arguments = self._notes, arguments
        find_readers = partial(Readers, self._reach, function, arguments, self._folder)
        readers = None if self._tracer else find_readers()
        if self._tracer:
            self._tracer.clear()
        try:
            with hooks.noting(notes, self._reach.functions):
                value = function(**arguments)
        finally:
            variables.assign(notes.assigned)  # So that the next task does not find them set.
        observation = Observation(unpickled=notes.unpickled)
        if readers:
            accesses = self._guessed(readers, input_types, observation)
        else:
            accesses = self._traced(lambda: find_readers().foresee(input_types), observation)
            accesses += notes.accesses
        if accesses:
            asks = Curiosity(self._probed, self._traits, notes.sought)
            accesses += self._unshown_probes(accesses) if self._is_curious else ()
            observation.files = summarise(accesses, asks, self._counts)
            observation.files.uses = [x for x in observation.files.uses if not self._is_moot(*x)]
            observation.spells_root = self._spells_root()
        observation.files.uses += self._missing_programs(accesses)
        read = [x.access.path for x in observation.files.uses if x.aspect == "contents"]
        observation.variables = self._variables(read)
        if self._reach.packages:
            is_own = self._reach.origins.is_own
            observation.unpickled.update(mentions.definitions(self._strings, read, is_own))
        addresses = [*sorted(notes.addresses), *observation.files.sockets]
        if addresses and not self._ignored.has_word(places.NETWORK):
            observation.unknown = f"it uses the network ({addresses[0]})"
        return value, observation

    def _traced(
        self, foresee: Callable[[], list[Access]], observation: Observation
    ) -> list[Access]:
        assert self._tracer
        if not (events := self._tracer.events()):
            return []
        if any(each.access is None for each in events):
            self._cannot_see("a command of its", observation)
        accesses = list(task_accesses(events, self._notes, cache(foresee)))
        self._notes.addresses.update(x.path for x in accesses if not os.path.isabs(x.path))
        return [each for each in accesses if os.path.isabs(each.path)]

    def _guessed(self, readers: Readers, types: set[str], observation: Observation) -> list[Access]:
        guess = readers.finish(self._notes, types)
        if guess.unknown:
            self._cannot_see(guess.unknown, observation)
        self._notes.addresses.update(guess.addresses)
        observation.writes_unseen = guess.may_write
        return guess.written + self._notes.accesses + guess.accesses

    def _unshown_probes(self, accesses: list[Access]) -> list[Access]:
        """Nothing shows what is asked of an open file, or of an entry of `scandir`."""
        names, probes = self._reach.names, []
        if "fstat" in names:
            probes += [x._replace(action="probe") for x in accesses if x.action == "read"]
        if "scandir" in names and (self._traits or not self._tracer):  # A tracer sees its `stat`.
            probes += [
                accessed("probe", os.path.join(each.path, name), "")._replace(folder=each.folder)
                for each in self._notes.accesses
                if each.action == "list"
                for name in each.names
            ]
        return probes

    def _missing_programs(self, accesses: list[Access]) -> Iterator[Use]:
        """A search that gets as far as the last folder of the `PATH` has failed in all others."""
        if not (accesses or self._notes.programs):
            return
        last = absolute(os.get_exec_path()[-1], self._folder)
        missed = (os.path.split(each.path) for each in accesses if each.signature == ABSENT)
        for name in sorted(self._notes.programs | {x for folder, x in missed if folder == last}):
            if shutil.which(name) is None and not self._ignored.has_word(name.lower()):
                yield Use("program", Access("probe", name, "", ABSENT))

    def _cannot_see(self, reader: str, observation: Observation) -> None:
        if not self._ignored.has_word(places.NATIVE):
            observation.unknown = f"callq cannot tell which files {reader} reads"

    def _variables(self, read: list[str]) -> dict[str, str | None]:
        notes, reach = self._notes, self._reach
        expanded, likely = set(), set(filterfalse(INCIDENTAL.fullmatch, notes.libraries_variables))
        if notes.commands or reach.starts_workers:  # Other processes read them unseen.
            texts = self._strings + [word for words in notes.commands for word in words]
            expanded = variables.in_commands(texts)
            likely |= variables.among(texts if reach.names & {"environ", "getenv"} else ())
            likely.update(*map(variables.in_script, read if notes.commands else ()))
        if notes.walkers and not self._only_passed_them_on():
            likely.add(variables.EVERY)
        elif notes.walkers:  # A look-up in the copy does not show.
            likely |= variables.among(self._strings)
        values = {name: os.environ.get(name) for name in expanded} | notes.variables
        seen = {name: variables.digest(name, value) for name, value in values.items()}
        found: dict[str, str | None] = dict.fromkeys(likely) | seen
        return {name: each for name, each in found.items() if not self._ignored.has_variable(name)}

    def _only_passed_them_on(self) -> bool:
        """A copy of the environment that goes to a process is made for that one's sake."""
        notes = self._notes
        is_plain = (
            places.is_users_code(x.co_filename) and "environ" in x.co_names for x in notes.walkers
        )
        return self._scope.copies_for_commands and notes.gave_environment and all(is_plain)

    def _counts(self, path: str) -> bool:
        """A system file counts if it is in the project, or if the code names it."""
        if places.is_installed(path) or places.is_pseudo(path):
            return False
        if places.is_within(path, [self._scope.store]) or self._ignored.has_path(path):
            return False
        return not places.is_system(path) or places.is_within(path, self._named_places)

    def _is_moot(self, aspect: str, access: Access) -> bool:
        """Resolving a path probes every folder above it."""
        is_trait = aspect in traits.ALL
        is_measured = (is_trait or aspect in ("size", "time")) and access.signature[0] == "file"
        if is_measured or aspect in ("contents", "names"):
            return False
        if is_trait and access.path in self._homes:
            return False
        is_above = any(places.is_within(each, [access.path]) for each in self._homes)
        is_searched = "which" not in self._reach.names and places.is_searched(access.path)
        return (is_above and access.signature != ABSENT) or is_searched

    def _spells_root(self) -> bool:
        written = [
            text for each in self._reach.functions for text in bytecode.read(each.__code__).strings
        ]
        written += filter(None, self._notes.variables.values())
        paths = [x for x in map(os.path.expanduser, written) if os.path.isabs(x) and len(x) > 1]
        roots = self._reach.origins.roots
        return any(root in text for root in roots for text in written + paths) or any(
            places.is_within(root, paths) for root in roots
        )

    @property
    def _probed(self) -> Aspect:
        names = self._reach.names
        return "time" if names & _ASKS_TIME else "size" if names & _ASKS_SIZE else "presence"

    @cached_property
    def _homes(self) -> list[str]:
        return [self._folder, *self._reach.origins.roots]

    @cached_property
    def _ignored(self) -> places.Ignored:
        return places.Ignored(self._scope.ignore, self._homes)

    @cached_property
    def _strings(self) -> list[str]:
        given = [text for value in self._arguments.values() for text in strings_in(value)]
        return given + [text for each in self._reach.functions for text in strings_of(each)]

    @cached_property
    def _named_places(self) -> list[str]:
        texts = [*self._strings, *filter(None, self._notes.variables.values())]
        paths = [x for x in map(os.path.expanduser, texts) if os.path.isabs(x) and "\0" not in x]
        # A folder as high as `/usr` or the home folder would take in the whole system.
        named = [absolute(each, "") for each in paths + self._homes]
        return [each for each in named if places.is_system(each)]
