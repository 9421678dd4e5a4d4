"""Reading requests and writing replies within a bound on the memory that they take.

A large request is not read until its size fits in a budget, so its sender waits on the socket. A
reply's size is not known until it is made, so replies that may be large are made one at a time,
while any budget is left. Requests and replies have separate budgets, so they cannot deadlock.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from callq.jobs.server.guards import refuse_oversized
from callq.jobs.stores.connection import in_pieces

Body = bytes | memoryview

_SMALL = 1 << 16
# Each budget exceeds the largest request by this, so one slow upload holds up no ordinary one.
_SPARE = 64_000_000
_STALL_SECONDS = 10


class ByteBudget:
    def __init__(self, limit: int) -> None:
        self._left = limit
        self._freed = asyncio.Event()

    async def wait_for(self, size: int) -> None:
        while self._left < size:
            self._freed.clear()
            await self._freed.wait()

    @asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[None]:
        self._left -= size
        try:
            yield
        finally:
            self._left += size
            self._freed.set()


class Traffic:
    def __init__(self, max_request: int) -> None:
        self._max_request = max_request
        self._requests = ByteBudget(max_request + _SPARE)
        self._replies = ByteBudget(max_request + _SPARE)
        self._making_reply = asyncio.Lock()

    @asynccontextmanager
    async def body(
        self, request: web.Request, limit: int | None = None
    ) -> AsyncIterator[bytearray]:
        """Read the request's body. Its size stays reserved until the block ends."""
        body, limit = bytearray(), limit or self._max_request
        refuse_oversized(request.content_length or 0, limit)
        async with AsyncExitStack() as reservation:
            await _read(request, body, _SMALL, limit)
            if not request.content.at_eof():
                size = request.content_length or limit
                await self._requests.wait_for(size)
                await reservation.enter_async_context(self._requests.reserve(size))
                await _read(request, body, limit, limit)
            yield body

    @asynccontextmanager
    async def reply(self, make: Callable[[], Awaitable[Body]]) -> AsyncIterator[Body]:
        """Call `make` for a reply. Its size stays reserved while the block sends it."""
        async with self._making_reply:
            await self._replies.wait_for(1)
            body = await make()
        async with self._replies.reserve(len(body)):
            yield body


async def send(request: web.Request, body: Body, content_type: str) -> web.StreamResponse:
    """Send a reply. A large body is written out before this returns, not left in a buffer."""
    if len(body) <= _SMALL:
        return web.Response(body=bytes(body), content_type=content_type)
    response = web.StreamResponse(headers={"Content-Type": content_type})
    response.content_length = len(body)
    await write(request, response, body)
    return response


async def write(request: web.Request, response: web.StreamResponse, body: Body) -> None:
    """Write a body, and hang up on a stalled reader, which would hold its reservation for ever."""
    try:
        await response.prepare(request)
        for piece in in_pieces(body):
            async with asyncio.timeout(3 * _STALL_SECONDS):
                await response.write(piece)
    except (TimeoutError, ConnectionError):
        hang_up(request)


def hang_up(request: web.Request) -> None:
    if request.transport:
        request.transport.abort()


async def _read(request: web.Request, body: bytearray, enough: int, limit: int) -> None:
    """aiohttp's own `read` waits for ever on a body that stops short or has a broken chunk."""
    try:
        while len(body) <= enough and not request.content.at_eof():
            async with asyncio.timeout(_STALL_SECONDS):
                body += await request.content.readany()
            refuse_oversized(len(body), limit)
    except TimeoutError:
        text = f"the body broke off after {len(body)} bytes, or one of its chunks is malformed"
        raise web.HTTPRequestTimeout(text=text) from None
