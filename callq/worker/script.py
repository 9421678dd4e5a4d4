"""Importing the caller's script in a worker, for `mp_context` "spawn" and "forkserver".

As in `multiprocessing`, it runs under the name `__mp_main__`, so that its guarded block does not.
"""

import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from callq.worker import context
from callq.worker.seeds import Streams

NAME = "__mp_main__"


def run(main: ModuleType, module: str | None, file: str, streams: Streams) -> None:
    """Fill `main`. `module` is the script's name, if it was started with `python -m`."""
    from importlib.util import find_spec

    spec: Any = module and find_spec(module)
    if spec:
        code = spec.loader.get_code(module)
    else:  # `get_code` would write a cache beside the script
        loader = SourceFileLoader(NAME, file)
        code = loader.source_to_code(loader.get_data(file), file)
    vars(main).update(__name__=NAME, __file__=file, __spec__=spec, __package__=spec and spec.parent)
    sys.modules[NAME] = main
    running = context.current()
    running.loading = running._in_script = True
    try:
        with streams.importing(main):
            exec(code, vars(main))
    finally:
        running.loading = running._in_script = False
