"""Finding a backend by name, through pluggy and the entry point group "callq"."""

import sys
from pkgutil import resolve_name

import pluggy

from callq.backend import Backend
from callq.errors import CallqError, Unsupported

hookimpl = pluggy.HookimplMarker("callq")

# Known without reading the packages' metadata, which would add a tenth to every program's start.
_OWN = "subprocess", "zmq", "loky", "thread", "inline", "dask"

DEFAULT_BACKEND = "loky" if sys.platform == "win32" else "subprocess"


class Hooks:
    @pluggy.HookspecMarker("callq")(firstresult=True)
    def callq_backend(self, name: str) -> Backend | None:
        """Make a new backend. Only the plugin whose entry point has this name is asked."""


def find_plugin(name: str) -> tuple[str, str]:
    """A backend's name as registered, and the module or object that has its hook."""
    if (wanted := name.strip().lower()) in _OWN:
        return wanted, f"callq_backends.{wanted}:"
    from importlib.metadata import entry_points

    others = entry_points(group="callq")
    for entry in others:
        if entry.name.lower() == wanted:
            return entry.name, f"{entry.module}:{entry.attr or ''}"
    known = ", ".join(sorted({*_OWN, *others.names}))
    raise ValueError(f"unknown backend {name!r}; the known ones are: {known}")


def require_posix(feature: str) -> None:
    if sys.platform == "win32":
        raise Unsupported(
            f'{feature} needs Linux or macOS. On Windows, use backend="loky", which is the '
            "default there, or a JobQueue to reach other machines"
        )


def make_backend(name: str) -> Backend:
    registered, target = find_plugin(name)
    place = target.removesuffix(":")  # with the colon, an error in importing it is not hidden
    manager = pluggy.PluginManager("callq")
    manager.add_hookspecs(Hooks)
    try:
        manager.register(resolve_name(target))
        backend = manager.hook.callq_backend(name=registered)
    except CallqError:
        raise
    except Exception as error:
        raise CallqError(f"backend {name!r} ({place}) failed to load: {error!r}") from error
    if not isinstance(backend, Backend):
        raise CallqError(f"the callq_backend hook of {place} gave {backend!r}, not a Backend")
    return backend
