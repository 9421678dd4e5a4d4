"""Which requests are let in, and how refusals are worded."""

import asyncio
import hmac
import logging
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from callq.jobs.errors import StoreError, StoreFull, StoreUnavailable
from callq.jobs.server.settings import Settings, is_loopback

_STATUSES = {StoreUnavailable: 503, StoreFull: 507}
_STALL_SECONDS = 10


def admission(settings: Settings) -> Middleware:
    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        _refuse_foreign_host(request, settings)
        _refuse_foreign_page(request)
        _refuse_stranger(request, settings.token)
        _refuse_oversized(request.content_length or 0, settings.max_request)
        return await handler(request)

    return admit


@web.middleware
async def explain_store_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except StoreError as error:
        logging.getLogger("callq.server").warning("%s", error)
        return web.Response(status=_STATUSES.get(type(error), 500), text=str(error))


async def read_body(request: web.Request, limit: int | None = None) -> bytearray:
    """aiohttp's own `read` waits for ever on a body that stops short or has a broken chunk."""
    body, limit = bytearray(), limit or request.client_max_size
    _refuse_oversized(request.content_length or 0, limit)
    try:
        while not request.content.at_eof():
            async with asyncio.timeout(_STALL_SECONDS):
                body += await request.content.readany()
            _refuse_oversized(len(body), limit)
    except TimeoutError:
        text = f"the body broke off after {len(body)} bytes, or one of its chunks is malformed"
        raise web.HTTPRequestTimeout(text=text) from None
    return body


def without_traceback(record: logging.LogRecord) -> bool:
    """Anyone can send what is not HTTP, and it is no fault of the server's."""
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


def _refuse_oversized(size: int, limit: int) -> None:
    if size > limit:
        text = f"the request is too large: {size} bytes, and the limit is {limit}"
        raise web.HTTPRequestEntityTooLarge(limit, size, text=text)


def _refuse_foreign_host(request: web.Request, settings: Settings) -> None:
    # A page can point its own domain at 127.0.0.1, and is then its own origin. Any other address
    # goes by names that the server cannot know, and there the token stops such a page.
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


def _refuse_stranger(request: web.Request, token: str) -> None:
    if token and not hmac.compare_digest(_offered_token(request), token.encode()):
        raise web.HTTPUnauthorized(
            text="a missing or wrong token: set CALLQ_TOKEN, or use http://user:TOKEN@host:port",
            headers={"WWW-Authenticate": 'Basic realm="callq", charset="UTF-8"'},
        )


def _offered_token(request: web.Request) -> bytes:
    header = request.headers.get("Authorization", "").encode(errors="surrogateescape")
    scheme, _, credentials = header.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            user, _, password = b64decode(credentials).partition(b":")
            return (password or user).strip()
    return credentials.strip() if scheme.lower() == b"bearer" else b""
