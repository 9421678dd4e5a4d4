"""What runs in the workers.

Jobs come and results leave as payloads, so a result is found unstorable where it was made, even if
it could not be pickled, and the feeder imports none of the libraries that the jobs use.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from callq.errors import BatchError
from callq.jobs import payloads
from callq.jobs.errors import PayloadError


class Unstorable(NamedTuple):
    """Wraps the error, since a bare one among a batch's results is an ordinary failure."""

    error: PayloadError


# The result's payload, None for no result, or why it cannot be stored.
Encoded = bytes | Unstorable | None


def prepare_worker(folder: str, functions: list[str], setup: str | None) -> None:
    sys.path.insert(0, folder)
    if setup:
        _resolve(setup)()
    for function in functions:
        _resolve(function)


def run_job(function: str, payload: bytes) -> Encoded:
    return _encode(_resolve(function)(payloads.decode(payload)))


def run_batch(function: str, jobs: list[bytes]) -> list[Any]:
    """Each job's encoded result, or the exception that fails it."""
    results = _resolve(function)([payloads.decode(payload) for payload in jobs])
    if not isinstance(results, list | tuple) and not hasattr(results, "dtype"):
        kind = type(results).__name__
        # Raising it would have the batch split, and every job run again in vain.
        results = [BatchError(f"{function} must return a list of results, not {kind}")] * len(jobs)
    return [each if isinstance(each, BaseException) else _encode(each) for each in results]


def _encode(result: Any) -> Encoded:
    try:
        return None if result is None else payloads.encode(result, "result")
    except PayloadError as error:
        return Unstorable(error)


@functools.cache
def _resolve(name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = pkgutil.resolve_name(name)
    if not callable(found):
        raise TypeError(f"{name} is not a function")
    return found
