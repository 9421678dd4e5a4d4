"""Notices when a worker imports another version of a file than earlier workers did."""

from collections.abc import Iterable, Sequence


class SourceVersions:
    """The version of each module's file that workers have found since the last restart."""

    def __init__(self) -> None:
        self._stamps: dict[tuple[str, str], str] = {}  # by module and path
        self._seen_by: dict[int, set[tuple[str, str]]] = {}  # by the identity of a worker

    def restart(self) -> None:
        """The present workers are all to be replaced, so what they import no longer matters."""
        self._stamps.clear()
        self._seen_by.clear()

    def reload(self, modules: Sequence[str]) -> None:
        self._stamps = {key: each for key, each in self._stamps.items() if key[0] not in modules}

    def add(self, identity: int) -> None:
        self._seen_by[identity] = set()

    def remove(self, identity: int) -> None:
        self._seen_by.pop(identity, None)

    def find_changed(self, identity: int, found: Iterable[Sequence[str]]) -> list[str]:
        """The files whose version has changed. A worker's deliberate reload does not count."""
        changed: list[str] = []
        if (seen := self._seen_by.get(identity)) is None:
            return changed
        for module, path, stamp in found:
            if self._stamps.get((module, path), stamp) != stamp and (module, path) not in seen:
                changed.append(path)
            self._stamps[module, path] = stamp
            seen.add((module, path))
        return changed
