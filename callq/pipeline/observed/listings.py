"""The names in a folder that match a pattern, quickly enough for a pattern in every branch.

Once a listing has been searched a few times, it indexes its names by each three characters in a
row. A pattern is then tried only on the names that have the rarest three of its plain text.
"""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

_WILDCARD = re.compile(r"\[.*\]|[*?/]")
_SEARCHES_WITHOUT_INDEX = 10


class Listing:
    """Each folder's name ends in a slash, which a pattern may have or leave out."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._matches: dict[str, list[str]] = {}  # By pattern.

    def matching(self, patterns: Sequence[str]) -> list[str]:
        if "*" in patterns:
            return list(self._names)
        for each in set(patterns).difference(self._matches):
            names = self._candidates(each)
            self._matches[each] = fnmatch.filter(names, each) + fnmatch.filter(names, each + "/")
        return sorted({name for each in patterns for name in self._matches[each]})

    def _candidates(self, pattern: str) -> Sequence[str]:
        if os.name == "nt":  # There a match ignores case.
            return self._names
        if len(self._matches) < _SEARCHES_WITHOUT_INDEX:
            longest = max(_WILDCARD.split(pattern), key=len)
            return [name for name in self._names if longest in name]
        trigrams = (x for plain in _WILDCARD.split(f"\0{pattern}\0") for x in _trigrams(plain))
        return min((self._index.get(each, ()) for each in trigrams), key=len, default=self._names)

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self._names:
            for trigram in _trigrams(f"\0{name.rstrip('/')}\0"):  # Its two ends count as well.
                index[trigram].append(name)
        return index


def _trigrams(text: str) -> Iterator[str]:
    return (text[at : at + 3] for at in range(len(text) - 2))
