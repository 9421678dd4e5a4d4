"""What runs in the workers.

Jobs come and results leave as payloads, so a result is found unstorable where it was made, even if
it could not be pickled, and the feeder imports none of the libraries that the jobs use.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from callq.jobs import payloads
from callq.jobs.errors import PayloadError

# The result's payload, None for no result, or why it cannot be stored.
Encoded = bytes | PayloadError | None


def prepare_worker(folder: str, functions: list[str], setup: str | None) -> None:
    sys.path.insert(0, folder)
    if setup:
        _resolve(setup)()
    for function in functions:
        _resolve(function)


def run_job(function: str, payload: bytes) -> Encoded:
    return _encode(_resolve(function)(payloads.decode(payload)))


def _encode(result: Any) -> Encoded:
    try:
        return None if result is None else payloads.encode(result, "result")
    except PayloadError as error:
        return error


@functools.cache
def _resolve(name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = pkgutil.resolve_name(name)
    if not callable(found):
        raise TypeError(f"{name} is not a function")
    return found
