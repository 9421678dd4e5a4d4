"""Semantic search with a model that only the workers load.

uvicorn --app-dir examples/search_service app:app --workers 3

All the web processes share one pool, so the model is loaded once for each worker of that.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import asdict, replace
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request, Response, WebSocket, status
from fastapi.exceptions import WebSocketException
from fastapi.requests import HTTPConnection
from inputs import (
    MOST_BODY_BYTES,
    MOST_CHARACTERS,
    MOST_TEXTS,
    Candidates,
    Choice,
    Limit,
    Note,
    Text,
    Texts,
)
from tasks import Query, Ranking, Reranker, Searcher

import callq
from callq.web.fastapi import JSONLines, add_error_handlers, while_connected

WORKERS = 2
MOST_WAITING = 64
MOST_IN_BATCH = 32
CANDIDATES = 20  # that the first stage finds for the second
SEARCH_SECONDS = 30  # waiting included
LOAD_SECONDS = 120  # so that a download that hangs cannot keep a worker for ever
MOST_SECONDS = 300  # nor can a client that stops reading


class Workers:
    """The queues, and handles to what their workers hold."""

    def __init__(self, queue: callq.TaskQueue, second_stage: callq.TaskQueue) -> None:
        self.queue = queue
        self.limited = queue.options(timeout=MOST_SECONDS)
        self.searcher = queue.options(timeout=LOAD_SECONDS).resource(Searcher, "full")
        urgent = queue.options(priority=1, retries=1, deadline=SEARCH_SECONDS)
        self.search = urgent.batched(self.searcher.search, max_size=MOST_IN_BATCH)
        self.reranker = second_stage.options(timeout=LOAD_SECONDS).resource(Reranker)
        self.second_stage = second_stage.options(deadline=SEARCH_SECONDS)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Workers]]:
    async with (
        callq.TaskQueue(WORKERS, name="search", max_pending=MOST_WAITING) as queue,
        # Its worker comes with the first request for it, and leaves when idle.
        callq.TaskQueue(1, name="rerank", max_pending=MOST_WAITING, idle_timeout=600) as second,
    ):
        workers = Workers(queue, second)
        # A resource that cannot be built fails only its tasks. Try one, rather than start without.
        await asyncio.gather(*queue.broadcast(workers.searcher.search, []))
        yield {"workers": workers}


async def shared_workers(connection: HTTPConnection) -> Workers:
    workers: Workers = connection.state.workers
    return workers


Shared = Annotated[Workers, Depends(shared_workers)]

app = FastAPI(title="Semantic search on callq", lifespan=lifespan, max_body_size=MOST_BODY_BYTES)
add_error_handlers(app)


@app.get("/search")
async def search(request: Request, workers: Shared, q: Text, limit: Limit = 5) -> Ranking:
    """The service's documents that are closest in meaning to `q`."""
    return await while_connected(request, workers.search.submit(Query(q, limit)))


@app.get("/rerank")
async def rerank(request: Request, workers: Shared, q: Text, limit: Limit = 5) -> Ranking:
    """The search, and then a closer look at what it found, on a queue of its own."""
    found = workers.search.submit(Query(q, max(limit, CANDIDATES)))
    best = workers.second_stage.submit(workers.reranker.rerank, found, Query(q, limit))
    return await while_connected(request, best)


@app.post("/rank")
async def rank(request: Request, workers: Shared, body: Candidates) -> Ranking:
    """The same search, over your own texts."""
    query = Query(body.query, body.limit)
    ranking = workers.limited.submit(workers.searcher.rank, query, body.texts)
    return await while_connected(request, ranking)


@app.post("/embed", response_class=JSONLines)
async def embed(workers: Shared, body: Texts) -> JSONLines:
    """A line of JSON for each text, sent as soon as its vector is made."""
    return JSONLines(workers.limited.stream(workers.searcher.embed_each, body.texts))


@app.put("/model")
async def swap(workers: Shared, choice: Choice) -> Choice:
    """Change the model, on one worker at a time. The other goes on serving."""
    limited = workers.queue.options(timeout=LOAD_SECONDS)
    try:
        await limited.swap(workers.searcher, Searcher, choice.variant)
    except Exception as error:
        logging.getLogger(__name__).exception("the %s model did not load", choice.variant)
        detail = f"The {choice.variant} model did not load, so the model is unchanged."
        raise HTTPException(status.HTTP_502_BAD_GATEWAY, detail) from error
    return choice


@app.post("/notes")
async def note(workers: Shared, body: Note) -> Ranking:
    """The notebook's most similar earlier notes, whichever web process took them."""
    notebook = workers.queue.session(body.notebook, ttl=900)
    return await notebook.submit(workers.searcher.take_note, body.text)


@app.websocket("/notes")
async def notes(socket: WebSocket, workers: Shared) -> None:
    """Answers each note with the most similar ones that this connection sent before."""
    await socket.accept()
    with closing(workers.queue.session()) as notebook:
        for _ in range(MOST_TEXTS):
            if (note := await next_note(socket)) is None:
                return
            related = await notebook.submit(workers.searcher.take_note, note)
            await socket.send_json(asdict(related))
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
async def health(workers: Shared, response: Response) -> callq.Status:
    """Asks no worker, so it answers at once however busy they are. 503 unless they can serve."""
    snapshot = workers.queue.status()
    if not snapshot.ready:
        response.status_code = status.HTTP_503_SERVICE_UNAVAILABLE
    # An error can quote a path or a worker's stderr, which are not for visitors.
    return replace(
        snapshot,
        workers=[replace(each, error=None) for each in snapshot.workers],
        resources=[replace(each, error=None) for each in snapshot.resources],
    )
