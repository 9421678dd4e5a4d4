"""The client of `callq server`.

A request is `POST /callq/FORMAT/OPERATION` with the msgpack body `[arguments, receipt]`.
"""

import http.client
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import msgpack

from callq.jobs.errors import StoreError, StoreFull, StoreUnavailable
from callq.jobs.operations import FORMAT
from callq.jobs.stores.address import Address
from callq.jobs.stores.base import Receipt
from callq.jobs.stores.remote import Channel, in_pieces

CONTENT_TYPE = "application/msgpack"
_ERRORS = dict.fromkeys([408, 502, 503, 504], StoreUnavailable) | {507: StoreFull}


class HttpChannel(Channel):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        url = urlsplit(address.uri)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._connection = kind(url.netloc.rpartition("@")[2], timeout=self.timeout)
        self._prefix = f"{quote(url.path, safe='/%')}/callq/{FORMAT}"
        self._headers = {"Content-Type": CONTENT_TYPE.encode()}
        if address.token:
            self._headers["Authorization"] = f"Bearer {address.token}".encode()

    def request(self, operation: str, arguments: tuple[Any, ...], receipt: Receipt | None) -> Any:
        try:
            response = self._post(operation, msgpack.packb([arguments, receipt]))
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

    def close(self) -> None:
        self._connection.close()

    def _post(self, operation: str, body: bytes) -> http.client.HTTPResponse:
        if self._connection.sock is None:
            self._connection.connect()
        path, headers = f"{self._prefix}/{operation}", {"Content-Length": b"%d" % len(body)}
        # A server that refuses a large request may hang up before all of it is sent.
        with suppress(BrokenPipeError):
            self._connection.request("POST", path, in_pieces(body), self._headers | headers)
        return self._connection.getresponse()
