"""The Redis store. Each operation is one run of the script made of the redis_*.lua files."""

import hashlib
import time
from importlib import resources
from typing import Any

import msgpack
import redis

from callq.jobs import operations
from callq.jobs.errors import StoreError, StoreFull, StoreUnavailable
from callq.jobs.stores.address import Address
from callq.jobs.stores.base import Receipt, unknown_format
from callq.jobs.stores.remote import Channel, in_pieces


def _assemble_script() -> str:
    rules = [
        f"local {name} = {value!r}"
        for name, value in vars(operations).items()
        if name.isupper() and isinstance(value, int | float | str)
    ]
    folder = resources.files("callq.jobs.stores")
    parts = [folder / f"redis_{part}.lua" for part in ("start", "jobs", "topics", "end")]
    return "\n".join([*rules, *(part.read_text("utf-8") for part in parts)])


_SCRIPT = _assemble_script()
_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_PASSING = ("BUSY ", "MASTERDOWN ")


class RedisChannel(Channel):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        try:
            # A bare connection, since redis.Redis repeats requests on terms of its own.
            pool = redis.ConnectionPool.from_url(
                address.uri, socket_timeout=self.timeout, socket_connect_timeout=5, protocol=2
            )
            self._connection = pool.connection_class(**pool.connection_kwargs)
        except (TypeError, ValueError) as error:
            raise StoreError(f"the URI of {address} has a bad option: {error}") from error
        self._checked = False
        self._clock_offset: float | None = None

    def request(self, operation: str, arguments: tuple[Any, ...], receipt: Receipt | None) -> Any:
        # Redis's msgpack predates the binary type, so text and bytes both travel as raw strings.
        body = msgpack.packb(arguments, use_bin_type=False)
        try:
            if (
                not self._checked
            ):  # On every connection: Redis may have restarted with new settings.
                self._refuse_if_volatile()
                self._checked = True
            sent_at = "" if self._clock_offset is None else time.time() + self._clock_offset
            clock, reply = self._run_script(operation, body, sent_at, *(receipt or ()))
        except redis.RedisError as error:
            raise self._explain(error) from error
        self._clock_offset = int(clock) / 1000 - time.time()
        return _from_lua(msgpack.unpackb(reply, raw=True, strict_map_key=False))

    def close(self) -> None:
        self._checked = False
        self._connection.disconnect()

    def _command(self, *words: Any) -> Any:
        parts = self._connection.pack_command(*words)
        self._connection.send_packed_command([piece for part in parts for piece in in_pieces(part)])
        return self._connection.read_response()

    def _run_script(self, *arguments: Any) -> Any:
        try:
            return self._command("EVALSHA", _SHA, 0, *arguments)
        except redis.exceptions.NoScriptError:
            return self._command("EVAL", _SCRIPT, 0, *arguments)

    def _refuse_if_volatile(self) -> None:
        if self.address.allow_volatile:
            return
        # INFO, since hosted services often forbid CONFIG.
        lines = self._command("INFO").decode(errors="replace").splitlines()
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        if info.get("loading") == "1":
            raise StoreUnavailable("Redis is loading its data")
        if info.get("aof_enabled") != "1":
            risk, setting = "lose jobs when it stops", "appendonly yes"
        elif info.get("maxmemory") != "0" and info.get("maxmemory_policy") != "noeviction":
            risk, setting = "evict jobs or results when it is full", "maxmemory-policy noeviction"
        else:
            return
        raise StoreError(
            f"{self.address} would {risk}. Set `{setting}` in redis.conf, or pass "
            "allow_volatile=True (--allow-volatile) if that is intended"
        )

    def _explain(self, error: redis.RedisError) -> StoreError:
        text = str(error)
        if isinstance(error, redis.AuthenticationError):
            return StoreError(f"{self.address} refused the password: {text}")
        is_passing = redis.ConnectionError | redis.TimeoutError | redis.ReadOnlyError
        if isinstance(error, is_passing) or text.startswith(_PASSING):
            return StoreUnavailable(text)
        if text.startswith("CALLQFORMAT "):
            return unknown_format(self.address, text.split()[1])
        if isinstance(error, redis.OutOfMemoryError) or "MISCONF" in text:
            return StoreFull(
                f"{self.address} is out of memory or disk. Jobs that were added before are intact. "
                f"Redis says: {text}"
            )
        return StoreError(f"{self.address} refused a request: {text}")


def _from_lua(value: Any) -> Any:
    """Undo the conventions for replies in redis_start.lua."""
    if isinstance(value, list):
        return [_from_lua(item) for item in value]
    if isinstance(value, dict):
        return value[b"binary"]
    return value.decode() if isinstance(value, bytes) else value
