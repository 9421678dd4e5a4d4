"""FastAPI: work stops when its client leaves, and the queue's errors become responses."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

import callq
from callq.web.public_errors import PUBLIC_ERRORS, PublicError, public_error_for

try:
    from fastapi import FastAPI, HTTPException, Request, Response, WebSocket, status
    from fastapi.encoders import jsonable_encoder
    from fastapi.exception_handlers import request_validation_exception_handler
    from fastapi.exceptions import RequestValidationError
    from fastapi.responses import JSONResponse, StreamingResponse
    from starlette.datastructures import Headers
    from starlette.types import Receive, Scope, Send
except ModuleNotFoundError as error:
    raise callq.MissingExtra("callq.web.fastapi", "fastapi") from error

__all__ = ["JSONLines", "add_error_handlers", "while_connected"]

T = TypeVar("T")

_CLIENT_LEFT = 499  # nginx's code. Only middleware and logs see it.


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`. If the client leaves first, stop it and end the handler with HTTPException.

    Any part of the request's body that is still unread is discarded.
    """
    working = asyncio.ensure_future(work)
    disconnect = asyncio.create_task(_wait_for_disconnect(request.receive))
    try:
        await asyncio.wait((working, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        disconnect.result()  # Raises if receiving failed, as on a body that is too large.
        raise HTTPException(_CLIENT_LEFT, "The client left.")
    finally:
        working.cancel()
        disconnect.cancel()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class JSONLines(StreamingResponse):
    """Sends each item of a stream as a line of JSON, and stops the task if the client leaves.

    The status has been sent by the time a task fails, so the last line is then `{"error": ...}`.
    Its type is `application/jsonl`, or `text/plain` for a client that accepts only that.
    """

    # `response_class=JSONLines` declares this type, so `/docs` asks for it. That page parses any
    # type with "json" in its name as one value, and shows an error if there are several lines.
    media_type = "text/plain"

    def __init__(self, stream: "callq.Stream[Any]", status_code: int = 200) -> None:
        super().__init__(_lines(stream), status_code, {"Vary": "Accept"}, "application/jsonl")
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if Headers(scope=scope).get("Accept") == JSONLines.media_type:
            self.headers["Content-Type"] = "text/plain; charset=utf-8"
        # Starlette drops the body's generator without closing it.
        with self._stream:
            await super().__call__(scope, receive, send)


async def _lines(stream: "callq.Stream[Any]") -> AsyncIterator[str]:
    try:
        async for item in stream:
            yield _line(item)
            await asyncio.sleep(0)  # A fast task must not keep other requests waiting.
    except Exception as error:
        yield _line({"error": _report(error).text})


def _line(item: object) -> str:
    return json.dumps(item, default=jsonable_encoder, allow_nan=False) + "\n"


def add_error_handlers(app: FastAPI) -> None:
    """Answer a full queue, or no worker or resource, with 503; a timeout, 504; lost state, 410.

    Unless the app has a handler of its own, bad input gets a 422 that does not repeat the input.
    """
    for kind in PUBLIC_ERRORS:
        app.exception_handler(kind)(_handle_task_error)
    if app.exception_handlers.get(RequestValidationError) is request_validation_exception_handler:
        app.exception_handler(RequestValidationError)(_handle_invalid_request)


async def _handle_invalid_request(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own answer repeats the input, and fails with a 500 if that is not valid in JSON."""
    causes = [{key: cause[key] for key in ("type", "loc", "msg")} for cause in error.errors()]
    return Response(json.dumps({"detail": causes}), 422, media_type="application/json")


async def _handle_task_error(connection: Request | WebSocket, error: Exception) -> Response | None:
    public = _report(error)
    is_temporary = public.status == status.HTTP_503_SERVICE_UNAVAILABLE
    if isinstance(connection, WebSocket):
        code = status.WS_1013_TRY_AGAIN_LATER if is_temporary else status.WS_1011_INTERNAL_ERROR
        await connection.close(code, public.text)
        return None
    headers = {"Retry-After": "1"} if is_temporary else None
    return JSONResponse({"detail": public.text}, public.status, headers)


def _report(error: Exception) -> PublicError:
    """Log the cause, and return what the client may know of it."""
    if not isinstance(error, callq.QueueFull):  # Logging these would flood a busy server's log.
        logging.getLogger("callq.web").error("a request's task failed", exc_info=error)
    return public_error_for(error) or PublicError(500, "The task failed.")
