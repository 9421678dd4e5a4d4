"""Without a tracer: the files that a task gives to native code, which Python does not see read.

A reader is a library's function whose name says that it reads, unless that library is known to
open files through Python. The task can be vouched for only if the path of each call to a reader
can be worked out beforehand. Anything else is reported as a reason why callq cannot tell.

A tracer needs this too, for one thing: it sees that a folder is listed, but not for which pattern.
"""

import glob
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from types import FunctionType
from typing import Any

from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.observed.access import ABSENT, Access, accessed, signature_of
from callq.pipeline.observed.call_sites import UNKNOWN, CallSite, Named, calls
from callq.pipeline.observed.hooks import Notes
from callq.shipping.objects.strings import strings_in, strings_of

_READS = re.compile(
    r"(read|scan|load|open|imread|sniff)(_\w+|File|Image)?|\w*_(open|load)|(parse|from)_(file|url)"
    r"|from_(pretrained|parquet|csv\w*)|dataset|\w*(File|Session|Reader|Capture|Client)"
    r"|Parquet\w+|memory_map|input_stream|connect|create_engine"
)
_WRITES = re.compile(
    r"(write|sink)_(?!text|bytes)\w+|to_(parquet|feather|hdf|netcdf|zarr)|save_\w+|imwrite"
)
_THROUGH_PYTHON = {
    *("callq", "numpy", "scipy", "pandas", "sklearn", "statsmodels", "joblib", "matplotlib"),
    *("PIL", "yaml", "toml", "tomli", "tomlkit", "dotenv", "openpyxl", "networkx", "torch"),
    *("numba", "rich", "tqdm", "pydantic", "requests", "httpx", "patsy", "formulaic", "loguru"),
}
# All the readers of these packages are known.
_FAMILIAR = {"polars", "duckdb", "_duckdb", "pyarrow"}
_PANDAS_NATIVE = {"read_parquet", "read_orc", "read_hdf", "read_spss", "HDFStore", "read_iceberg"}
_TAKE_SQL = {"sql", "execute", "executemany", "query", "from_query"}
_DUCKDB_METHODS = {"sql", "execute", "read_csv", "read_parquet", "read_json"}
_SQL_PACKAGES = {"duckdb", "_duckdb", "polars"}
# These hold a path, and read it only when they are asked for data.
_LAZY = {"LazyFrame", "FileSystemDataset", "ParquetDataset", "LazilyIndexedArray", "ReadParquet"}
# These commands read only the files that their arguments name.
_FILTERS = {
    *("cat", "head", "tail", "wc", "sort", "uniq", "cut", "gzip", "zcat", "sha256sum"),
    *("echo", "sleep", "true", "false"),
}
# Code that uses none of these reads nothing, whichever process runs it.
_INPUT_NAMES = re.compile(r"\w*(open|read|load|glob|listdir|scandir|iterdir|walk$|exists)\w*")
_WORDS = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s'",;()]+)""")
_MOST_CALLS = 200


@dataclass
class Guess:
    accesses: list[Access] = field(default_factory=list)
    written: list[Access] = field(default_factory=list)
    """Native writes that came before any read of the same file."""
    unknown: str = ""
    """The reader or command whose paths could not be worked out."""
    addresses: list[str] = field(default_factory=list)
    may_write: bool = False


class Readers:
    """Make this just before the task starts, since it notes the files as they are then."""

    def __init__(
        self, reach: Fingerprint, function: Any, arguments: Mapping[str, Any], folder: str
    ) -> None:
        self._reach, self._folder = reach, folder
        saves_tensors = "torch" in reach.packages and "save" in reach.names
        self._guess = Guess(may_write=saves_tensors or any(map(_WRITES.fullmatch, reach.names)))
        self._followed_without_arguments: set[FunctionType] = set()
        self._awaited: dict[str, str] = {}  # Paths that the task may yet make, and their readers.
        self._writes: list[Access] = []
        self._followed: list[FunctionType] = []
        libraries = reach.packages - _THROUGH_PYTHON
        if libraries or self._guess.may_write or reach.names & _PANDAS_NATIVE:
            self._follow_all(function, arguments)
        if libraries or self._has_own_native_code:
            # What a reader of an unforeseen name is given is most likely spelled out.
            strings = [text for each in reach.functions for text in strings_of(each)]
            self._add_files(strings + [x for x in arguments.values() if _is_path(x)])

    def finish(self, notes: Notes, input_types: set[str]) -> Guess:
        guess, reach = self._guess, self._reach
        for words in notes.commands:
            guess.may_write = True
            self._add_files(words)
            if os.path.basename(words[0]) not in _FILTERS:
                self._cannot_tell(f"the command `{os.path.basename(words[0])}`")
        self._settle_writes(notes.accesses)
        made = {each.path for each in notes.accesses if each.action == "write"}
        for path in self._awaited.keys() - made:
            self._cannot_tell(self._awaited[path])
        used_sqlite = any(each.path.endswith("-wal") for each in notes.accesses)
        if any(name.startswith("read_sql") for name in reach.names) and not used_sqlite:
            guess.addresses.append("a database")  # Its driver may connect from native code.
        if lazy := _LAZY & {*input_types, *(type(each).__name__ for each in reach.objects)}:
            self._cannot_tell(f"a `{min(lazy)}`")
        if reach.starts_workers and any(map(_INPUT_NAMES.fullmatch, reach.names)):
            self._cannot_tell("a process of its own")
        return guess

    def foresee(self, input_types: set[str]) -> list[Access]:
        """The readers' accesses, or none if any reader's path may be unknown."""
        guess, reach = self.finish(Notes(is_traced=False), input_types), self._reach
        has_unknown_readers = (
            reach.packages - _THROUGH_PYTHON - _FAMILIAR or self._has_own_native_code
        )
        return [] if guess.unknown or has_unknown_readers else guess.accesses

    @property
    def _has_own_native_code(self) -> bool:
        return "CDLL" in self._reach.names or self._reach.has_compiled_code

    def _follow_all(self, function: Any, arguments: Mapping[str, Any]) -> None:
        if isinstance(function, FunctionType):
            self._follow(function, [*arguments.values()], tuple(arguments))
        for each in self._reach.functions:  # Methods, callbacks and the like.
            if each not in self._followed or each in self._reach.held:
                self._follow(each, None, ())
        for held in self._reach.held:  # A reader in a table or a `partial`.
            callee = Named(str(held.__module__).partition(".")[0], held.__name__)
            if held not in self._reach.functions and self._is_reader(callee):
                self._cannot_tell(f"`{callee.name}`")

    def _follow(
        self, function: FunctionType, given: list[Any] | None, keys: tuple[str, ...]
    ) -> None:
        if len(self._followed) > _MOST_CALLS or self._followed.count(function) > _MOST_CALLS // 10:
            given = None  # Recursion.
        if given is None and function in self._followed_without_arguments:
            return
        if given is None:
            self._followed_without_arguments.add(function)
        self._followed.append(function)
        for call in calls(function, _bind(function, given, keys), self._reach.origins.is_own):
            if not isinstance(call.callee, Named):
                if call.callee in self._reach.functions:
                    self._follow(call.callee, call.arguments, call.keywords)
            elif self._is_reader(call.callee):
                self._read(call.callee, call)
            elif _WRITES.fullmatch(call.callee.name) or call.callee == ("torch", "save"):
                self._write(call)

    def _is_reader(self, callee: Named) -> bool:
        package, name = callee
        if not package:  # A method of an unknown object.
            has_duckdb = not self._reach.packages.isdisjoint({"duckdb", "_duckdb"})
            return has_duckdb and name in _DUCKDB_METHODS
        if package in _THROUGH_PYTHON:
            return package == "pandas" and name in _PANDAS_NATIVE
        if package == "netCDF4":  # Elsewhere a `Dataset` is made of arrays.
            return name.endswith("Dataset")
        return bool(_READS.fullmatch(name)) or (package in _SQL_PACKAGES and name in _TAKE_SQL)

    def _read(self, callee: Named, call: CallSite) -> None:
        reader = f"`{callee.name}`"
        if call.arguments == [] and callee.package in _SQL_PACKAGES:
            return  # A database in memory.
        source = call.arguments[0] if call.arguments else UNKNOWN
        sources = source if type(source) in (list, tuple) else [source]
        if not (sources and all(map(_is_path, sources))):
            self._cannot_tell(reader)
        elif callee.name in _TAKE_SQL:
            self._read_sql(str(source), call, reader)
        else:
            for path in map(os.fspath, sources):
                self._add_source(path, reader)

    def _write(self, call: CallSite) -> None:
        for path in filter(_is_path, call.arguments or ()):
            access = accessed("write", os.fspath(path), self._folder)
            was_read = any(each.path == access.path for each in self._guess.accesses)
            self._writes.append(access._replace(action="update") if was_read else access)

    def _settle_writes(self, seen: list[Access]) -> None:
        """A write that is in the code counts only if it happened."""
        found = {(each.path, each.signature) for each in seen if each.action == "read"}
        for each in self._writes:
            if each.signature == ABSENT:
                self._awaited.pop(each.path, None)
            if each.signature != signature_of(each.path):
                was_read = (each.path, each.signature) in found
                self._guess.written.append(each._replace(action="update") if was_read else each)

    def _read_sql(self, sql: str, call: CallSite, reader: str) -> None:
        words = ["".join(groups) for groups in _WORDS.findall(sql)]
        self._guess.may_write |= bool(re.search(r"(?i)\b(copy|create|insert|update|delete)\b", sql))
        if re.search(r"(?i)(read_\w+|_scan|glob)\s*\(\s*(?!['\"\[][^)]*\))|\|\|.*\.\w+'", sql):
            self._cannot_tell(reader)  # The path is a parameter, or is computed.
        for word in words:
            if "://" in word or (glob.has_magic(word) and re.search(r"[./]\w", word)):
                self._add_source(word, reader)
        self._add_files([*words, *strings_in(call.arguments)])

    def _add_source(self, path: str, reader: str) -> None:
        """A file, all that is in a folder, or all that a pattern matches."""
        path = os.path.expanduser(path)
        access = accessed("read", path, self._folder)
        if path.startswith("sqlite:"):  # Python shows the connection.
            return
        if "://" in path:
            self._guess.addresses.append(path.partition("://")[0] + " storage")
        elif access.signature[0] == "file":
            self._guess.accesses.append(access)
            if reader == "`connect`":
                self._guess.accesses.append(accessed("probe", f"{path}.wal", self._folder))
        elif access.signature[0] == "folder":
            self._guess.accesses += _expand(
                os.path.join(glob.escape(path), "**", "*"), self._folder
            )
        elif glob.has_magic(path):
            self._guess.accesses += _expand(path, self._folder)
        elif path != ":memory:":
            self._awaited[access.path] = reader

    def _add_files(self, texts: list[Any]) -> None:
        """Only files, because a word such as "data" names a folder by chance."""
        files = (os.fspath(x) for x in texts if os.path.isfile(os.path.join(self._folder, x)))
        self._guess.accesses += (accessed("read", each, self._folder) for each in files)

    def _cannot_tell(self, reader: str) -> None:
        self._guess.unknown = self._guess.unknown or reader


def _is_path(value: object) -> bool:
    return isinstance(value, str | PurePath)


def _bind(function: FunctionType, given: list[Any] | None, keys: tuple[str, ...]) -> dict[str, Any]:
    if given is None:
        return {}
    count = len(given) - len(keys)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        bound = signature.bind(*given[:count], **dict(zip(keys, given[count:], strict=True)))
    except TypeError:
        return {}
    bound.apply_defaults()
    return dict(bound.arguments)


def _expand(pattern: str, folder: str) -> Iterator[Access]:
    """The files that match, and the listings in which a new match would show."""
    parts = PurePath(pattern).parts
    for depth, part in enumerate(parts):
        if glob.has_magic(part) or any(map(glob.has_magic, parts[:depth])):
            above = os.path.join(*parts[:depth] or ["."], "**" if part == "**" else "", "")
            wanted = "*/" if part == "**" and depth < len(parts) - 1 else part
            for each in [*glob.glob(above, root_dir=folder, recursive=True)] or [above]:
                yield accessed("list", each, folder)._replace(patterns=(wanted,))
    for each in glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=True):
        if (access := accessed("read", each, folder)).signature[0] == "file":
            yield access
