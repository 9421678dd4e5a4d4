"""How the project configures the libraries that a target uses, in ways that no value shows.

A library may keep a setting or a registered class anywhere. So what counts is the cause: a
statement such as `gym.register(...)` at the top of one of the user's modules, or one that calls a
function of theirs which has such a statement. It counts with the values that it names, and with
the variables and the files that its strings name.

A worker imports those modules. Of a script, which it cannot import, it runs just the statements
that call a library themselves, with values that have not changed since. `top_level.py` finds them.
"""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from callq.pipeline.code import environment, kinds, sources
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint, fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.code.settings import Settings
from callq.pipeline.code.top_level import Configuration, Reader, TopLevel, decoded, parse
from callq.shipping.objects import imported
from callq.shipping.settings import outside


class Configurations:
    """As they stand at the start of one build or check."""

    def __init__(self, origins: Origins) -> None:
        self._origins, self._reader = origins, Reader()
        self._in_cells = cache(self._read_cells)
        self._in_module, self._digest = cache(self._read), cache(self._digest_of)

    def used_by(self, reach: Fingerprint) -> list[Configuration]:
        """In the modules that a target reaches, the pipeline's own, and those that they import."""
        origins, libraries, found = self._origins, reach.libraries, list[Configuration]()
        modules = sorted({origins.home, *filter(None, reach.modules.values())}) if libraries else []
        for name in modules:
            values = imported.globals_of(name)
            if origins.is_own(name) and (file := str(values.get("__file__"))).endswith(".py"):
                source = sources.read_source(Path(file))
                self._refuse_an_edit(name, source, libraries)
                found += (x for x in self._in_module(name, source) if x.library in libraries)
                modules += (x for x in dict.fromkeys(_imports(source, values)) if x not in modules)
        found += (each for each in self._in_cells() if each.library in libraries)
        return sorted(found, key=lambda each: origins.short(each.module))

    def _refuse_an_edit(self, module: str, source: bytes, libraries: set[str]) -> None:
        now, earlier = (
            [x for x in self._in_module(module, text) if x.library in libraries and x.is_counted]
            for text in (source, sources.as_imported(module) or source)
        )
        if now != earlier:
            raise sources.stale(f"a statement of module `{module}`", module)

    def digests(self, configurations: list[Configuration], settings: Settings) -> dict[str, str]:
        """By library. `settings` are the values that could be read as well."""
        contents: dict[str, list[Any]] = {}
        for each in (each for each in configurations if each.is_counted):
            contents.setdefault(each.library, []).append(self._digest(each))
        for module, values in sorted(settings.items()):
            contents.setdefault(module.partition(".")[0], []).append(self._parts([values]))
        return {library: checksum(each) for library, each in contents.items()}

    def _digest_of(self, each: Configuration) -> str:
        used = list(values_in(each.module, each.names).values())
        folder = os.path.dirname(imported.globals_of(each.module).get("__file__", ""))
        parts = self._parts([x for x in used if not issubclass(type(x), ModuleType)])
        return checksum([each.text, parts, environment.named_by(each.strings, folder)])

    def _parts(self, values: list[Any]) -> list[tuple[str, str]]:
        return sorted(fingerprint(self._origins, [None, *values]).parts.items()) if values else []

    def _read_cells(self) -> list[Configuration]:
        cells = (TopLevel(self._reader, outside.SCRIPT, x) for x in dict.fromkeys(outside.cells()))
        return [each for cell in cells for each in cell.of_a_cell()]

    def _read(self, module: str, source: bytes) -> list[Configuration]:
        return list(TopLevel(self._reader, module, decoded(source)).of_a_file())


def values_in(module: str, names: Iterable[str]) -> dict[str, Any]:
    values = imported.globals_of(module)
    known = (name for name in names if name.partition(".")[0] in values)
    return {name: kinds.find(values, name) for name in known}


def _imports(source: bytes, values: dict[str, Any]) -> Iterator[str]:
    for statement in parse(decoded(source)).body:
        match statement:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level) if not level or values.get("__package__"):
                home = resolve_name("." * level + (module or ""), values.get("__package__"))
                inner = (f"{home}.{each.name}" for each in names)
                yield from filter(sys.modules.__contains__, (home, *inner))
