"""A pipeline's code as it stands at the start of one build or check."""

import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

from callq.pipeline.code import sources
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.graph import Target
from callq.pipeline.values import Names


class Code(NamedTuple):
    """A target's function, and the classes and functions that its inputs bring along."""

    roots: list[Any]
    reach: Fingerprint
    digest: str


class Project:
    def __init__(self, targets: Mapping[str, Target], home: dict[str, Any]) -> None:
        self.targets = dict(targets)
        self.origins = Origins(str(home.get("__name__")))
        self.names = Names(self.origins, home, cache(self._local_definitions))
        self.code = cache(self._code)
        self.defines = cache(self._defines)
        self._reach = cache(self._follow)
        sources.refresh(self.origins)

    def examine(self, targets: Collection[str]) -> None:
        """Take the fingerprints now, before a task in this process can alter a global."""
        for _ in range(2):
            self._reach.cache_clear()
            loaded = len(sys.modules)
            for target in targets:
                self._reach(target, frozenset())
            if len(sys.modules) == loaded:  # Or an import may have changed what others had seen.
                return

    def _code(self, target: str, needs: frozenset[str]) -> Code:
        roots, reach = self._reach(target, needs)
        sources.check(reach)
        return Code(
            roots, reach, checksum([self.targets[target].file, sorted(reach.parts.items())])
        )

    def _follow(self, target: str, needs: frozenset[str]) -> tuple[list[Any], Fingerprint]:
        with sources.importing(self.origins):
            brought = [self.names.resolve(name) for name in sorted(needs) if ":" in name]
            roots = [self.targets[target].function, *brought]
            packages = [name for name in needs if ":" not in name]
            return roots, fingerprint(self.origins, roots, packages)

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
        return {name: rivals.popitem()[1] for name, rivals in claims.items() if len(rivals) == 1}
