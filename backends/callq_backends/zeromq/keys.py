"""The one secret that a queue and its workers share, and the CURVE keys that come from it."""

import hmac
import logging
import os
import re
import secrets
import stat
import sys
from typing import Self

import zmq
from zmq.utils import z85

from callq.errors import CallqError

_LONGEST_FILE = 4096


class Key:
    def __init__(self, text: str | None = None) -> None:
        """A new key, unless `text` is one."""
        self.text = secrets.token_hex(32) if text is None else text

    @classmethod
    def _parse(cls, data: bytes, name: str) -> Self:
        text = data.decode("utf-8-sig", "replace").strip()
        if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
            raise CallqError(f"{name} does not hold a callq key; `callq keygen FILE` makes one")
        return cls(text)

    @classmethod
    def from_stdin(cls) -> Self:
        return cls._parse(sys.stdin.buffer.readline(_LONGEST_FILE), "standard input")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        path = os.path.expanduser(path)
        try:
            with open(path, "rb") as file:
                data, mode = file.read(_LONGEST_FILE), os.fstat(file.fileno()).st_mode
        except OSError as error:
            raise CallqError(f"cannot read the key file {path}: {error.strerror}") from None
        key = cls._parse(data, path)
        if mode & stat.S_IROTH:
            logging.getLogger("callq").warning("anyone can read the key in %s: chmod 600 it", path)
        return key

    def pair(self, role: str) -> tuple[bytes, bytes]:
        """The public and the secret key of "queue" or of "worker"."""
        secret = z85.encode(hmac.digest(bytes.fromhex(self.text), role.encode(), "sha256"))
        return zmq.curve_public(secret), secret
