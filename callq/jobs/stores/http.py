"""The client of `callq server`.

A request is `POST /callq/FORMAT/OPERATION` with the msgpack body `[fields, receipt]`. Notices are
fetched by long polling, which passes through any proxy: `POST /callq/FORMAT/listen`.
"""

import http.client
import socket
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import msgpack

from callq.jobs.errors import (
    RequestTooLarge,
    StoreError,
    StoreFull,
    StoreLocked,
    StoreUnavailable,
)
from callq.jobs.operations import Operation
from callq.jobs.rules import FORMAT
from callq.jobs.stores.address import StoreAddress
from callq.jobs.stores.base import Receipt
from callq.jobs.stores.connection import StoreConnection, in_pieces
from callq.jobs.stores.notices import Names, Subject

CONTENT_TYPE = "application/msgpack"
STATUSES = {RequestTooLarge: 413, StoreLocked: 423, StoreUnavailable: 503, StoreFull: 507}
_ERRORS = {status: error for error, status in STATUSES.items()}
_ERRORS |= dict.fromkeys([408, 502, 504], StoreUnavailable)


class HttpConnection(StoreConnection):
    def __init__(self, address: StoreAddress, timeout: float) -> None:
        super().__init__(address, timeout)
        url = urlsplit(address.uri)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._connection = kind(url.netloc.rpartition("@")[2], timeout=timeout)
        self._prefix = f"{quote(url.path, safe='/%')}/callq/{FORMAT}"
        self._headers = {"Content-Type": CONTENT_TYPE.encode()}
        if address.token:
            self._headers["Authorization"] = f"Bearer {address.token}".encode()

    def request(self, operation: Operation[Any], receipt: Receipt | None, asked_at: float) -> Any:
        # The server judges leases as of the request's arrival.
        return self._call(operation.name, [vars(operation), receipt])

    def listen(self, queue: str, subject: Subject, cursor: str) -> tuple[str, Names]:
        cursor, names = self._call("listen", {"queue": queue, "subject": subject, "cursor": cursor})
        return cursor, names

    def abort(self) -> None:
        if (opened := self._connection.sock) is not None:
            with suppress(OSError):  # This bypasses TLS, whose state the reading thread owns.
                socket.socket.shutdown(opened, socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    def _call(self, route: str, content: object) -> Any:
        try:
            response = self._post(route, msgpack.packb(content))
            body = response.read()
        except ssl.SSLCertVerificationError as error:
            hint = "SSL_CERT_FILE names a certificate to trust"
            raise StoreError(f"cannot verify {self.address} ({hint}): {error}") from error
        except (OSError, http.client.HTTPException) as error:
            raise StoreUnavailable(repr(error)) from error
        if response.status != 200:
            reason = body[:1000].decode(errors="replace").strip()
            kind = _ERRORS.get(response.status, StoreError)
            raise kind(f"{self.address} answered {response.status}: {reason}")
        if response.getheader("Content-Type") != CONTENT_TYPE:
            raise StoreError(f"{self.address} is not a callq server")
        return msgpack.unpackb(body)

    def _post(self, route: str, body: bytes) -> http.client.HTTPResponse:
        if self._connection.sock is None:
            self._connection.connect()
        path, headers = f"{self._prefix}/{route}", {"Content-Length": b"%d" % len(body)}
        # A server that refuses a large request may hang up before all of it is sent.
        with suppress(BrokenPipeError):
            self._connection.request("POST", path, in_pieces(body), self._headers | headers)
        return self._connection.getresponse()
