"""The names in a folder that match a pattern, quickly enough for a pattern in every branch."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch

_WILDCARD = re.compile(r"\[.*\]|[*?/]")


class Listing:
    """Each folder's name ends in a slash, which a pattern may have or leave out."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._text = "\0".join([*names, ""])

    def matching(self, patterns: Sequence[str]) -> list[str]:
        if "*" in patterns:
            return list(self._names)
        return sorted(
            {
                name
                for pattern in patterns
                for name in self._candidates(pattern)
                if fnmatch(name.rstrip("/"), pattern) or fnmatch(name, pattern)
            }
        )

    def _candidates(self, pattern: str) -> Iterator[str]:
        """The names that hold the pattern's longest stretch of plain text."""
        plain = max(_WILDCARD.split(pattern), key=len)
        if not plain or os.name == "nt":  # There a match ignores case.
            yield from self._names
            return
        end = 0
        while (found := self._text.find(plain, end)) >= 0:
            end = self._text.index("\0", found)
            yield self._text[self._text.rfind("\0", 0, found) + 1 : end]
