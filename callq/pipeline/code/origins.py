"""Which code is the user's own, and which versions the libraries have.

`importable.is_own` defines the user's code, for queues and pipelines alike. A pipeline has to see
every edit, so it adds the code whose edits no version number would show:

- the pipeline's own module, scripts, notebooks' cells, and modules that no import finds;
- compiled modules and namespace packages, wherever a source file would be the user's;
- modules in `site-packages` that belong to no distribution.

A package that a distribution provides counts by its version instead, wherever it lies.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING

from callq.shipping import importable

if TYPE_CHECKING:
    from importlib.metadata import Distribution

SCRIPT_IN_WORKERS = "__mp_main__"  # As in `multiprocessing`, so that its guarded block is not run.


class Origins:
    """Answers as of one moment. Make another to notice a newly installed package.

    `home` is the module that made the pipeline. It is known by the empty name, so that running it
    as a script and importing it give the same fingerprints. `roots` spell the folder of its file.
    """

    def __init__(self, home: str, own: Iterable[str] = (), roots: tuple[str, ...] = ()) -> None:
        self.home = home
        self.roots = roots
        self._own = {home, "__main__", SCRIPT_IN_WORKERS, *own}
        self.versions = cache(self._versions)
        self._release = cache(_release)

    def is_own(self, module: str) -> bool:
        return module in self._own or self.versions(module.partition(".")[0]) is None

    def short(self, module: str) -> str:
        module = "__main__" if module == SCRIPT_IN_WORKERS else module
        return "" if module == self.home else module

    def relocate(self, text: str) -> str:
        """A path into the project, spelled as it is in every copy of the project."""
        if text.startswith(self.roots):
            for root in self.roots:
                if (text + os.sep).startswith(root + os.sep):
                    return "\0project" + text.removeprefix(root)
        return text

    def title(self, module: str, name: str) -> str:
        return f"`{self.short(module)}.{name}`" if self.short(module) else f"`{name}`"

    def _versions(self, package: str) -> dict[str, str] | None:
        """The releases that provide `package`, then all they require. None for the user's own."""
        if package in ("callq", "callq_backends"):  # Even when installed from a clone.
            return {}
        if package.startswith(("_cython_", "pybind11_builtins")):  # Made up by compiled modules.
            return {}
        if (spec := _spec(package)) is None:
            return None
        folder = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).parent
        if spec.origin in ("built-in", "frozen") or folder.name == "lib-dynload":
            return {}
        as_source = str(folder / f"{package}.py")
        if not importable.is_own(as_source) and not importable.installed_package(as_source):
            return {}  # The standard library.
        owners = _owners(folder, package, folder.stat().st_mtime_ns) if folder.is_dir() else []
        return self._with_requirements(owners) or None

    def _with_requirements(self, owners: list["Distribution"]) -> dict[str, str]:
        versions: dict[str, str] = {}
        pending: list[tuple[Distribution | str, str]] = [(each, "") for each in owners]
        for source, extra in pending:
            name, version, requirements = self._release(source, extra)
            versions.setdefault(name, version)
            pending += (each for each in requirements if each not in pending)
        return versions


def is_users_code(file: str) -> bool:
    """For a frame's file. A notebook's cells and a script on standard input have no `.py` file."""
    return importable.is_own(file) or not (file.endswith(".py") or file.startswith("<frozen"))


def travels_by_name(name: str) -> bool:
    """Whether a fresh worker that imports `name` gets the module that this process has."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name == "__main__" or spec is None:
        return False
    # Another loader, such as pytest's, may have rewritten the code.
    plain = spec.origin is None or not spec.origin.endswith(".py")
    is_as_written = plain or isinstance(spec.loader, SourceFileLoader)
    parent = name.rpartition(".")[0]
    is_found = is_as_written and importable.is_findable(sys.modules[name])
    return is_found and (not parent or travels_by_name(parent))


def _spec(package: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(package)
    except (ImportError, ValueError):  # Made by hand, so it has no spec.
        return None


@lru_cache(maxsize=1024)
def _owners(folder: Path, package: str, _modified: int) -> list["Distribution"]:
    """What `packages_distributions` would say of one package, in a small part of its time."""
    # An egg-info folder anywhere else is left over from building the user's own project.
    is_site = importable.installed_package(os.path.join(folder.name, package))
    pattern = "*.*-info" if is_site else "*.dist-info"
    listed = re.compile(rf"^{re.escape(package)}([/.](?!pth)|$)", re.MULTILINE)
    owners: list[Distribution] = []
    for info in sorted(folder.glob(pattern)):
        from importlib.metadata import PathDistribution

        distribution = PathDistribution(info)
        listing = distribution.read_text("RECORD") or distribution.read_text("top_level.txt")
        listing = listing or info.name.partition("-")[0]
        if f"\n{package}" in f"\n{listing}" and listed.search(listing):
            owners.append(distribution)
    return owners


def _release(source: "Distribution | str", extra: str) -> tuple[str, str, list[tuple[str, str]]]:
    """A distribution's name, its version, and what it requires here when given that extra."""
    from importlib.metadata import PackageNotFoundError, distribution

    try:
        metadata = (distribution(source) if isinstance(source, str) else source).metadata
    except PackageNotFoundError:
        return str(source), "absent", []
    lines = metadata.get_all("Requires-Dist") or ()
    return metadata["Name"], metadata["Version"], [x for y in lines for x in _required(y, extra)]


@cache
def _required(line: str, extra: str) -> list[tuple[str, str]]:
    """The name in a requirement that applies, with no extra and then with each that it asks for."""
    from packaging.requirements import Requirement

    try:
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            return []
    except ValueError:  # Old installers took lines such as `pytz>dev`.
        return [(name, "") for name in re.findall(r"^[\w.-]+", line)]
    return [(requirement.name, each) for each in ("", *sorted(requirement.extras))]
