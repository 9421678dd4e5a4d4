"""Targets' values as bytes and digests.

The user's classes and functions go into a value by name, never as a copy. A value from last week
therefore has today's methods, and a target that takes it as input depends on their code.
"""

import hashlib
import importlib
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath
from types import FunctionType
from typing import IO, Any, NamedTuple

import cloudpickle

from callq.pipeline.code import kinds
from callq.pipeline.code.digest import atom_digest, checksum, is_atom
from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.errors import PipelineError
from callq.pipeline.store.objects import Blob, Spool, reader
from callq.shipping.objects import stdlib, strings

_MOST_SEARCHED = 1 << 26  # Any larger piece of a pickle is an array's numbers.


class Stamp(NamedTuple):
    """A value's digest, and what the code that takes the value has to reach because of it."""

    digest: str
    needs: tuple[str, ...]


class Needs(NamedTuple):
    """A stamp's needs by kind. A stamp spells them `module:name`, `package` and `~name`."""

    definitions: list[str]
    packages: list[str]
    names: list[strings.Name]
    """What a formula or a query in the value may look up."""

    @classmethod
    def of(cls, spelled: Iterable[str]) -> "Needs":
        needs = cls([], [], [])
        for need in sorted(spelled):
            if need.startswith("~"):
                needs.names.append(tuple(need[1:].split(".")))
            else:
                (needs.definitions if ":" in need else needs.packages).append(need)
        return needs


class Dumped(NamedTuple):
    blob: Blob
    holds_root: bool
    """Whether the value holds a path into the project, which a copy of the project must not use."""


class Names:
    """Looks up the user's definitions by name, and back. `others` gives those no import finds."""

    def __init__(
        self, origins: Origins, home: dict[str, Any], others: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.origins = origins
        self._home = home
        self._others = others

    def spell(self, value: Any) -> str | None:
        """The name in `value`'s attributes, which may well be bound to another object."""
        is_definition = isinstance(value, (type, FunctionType, stdlib.CachedFunction))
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
            raise LookupError(f"`{dotted(name)}` is not defined here")
        return found

    def _find(self, name: str) -> Any:
        module, _, qualname = name.partition(":")
        namespace = getattr(sys.modules.get(module), "__dict__", {}) if module else self._home
        found = kinds.find(namespace, qualname) if module != "__main__" else None
        return self._others().get(name) if found is None else found


def dotted(name: str) -> str:
    """A definition's name, as a person would write it."""
    return name.replace(":", ".").lstrip(".")


def stamp(value: Any, names: Names) -> Stamp:
    found = (name for text in strings.strings_in(value) for name in strings.names_in([text]))
    named = {"~" + ".".join(name) for name in found}
    if is_atom(value):
        return Stamp(atom_digest(value), tuple(sorted(named)))
    reach = Fingerprint(names.origins, names.name_of).follow([value])
    packages = {package for package in reach.packages if names.origins.versions(package)}
    needs = tuple(sorted(reach.references | packages | named))
    # Equal values may pickle differently, which only costs a rerun.
    if "unknown" in reach.parts.values():
        with reader(dump(value, names).blob) as file:
            return Stamp(hashlib.sha256(file.read()).hexdigest(), needs)
    return Stamp(checksum(reach.parts), needs)


def dump(value: Any, names: Names, folder: str | None = None) -> Dumped:
    """A large pickle goes to a file in `folder`, if there is one."""
    if type(value) in (int, float):  # The elements of most sweeps, at a tenth of the cost.
        return Dumped(pickle.dumps(value, 5), False)
    spool = _SearchedSpool(folder, names.origins.roots)
    try:
        _ValuePickler(spool, names).dump(value)
    finally:
        blob = spool.close()
    return Dumped(blob, spool.holds_root)


def load(blob: Blob, names: Names | None, types: set[str] | None = None) -> Any:
    """The names of the classes in the value are added to `types`."""
    with reader(blob) as file:
        return _Unpickler(file, names, set() if types is None else types).load()


def definition(name: str) -> Any:
    """Stands in a pickle for `Names.resolve`. Stores name it, so it must stay in this module."""
    raise pickle.UnpicklingError(f"only its pipeline can load a value that uses `{name}`")


class _SearchedSpool(Spool):
    def __init__(self, folder: str | None, roots: Iterable[str]) -> None:
        super().__init__(folder)
        self._roots = [re.escape(os.fsencode(root)) for root in roots if len(root) > 1]
        self.holds_root = False

    def search(self, data: Any) -> None:
        self.holds_root = self.holds_root or any(re.search(root, data) for root in self._roots)

    def write(self, data: Any) -> None:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        if len(data) <= _MOST_SEARCHED:
            self.search(data)
        super().write(data)


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`callq.shipping`'s pickler will not do: its pickles name functions that may be renamed."""

    def __init__(self, spool: _SearchedSpool, names: Names) -> None:
        super().__init__(spool, protocol=5)
        self._spool, self._names = spool, names

    def reducer_override(self, value: Any) -> Any:
        if name := self._names.name_of(value):
            return definition, (name,)
        if isinstance(value, PurePath):  # A path's pickle has only its parts.
            self._spool.search(os.fsencode(value))
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], names: Names | None, types: set[str]) -> None:
        super().__init__(file)
        self._names, self._types = names, types

    def find_class(self, module: str, name: str) -> Any:
        self._types.add(name)
        with _naming(f"{module}.{name}"):
            found = super().find_class(module, name)
        return partial(_resolve, self._names) if found is definition and self._names else found

    def persistent_load(self, address: tuple[str, str]) -> Any:
        return getattr(importlib.import_module(address[0]), address[1])


def _resolve(names: Names, name: str) -> Any:
    with _naming(dotted(name)):
        return names.resolve(name)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Name the missing class or function, since an import's own error names only the module."""
    try:
        yield
    except Exception as error:
        raise PipelineError(
            f"the value needs `{name}`, which cannot be imported: {error}"
        ) from error
