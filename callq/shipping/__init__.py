"""How functions, classes, globals and results travel between processes.

What a worker can import goes by name. A script's code goes by value, with the globals that it uses.

    how each kind of object is pickled
        pickling  functions  classes  arrays  dataframes  memmaps  stdlib  exceptions  generators
    what code uses
        code  strings  modules  imported
    a queue's calls, in the caller
        calls  tables  script  importable  definitions  variables  changes  aliases
        references  assignments  statements  orm  loggers
    what a task finds around it, as the caller reads it
        surroundings  baseline  options  libraries  attributes  setters  places
        constants  outside  history  texts  paths
    a queue's calls, in a worker
        namespaces  updates  ledgers  merging  edits  originals  handles
        worker_surroundings  worker_options
    objects that stay in the workers
        resources  shared
    whether two processes mean the same call, and the same code
        signatures  sources  environment
    results and errors
        replies  tracebacks  identities

A queue keeps a script's globals in each worker, and sends what has changed. A pipeline uses the
first two groups alone, and gives each target fresh globals.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

# A queue names these through the package, so that they load while its first workers start.
__all__ = ["calls", "changes", "code", "replies", "signatures"]


def load() -> None:
    for name in __all__:
        import_module(f"{__name__}.{name}")


if TYPE_CHECKING:
    from callq.shipping import calls, changes, code, replies, signatures
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
