"""The routes of callq's own client: any operation, checked and passed to the store, and notices."""

import dataclasses
from typing import Any

import msgpack
from aiohttp import web

from callq.jobs import checks
from callq.jobs.operations import Renew, Take
from callq.jobs.rules import FORMAT
from callq.jobs.server.gateway import Gateway
from callq.jobs.server.guards import parsing
from callq.jobs.server.traffic import Body, Traffic, send
from callq.jobs.server.validation import LISTENING, checked_operation, pick, unpack
from callq.jobs.stores.connection import LISTEN_SECONDS
from callq.jobs.stores.http import CONTENT_TYPE


def native_routes(gateway: Gateway, traffic: Traffic) -> list[web.RouteDef]:
    async def run(request: web.Request) -> web.StreamResponse:
        async with traffic.body(request) as body:
            with parsing("msgpack [fields, receipt]"):
                fields, receipt = unpack(body)
                operation = checked_operation(request.match_info["operation"], fields)
                if receipt is not None:
                    sender, number = receipt
                    receipt = checks.name(sender, "sender"), checks.count(number, "number")

            async def answer() -> Body:
                if isinstance(operation, Renew):
                    gateway.renew(operation)
                    return pack(None)
                running = gateway.run(operation, receipt, wait_for_lock=False)
                if isinstance(operation, Take):
                    return pack(await gateway.notices.observe(operation.queue, running))
                return pack(await running)

            if not operation.returns_payloads:
                return await send(request, await answer(), CONTENT_TYPE)
        async with traffic.reply(answer) as reply:
            return await send(request, reply, CONTENT_TYPE)

    async def listen(request: web.Request) -> web.StreamResponse:
        async with traffic.body(request) as body:
            with parsing(f"a msgpack map with {', '.join(LISTENING)}"):
                queue, subject, cursor = pick(unpack(body), LISTENING)
        reply = await gateway.notices.log(queue, subject).wait(cursor, LISTEN_SECONDS)
        return await send(request, pack(reply), CONTENT_TYPE)

    async def refuse(request: web.Request) -> web.StreamResponse:
        raise web.HTTPBadRequest(text=f"this server has job format {FORMAT}; match its callq")

    return [
        web.post(f"/callq/{FORMAT}/listen", listen),
        web.post(f"/callq/{FORMAT}/{{operation}}", run),
        web.post("/callq/{format}/{operation}", refuse),
    ]


def pack(reply: Any) -> Body:
    """Encode a reply. Returning a view of the packer's buffer saves a copy of a large payload."""
    packer = msgpack.Packer(default=dataclasses.astuple, autoreset=False, buf_size=1024)
    packer.pack(reply)
    return memoryview(packer.getbuffer())
