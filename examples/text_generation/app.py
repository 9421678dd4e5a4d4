"""Streams a language model's reply, and stops writing when the client leaves.

uvicorn --app-dir examples/text_generation app:app
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from pydantic import BaseModel, ConfigDict, Field, model_validator
from writer import Writer

import callq
from callq.web.fastapi import JSONLines, add_error_handlers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_WAITING = 8
MOST_SECONDS = 600  # so that a client that stops reading cannot keep the worker for ever


class Question(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)

    prompt: str = Field(min_length=1, max_length=1_000)
    most_tokens: int = Field(200, ge=1, le=2_000)

    @model_validator(mode="before")
    @classmethod
    def refuse_unknown_fields(cls, given: Any) -> Any:
        """Other services call the limit `max_tokens`, which must not be ignored in silence."""
        if isinstance(given, dict) and (unknown := given.keys() - cls.model_fields.keys()):
            known = " and ".join(cls.model_fields)
            raise ValueError(f"there is no field {min(unknown)[:100]!a}: the fields are {known}")
        return given


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with callq.TaskQueue(1, max_pending=MOST_WAITING) as queue:
        writer = queue.resource(Writer, MODEL)
        # A resource that cannot be built fails only its tasks. Try one, rather than start without.
        async for _ in queue.stream(writer.write, "Hello", 1):
            pass
        yield {"queue": queue, "writer": writer}


app = FastAPI(title="Text generation on callq", lifespan=lifespan, max_body_size=1 << 16)
add_error_handlers(app)


@app.post("/generate", response_class=JSONLines)
async def generate(request: Request, question: Question) -> JSONLines:
    """A line of JSON for each piece of the reply, sent as soon as it is made."""
    writer: Writer = request.state.writer
    limited: callq.View = request.state.queue.options(timeout=MOST_SECONDS)
    return JSONLines(limited.stream(writer.write, question.prompt, question.most_tokens))


@app.get("/health")
async def health(request: Request) -> callq.Status:
    queue: callq.TaskQueue = request.state.queue
    return queue.status()
