"""Pickles in files that are named by their SHA-256.

A small pickle travels to and from a worker as bytes. A large one is read and written in place by a
worker that can see the store, so that no process holds both a value and its pickle.
"""

import hashlib
import io
import os
import re
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from callq.pipeline import filesystem
from callq.pipeline.errors import NotBuilt, StoreError
from callq.pipeline.store.files import Contents

_LARGE = 1 << 16
_NAME = re.compile(r"[0-9a-f]{64}(\.partial)?")


class OnDisk(NamedTuple):
    path: str
    name: str


Blob = bytes | OnDisk


def reader(blob: Blob) -> IO[bytes]:
    return io.BytesIO(blob) if isinstance(blob, bytes) else open(blob.path, "rb")


class Spool:
    """A file to pickle into, which moves from memory to `folder`, if there is one, once large."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._path = folder, ""
        self._memory = io.BytesIO()
        self._file: IO[bytes] = self._memory
        self._digest = hashlib.sha256()

    def write(self, data: bytes | memoryview) -> None:
        if self._folder and not self._path and self._memory.tell() + len(data) >= _LARGE:
            self._path = os.path.join(self._folder, uuid.uuid4().hex)
            self._file = open(self._path, "wb")  # noqa: SIM115
            self._file.write(self._memory.getvalue())
        self._digest.update(data)
        self._file.write(data)

    def close(self) -> Blob:
        if not self._path:
            return self._memory.getvalue()
        self._file.close()
        return OnDisk(self._path, self._digest.hexdigest())


class Objects:
    def __init__(self, folder: Path, contents: Contents) -> None:
        self._folder, self._contents = str(folder), contents
        self._intact: set[str] = set()
        self._verified: set[str] = set()

    def has(self, name: str) -> bool:
        if name not in self._intact and self._contents.of_object(self._path(name)) == name:
            self._intact.add(name)
        return name in self._intact

    def save(self, blob: Blob) -> str:
        """A file that a kill leaves half written fails its checksum, and no entry names it."""
        if isinstance(blob, OnDisk):
            # A task may be reading an equal value, and Windows cannot replace a file that is open.
            if sys.platform == "win32" and self.has(blob.name):
                os.remove(blob.path)
            else:
                filesystem.replace(blob.path, self._path(blob.name))
            self._verified.add(blob.name)
            return blob.name
        name = hashlib.sha256(blob).hexdigest()
        try:
            self._write(name, blob, "xb")
        except FileExistsError:
            if not self.has(name):
                self._write(name, blob, "wb")
        return name

    def load(self, name: str, target: str, in_place: bool = True) -> Blob:
        """The object, checked against its name. Without `in_place`, it always comes as bytes."""
        blob: Blob = OnDisk(self._path(name), name)
        try:
            with open(self._path(name), "rb") as file:
                if not in_place or os.fstat(file.fileno()).st_size < _LARGE:
                    blob = file.read()
                    digest = hashlib.sha256(blob).hexdigest()
                elif name in self._verified:
                    digest = name
                else:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError as error:
            raise NotBuilt(f"the value of `{target}` is lost; `make` rebuilds it") from error
        except OSError as error:
            raise StoreError(f"cannot read the value of `{target}`: {error}") from error
        if digest != name:
            self._contents.forget(self._path(name))
            raise NotBuilt(f"the value of `{target}` is damaged; `make` rebuilds it")
        self._verified.add(name)
        return blob

    def size(self, name: str) -> int:
        """0 if the object is lost."""
        try:
            return os.path.getsize(self._path(name))
        except FileNotFoundError:
            return 0
        except OSError as error:
            raise StoreError(f"cannot read the store's values: {error}") from error

    def sweep(self, used: set[str], dry_run: bool) -> list[int]:
        """Delete the objects that are not in `used`, and return their sizes."""
        sizes = []
        for path in Path(self._folder).iterdir():
            if path.name not in used and _NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    size = path.stat().st_size
                    if not dry_run:
                        path.unlink()
                    sizes.append(size)
        return sizes

    def _write(self, name: str, data: bytes, mode: str) -> None:
        with open(self._path(name), mode, buffering=io.DEFAULT_BUFFER_SIZE) as file:
            file.write(data)

    def _path(self, name: str) -> str:
        return f"{self._folder}{os.sep}{name}"
