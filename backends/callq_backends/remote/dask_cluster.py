"""What runs inside Dask's scheduler and workers: placing a supervisor, and copying its bytes.

None of this is a Dask task, so Dask has nothing to run again.
"""

import asyncio
import math
import os
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from callq.children import Child, private, python
from callq.errors import describe_exit
from callq_backends.remote.dask_comms import CHUNK_BYTES, Paced, ask, copy, offer, until_either_ends
from callq_backends.remote.dask_demand import Demand
from callq_backends.remote.files import read_tail, with_stderr

_START_SECONDS, _EXIT_SECONDS = 120.0, 5.0


async def ask_scheduler(address: str, security: dict[str, Any], request: dict[str, Any]) -> Any:
    return await ask(address, security, "run_function", _prepare_scheduler, request)


# In the scheduler.


def _prepare_scheduler(dask_scheduler: Any) -> None:
    if Demand.name not in dask_scheduler.plugins:
        dask_scheduler.add_plugin(demand := Demand(dask_scheduler))
        offer(dask_scheduler, partial(_place, dask_scheduler, demand))


async def _place(
    scheduler: Any,
    demand: Demand,
    caller: Any,
    token: str,
    pool_size: int,
    liveness: float,
    most: float | None,
) -> None:
    if (chosen := demand.choose(token, liveness, most)) is None:
        await caller.write(None)
        return
    threads = sum(worker.nthreads for worker in scheduler.running if worker.host == chosen.host)
    workers = math.ceil(pool_size * threads / sum(worker.nthreads for worker in scheduler.running))
    request = {
        "token": token,
        "workers": min(workers, threads) if demand.may_grow(most) else workers,
    }
    with demand.occupying(chosen):
        await _link(caller, scheduler, chosen, request)


async def _link(caller: Any, scheduler: Any, worker: Any, request: dict[str, Any]) -> None:
    address, security = worker.address, scheduler.connection_args
    with ExitStack() as resources:
        try:
            async with asyncio.timeout(_START_SECONDS):
                comm = await ask(address, security, "run", _prepare_worker, request)
                resources.callback(comm.abort)
                first = await comm.read()
        except OSError:  # the Dask worker has just gone, or is frozen
            first = None
        # The Dask worker may have been picked for retirement just before it was chosen here.
        if first is None or worker not in scheduler.running:
            await caller.write(None)
            return
        await caller.write(first)
        await until_either_ends(copy(caller.read, comm.write), copy(comm.read, caller.write))


# In a Dask worker.


def _prepare_worker(dask_worker: Any) -> None:
    offer(dask_worker, _supervise)


async def _supervise(comm: Any, token: str, workers: int) -> None:
    loop, caller = asyncio.get_running_loop(), Paced(comm)
    module, path = "callq_backends.remote.dask_supervisor", map(os.path.abspath, sys.path)
    argv = [python(), "-P", "-m", module, token, str(workers), *path]

    async def forward_output() -> None:
        await copy(partial(loop.sock_recv, ours, CHUNK_BYTES), caller.write)
        ending = f"its supervisor {describe_exit(await _reap(process))}"
        await comm.write(with_stderr(ending, read_tail(stderr)))

    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    for end in ours, theirs:  # Each read becomes a message, and Dask's cost is per message.
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * CHUNK_BYTES)
    with private(ours), tempfile.TemporaryFile() as stderr:
        with theirs:
            link = theirs.fileno()
            process = Child(argv, stdin=link, stderr=stderr)
        try:
            orders = copy(caller.read, partial(loop.sock_sendall, ours))
            await until_either_ends(orders, forward_output())
        finally:
            ours.close()
            await _reap(process)


async def _reap(process: Child) -> int:
    """Wait for a supervisor whose link has closed. Its workers die with it in any case."""
    deadline = time.monotonic() + _EXIT_SECONDS
    try:
        while process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
    finally:
        exitcode = process.end()
    return exitcode
