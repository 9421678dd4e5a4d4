"""What a library's settings are when it has just been imported, as a fresh interpreter finds."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from callq.shipping.objects.imported import Address
from callq.shipping.objects.paths import Missing
from callq.shipping.settings import attributes, places

_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as this; this.answer()"
_MOST_SECONDS = 300

_known: dict[Address, Any] = {}


def of(keys: dict[str, list[str]]) -> dict[Address, Any]:
    """For each module's keys. `Missing` if there is none, or it cannot be found out."""
    wanted = [(module, key) for module in keys for key in keys[module]]
    if unknown := [each for each in wanted if each not in _known]:
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        found = {}
        with suppress(OSError, subprocess.SubprocessError, pickle.UnpicklingError, EOFError):
            question = pickle.dumps(unknown)
            ended = subprocess.run(
                command, input=question, capture_output=True, timeout=_MOST_SECONDS
            )
            found = pickle.loads(ended.stdout)
        _known.update({each: found.get(each, Missing) for each in unknown})
    return {each: _known[each] for each in wanted}


def answer() -> None:
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # a library may print as it is imported
        found = {}
        for module, key in pickle.load(sys.stdin.buffer):
            with suppress(Exception):
                if attributes.is_plain(value := places.find(import_module(module), key)):
                    found[module, key] = value
        pickle.dump(found, output)
