import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path

import chores
from fastapi import FastAPI, Request

import callq
from callq.web.fastapi import JSONLines, add_error_handlers, while_connected


@asynccontextmanager
async def lifespan(app):
    grace = float(os.environ.get("GRACE", 60))
    async with callq.TaskQueue(1, max_pending=1, grace=grace) as queue:
        yield {"queue": queue}


app = FastAPI(lifespan=lifespan)
add_error_handlers(app)


@app.get("/act/{what}")
async def act(request: Request, what: str, timeout: float | None = None):
    future = request.state.queue.options(timeout=timeout).submit(chores.act, what)
    return await while_connected(request, future)


@app.get("/lines/{what}")
async def lines(request: Request, what: str):
    return JSONLines(request.state.queue.stream(chores.lines, what))


@app.get("/force-kill")
async def force_kill(request: Request):
    future = request.state.queue.submit(chores.act, "deaf")
    while not Path("deaf.started").exists():
        await asyncio.sleep(0.01)
    future.interrupt()
    return type(await asyncio.to_thread(future.exception)).__name__


@app.get("/lose-session")
async def lose_session(request: Request):
    session = request.state.queue.session()
    await asyncio.to_thread(session.submit(chores.act, "crash").exception)
    return await session.submit(chores.act, "pid")


@app.get("/lack-resource")
async def lack_resource(request: Request):
    broken = request.state.queue.resource(int, "private words")
    return await request.state.queue.submit(broken.bit_length)


@app.get("/status")
async def status(request: Request):
    return request.state.queue.status()
