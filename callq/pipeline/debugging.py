"""Calls a target in this process as a task would be called, but with nothing in between.

The call goes through an inline queue, so that it has its seed and `callq.current()`. A queue would
pickle the arguments, the value and the traceback, so these go round it, through `_calls`.
"""

from dataclasses import dataclass
from typing import Any

import callq
from callq.pipeline.code import settings
from callq.pipeline.worker.isolation import Borrowed
from callq.pipeline.worker.seeding import seeded


@dataclass
class _Call:
    code: Borrowed
    arguments: dict[str, Any]
    value: Any = None
    error: BaseException | None = None


_calls: dict[int, _Call] = {}


def call_here(code: Borrowed, arguments: dict[str, Any], seed: int) -> Any:
    call = _Call(code, arguments)
    _calls[id(call)] = call
    try:
        with callq.TaskQueue(0) as queue:
            queue.options(seed=seed).submit(_make, id(call), seed).result()
    finally:
        del _calls[id(call)]
    if call.error is not None:
        raise call.error
    return call.value


def _make(key: int, seed: int) -> None:
    call = _calls[key]
    with call.code.lend() as code, seeded(code.reach, seed, is_alone=False):
        try:
            with settings.applied(settings.changed(), is_isolated=False):
                call.value = code.function(**call.arguments)
        except BaseException as error:
            call.error = error
