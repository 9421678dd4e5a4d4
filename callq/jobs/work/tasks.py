"""What runs in the workers.

Jobs come and results leave as payloads, so a result is found unstorable where it was made, even if
it could not be pickled, and the feeder imports none of the libraries that the jobs use.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from callq.errors import BatchError
from callq.jobs import payloads
from callq.jobs.errors import PayloadError


class Unstorable(NamedTuple):
    """Why a result cannot be stored. A bare error in a batch's results is an ordinary failure."""

    error: PayloadError


# The result's payload, None for no result, or why it cannot be stored.
Encoded = bytes | Unstorable | None

T = TypeVar("T")


def prepare_worker(folder: str, functions: list[str], setup: str | None) -> Any:
    sys.path.insert(0, folder)

    def check_functions(_: object) -> None:
        for function in functions:
            _resolve(function)

    return _then(_resolve(setup)() if setup else None, check_functions)


def run_job(function: str, payload: bytes) -> Any:
    return _then(_resolve(function)(payloads.decode(payload)), _encode)


def _then(value: Any, finish: Callable[[Any], T]) -> T | Coroutine[Any, Any, T]:
    """Apply `finish` to a value. For a coroutine, return one that the worker's loop will run."""

    async def awaiting() -> T:
        return finish(await value)

    return awaiting() if inspect.iscoroutine(value) else finish(value)


def run_batch(function: str, jobs: list[bytes]) -> Any:
    """Each job's encoded result, or the exception that fails it."""

    def encode_each(results: Any) -> list[Any]:
        if not isinstance(results, list | tuple) and not hasattr(results, "dtype"):
            error = f"{function} must return a list of results, not {type(results).__name__}"
            # Raising it would have the batch split, and every job run again in vain.
            results = [BatchError(error)] * len(jobs)
        return [each if isinstance(each, BaseException) else _encode(each) for each in results]

    return _then(_resolve(function)([payloads.decode(payload) for payload in jobs]), encode_each)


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
    if inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found):
        raise TypeError(f"{name} is a generator, so calling it would do no work: use `return`")
    return found
