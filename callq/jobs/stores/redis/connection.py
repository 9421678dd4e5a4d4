"""A connection to Redis: it checks that Redis persists, runs the script and reads notices."""

import hashlib
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from typing import Any

import msgpack
import redis

from callq import _compat
from callq.jobs import rules
from callq.jobs.errors import StoreError, StoreFull, StoreUnavailable
from callq.jobs.operations import Operation
from callq.jobs.stores.address import StoreAddress
from callq.jobs.stores.base import Receipt, unknown_format
from callq.jobs.stores.connection import LISTEN_SECONDS, StoreConnection, in_pieces
from callq.jobs.stores.notices import Names, Subject


def _assemble_script() -> str:
    constants = [
        f"local {name} = {value!r}" for name, value in vars(rules).items() if name.isupper()
    ]
    folder = resources.files("callq.jobs.stores.redis")
    parts = [folder / f"{part}.lua" for part in ("start", "jobs", "reports", "topics", "end")]
    return "\n".join([*constants, *(part.read_text("utf-8") for part in parts)])


_SCRIPT = _assemble_script()
_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_TRANSIENT_ERRORS = ("BUSY ", "MASTERDOWN ", "NOREPLICAS ", "UNBLOCKED ")
_CLOCK_READING_LIFETIME = 60  # Two machines' clocks drift apart by at most 30 ms in this time.
_VOLATILE_HINT = "pass allow_volatile=True (--allow-volatile) to accept the risk"


class RedisConnection(StoreConnection):
    def __init__(self, address: StoreAddress, timeout: float) -> None:
        super().__init__(address, timeout)
        try:
            # A bare connection, since redis.Redis repeats requests on terms of its own.
            pool = redis.ConnectionPool.from_url(
                address.uri, socket_timeout=timeout, socket_connect_timeout=5, protocol=2
            )
            self._connection = pool.connection_class(**pool.connection_kwargs)
        except (TypeError, ValueError) as error:
            raise StoreError(f"the URI of {address} has a bad option: {error}") from error
        self._checked = False
        self._has_restarted = False
        # The lease clock and this process's monotonic clock, as of the last reply.
        self._clocks: tuple[float, float] | None = None

    def request(self, operation: Operation[Any], receipt: Receipt | None, asked_at: float) -> Any:
        # Redis's msgpack predates the binary type, so text and bytes both travel as raw strings.
        fields = msgpack.packb(vars(operation), use_bin_type=False)
        with self._translating_errors():
            # Each new connection checks, since Redis may have restarted with new settings.
            if not (self._checked or self.address.allow_volatile):
                self._refuse_if_volatile()
                self._checked = True
            clock, reply = self._run_script(
                operation.name, fields, self._on_lease_clock(asked_at), *(receipt or ())
            )
        self._clocks = int(clock) / 1000, time.monotonic()
        return _from_lua(msgpack.unpackb(reply, raw=True, strict_map_key=False))

    def listen(self, queue: str, subject: Subject, cursor: str) -> tuple[str, Names]:
        stream = f"callq:{len(queue.encode())}:{queue}:notices:{subject}"
        wait = "COUNT", rules.NOTICES_KEPT, "BLOCK", LISTEN_SECONDS * 1000
        with self._translating_errors():
            if cursor and (found := self._command("XREAD", *wait, "STREAMS", stream, cursor)):
                entries = found[0][1]
                names = [fields[1].decode() for _, fields in entries]
                # The stream may have been trimmed past the cursor.
                return entries[-1][0].decode(), names if len(names) < rules.NOTICES_KEPT else None
            # The cursor is also reset after a wait with no notices: a stream that expired starts
            # again, perhaps at lower ids.
            last = self._command("XREVRANGE", stream, "+", "-", "COUNT", 1)
        latest = last[0][0].decode() if last else "0-0"
        return latest, [] if cursor and latest in (cursor, "0-0") else None

    def abort(self) -> None:
        if (opened := _compat.redis_socket(self._connection)) is not None:
            with suppress(OSError):
                socket.socket.shutdown(opened, socket.SHUT_RDWR)

    def close(self) -> None:
        self._checked = False
        self._connection.disconnect()

    def _command(self, *words: Any) -> Any:
        parts = self._connection.pack_command(*words)
        self._connection.send_packed_command([piece for part in parts for piece in in_pieces(part)])
        return self._connection.read_response()

    def _run_script(self, *arguments: Any) -> Any:
        if not self._has_restarted:
            with suppress(redis.exceptions.NoScriptError):
                return self._command("EVALSHA", _SHA, 0, "", *arguments)
        # Redis lacks the script, so it has restarted. The flag stays set until the script has run
        # and extended the leases, since Redis may not accept writes yet.
        self._has_restarted = True
        reply = self._command("EVAL", _SCRIPT, 0, "1", *arguments)
        self._has_restarted = False
        return reply

    def _on_lease_clock(self, moment: float) -> float | str:
        """Convert a monotonic time to the lease clock. Empty if there is no recent reading."""
        if self._clocks is None or time.monotonic() - self._clocks[1] > _CLOCK_READING_LIFETIME:
            return ""
        return self._clocks[0] + moment - self._clocks[1]

    def _refuse_if_volatile(self) -> None:
        try:
            lines = self._command("INFO").decode(errors="replace").splitlines()
        except redis.exceptions.NoPermissionError as error:
            raise StoreError(
                f"cannot check that {self.address} persists. Allow its user the command INFO "
                f"(`+info` in the ACL), or {_VOLATILE_HINT}"
            ) from error
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        if info.get("loading") == "1":
            raise StoreUnavailable("Redis is loading its data")
        if info.get("aof_enabled") != "1":
            risk, setting = "lose jobs when it stops", "appendonly yes"
        elif info.get("maxmemory") != "0" and info.get("maxmemory_policy") != "noeviction":
            risk, setting = "evict jobs or results when it is full", "maxmemory-policy noeviction"
        elif (syncing := self._setting("appendfsync")) not in (None, "always"):
            risk = f"lose its latest jobs in a crash, with `appendfsync {syncing}`"
            setting = "appendfsync always"
        else:
            return
        raise StoreError(
            f"{self.address} would {risk}. Set `{setting}` in redis.conf. If that cannot be "
            f"changed, as on a managed Redis, {_VOLATILE_HINT}"
        )

    def _setting(self, name: str) -> str | None:
        """None if Redis will not say: hosted services often forbid CONFIG."""
        with suppress(redis.ResponseError):
            if found := self._command("CONFIG", "GET", name):
                return str(found[1].decode())
        return None

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise self._translate(error) from error

    def _translate(self, error: redis.RedisError) -> StoreError:
        text = str(error)
        if isinstance(error, redis.AuthenticationError):
            return StoreError(f"{self.address} refused the password: {text}")
        transient = redis.ConnectionError | redis.TimeoutError | redis.ReadOnlyError
        if isinstance(error, transient) or text.startswith(_TRANSIENT_ERRORS):
            return StoreUnavailable(text)
        if text.startswith("CALLQFORMAT "):
            return unknown_format(self.address, text.split()[1])
        if isinstance(error, redis.OutOfMemoryError) or "MISCONF" in text:
            return StoreFull(
                f"{self.address} is out of memory or disk. Jobs that were added before are intact. "
                f"Redis says: {text}"
            )
        return StoreError(f"{self.address} refused a request: {text}{_acl_advice(text)}")


def _acl_advice(refusal: str) -> str:
    if not re.search(r"user executing the script|no permissions|ACL failure", refusal, re.I):
        return ""
    command = re.search(r"\[command (\w+)\]|run the '([\w|]+)' command", refusal)
    rule = f"+{(command[1] or command[2]).lower()}" if command else ""
    return f". Allow its user `{'~callq:*' if ' key' in refusal or not rule else rule}` in the ACL"


def _from_lua(value: Any) -> Any:
    """Undo the conventions for replies in start.lua."""
    if isinstance(value, list):
        return [_from_lua(item) for item in value]
    if isinstance(value, dict):
        return value[b"binary"]
    return value.decode() if isinstance(value, bytes) else value
