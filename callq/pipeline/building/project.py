"""A pipeline's code as it stands at the start of one build or check."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from datetime import date
from functools import cache, cached_property
from itertools import filterfalse
from typing import Any, NamedTuple

from callq.pipeline.code import environment, library_settings, sources
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.effects import Effect, Effects, seeds
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.home import Home
from callq.pipeline.code.origins import Origins
from callq.pipeline.graph import Target
from callq.pipeline.observed import places, variables
from callq.pipeline.values import Names, Needs
from callq.shipping.objects import strings

IGNORED, _SEED, _DATE = "its `ignore`", "the pipeline's `seed`", "the date"
_VARIABLE = "environment variable"
# How the labels start of a fingerprint's parts that are not code.
_NOT_CODE = IGNORED, _SEED, _DATE, _VARIABLE, library_settings.COMMAND_LINE


class Code(NamedTuple):
    """A target's function, and the classes and functions that its inputs bring along."""

    roots: list[Any]
    reach: Fingerprint
    parts: dict[str, str]
    digest: str
    given: str
    """The digest of the parts that are not code, and that `accept` does not cover."""
    settings: library_settings.Settings
    effects: list[Effect]
    seeds: list[str]
    """What goes into each task's seed: the pipeline's, and statements that seed a generator."""


class Project:
    """Caches the targets' fingerprints, so that one build sees one version of the code."""

    def __init__(
        self,
        targets: Mapping[str, Target],
        home: Home,
        roots: tuple[str, ...],
        setup: Callable[[], object] | None,
        seed: int | None,
    ) -> None:
        self.targets, self.home, self._setup, self._seed = dict(targets), home, setup, seed
        self.origins = Origins(home.name, roots=roots)
        self.names = Names(self.origins, home.values, cache(self._local_definitions))
        self.unpickled = cache(self._unpickled)
        self._code = cache(self._examine_code)
        self.defines = cache(self._defines)
        self._reach = cache(self._follow)
        self._today = str(date.today())
        self._settings: library_settings.Settings = {}
        self._declared: dict[str, str] = {}
        sources.refresh(self.origins)
        self._effects = Effects(self.origins, home, setup, (x.function for x in targets.values()))

    def examine(self, targets: Collection[str]) -> None:
        """Take the fingerprints now, before a task in this process can alter a global."""
        for _ in range(2):
            self._reach.cache_clear()
            loaded = len(sys.modules)
            for target in targets:
                self._reach(target, frozenset())
            if len(sys.modules) == loaded:  # An import may change what the earlier targets reach.
                break
        self._settings = library_settings.changed()
        self._declared = library_settings.declared_parts(self.origins)

    @cached_property
    def setup(self) -> Code | None:
        if self._setup is None:
            return None
        code = self._code_of(*self._fingerprint(self._setup, Needs.of(())), {}, ())
        return code._replace(seeds=code.seeds + [checksum(code.reach.parts)] * seeds(code.reach))

    def code(self, target: str, needs: frozenset[str]) -> Code:
        """Branches share a `Code`, unless their inputs bring different classes or functions."""
        if any(need.startswith("~") for need in needs):
            spaces = [each.__globals__ for each in self._reach(target, frozenset())[1].functions]
            needs = frozenset(
                need
                for need in needs
                if not need.startswith("~") or any(need[1:].partition(".")[0] in x for x in spaces)
            )
        return self._code(target, needs)

    def _examine_code(self, name: str, needs: frozenset[str]) -> Code:
        target = self.targets[name]
        roots, reach = self._reach(name, needs)
        parts = {IGNORED: checksum([self.origins.relocate(each) for each in target.ignore])}
        if setup := self.setup:
            parts["the pipeline's `setup`"] = setup.digest
            reach.unknown += setup.reach.unknown
        if self._seed is not None:
            parts[_SEED] = checksum(self._seed)
        code = self._code_of(roots, reach, parts, target.ignore, target.file)
        drawn = list(dict.fromkeys(code.seeds + setup.seeds)) if setup else code.seeds
        return code._replace(seeds=[*drawn, parts[_SEED]] if _SEED in parts else drawn)

    def _code_of(
        self,
        roots: list[Any],
        reach: Fingerprint,
        parts: dict[str, str],
        ignore: tuple[str, ...],
        is_file: bool = False,
    ) -> Code:
        sources.check(reach)
        chosen = library_settings.used_by(reach, self._settings)
        effects = self._effects.used_by(reach)
        parts = reach.parts | parts | library_settings.parts(chosen) | self._declared
        parts |= self._effects.parts(effects, reach)
        ignored = places.Ignored(ignore, ())
        unseen = environment.variables_for(reach, os.environ.keys())
        for each in filterfalse(ignored.has_variable, unseen):
            parts[f"{_VARIABLE} `{each}`"] = variables.current_digest(each, ignored)
        if _reads_the_date(reach) and not ignored.has_word(places.DATE):
            parts[_DATE] = self._today
        digests = digest_of(parts, is_file), digest_of(given_in(parts), is_file)
        return Code(roots, reach, parts, *digests, chosen, effects, self._effects.seeds(effects))

    def _unpickled(self, spelled: tuple[str, ...]) -> tuple[str, list[str]]:
        """The digest of the code that a task unpickled, and why that digest may be incomplete."""
        _, reach = self._fingerprint(None, Needs.of(spelled))
        sources.check(reach)
        return checksum(sorted(reach.parts.items())), reach.unknown

    def _follow(self, target: str, needs: frozenset[str]) -> tuple[list[Any], Fingerprint]:
        return self._fingerprint(self.targets[target].function, Needs.of(needs))

    def _fingerprint(self, function: Any, needs: Needs) -> tuple[list[Any], Fingerprint]:
        with sources.importing(self.origins):
            roots = [function, *map(self.names.resolve, needs.definitions)]
            return roots, fingerprint(self.origins, roots, needs.packages, needs.names)

    def _defines(self, need: str) -> bool:
        try:
            with sources.importing(self.origins):
                return ":" not in need or self.names.resolve(need) is not None
        except Exception:  # Whatever an import raises, rebuilding the value will report it.
            return False

    def _local_definitions(self) -> dict[str, Any]:
        """Classes made inside a function have no importable name, but targets lead to them."""
        claims: dict[str, dict[int, Any]] = defaultdict(dict)
        for target in self.targets:
            for each in self._reach(target, frozenset())[1].definitions.values():
                name = self.names.spell(each)
                if name and (isinstance(each, type) or "<" not in name):
                    claims[name][id(each)] = each
        return {name: found.popitem()[1] for name, found in claims.items() if len(found) == 1}


def digest_of(parts: Mapping[str, str], is_file: bool) -> str:
    return checksum([is_file, sorted(parts.items())])


def given_in(parts: Mapping[str, str]) -> dict[str, str]:
    """The parts that are not code, and that `accept` does not cover."""
    return {label: part for label, part in parts.items() if label.startswith(_NOT_CODE)}


def _reads_the_date(reach: Fingerprint) -> bool:
    """As `date.today()`, `datetime.now().date()` and `pd.Timestamp("today")` do."""
    if "today" in reach.names or {"now", "date"} <= reach.names:
        return True
    return any("today" in strings.strings_of(function) for function in reach.functions)
