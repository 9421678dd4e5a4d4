"""The entry point of a spawned `WorkerProcess`."""

import gc
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import TypeAlias

from callq.backend import Channel
from callq.wire.messages import SIGNAL
from callq.worker import process
from callq_backends.processes import SUPERVISOR_VARIABLE

Connect: TypeAlias = Callable[..., AbstractContextManager[Channel]]


def main(descriptors: str, module: str, *arguments: str) -> None:
    signals, *files = inherited(descriptors)
    connect, preload = load(module)
    with connect(*files, *arguments) as channel:
        process.serve(
            channel, partial(next_signal, signals), prepare=lambda w: w.preload.extend(preload)
        )


def inherited(descriptors: str) -> list[int]:
    """Parse the descriptors, and keep them from any command that a task runs."""
    numbers = list(map(int, descriptors.split(",")))
    for number in numbers:
        os.set_inheritable(number, False)
    return numbers


def load(module: str) -> tuple[Connect, list[str]]:
    """Import the backend's worker module. Returns its `connect`, and the modules to preload."""
    connect: Connect = import_module(module).connect
    gc.freeze()
    gc.enable()
    if not (given := os.environ.pop(SUPERVISOR_VARIABLE, None)):
        return connect, []
    import json

    folders, preload = json.loads(given)
    # The path changes last, so that no file of the project shadows a module that the worker needs.
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    return connect, preload


def next_signal(descriptor: int) -> bytes:
    return os.read(descriptor, SIGNAL.size)
