"""Semantic search with a model that only the workers load.

uvicorn --app-dir examples/search_service app:app
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import asdict
from typing import Annotated

import tasks
from fastapi import Depends, FastAPI, HTTPException, Request, Response, WebSocket, status
from fastapi.exceptions import RequestValidationError, WebSocketException
from fastapi.requests import HTTPConnection
from fastapi.responses import JSONResponse
from inputs import (
    MOST_BODY_BYTES,
    MOST_CHARACTERS,
    MOST_TEXTS,
    Candidates,
    Choice,
    Limit,
    Text,
    Texts,
)

import callq
from callq.web.fastapi import JSONLines, add_error_handlers, while_connected

WORKERS = 2
MOST_WAITING = 16
MOST_SECONDS = 300  # so that a client that stops reading cannot keep a worker for ever


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, callq.TaskQueue]]:
    async with callq.TaskQueue(
        WORKERS, initializer=tasks.load, initargs=("full",), max_pending=MOST_WAITING
    ) as queue:
        await queue.ready()
        yield {"queue": queue}


async def shared_queue(connection: HTTPConnection) -> callq.TaskQueue:
    queue: callq.TaskQueue = connection.state.queue
    return queue


Queue = Annotated[callq.TaskQueue, Depends(shared_queue)]

app = FastAPI(title="Semantic search on callq", lifespan=lifespan, max_body_size=MOST_BODY_BYTES)
add_error_handlers(app)


@app.exception_handler(RequestValidationError)
async def refuse(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own answer repeats the input, which may be huge, or not valid in JSON."""
    causes = [{key: cause[key] for key in ("type", "loc", "msg")} for cause in error.errors()]
    return JSONResponse({"detail": causes}, status.HTTP_422_UNPROCESSABLE_CONTENT)


@app.get("/search")
async def search(request: Request, queue: Queue, q: Text, limit: Limit = 5) -> tasks.Ranking:
    """The service's documents that are closest in meaning to `q`."""
    urgent = queue.options(priority=1, retries=1)
    return await while_connected(request, urgent.submit(tasks.search, q, limit))


@app.post("/rank")
async def rank(request: Request, queue: Queue, body: Candidates) -> tasks.Ranking:
    """The same search, over your own texts."""
    limited = queue.options(timeout=MOST_SECONDS)
    ranking = limited.submit(tasks.rank, body.query, body.texts, body.limit)
    return await while_connected(request, ranking)


@app.post("/embed", response_class=JSONLines)
async def embed(queue: Queue, body: Texts) -> JSONLines:
    """A line of JSON for each text, sent as soon as its vector is made."""
    return JSONLines(queue.options(timeout=MOST_SECONDS).stream(tasks.embed_each, body.texts))


@app.put("/model")
async def swap(queue: Queue, choice: Choice) -> Choice:
    """Change every worker's model. Requests that came earlier finish on the old one."""
    try:
        await queue.setup(tasks.load, choice.variant, replace=True)
    except Exception as error:
        logging.getLogger(__name__).exception("the %s model did not load", choice.variant)
        detail = f"The {choice.variant} model did not load, so the model is unchanged."
        raise HTTPException(status.HTTP_502_BAD_GATEWAY, detail) from error
    return choice


@app.websocket("/notes")
async def notes(socket: WebSocket, queue: Queue) -> None:
    """Answers each note with the most similar ones that this connection sent before."""
    await socket.accept()
    with closing(queue.session()) as notebook:
        for _ in range(MOST_TEXTS):
            if (note := await next_note(socket)) is None:
                return
            await socket.send_json(asdict(await notebook.submit(tasks.take_note, note)))
    raise WebSocketException(status.WS_1008_POLICY_VIOLATION, f"The limit is {MOST_TEXTS} notes.")


async def next_note(socket: WebSocket) -> str | None:
    """None once the client has left."""
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        return None
    note: str = (message.get("text") or "").strip()
    if not 0 < len(note) <= MOST_CHARACTERS:
        reason = f"A note is text of 1 to {MOST_CHARACTERS} characters."
        raise WebSocketException(status.WS_1008_POLICY_VIOLATION, reason)
    return note


@app.get("/health")
async def health(queue: Queue, response: Response) -> callq.Status:
    """Asks no worker, so it answers at once however busy they are. 503 if there is none."""
    snapshot = queue.status()
    if not snapshot.workers:
        response.status_code = status.HTTP_503_SERVICE_UNAVAILABLE
    return snapshot
