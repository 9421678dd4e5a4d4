"""Environment variables: their digests, and bringing a worker's up to date.

Only digests are stored or sent back, since a value may be a secret.
"""

import os
import re
from collections.abc import Iterable, Mapping

from callq.pipeline.code.digest import checksum
from callq.pipeline.observed.places import Ignored

EVERY = "*"
"""Stands for the whole environment."""

Changes = dict[str, tuple[str | None, set[str]]]
"""For each variable that the caller has changed: its value, and the digests of earlier ones."""

# A shell changes these from one command or terminal to the next.
_OF_THE_SESSION = re.compile(r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|(SSH|TERM|TMUX|XDG_SESSION)\w*")
_IN_A_COMMAND = re.compile(r"\$\{?([A-Za-z_]\w*)")

_history: list[dict[str, str]] = [dict(os.environ)]


def digest(name: str, value: str | None) -> str:
    return checksum([name, value])


def current_digest(name: str, ignored: Ignored) -> str:
    if name != EVERY:
        return digest(name, os.environ.get(name))
    kept = (x for x in os.environ if not (_OF_THE_SESSION.fullmatch(x) or ignored.has_variable(x)))
    return checksum(sorted((each, os.environ[each]) for each in kept))


def named_in(strings: Iterable[str], bare: bool) -> set[str]:
    """Those that a shell would expand, and with `bare` any string that could be a variable."""
    names = set()
    for text in strings:
        names.update(_IN_A_COMMAND.findall(text))
        if bare and text.isidentifier() and (text.isupper() or text in os.environ):
            names.add(text)
    return names


def changes() -> Changes:
    """What this process has been seen to change, so that a worker may still have the old value."""
    now = dict(os.environ)
    if now not in _history:
        _history.append(now)
    names = {name for earlier in _history for name, _ in earlier.items() ^ now.items()}
    return {x: (now.get(x), {digest(x, each.get(x)) for each in _history}) for x in names}


def catch_up(changed: Changes) -> dict[str, str | None]:
    """Returns the values to put back. One that the caller never had is the worker's own."""
    before = {name: os.environ.get(name) for name in changed}
    old = {name: value for name, value in before.items() if digest(name, value) in changed[name][1]}
    assign({name: changed[name][0] for name in old})
    return old


def assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
