"""The route of callq's own client: any operation, checked and passed to the store."""

from typing import Any

import msgpack
from aiohttp import web

from callq.jobs import checks
from callq.jobs.operations import BATCH_ITEMS, FORMAT, checked_arguments
from callq.jobs.server.gateway import Gateway
from callq.jobs.server.guards import parsing, read_body
from callq.jobs.stores.http import CONTENT_TYPE


def native_routes(gateway: Gateway) -> list[web.RouteDef]:
    async def run(request: web.Request) -> web.Response:
        if request.match_info["format"] != str(FORMAT):
            raise web.HTTPBadRequest(text=f"this server has job format {FORMAT}; match its callq")
        operation, body = request.match_info["operation"], await read_body(request)
        with parsing("msgpack [arguments, receipt]"):
            arguments, receipt = unpack(body)
            arguments = checked_arguments(operation, arguments)
            if receipt is not None:
                channel, number = receipt
                receipt = checks.name(channel, "channel"), checks.count(number, "number")
        return packed(await gateway.call(operation, *arguments, receipt=receipt))

    return [web.post("/callq/{format}/{operation}", run)]


def unpack(body: bytearray) -> Any:
    """Read an envelope. Payloads inside it are binary, and stay so."""
    containers = iter(range(16))

    def count(container: Any) -> Any:
        # One byte makes an empty list, so a body could otherwise cost gigabytes and minutes.
        if next(containers, None) is None:
            raise ValueError("too many lists and maps")
        return container

    return msgpack.unpackb(
        body, max_array_len=BATCH_ITEMS, max_map_len=100, list_hook=count, object_hook=count
    )


def packed(reply: Any) -> web.Response:
    return web.Response(body=msgpack.packb(reply), content_type=CONTENT_TYPE)
