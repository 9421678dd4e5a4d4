"""Ids and stamps for jobs, and tokens for takes and subscriptions."""

import itertools
import secrets
import time
from collections.abc import Iterator

from callq import forks

_tokens: Iterator[int]


def new_job_ids(count: int) -> list[str]:
    # Ids that sort by time keep inserts at one end of the store's index.
    stem = f"{time.time_ns() // 1_000_000:011x}{secrets.token_hex(8)}-"
    return [f"{stem}{index}" for index in range(count)]


def new_stamp() -> int:
    return secrets.randbits(53)  # Redis's Lua holds numbers as doubles.


def new_token() -> str:
    forks.notice()  # A fork that reused its parent's tokens would get its siblings' jobs.
    return f"{next(_tokens):x}"


def _start_tokens() -> None:
    # On SQLite a token is also the offset of a locked byte. Tokens are consecutive because the
    # kernel merges neighbouring locks. Bytes 0 and 1 have other uses.
    global _tokens
    _tokens = itertools.count(2 + secrets.randbits(62))


_start_tokens()
forks.on_fork(_start_tokens)
