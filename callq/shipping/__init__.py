"""How functions, classes, globals and results travel between processes.

What a worker can import goes by name. A script's code goes by value, with the globals that it uses.

    calls.py    packs a call, with all that follows
    objects/    how each kind of object is pickled
    script/     the script's code and globals
    modules/    what has changed in the user's own modules
    settings/   the process, and libraries' settings

A queue keeps a script's globals in each worker, and sends what has changed. A pipeline pickles with
`objects/` too, but gives each target fresh globals.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

# A queue uses these modules as attributes of the package, so that it can put off importing them
# until its first workers are starting.
__all__ = ["calls", "code", "fingerprints", "replies", "signatures"]
_HOMES = {name: f"objects.{name}" for name in ("fingerprints", "code", "replies")}


def load() -> None:
    for name in __all__:
        import_module(f"{__name__}.{_HOMES.get(name, name)}")


if TYPE_CHECKING:
    from callq.shipping import calls, signatures
    from callq.shipping.objects import code, fingerprints, replies
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = globals()[name] = import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return module
