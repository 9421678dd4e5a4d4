"""Finding a backend by name, through pluggy and the entry point group "callq"."""

from collections.abc import Iterator
from importlib.metadata import EntryPoint, distributions, entry_points

import pluggy

from callq.backend import Backend
from callq.errors import CallqError

hookimpl = pluggy.HookimplMarker("callq")


class Hooks:
    @pluggy.HookspecMarker("callq")(firstresult=True)
    def callq_backend(self, name: str) -> Backend | None:
        """Make a new backend. Only the plugin whose entry point has this name is asked."""


def _plugins() -> Iterator[EntryPoint]:
    """Our own first, because reading every installed package's is slow."""
    for ours in distributions(name="callq"):
        yield from ours.entry_points.select(group="callq")
    yield from entry_points(group="callq")


def find_plugin(name: str) -> EntryPoint:
    for entry in _plugins():
        if entry.name.lower() == name.strip().lower():
            return entry
    known = ", ".join(sorted({entry.name for entry in _plugins()}))
    raise ValueError(f"unknown backend {name!r}; the known ones are: {known}")


def make_backend(name: str) -> Backend:
    entry = find_plugin(name)
    manager = pluggy.PluginManager("callq")
    manager.add_hookspecs(Hooks)
    try:
        manager.register(entry.load())
        backend = manager.hook.callq_backend(name=entry.name)
    except CallqError:
        raise
    except Exception as error:
        raise CallqError(f"backend {name!r} ({entry.value}) failed to load: {error!r}") from error
    if not isinstance(backend, Backend):
        raise CallqError(f"the callq_backend hook of {entry.value} gave {backend!r}, not a Backend")
    return backend
