"""Which requests are let in, and how refusals are worded."""

import hmac
import logging
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from callq.jobs.errors import StoreError, StoreLocked
from callq.jobs.server.config import ServerSettings, is_loopback
from callq.jobs.stores.http import STATUSES


def admission(settings: ServerSettings) -> Middleware:
    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        _refuse_foreign_host(request, settings)
        _refuse_foreign_page(request)
        _refuse_bad_token(request, settings.token)
        refuse_oversized(request.content_length or 0, settings.max_request)
        return await handler(request)

    return admit


@web.middleware
async def explain_store_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except StoreError as error:
        if not isinstance(error, StoreLocked):  # Clients ask again many times a second.
            logging.getLogger("callq.server").warning("%s", error)
        return web.Response(status=STATUSES.get(type(error), 500), text=str(error))


def without_traceback(record: logging.LogRecord) -> bool:
    """Log a request that is not valid HTTP in one line: the server is not at fault."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg = f"{record.getMessage()}: {error.message!a:.200}"
        record.args = record.exc_info = None
    return True


@contextmanager
def parsing(expected: str) -> Iterator[None]:
    """Turn a failure to read a body into a 400 that says what was wrong."""
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        cause = (
            (str(error) or type(error).__name__)[:500].encode(errors="backslashreplace").decode()
        )
        raise web.HTTPBadRequest(text=f"malformed request, expected {expected}: {cause}") from error


def refuse_oversized(size: int, limit: int) -> None:
    if size > limit:
        text = f"the request is too large: {size} bytes, and the limit is {limit}"
        raise web.HTTPRequestEntityTooLarge(limit, size, text=text)


def _refuse_foreign_host(request: web.Request, settings: ServerSettings) -> None:
    # Against DNS rebinding: a page can point its own domain at 127.0.0.1, and so pass the Origin
    # check. Off loopback the server cannot know its own names, and the token stops such a page.
    host = ""
    with suppress(ValueError):
        host = urlsplit(f"//{request.host}").hostname or ""
    if is_loopback(settings.host) and not (is_loopback(host) or host in settings.allowed_hosts):
        raise web.HTTPForbidden(text=f"the Host {host!a} is not this server's; see --allow-host")


def _refuse_foreign_page(request: web.Request) -> None:
    origin = request.headers.get("Origin")
    if origin is not None and origin.lower().partition("://")[2] != request.host.lower():
        raise web.HTTPForbidden(text=f"requests from the Origin {origin!a} are refused")
    # Browsers send no Origin for images and scripts. A link to the dashboard is harmless.
    is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
    if is_foreign and (request.path, request.headers.get("Sec-Fetch-Dest")) != ("/", "document"):
        raise web.HTTPForbidden(text="requests from a page of another Origin are refused")


def _refuse_bad_token(request: web.Request, token: str) -> None:
    offered = _offered_token(request)
    if token and not hmac.compare_digest(offered, token.encode()):
        # The status page explains a refusal itself. A challenge would bring the browser's prompt.
        is_page = offered and "X-Requested-With" in request.headers
        raise web.HTTPUnauthorized(
            text="a missing or wrong token: set CALLQ_TOKEN, or use http://user:TOKEN@host:port",
            headers={} if is_page else {"WWW-Authenticate": 'Basic realm="callq", charset="UTF-8"'},
        )


def _offered_token(request: web.Request) -> bytes:
    header = request.headers.get("Authorization", "").encode(errors="surrogateescape")
    scheme, _, credentials = header.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            user, _, password = b64decode(credentials).partition(b":")
            return (password or user).strip()
    return credentials.strip() if scheme.lower() == b"bearer" else b""
