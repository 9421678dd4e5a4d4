"""Parses a store's URI or path."""

import os
import re
import sys
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from callq.errors import Unsupported
from callq.jobs.errors import StoreError

_KINDS = {"redis": "redis", "rediss": "redis", "unix": "redis", "http": "http", "https": "http"}


@dataclass(frozen=True)
class StoreAddress:
    """Where a store is, and how to connect to it. `str` gives a form with no secret in it.

    `patience` is the seconds for which an unreachable or locked store is retried.
    """

    kind: str
    uri: str = field(repr=False)
    token: str = field(default="", repr=False)
    patience: float = 0
    allow_volatile: bool = False

    @classmethod
    def parse(
        cls,
        uri: str | os.PathLike[str] | None,
        token: str | None = None,
        patience: float = 0,
        allow_volatile: bool = False,
    ) -> Self:
        text = os.fspath(uri or "").strip() or os.environ.get("CALLQ_URI", "").strip()
        scheme, separator, rest = (text or default_file()).partition("://")
        if not separator:
            return cls("sqlite", _file(scheme), patience=patience)
        if (scheme := scheme.lower()) == "sqlite":
            return cls("sqlite", _file(rest.removeprefix("/")), patience=patience)
        if scheme not in _KINDS:
            raise StoreError(
                f"a store is a file's path, redis://... or http://..., not {scheme}://"
            )
        if scheme == "unix" and sys.platform == "win32":
            raise Unsupported("Python has no Unix sockets on Windows; reach Redis by redis://")
        url = f"{scheme}://{rest.rstrip('/')}"
        secret = _secret_in(url)  # This also checks the host and port.
        token = token or secret or os.environ.get("CALLQ_TOKEN", "")
        if not token.strip().isprintable():
            raise StoreError("the token or password has a line break or control character inside")
        return cls(_KINDS[scheme], url, token.strip(), patience, allow_volatile)

    def __str__(self) -> str:
        if self.kind == "sqlite":
            return self.uri
        url = urlsplit(self.uri)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def default_file() -> str:
    import platformdirs

    folder = platformdirs.user_data_path("callq", appauthor=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"cannot make a folder for jobs; set CALLQ_URI: {error}") from error
    return str(folder / "jobs.db")


def _file(path: str) -> str:
    if path in ("", ":memory:"):
        raise StoreError("jobs outlive processes, so a SQLite store needs a file's path")
    if re.fullmatch(r"[\w.-]+:\d+/?", path):
        raise StoreError(f"{path!r} looks like a server: write http://{path} or redis://{path}")
    # Every path to one file must lead to the same lock file.
    return os.path.realpath(os.path.expanduser(path))


def _secret_in(url: str) -> str:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")  # The resolver will encode it this way.
        has_place = parts.scheme == "unix" or (parts.port != 0 and re.fullmatch(rb"[!-~]+", host))
    except ValueError:
        has_place = False
    if not has_place:  # The error omits the URI, which may hold a password.
        raise StoreError("the store's URI has a bad host or port; percent-encode any password")
    return unquote(parts.password or parts.username or "")
