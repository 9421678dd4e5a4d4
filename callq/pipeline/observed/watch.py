"""Watches one task in its worker, and says what it read."""

import os
import shutil
import sys
from collections.abc import Callable, Container, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from callq.pipeline.code import bytecode
from callq.pipeline.code.environment import INCIDENTAL, OF_THE_LOCALE
from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.observed import (
    dotted_names,
    hooks,
    imports,
    places,
    survivors,
    traits,
    variables,
)
from callq.pipeline.observed.access import ABSENT, Access, TraceEvent, absolute, accessed
from callq.pipeline.observed.import_filter import task_accesses
from callq.pipeline.observed.native_readers import Readers
from callq.pipeline.observed.summary import MetadataQueries, Summary, Use, summarise
from callq.shipping.objects.strings import strings_in, strings_of

if TYPE_CHECKING:
    from callq.pipeline.observed.tracer import Tracer


class WatchSettings(NamedTuple):
    """How to watch the tasks of one target."""

    store: str
    ignore: tuple[str, ...]
    trace: bool
    configured: frozenset[str]
    """The user's modules that have a top-level statement which counts for the target."""
    data_modules: list[str]
    """The user's modules whose data the target uses."""


@dataclass
class Observation:
    files: Summary = field(default_factory=Summary)
    variables: dict[str, str | None] = field(default_factory=dict)
    """The digest of what the task got, or None where that was not seen."""
    unpickled: set[tuple[str, str]] = field(default_factory=set)
    """What the task loaded by name: from a pickle, or through a library that was given the name."""
    imported: dict[str, list[str]] = field(default_factory=dict)
    """The files that the user's modules read as the worker imported them."""
    at_import: "Observation | None" = None
    """All that those imports read. It counts only through the values that they made."""
    unknown: str = ""
    """Why this may not be all that the result depends on."""
    writes_unseen: bool = False
    spells_root: bool = False
    """Whether the project's folder is written out in the code or in a variable."""

    def add(self, other: "Observation") -> None:
        """Depend on what another task read, too."""
        self.files.include(other.files.uses)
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


def reap_tracers() -> None:
    """Call this in the caller, once the workers that it started have ended."""
    if sys.platform == "linux":
        from callq.pipeline.observed.tracer import reap

        reap()


class TaskWatcher:
    """Calls a target's function. `is_alone` says that nothing else runs in this process."""

    def __init__(self, scope: WatchSettings, reach: Fingerprint, is_alone: bool) -> None:
        self._scope, self._reach, self._is_alone = scope, reach, is_alone
        self._folder = os.getcwd()
        self._tracer = tracer() if scope.trace and is_alone else None
        self._notes = hooks.Notes(is_traced=self._tracer is not None)
        asks_times = not traits.ASKS_TIME.isdisjoint(reach.names)
        self._queries = MetadataQueries(
            asks_times, traits.named_in(reach.names), self._notes.sought
        )
        self._arguments: Mapping[str, Any] = {}
        self.assigned: dict[str, str | None] = {}
        """The variables that the function set, as it left them."""

    def call(
        self, function: Any, arguments: Mapping[str, Any], input_types: set[str]
    ) -> tuple[Any, Observation]:
        notes, self._arguments = self._notes, arguments
        find_readers = partial(Readers, self._reach, function, arguments, self._folder)
        readers = None if self._tracer else find_readers()
        observation, before = Observation(unpickled=notes.unpickled), survivors.processor_times()
        events: list[TraceEvent] = []
        try:
            with (
                self._tracer.recording(events) if self._tracer else nullcontext(),
                hooks.noting(notes, self._reach.functions, self._is_alone),
            ):
                value = function(**arguments)
        finally:
            self.assigned = {name: os.environ.get(name) for name in notes.assigned}
            variables.assign(notes.assigned)  # So that the next task does not find them set.
            if self._tracer:  # Even a task that fails may leave processes for the next.
                traced = self._traced(events, find_readers, input_types, observation)
                self._summarise(traced, observation)
                survivors.carry(before, events, observation.files)
        if readers:
            self._summarise(self._guessed(readers, input_types, observation), observation)
        self._complete(observation)
        return value, observation

    def _summarise(self, accesses: list[Access], observation: Observation) -> None:
        notes, files = self._notes, observation.files
        if accesses or notes.programs:
            accesses += self._unhooked_probes(accesses)
            observation.files = files = summarise(accesses, self._queries, self._counts)
            programs = self._programs(accesses)
            searched = {os.path.join(x, name) for x in self._search_path for name in programs}
            files.uses = [use for use in files.uses if not self._is_by_product(*use, searched)]
            files.uses += (
                Use("program", Access("probe", name, "", ABSENT, (shutil.which(name) or "",)))
                for name in sorted(programs)
                if not self._ignored.has_word(name.lower())
            )
        sockets = (each for each in files.sockets if each not in notes.fork_servers)
        files.sockets = [*sorted(notes.addresses), *sockets]

    def _complete(self, observation: Observation) -> None:
        """Add what the imports read, and what follows from the files."""
        files, reach = observation.files, self._reach
        for reads in imports.reads_for(reach.libraries, self._scope.configured):
            files.include(self._counted(reads.uses))
            self._notes.libraries_variables.update(reads.variables)
        for module, paths in imports.files_by_module(self._scope.data_modules).items():
            observation.imported[module] = sorted(filter(self._is_data, paths))
        for _, reads in imports.of_users_modules():
            observation.at_import = seen = observation.at_import or Observation()
            seen.files.include(self._counted([*reads.uses, *reads.listings]))
            seen.variables |= {
                x: None for x in reads.variables if not self._ignored.has_variable(x)
            }
        observation.spells_root = bool(files.uses) and self._spells_root()
        read = [use.access.path for use in files.uses if use.aspect == "contents"]
        observation.variables = self._variables(read)
        if reach.packages:
            is_own = reach.origins.is_own
            observation.unpickled.update(dotted_names.definitions(self._strings, read, is_own))
        if files.sockets and not self._ignored.has_word(places.NETWORK):
            observation.unknown = f"it uses the network ({files.sockets[0]})"

    def _traced(
        self,
        events: list[TraceEvent],
        find_readers: Callable[[], Readers],
        types: set[str],
        observation: Observation,
    ) -> list[Access]:
        if not events:
            return self._notes.accesses
        if any(each.access is None for each in events):
            self._cannot_see("a command of its", observation)
        foresee = cache(lambda: find_readers().foresee(types))
        accesses = list(task_accesses(events, self._notes, foresee))
        self._notes.addresses.update(x.path for x in accesses if not os.path.isabs(x.path))
        return [each for each in accesses if os.path.isabs(each.path)] + self._notes.accesses

    def _guessed(self, readers: Readers, types: set[str], observation: Observation) -> list[Access]:
        guess = readers.finish(self._notes, types)
        if guess.unknown:
            self._cannot_see(guess.unknown, observation)
        self._notes.addresses.update(guess.addresses)
        observation.writes_unseen = guess.may_write
        return guess.written + self._notes.accesses + guess.accesses

    def _unhooked_probes(self, accesses: list[Access]) -> list[Access]:
        """The probes that no hook shows: `fstat` of a file, and `stat` of a `scandir` entry."""
        names, probes = self._reach.names, []
        if "fstat" in names:
            probes += [x._replace(action="probe") for x in accesses if x.action == "read"]
        is_measured = "stat" in names and not self._tracer  # A tracer sees an entry's `stat`.
        if "scandir" in names and (is_measured or self._queries.traits):
            probes += [
                accessed(
                    "measure" if is_measured else "probe", os.path.join(each.path, name), ""
                )._replace(folder=each.folder)
                for each in accesses
                if each.action == "list"
                for name in each.names
            ]
        return probes

    def _programs(self, accesses: list[Access]) -> set[str]:
        """The programs sought on the `PATH`: names tried in several folders, or tested or run."""
        names, first_tried = set(self._notes.programs), dict[str, str]()
        for each in accesses:
            folder, name = os.path.split(each.path)
            if folder in self._search_path and each.action in ("probe", "measure", "inspect"):
                is_again = first_tried.setdefault(name, folder) != folder
                if is_again or "execute permission" in each.traits:
                    names.add(name)
        return names

    def _cannot_see(self, reader: str, observation: Observation) -> None:
        if not self._ignored.has_word(places.NATIVE):
            observation.unknown = f"callq cannot tell which files {reader} reads"

    def _variables(self, read: list[str]) -> dict[str, str | None]:
        notes, reach = self._notes, self._reach
        expanded, likely = set(), notes.libraries_variables - INCIDENTAL
        if notes.commands or reach.starts_workers:  # Other processes read variables unseen.
            texts = self._strings + [word for words in notes.commands for word in words]
            expanded = variables.in_commands(texts)
            likely |= variables.among(texts if reach.names & {"environ", "getenv"} else ())
        if notes.commands:
            likely.update(OF_THE_LOCALE, *map(variables.in_script, read))
        if notes.reads_all_variables:
            likely.add(variables.EVERY)
        values = {name: os.environ.get(name) for name in expanded} | notes.variables
        seen = {name: variables.digest(name, value) for name, value in values.items()}
        found: dict[str, str | None] = dict.fromkeys(likely) | seen
        return {name: each for name, each in found.items() if not self._ignored.has_variable(name)}

    def _counted(self, uses: list[Use]) -> list[Use]:
        return [x for x in uses if self._counts(x.access.path) and not self._is_by_product(*x)]

    def _counts(self, path: str) -> bool:
        return self._is_data(path) and not self._ignored.has_path(path)

    def _is_data(self, path: str) -> bool:
        """A system file is the user's if it is in the project, or if the code names it."""
        if places.is_installed(path) or places.is_pseudo(path):
            return False
        if places.is_within(path, [self._scope.store]):
            return False
        return not places.is_system(path) or places.is_within(path, self._named_places)

    def _is_by_product(self, aspect: str, access: Access, searched: Container[str] = ()) -> bool:
        """Whether a probe is only a by-product of resolving a path, or of a search that missed."""
        is_trait = aspect in traits.ALL
        is_measured = (is_trait or aspect in ("size", "time")) and access.signature[0] == "file"
        if is_measured or aspect in ("contents", "names"):
            return False
        if is_trait and access.path in self._homes:
            return False
        is_above = any(places.is_within(each, [access.path]) for each in self._homes)
        is_searched = access.path in searched or places.is_searched(access.path)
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

    @cached_property
    def _search_path(self) -> set[str]:
        return {absolute(each, self._folder) for each in os.get_exec_path()}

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
