"""MiniLM behind FastAPI and callq. Takes `--port N`."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from minilm import MOST_IN_BATCH, MiniLM

import callq
from callq.web.fastapi import while_connected


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with callq.TaskQueue(1) as queue:
        model = queue.resource(MiniLM)
        await queue.ready()
        yield {"embed": queue.batched(model.embed, max_size=MOST_IN_BATCH)}


app = FastAPI(lifespan=lifespan)


@app.post("/embed")
async def embed(request: Request) -> JSONResponse:
    vector = request.state.embed.submit((await request.json())["text"])
    return JSONResponse({"vector": await while_connected(request, vector)})


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), log_level="warning")
