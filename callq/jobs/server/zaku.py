"""The routes of zaku 0.0.18. Its client takes any status but 200 as a failure."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web

from callq.jobs import checks
from callq.jobs import operations as op
from callq.jobs.errors import StoreError, StoreLocked
from callq.jobs.ids import new_job_ids, new_token
from callq.jobs.rules import NO_TOKEN, RESULT_LIFETIME, SUBSCRIPTION_LEASE
from callq.jobs.server.gateway import Gateway
from callq.jobs.server.guards import parsing
from callq.jobs.server.native import pack
from callq.jobs.server.traffic import Body, Traffic, hang_up, send, write
from callq.jobs.server.validation import Check, binary, pick, unpack
from callq.jobs.stores.http import CONTENT_TYPE

_MAX_JSON = 100_000
_OPTIONAL = {"job_id": None, "ttl": None}


class ZakuRoutes:
    def __init__(self, gateway: Gateway, traffic: Traffic) -> None:
        self._gateway = gateway
        self._run = gateway.run
        self._traffic = traffic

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
        await self._run(op.Create(*await self._json(request, name=checks.name)))
        return _ok()

    async def add(self, request: web.Request) -> web.Response:
        async with self._traffic.body(request) as body:
            queue, key, payload = _msgpack(body, queue=checks.name, job_id=_key, payload=binary)
            if await self._run(op.Add(queue, [key], [payload])):
                text = f"duplicate key: job {key!r} is already waiting or held"
                raise web.HTTPConflict(text=text)
        return _ok()

    async def take(self, request: web.Request) -> web.StreamResponse:
        (queue,) = await self._json(request, queue=checks.name)

        async def next_job() -> Body:
            with suppress(StoreLocked):  # zaku's take does not wait.
                job = await self._run(op.Take(queue, NO_TOKEN, None), wait_for_lock=False)
                if isinstance(job, op.Taken):
                    return pack({"job_id": job.id, "payload": job.payload})
            return b""

        async with self._traffic.reply(next_job) as reply:
            return await send(request, reply, CONTENT_TYPE)

    async def count(self, request: web.Request) -> web.StreamResponse:
        stats = await self._run(op.GetStats(*await self._json(request, queue=checks.name)))
        reply = pack({"counts": stats.waiting + stats.delayed}) if stats else b""
        return await send(request, reply, CONTENT_TYPE)

    async def finish(self, request: web.Request) -> web.Response:
        queue, job_id = await self._json(request, queue=checks.name, job_id=checks.job_id)
        if job_id == "*":
            await self._run(op.Clear(queue))
            return _ok()
        finished = await self._run(op.Finish(queue, job_id, NO_TOKEN, None, RESULT_LIFETIME))
        # zaku's users also withdraw jobs this way. That is safe for a job that was never taken,
        # since the request cannot then be from a consumer that lost it.
        is_gone = finished or await self._run(op.Discard(queue, job_id, only_untried=True))
        if not is_gone and await self._run(op.Inspect(queue, job_id)) is not None:
            raise _not_held(job_id)
        return _ok()

    async def reset(self, request: web.Request) -> web.Response:
        queue, job_id = await self._json(request, queue=checks.name, job_id=checks.job_id)
        if not await self._run(op.Fail(queue, job_id, NO_TOKEN, "reset by a zaku client")):
            job = await self._run(op.Inspect(queue, job_id))
            if job and job.state == "held":
                raise _not_held(job_id)
        return _ok()

    async def unstale(self, request: web.Request) -> web.Response:
        await self._run(op.Unstale(*await self._json(request, queue=checks.name, ttl=_age)))
        return _ok()

    async def publish(self, request: web.Request) -> web.Response:
        async with self._traffic.body(request) as body:
            fields = _msgpack(body, queue=checks.name, topic_id=checks.job_id, payload=binary)
            return web.Response(text=str(await self._run(op.Publish(*fields))))

    async def subscribe_one(self, request: web.Request) -> web.StreamResponse:
        async with aclosing(self._messages(request, at_once=1)) as messages:
            async for message in messages:
                if message:
                    return await send(request, message, CONTENT_TYPE)
        return web.Response()

    async def subscribe_stream(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        response.enable_chunked_encoding()
        async with aclosing(self._messages(request, at_once=None)) as batches:
            try:
                async for batch in batches:
                    await write(request, response, batch)
            except StoreError:
                if not response.prepared:
                    raise
                hang_up(request)  # A broken stream tells the client that it missed messages.
        return response

    async def _messages(
        self, request: web.Request, at_once: int | None
    ) -> AsyncGenerator[Body, None]:
        """Subscribe, then yield the messages of each read, concatenated, until the timeout."""
        queue, topic, timeout = await self._json(
            request, queue=checks.name, topic_id=checks.job_id, timeout=checks.timeout
        )
        token, deadline, received = new_token(), time.monotonic() + timeout, 0

        async def receive() -> Body:
            nonlocal received
            with suppress(StoreLocked):
                messages = await self._run(op.Receive(queue, token, received), wait_for_lock=False)
                if messages is None:
                    raise StoreError(f"the subscription to {topic!r} lapsed")
                received += len(messages)
                return b"".join(messages[:at_once])
            return b""

        try:
            await self._run(op.Subscribe(queue, topic, token))
            remaining = timeout + 1
            while remaining > 0:
                log = self._gateway.notices.log(queue, "messages")
                remaining, cursor = deadline - time.monotonic(), log.cursor
                async with self._traffic.reply(receive) as found:
                    yield found
                if not found:  # Each read renews the subscription.
                    await log.wait(cursor, min(remaining, SUBSCRIPTION_LEASE / 3))
        finally:
            self._gateway.run_later(op.Unsubscribe(queue, token))

    async def _json(self, request: web.Request, **fields: Check) -> list[Any]:
        async with self._traffic.body(request, _MAX_JSON) as body:
            with parsing(f"a JSON object with {', '.join(fields)}"):
                return _pick(json.loads(body), fields)


def _msgpack(body: bytearray, **fields: Check) -> list[Any]:
    with parsing(f"a msgpack map with {', '.join(fields)}"):
        return _pick(unpack(body), fields)


def _pick(body: Any, fields: dict[str, Check]) -> list[Any]:
    return pick(_OPTIONAL | body if isinstance(body, dict) else body, fields)


def _key(value: Any, what: str) -> str:
    return new_job_ids(1)[0] if value is None else checks.key(value, what)


def _age(value: Any, what: str) -> float:
    return 0 if value is None else checks.seconds(value, what)


def _ok() -> web.Response:
    return web.Response(text="OK")


def _not_held(job_id: str) -> web.HTTPException:
    return web.HTTPConflict(text=f"job {job_id!r} was put back, or another consumer holds it")
