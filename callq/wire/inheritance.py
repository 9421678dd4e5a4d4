"""Tells a local worker which of its environment variables it merely inherited from its caller.

Those variables follow the caller from task to task. The worker cannot tell them apart by itself,
since it may have been launched after the caller had changed some, and its backend may have added
others.
"""

import os
import zlib
from collections.abc import Collection, Mapping

_INHERITED, _CHOSEN = "CALLQ_INHERITED", "CALLQ_CHOSEN"
_HASH_SEED, _HASH_SEED_IS_OURS = "PYTHONHASHSEED", "CALLQ_HASH_SEED"


def new_hash_seed() -> str:
    """One hash seed for all of a queue's workers: the caller's own, if it was given one."""
    given = os.environ.get(_HASH_SEED, "").strip()
    return given if given.isdecimal() else str(int.from_bytes(os.urandom(4)) or 1)


def with_hash_seed(seed: str, chosen: Mapping[str, str]) -> dict[str, str]:
    ours = {} if _HASH_SEED in chosen else {_HASH_SEED: seed, _HASH_SEED_IS_OURS: "1"}
    return {**ours, **chosen}


def hide_hash_seed() -> None:
    """In a worker: unset the seed's variable. It differs in each run, so no task may read it."""
    if os.environ.pop(_HASH_SEED_IS_OURS, None):
        del os.environ[_HASH_SEED]


def describe(given: Collection[str], chosen: Collection[str]) -> dict[str, str]:
    """Variables that tell a worker what it inherited, and which names the user has `chosen`."""
    inherited = [item for item in os.environ.copy().items() if item[0] not in given]
    return {_INHERITED: " ".join(map(_checksum, inherited)), _CHOSEN: "=".join(chosen)}


def sort_out(variables: Mapping[str, str]) -> tuple[set[str], dict[str, str]]:
    """The names that never follow, and the variables that stay until the caller sets its own."""
    inherited = variables.get(_INHERITED, "").split()
    chosen = {_INHERITED, _CHOSEN, *variables.get(_CHOSEN, "").split("=")}
    return chosen, dict(item for item in variables.items() if _checksum(item) not in inherited)


def _checksum(item: tuple[str, str]) -> str:
    return f"{zlib.crc32(os.fsencode('='.join(item))):x}"
