"""Links of callq's own, to the ports where Dask listens and under its security.

caller <-- comm --> scheduler <-- comm --> Dask worker <-- socket pair --> supervisor

A comm carries a supervisor's bytes, and whole numbers as receipts for them. Last comes either
a text that says how the supervisor ended, or None if no Dask worker could take it.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from distributed.comm.core import connect
from distributed.core import clean_exception, send_recv

from callq.errors import CallqError, describe

CHUNK_BYTES = 1 << 20
_WINDOW_BYTES = 8 * CHUNK_BYTES
_OPERATION = "callq_supervisor"


async def ask(
    address: str, security: dict[str, Any], run: str, prepare: Any, request: dict[str, Any]
) -> Any:
    """Have a server run `prepare`, as `Client.run` would. Returns a comm to the new handler."""
    comm = await connect(address, **security)  # type: ignore[no-untyped-call]
    try:
        try:
            # By name, so that no bytecode reaches another version of Python.
            reply = await send_recv(comm, op=run, function=pickle.dumps(prepare))
        except ImportError as error:
            raise CallqError(f"install callq where Dask runs, at {address}: {error}") from None
        if reply["status"] != "OK":
            raise CallqError(f"{address} refused: {clean_exception(**reply)[1]!r}")
        await comm.write({"op": _OPERATION, "reply": False, **request})
    except BaseException:
        comm.abort()
        raise
    return comm


def offer(server: Any, serve: Callable[..., Awaitable[None]]) -> None:
    """Turn the comm of each `ask` over to `serve`."""

    async def handle(comm: Any, **request: Any) -> None:
        try:
            await serve(comm, **request)
        except Exception as error:
            with suppress(OSError):
                await comm.write(describe(error))
        finally:
            comm.abort()

    server.handlers[_OPERATION] = handle


class Paced:
    """One end of a link, with flow control: a comm's unlimited buffer could fill the scheduler."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._in_transit = self._unreceipted = 0
        self._receipt = asyncio.Event()

    async def write(self, data: bytes) -> None:
        while self._in_transit >= _WINDOW_BYTES:
            self._receipt.clear()
            await self._receipt.wait()
        self._in_transit += len(data)
        await self._comm.write(data)

    async def read(self) -> bytes | str | None:
        if self._unreceipted >= CHUNK_BYTES:
            await self._comm.write(self._unreceipted)
            self._unreceipted = 0
        while isinstance(received := await self._comm.read(), int):
            self._in_transit -= received
            self._receipt.set()
        data: bytes | str | None = received
        self._unreceipted += len(data or "")
        return data


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def until_either_ends(*copies: Awaitable[None]) -> None:
    """Nothing can be sent afterwards: Dask closes a comm when a read from it is cancelled."""
    tasks = [asyncio.ensure_future(each) for each in copies]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)


async def copy(read: Callable[[], Awaitable[Any]], write: Callable[[Any], Awaitable[Any]]) -> None:
    while data := await read():
        await write(data)
