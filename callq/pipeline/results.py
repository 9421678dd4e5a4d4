"""A store's values, for someone who does not have the pipeline's code."""

import os
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from callq.pipeline import values
from callq.pipeline.code.origins import Origins
from callq.pipeline.errors import NotBuilt, StoreError
from callq.pipeline.graph import suggestion
from callq.pipeline.store.entries import LastValue
from callq.pipeline.store.store import ResultStore
from callq.shipping.importable import globals_of


class StoredTarget(NamedTuple):
    """A target's last good value. A list of these goes straight into `pandas.DataFrame`."""

    name: str
    branches: int
    """1 for a target that has none."""
    bytes: int
    """In the store, so without the files that a `file=True` target names."""
    seconds: float | None
    """The run times of its branches, added up. A store of format 1 has none, and no dates."""
    built: datetime | None
    """When its last branch ended."""


class Results:
    """Reads the store in this folder. It imports no pipeline, takes no lock and writes nothing.

    Without the code, it cannot say whether a value is current. Each call sees the store as it then
    is, even during a build.
    """

    def __init__(self, store: str | os.PathLike[str] = ".callq") -> None:
        self.store = Path(store).expanduser().resolve()
        self._open()

    def read(self, name: str) -> Any:
        """A target's last good value, or the list of its branches' values.

        Raises `NotBuilt` if it has none, and `PipelineError` if that needs a class that is missing.
        """
        store = self._open()
        if (last := store.last_value(name)) is None:
            hint = suggestion(str(name), store.last_values())
            raise NotBuilt(f"the store {self.store} has no value of a target `{name}`{hint}")
        names = values.Names(Origins(""), self._home(last.pipeline), dict)
        try:
            loaded = [values.load(store.objects.load(each, name), names) for each in last.names]
        except (NotBuilt, FileNotFoundError):
            if self._open().last_value(name) == last:
                raise
            return self.read(name)  # A build has replaced the value, and `prune` has removed it.
        return loaded if isinstance(last.objects, list) else loaded[0]

    def targets(self) -> list[StoredTarget]:
        """The targets that have a value, in the order in which they were first built."""
        store = self._open()
        return [describe(store, name, last) for name, last in store.last_values().items()]

    def __repr__(self) -> str:
        return f"<Results in {self.store}>"

    def _open(self) -> ResultStore:
        store = ResultStore(self.store)  # First, as `exists` is also false without permission.
        if not any(os.path.exists(self.store / each) for each in ("format", "journal")):
            inner = self.store / ".callq"
            hint = f" (did you mean {inner}?)" if os.path.isdir(inner) else ""
            raise StoreError(f"there is no pipeline's store at {self.store}{hint}")
        return store

    def _home(self, pipeline: str) -> dict[str, Any]:
        """The globals in which to find the classes of the pipeline's own file.

        They are that file's if the reader has imported it, and else those of the reader's script.
        """
        module = globals_of(Path(pipeline).stem)
        is_imported = (
            Path(module.get("__file__") or "").resolve() == (self.store / pipeline).resolve()
        )
        return module if is_imported else globals_of("__main__")


def describe(store: ResultStore, name: str, last: LastValue) -> StoredTarget:
    size = sum(map(store.objects.size, set(last.names)))
    built = None if last.ended is None else datetime.fromtimestamp(last.ended).astimezone()
    return StoredTarget(name, len(last.names), size, last.seconds, built)
