"""MiniLM on three workers, with a stream and a swap. Takes `--port N`."""

import itertools
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from minilm import MOST_IN_BATCH, MiniLM

import callq
from callq.web.fastapi import JSONLines, add_error_handlers, while_connected

DOCUMENTS = [f"Document {number} is about the weather in the north." for number in range(256)]


class Indexed:
    """Loads as a search service does: the model, then the vectors of its documents."""

    def __init__(self, version: int) -> None:
        start = time.perf_counter()
        self.version, self.model = version, MiniLM()
        self.vectors = self.model.embed(DOCUMENTS)
        self.load_seconds = time.perf_counter() - start

    def embed(self, texts: list[str]) -> list[dict[str, Any]]:
        return [{"vector": each, "version": self.version} for each in self.model.embed(texts)]

    def stream(self) -> Iterator[list[float]]:
        """Ten vectors a second, until the client leaves."""
        for document in itertools.cycle(DOCUMENTS):
            yield self.model.embed([document])[0]
            time.sleep(0.1)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with callq.TaskQueue(3, max_pending=16) as queue:
        model = queue.resource(Indexed, 0)
        await queue.ready()
        embed = queue.batched(model.embed, max_size=MOST_IN_BATCH)
        yield {"queue": queue, "model": model, "embed": embed}


app = FastAPI(lifespan=lifespan)
add_error_handlers(app)


@app.post("/embed")
async def embed(request: Request) -> JSONResponse:
    answer = request.state.embed.submit((await request.json())["text"])
    return JSONResponse(await while_connected(request, answer))


@app.get("/stream")
async def stream(request: Request) -> JSONLines:
    return JSONLines(request.state.queue.stream(request.state.model.stream))


@app.put("/model/{version}")
async def swap(request: Request, version: int) -> list[float]:
    """Returns how long each worker took to load."""
    queue, model = request.state.queue, request.state.model
    await queue.options(timeout=120).swap(model, Indexed, version)
    return [await each for each in queue.broadcast(getattr, model, "load_seconds")]


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), log_level="warning")
