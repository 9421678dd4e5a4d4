"""A supervised worker: the default one, with the project's folders at the front of its path."""

import json
import os
import sys

from callq_backends.processes import pipe_worker

PATH_VARIABLE = "CALLQ_WORKER_PATH"


def main(*arguments: str) -> None:
    # Only now, so that no file of the project can stand in for a module that the worker needs.
    sys.path[:] = dict.fromkeys([*json.loads(os.environ.pop(PATH_VARIABLE)), *sys.path])
    pipe_worker.main(*arguments)
