"""The routes of zaku 0.0.18. Its client takes any status but 200 as a failure."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiohttp import web

from callq.jobs import checks
from callq.jobs.errors import StoreError
from callq.jobs.ids import new_job_ids, new_token
from callq.jobs.operations import NO_TOKEN, RESULT_LIFETIME, Check, binary
from callq.jobs.server.gateway import Gateway
from callq.jobs.server.guards import parsing, read_body
from callq.jobs.server.native import packed, unpack

_MAX_JSON = 100_000
_LOOK_INTERVAL = 0.05  # for publishers that use the store without this server


class ZakuRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._call = gateway.call

    def routes(self) -> list[web.RouteDef]:
        return [
            web.put("/queues", self.create),
            web.put("/tasks", self.add),
            web.post("/tasks", self.take),
            web.get("/tasks/counts", self.count),
            web.delete("/tasks", self.finish),
            web.post("/tasks/reset", self.reset),
            web.put("/tasks/unstale", self.unstale),
            web.put("/publish", self.publish),
            web.post("/subscribe_one", self.subscribe_one),
            web.post("/subscribe_stream", self.subscribe_stream),
        ]

    async def create(self, request: web.Request) -> web.Response:
        await self._call("create", *await _json(request, name=checks.name))
        return _ok()

    async def add(self, request: web.Request) -> web.Response:
        queue, key, payload = await _msgpack(
            request, queue=checks.name, job_id=_key, payload=binary
        )
        if await self._call("add", queue, [key], [payload], 0, 0, None, False):
            raise web.HTTPConflict(text=f"duplicate key: job {key!r} is already waiting or held")
        return _ok()

    async def take(self, request: web.Request) -> web.Response:
        (queue,) = await _json(request, queue=checks.name)
        job = await self._call("take", queue, NO_TOKEN, None, None)
        return packed({"job_id": job[0], "payload": job[1]}) if job else web.Response()

    async def count(self, request: web.Request) -> web.Response:
        stats = await self._call("stats", *await _json(request, queue=checks.name))
        return packed({"counts": stats[0] + stats[1]}) if stats else web.Response()

    async def finish(self, request: web.Request) -> web.Response:
        queue, job_id = await _json(request, queue=checks.name, job_id=checks.job_id)
        if job_id == "*":
            await self._call("clear", queue)
        elif not (
            await self._call("finish", queue, job_id, NO_TOKEN, None, RESULT_LIFETIME)
            # zaku's users also withdraw jobs this way. One never taken can have no late holder.
            or await self._call("discard", queue, job_id, True)
        ) and await self._state(queue, job_id):
            raise _not_yours(job_id)
        return _ok()

    async def reset(self, request: web.Request) -> web.Response:
        queue, job_id = await _json(request, queue=checks.name, job_id=checks.job_id)
        was_reset = await self._call("fail", queue, job_id, NO_TOKEN, "reset by a zaku client")
        if not was_reset and await self._state(queue, job_id) == "held":
            raise _not_yours(job_id)
        return _ok()

    async def unstale(self, request: web.Request) -> web.Response:
        await self._call("unstale", *await _json(request, queue=checks.name, ttl=_age))
        return _ok()

    async def publish(self, request: web.Request) -> web.Response:
        fields = await _msgpack(request, queue=checks.name, topic_id=checks.job_id, payload=binary)
        return web.Response(text=str(await self._call("publish", *fields)))

    async def subscribe_one(self, request: web.Request) -> web.Response:
        async with self._subscription(request) as next_messages:
            messages = await next_messages()
        return web.Response(body=messages[0] if messages else b"")

    async def subscribe_stream(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        response.enable_chunked_encoding()
        async with self._subscription(request) as next_messages:
            try:
                await response.prepare(request)
                while messages := await next_messages():
                    await response.write(b"".join(messages))
            except (StoreError, ConnectionError):
                # The status is sent already. A broken stream tells the client that it missed some.
                if request.transport:
                    request.transport.abort()
        return response

    @asynccontextmanager
    async def _subscription(
        self, request: web.Request
    ) -> AsyncIterator[Callable[[], Awaitable[list[bytes]]]]:
        """Gives a function that waits for more messages, and returns none once time is up."""
        queue, topic, timeout = await _json(
            request, queue=checks.name, topic_id=checks.job_id, timeout=checks.timeout
        )
        token, received, remaining = new_token(), 0, timeout + 1
        deadline = time.monotonic() + timeout

        async def next_messages() -> list[bytes]:
            nonlocal received, remaining
            while remaining > 0:
                remaining, published = deadline - time.monotonic(), self._gateway.next_publication()
                if (messages := await self._call("receive", queue, token, received)) is None:
                    raise StoreError(f"the subscription to {topic!r} lapsed")
                if messages:
                    received += len(messages)
                    return list(messages)
                with suppress(TimeoutError):
                    await asyncio.wait_for(published.wait(), min(remaining, _LOOK_INTERVAL))
            return []

        try:
            await self._call("subscribe", queue, topic, token)
            yield next_messages
        finally:
            self._gateway.call_later("unsubscribe", queue, token)

    async def _state(self, queue: str, job_id: str) -> str | None:
        job = await self._call("inspect", queue, job_id)
        return str(job[1]) if job else None


async def _json(request: web.Request, **fields: Check) -> list[Any]:
    body = await read_body(request, _MAX_JSON)
    with parsing(f"a JSON object with {', '.join(fields)}"):
        return _pick(json.loads(body), fields)


async def _msgpack(request: web.Request, **fields: Check) -> list[Any]:
    body = await read_body(request)
    with parsing(f"a msgpack map with {', '.join(fields)}"):
        return _pick(unpack(body), fields)


def _pick(body: Any, fields: dict[str, Check]) -> list[Any]:
    if not isinstance(body, dict):
        raise TypeError(f"found {type(body).__name__}")
    for name, check in fields.items():
        if name not in body and check not in (_key, _age):
            raise ValueError(f"{name} is missing")
    return [check(body.get(name), name) for name, check in fields.items()]


def _key(value: Any, what: str) -> str:
    return new_job_ids(1)[0] if value is None else checks.key(value, what)


def _age(value: Any, what: str) -> float:
    return 0 if value is None else checks.seconds(value, what)


def _ok() -> web.Response:
    return web.Response(text="OK")


def _not_yours(job_id: str) -> web.HTTPException:
    return web.HTTPConflict(text=f"job {job_id!r} was put back, or another consumer holds it")
