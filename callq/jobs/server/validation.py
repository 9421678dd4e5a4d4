"""Validates requests in full before they run, since Redis does not roll back a failed script."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgpack

from callq.jobs import checks
from callq.jobs.operations import OPERATIONS, Add, ExtendLeases, Forget, GetOutcomes, Operation
from callq.jobs.records import STATES
from callq.jobs.rules import BATCH_ITEMS
from callq.jobs.stores.notices import SUBJECTS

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


# A field has the same check in every operation that has it.
_CHECKS: dict[str, Check] = {
    **dict.fromkeys(["queue", "topic", "id"], checks.name),
    "ids": _list_of(checks.key),
    "stamp": _optional(checks.count),
    "stamps": _list_of(checks.count),
    "dead_id": _optional(checks.name),
    "token": _matching("[0-6]?[0-9a-f]{1,15}"),
    "tokens": _list_of(checks.name),
    "payload": binary,
    "payloads": _list_of(binary),
    "result": _optional(binary),
    **dict.fromkeys(["text", "type", "message"], checks.text),
    "state": _matching("|".join(STATES)),
    "priority": checks.integer,
    "max_attempts": _optional(checks.positive),
    "lease": _optional(checks.lease),
    **dict.fromkeys(["delay", "lifetime", "age"], checks.seconds),
    "limit": checks.positive,
    **dict.fromkeys(["received", "skip"], checks.count),
    **dict.fromkeys(["awaited", "only_untried", "final", "with_payload"], _flag),
}
LISTENING = {
    "queue": checks.name,
    "subject": _matching("|".join(SUBJECTS)),
    "cursor": _matching("[0-9a-f-]{0,40}"),
}


def checked_operation(name: str, fields: Any) -> Operation[Any]:
    kind: Any = OPERATIONS.get(name)
    if kind in (None, ExtendLeases):  # Only the server knows when it was down.
        raise ValueError(f"there is no operation {name!r}")
    operation: Operation[Any] = kind(
        *pick(fields, {field.name: _CHECKS[field.name] for field in dataclasses.fields(kind)})
    )
    if isinstance(operation, Add) and len(operation.ids) != len(operation.payloads):
        raise ValueError("add takes as many ids as payloads")
    if isinstance(operation, Add):
        checks.count(operation.stamp, "stamp")
    if isinstance(operation, GetOutcomes | Forget) and len(operation.ids) != len(operation.stamps):
        raise ValueError(f"{name} takes as many ids as stamps")
    return operation


def pick(body: Any, fields: Mapping[str, Check]) -> list[Any]:
    """The checked values of `fields` in the map `body`."""
    if not isinstance(body, dict):
        raise TypeError(f"found {type(body).__name__}")
    for name in fields:
        if name not in body:
            raise ValueError(f"{name} is missing")
    return [check(body[name], name) for name, check in fields.items()]


def unpack(body: bytearray) -> Any:
    """Unpack a request and free its bytes. The payloads inside it stay encoded."""
    containers = iter(range(16))

    def count(container: Any) -> Any:
        # One byte makes an empty list, so a body could otherwise cost gigabytes and minutes.
        if next(containers, None) is None:
            raise ValueError("too many lists and maps")
        return container

    content = msgpack.unpackb(
        body, max_array_len=BATCH_ITEMS, max_map_len=100, list_hook=count, object_hook=count
    )
    body.clear()
    return content
