"""Remote workers over loopback and a slow link, beside local ones and plain Dask; and the
scheduler at scale.

Contestants take turns in short rounds, so that a busy moment hits them alike, and each figure
is a median. Run `python benchmarks/remote.py`.
"""

import asyncio
import itertools
import logging
import socket
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import dask
import distributed
import numpy as np
import zmq

import callq
from callq.backend import Joined
from callq.scheduler import Policy, Scheduler
from callq.scheduler.events import Event, Send, Start
from callq.wire import requests
from callq.wire.notices import Reply
from callq_backends.dask import DaskBackend
from callq_backends.launchers import Command, Launcher, Process
from callq_backends.zmq import ZmqBackend

WORKERS = 2
ROUNDS = 7
ROUND_TRIPS, BURST = 100, 500
BULK_MB = 50
SHORT_TASKS, SHORT_SECONDS, DELAY_SECONDS = 500, 0.002, 0.010
SIMULATED_TASKS = 50_000
DASK_SETTINGS = {"distributed.admin.large-graph-warning-threshold": "1 GB"}

Submit = Callable[..., Any]


class ThisMachine(Launcher):
    def start(self, command: Command) -> Process:
        return Process(command.argv(), command.key)


class AcrossSlowLink(Launcher):
    """The link runs in a worker of `elsewhere`, so that it does not share the caller's GIL."""

    def __init__(self, elsewhere: callq.TaskQueue) -> None:
        self._elsewhere = elsewhere

    def start(self, command: Command) -> Process:
        port = self._elsewhere.submit(open_slow_link, command.local_address.port).result()
        return Process(command.argv(address=command.address._replace(port=port)), command.key)


def open_slow_link(target: int) -> int:
    """Returns a port that leads to the target, with `DELAY_SECONDS` of delay each way."""

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        later = partial(asyncio.get_running_loop().call_later, DELAY_SECONDS)
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                later(writer.write, data)
        later(writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    return listener.getsockname()[1]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def round_trip_us(submit: Submit) -> float:
    times = [seconds(lambda: submit(abs, -1).result()) for _ in range(ROUND_TRIPS)]
    return statistics.median(times) * 1e6


def tasks_per_second(submit: Submit) -> float:
    def burst() -> None:
        futures = [submit(abs, n) for n in range(BURST)]
        if isinstance(futures[0], distributed.Future):
            futures[0].client.gather(futures)  # far faster than asking for each
        else:
            for future in futures:
                future.result()

    return BURST / seconds(burst)


def bulk_mb_per_second(submit: Submit) -> float:
    array = np.random.default_rng().integers(0, 256, BULK_MB * 10**6, np.uint8)
    return 2 * BULK_MB / seconds(lambda: submit(np.asarray, array).result())


def compare_backends() -> None:
    with ExitStack() as stack, dask.config.set(DASK_SETTINGS):
        client = stack.enter_context(
            distributed.Client(
                n_workers=WORKERS,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",  # None would take port 8787
                silence_logs=logging.ERROR,
            )
        )
        backends = {
            "callq, local zmq": ZmqBackend(),
            "callq, TCP with CURVE": ZmqBackend(launcher=ThisMachine()),
            "callq on Dask": DaskBackend(client),
        }
        contestants: dict[str, Submit] = {}
        for name, backend in backends.items():
            queue = stack.enter_context(callq.TaskQueue(WORKERS, backend=backend))
            queue.ready().result()
            contestants[name] = queue.submit
        contestants["plain Dask"] = partial(client.submit, pure=False)
        measures = round_trip_us, tasks_per_second, bulk_mb_per_second
        rounds = [
            {name: [each(submit) for each in measures] for name, submit in contestants.items()}
            for _ in range(ROUNDS)
        ]
    medians = show(rounds, "round trip, µs", "submit/s", "bulk, MB/s")
    local, tcp, on_dask, plain = (each[1] for each in medians)
    print(f"submits: TCP / local zmq {tcp / local:.2f}, on Dask / plain Dask {on_dask / plain:.2f}")


def compare_links() -> None:
    def by_submit(queue: callq.TaskQueue) -> None:
        for future in [queue.submit(time.sleep, SHORT_SECONDS) for _ in range(SHORT_TASKS)]:
            future.result()

    def by_map(queue: callq.TaskQueue) -> None:
        list(queue.map(time.sleep, [SHORT_SECONDS] * SHORT_TASKS))

    with (
        callq.TaskQueue(1) as elsewhere,
        callq.TaskQueue(WORKERS, backend=ZmqBackend()) as local,
        callq.TaskQueue(WORKERS, backend=ZmqBackend(launcher=AcrossSlowLink(elsewhere))) as far,
    ):
        queues = {"local zmq": local, f"TCP, {DELAY_SECONDS * 1000:g} ms each way": far}
        for queue in queues.values():
            queue.ready().result()
        rounds = [
            {
                name: [SHORT_TASKS / seconds(partial(way, queue)) for way in (by_submit, by_map)]
                for name, queue in queues.items()
            }
            for _ in range(ROUNDS)
        ]
    print(f"\ntasks of {SHORT_SECONDS * 1000:g} ms, each second")
    (submitted, mapped), (far_submitted, far_mapped) = show(rounds, "submit", "map")
    print(f"TCP / local: submit {far_submitted / submitted:.2f}, map {far_mapped / mapped:.2f}")


def show(rounds: list[dict[str, list[float]]], *titles: str) -> list[list[float]]:
    """Print and return each contestant's medians."""
    print(" " * 24 + "".join(f"{title:>16}" for title in titles))
    rows = []
    for name in rounds[0]:
        columns = zip(*(results[name] for results in rounds), strict=True)
        rows.append([statistics.median(each) for each in columns])
        print(f"{name:24}" + "".join(f"{each:16,.0f}" for each in rows[-1]))
    return rows


def bare_mb_per_second(encrypted: bool) -> float:
    """What ZeroMQ alone moves, with a thread for each end: the ceiling of the bulk rate."""
    chunk = bytes(1 << 15)
    count = BULK_MB * 10**6 // len(chunk)
    with (
        zmq.Context() as one,
        zmq.Context() as other,
        one.socket(zmq.PULL) as pull,
        other.socket(zmq.PUSH) as push,
    ):
        pull.rcvhwm = push.sndhwm = 0
        if encrypted:
            push.curve_serverkey, pull.curve_secretkey = zmq.curve_keypair()
            push.curve_publickey, push.curve_secretkey = zmq.curve_keypair()
            pull.curve_server = True
        push.connect(f"tcp://127.0.0.1:{pull.bind_to_random_port('tcp://127.0.0.1')}")

        def move(chunks: int) -> None:
            for _ in range(chunks):
                push.send(chunk)
            for _ in range(chunks):
                pull.recv()

        move(1)
        return BULK_MB / seconds(partial(move, count))


def scheduler_us_per_task(workers: int) -> float:
    """Each task is submitted and finished in a round of its own, with every worker kept busy."""
    scheduler, ids = Scheduler(Policy(workers, prompt=False)), itertools.count(1)
    busy: deque[tuple[int, int]] = deque()

    def tell(*events: Event) -> None:
        for action in scheduler.handle(events, 0.0):
            if isinstance(action, Start):
                tell(Joined(action.identity, 1))
            elif isinstance(action, Send):
                busy.append((action.identity, action.tasks[0].number))

    def finish() -> None:
        identity, number = busy.popleft()
        tell(Reply(identity, 0, number, 1.0, None, 0, None))

    def run() -> None:
        for _ in range(SIMULATED_TASKS):
            tell(requests.Submit(1, next(ids)))
            finish()

    tell(requests.Join(1, None))
    while busy:  # each worker's settings
        finish()
    tell(*(requests.Submit(1, next(ids)) for _ in range(2 * workers)))
    assert len(busy) == workers
    return seconds(run) / SIMULATED_TASKS * 1e6


def median_of(measure: Callable[..., float], *args: Any) -> float:
    return statistics.median(measure(*args) for _ in range(ROUNDS))


def main() -> None:
    compare_backends()
    compare_links()
    clear, encrypted = (median_of(bare_mb_per_second, each) for each in (False, True))
    print(f"\nZeroMQ alone: {clear:,.0f} MB/s in clear, {encrypted:,.0f} MB/s with CURVE\n")
    for workers in (10, 1_000, 10_000):
        cost = median_of(scheduler_us_per_task, workers)
        print(f"scheduler with {workers:6,} simulated workers: {cost:.1f} µs a task")


if __name__ == "__main__":
    main()
