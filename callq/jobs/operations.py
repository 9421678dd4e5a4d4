"""What every store can be asked to do, and the rules that the stores share.

A job's changes of state, each one a single transaction:

    from              by                               to
    (nothing)         add                              waiting, or delayed
    delayed           its time coming                  waiting
    waiting           take, which counts an attempt    held
    held              finish                           (nothing, or a result)
    held              release, which uncounts it       waiting
    held              fail, a lapsed lease, unstale    waiting, delayed, or dead if out of attempts
    dead              requeue, or add with its key     waiting
    any but held      discard                          (nothing)
    any               clear                            (nothing)

Arguments and replies are plain msgpack data, so the server passes them on as they are.
"""

import re
from collections.abc import Callable
from typing import Any

from callq.jobs import checks
from callq.jobs.records import STATES

FORMAT = 1
DEFAULT_ATTEMPTS = 5
FIRST_BACKOFF = 0.5  # after the second failure; it then doubles
LONGEST_BACKOFF = 300
ERRORS_KEPT = 20
RESULT_LIFETIME = 7 * 24 * 3600
RECEIPT_LIFETIME = 24 * 3600
SUBSCRIPTION_LEASE = 60
MAX_BACKLOG = 100_000
BATCH_ITEMS = 10_000
BATCH_BYTES = 8_000_000

# zaku's client sends no token and no heartbeat, so all its takes share this one and have no lease.
NO_TOKEN = "0"

LAPSED = "the lease lapsed: its consumer died or was out of reach"
UNSTALED = "a zaku client held it until unstale_tasks put it back"

Check = Callable[[Any, str], Any]


def _optional(check: Check) -> Check:
    return lambda value, what: None if value is None else check(value, what)


def _list_of(check: Check) -> Check:
    def check_items(value: Any, what: str) -> list[Any]:
        if not isinstance(value, list) or len(value) > BATCH_ITEMS:
            raise TypeError(f"{what} must be a list of at most {BATCH_ITEMS} items")
        return [check(item, f"each of {what}") for item in value]

    return check_items


def _matching(pattern: str) -> Check:
    def check_text(value: Any, what: str) -> Any:
        if not re.fullmatch(pattern, checks.text(value, what)):
            raise ValueError(f"{what} must match {pattern}")
        return value

    return check_text


def _flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be true or false")
    return value


def binary(value: Any, what: str) -> bytes:
    if not isinstance(value, bytes):
        raise TypeError(f"{what} must be binary, not {type(value).__name__}")
    return value


_ARGUMENTS: dict[str, Check] = {
    "queue": checks.name,
    "topic": checks.name,
    "id": checks.name,
    "ids": _list_of(checks.key),
    "dead_id": _optional(checks.name),
    "token": _matching("[0-6]?[0-9a-f]{1,15}"),
    "tokens": _list_of(checks.name),
    "payload": binary,
    "payloads": _list_of(binary),
    "result": _optional(binary),
    "error": checks.text,
    "state": _matching("|".join(STATES)),
    "priority": checks.integer,
    "max_attempts": _optional(checks.positive),
    "lease": _optional(checks.lease),
    **dict.fromkeys(["delay", "lifetime", "age"], checks.seconds),
    "limit": checks.positive,
    "received": checks.count,
    **dict.fromkeys(["awaited", "only_untried"], _flag),
}

# The arguments of each operation. stores/sqlite_*.py and stores/redis_*.lua implement them all.
SIGNATURES = {
    "create": "queue",
    "queues": "",
    "add": "queue ids payloads priority delay max_attempts awaited",
    "take": "queue token lease max_attempts",
    "finish": "queue id token result lifetime",
    "fail": "queue id token error",
    "release": "queue token",
    "renew": "queue tokens",
    "grant_leases": "",
    "unstale": "queue age",
    "requeue": "queue dead_id",
    "discard": "queue id only_untried",
    "clear": "queue",
    "stats": "queue",
    "jobs": "queue state limit",
    "inspect": "queue id",
    "outcomes": "queue ids",
    "forget": "queue ids",
    "subscribe": "queue topic token",
    "unsubscribe": "queue token",
    "publish": "queue topic payload",
    "receive": "queue token received",
}

# These would act twice, or answer differently, if a client repeated them after a lost reply.
NEEDS_RECEIPT = frozenset(
    ["add", "finish", "fail", "release", "unstale", "requeue", "discard", "clear", "publish"]
)


def checked_arguments(operation: str, arguments: Any) -> list[Any]:
    """Check a request from outside in full: Redis does not roll back a script that fails."""
    if operation not in SIGNATURES:
        raise ValueError(f"there is no operation {operation!r}")
    names = SIGNATURES[operation].split()
    if not isinstance(arguments, list) or len(arguments) != len(names):
        raise TypeError(f"{operation} takes a list of these arguments: {names}")
    checked = {n: _ARGUMENTS[n](value, n) for n, value in zip(names, arguments, strict=True)}
    if operation == "add" and len(checked["ids"]) != len(checked["payloads"]):
        raise ValueError("add takes as many ids as payloads")
    return list(checked.values())
