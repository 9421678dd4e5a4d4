"""Targets' values as bytes and digests.

The user's classes and functions go into a value by name, never as a copy. A value from last week
therefore has today's methods, and whoever takes it as input depends on their code.
"""

import hashlib
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from callq.pipeline.code import kinds
from callq.pipeline.code.digest import checksum, is_atom
from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.code.origins import Origins


class Stamp(NamedTuple):
    """A value's digest, and the definitions ("module:name") and packages that it needs."""

    digest: str
    needs: tuple[str, ...]


class Names:
    """Two-way lookup of the user's definitions. `others` gives those that no import would find."""

    def __init__(
        self, origins: Origins, home: dict[str, Any], others: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.origins = origins
        self._home = home
        self._others = others

    def spell(self, value: Any) -> str | None:
        """The name that `value` claims, which may well belong to something else."""
        is_definition = isinstance(value, type | FunctionType) or kinds.is_cache(value)
        if not is_definition or not self.origins.is_own(module := str(value.__module__)):
            return None
        return f"{self.origins.short(module)}:{value.__qualname__}"

    def name_of(self, value: Any) -> str | None:
        name = self.spell(value)
        return name if name and self._find(name) is value else None

    def resolve(self, name: str) -> Any:
        module = name.partition(":")[0]
        if (found := self._find(name)) is None and module:
            importlib.import_module(module)
            found = self._find(name)
        if found is None:
            raise LookupError(f"`{name.replace(':', '.').lstrip('.')}` is no longer defined")
        return found

    def _find(self, name: str) -> Any:
        module, _, qualname = name.partition(":")
        namespace = getattr(sys.modules.get(module), "__dict__", {}) if module else self._home
        found = kinds.find(namespace, qualname) if module != "__main__" else None
        return self._others().get(name) if found is None else found


def stamp(value: Any, names: Names) -> Stamp:
    if is_atom(value):
        return Stamp(checksum(value), ())
    reach = Fingerprint(names.origins, names.name_of).follow([value])
    packages = {package for package in reach.packages if names.origins.versions(package)}
    needs = tuple(sorted(reach.references | packages))
    if "unknown" in reach.parts.values():  # The pickle may differ without cause, but that is safe.
        return Stamp(hashlib.sha256(dump(value, names)).hexdigest(), needs)
    return Stamp(checksum(reach.parts), needs)


def dump(value: Any, names: Names) -> bytes:
    buffer = io.BytesIO()
    NamingPickler(buffer, names).dump(value)
    return buffer.getvalue()


def load(data: bytes, names: Names | None) -> Any:
    return _Unpickler(data, names).load()


def definition(name: str) -> Any:
    """Stands in a pickle for `Names.resolve`."""
    raise pickle.UnpicklingError(f"only its pipeline can load a value that uses `{name}`")


class NamingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, names: Names | None) -> None:
        super().__init__(file, protocol=5)
        self._names = names

    def reducer_override(self, value: Any) -> Any:
        if self._names and (name := self._names.name_of(value)):
            return definition, (name,)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, names: Names | None) -> None:
        super().__init__(io.BytesIO(data))
        self._names = names

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._names.resolve if found is definition and self._names else found

    def persistent_load(self, address: tuple[str, str]) -> Any:
        return getattr(importlib.import_module(address[0]), address[1])
