"""What runs inside Dask's scheduler and workers: placing a supervisor, and copying its bytes.

caller <-- comm --> scheduler <-- comm --> Dask worker <-- socket pair --> supervisor

Both comms go to Dask's own ports, under its own security. They carry bytes, and last of all
either a text that says how the supervisor ended, or None if no Dask worker could take it.
None of this is a Dask task, so Dask has nothing to run again.
"""

import asyncio
import math
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from distributed.comm.core import connect
from distributed.core import clean_exception, send_recv

from callq.errors import CallqError, describe_exit
from callq.wire.replies import describe
from callq_backends.launchers.base import last_words, with_stderr
from callq_backends.processes import system

CHUNK_BYTES = 1 << 20
_OPERATION = "callq_supervisor"
_START_SECONDS, _EXIT_SECONDS = 120.0, 5.0

_placed: Counter[str] = Counter()  # in the scheduler: how many supervisors each Dask worker has


async def ask_scheduler(address: str, security: dict[str, Any], request: dict[str, Any]) -> Any:
    return await _ask(address, security, "run_function", _prepare_scheduler, request)


async def _ask(
    address: str, security: dict[str, Any], run: str, prepare: Any, request: dict[str, Any]
) -> Any:
    """Teach a server our operation as `Client.run` would, then turn the comm over to it."""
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


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _until_either_ends(*copies: Awaitable[None]) -> None:
    tasks = [asyncio.ensure_future(copy) for copy in copies]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)


async def _copy(read: Callable[[], Awaitable[Any]], write: Callable[[Any], Awaitable[Any]]) -> None:
    while data := await read():
        await write(data)


async def _sign_off(comm: Any, last: str | None) -> None:
    with suppress(OSError):
        await comm.write(last)
        await comm.close()


# In the scheduler.


def _prepare_scheduler(dask_scheduler: Any) -> None:
    dask_scheduler.handlers[_OPERATION] = _handler(partial(_place, dask_scheduler))


def _handler(serve: Callable[..., Awaitable[str | None]]) -> Callable[..., Awaitable[None]]:
    async def handle(comm: Any, **request: Any) -> None:
        try:
            last = await serve(comm, **request)
        except Exception as error:
            last = describe(error)
        await _sign_off(comm, last)

    return handle


async def _place(
    scheduler: Any, caller: Any, token: str, pool_size: int, liveness: float
) -> str | None:
    if not scheduler.running:
        return None
    chosen = min(scheduler.running, key=partial(_burden, time.time() - liveness / 2))
    threads = sum(worker.nthreads for worker in scheduler.running if worker.host == chosen.host)
    crowd = math.ceil(pool_size * threads / sum(worker.nthreads for worker in scheduler.running))
    request = {"token": token, "workers": crowd}
    _placed[chosen.address] += 1
    try:
        return await _link(caller, chosen.address, scheduler.connection_args, request)
    finally:
        _placed[chosen.address] -= 1


async def _link(
    caller: Any, address: str, security: dict[str, Any], request: dict[str, Any]
) -> str | None:
    with ExitStack() as resources:
        try:
            async with asyncio.timeout(_START_SECONDS):
                comm = await _ask(address, security, "run", _prepare_worker, request)
                resources.callback(comm.abort)
                first = await comm.read()
        except OSError:  # it has just gone, or is frozen
            return None
        await caller.write(first)
        await _until_either_ends(_copy(caller.read, comm.write), _copy(comm.read, caller.write))
    return f"the Dask worker at {address} was lost"


def _burden(quiet_since: float, worker: Any) -> tuple[bool, float, str]:
    is_quiet = worker.last_seen < quiet_since
    return is_quiet, (_placed[worker.address] + 1) / worker.nthreads, worker.address


# In a Dask worker.


def _prepare_worker(dask_worker: Any) -> None:
    dask_worker.handlers[_OPERATION] = _handler(_supervise)


async def _supervise(comm: Any, token: str, workers: int) -> str:
    ours, theirs = socket.socketpair()
    module, path = "callq_backends.remote.dask_supervisor", map(os.path.abspath, sys.path)
    argv = [sys.executable, "-P", "-m", module, token, str(workers), *path]
    with system.private(ours), tempfile.TemporaryFile() as stderr:
        with theirs:
            line = theirs.fileno()
            process = subprocess.Popen(argv, stdin=line, stderr=stderr, start_new_session=True)
        try:
            await _exchange(comm, ours)
        finally:
            ours.close()
            exitcode = await _reap(process)
        return with_stderr(f"its supervisor {describe_exit(exitcode)}", last_words(stderr))


async def _exchange(comm: Any, supervisor: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    supervisor.setblocking(False)
    await _until_either_ends(
        _copy(comm.read, partial(loop.sock_sendall, supervisor)),
        _copy(partial(loop.sock_recv, supervisor, CHUNK_BYTES), comm.write),
    )


async def _reap(process: "subprocess.Popen[bytes]") -> int:
    """Its line has closed, so it is about to exit. Its workers die with it in any case."""
    deadline = time.monotonic() + _EXIT_SECONDS
    try:
        while process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
    finally:
        process.kill()
        exitcode = process.wait()
    return exitcode
