"""What runs in the workers.

Jobs come and results leave as payloads, so a result is found unstorable where it was made, even if
it could not be pickled, and the feeder imports none of the libraries that the jobs use.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from callq.jobs import payloads
from callq.jobs.errors import PayloadError

# The result's payload, None for no result, or why it cannot be stored.
Encoded = bytes | PayloadError | None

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
    """A coroutine is left to the worker, which runs it on the event loop that its tasks share."""

    async def awaiting() -> T:
        return finish(await value)

    return awaiting() if inspect.iscoroutine(value) else finish(value)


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
    if inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found):
        raise TypeError(f"{name} is a generator, so calling it would do no work: use `return`")
    return found
