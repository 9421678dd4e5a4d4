"""One torch model through callq with FastAPI, LitServe and mosec, and callq through a swap.

Run `python benchmarks/serving.py`, or name one part: `peers` or `swap`.
"""

import argparse
import asyncio
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from huggingface_hub import snapshot_download
from loopback import Server, serve
from servers.minilm import NAME

SERVERS = Path(__file__).with_name("servers")
# A peer's wait for a fuller batch trades one figure for the other, so each runs with its shortest
# and with 10 ms, and callq is compared with the best in each column.
CONTENDERS = {
    "callq": ["with_callq.py"],
    "LitServe, no wait": ["with_litserve.py", "0"],
    "LitServe, 10 ms": ["with_litserve.py", "10"],
    "mosec, 1 ms": ["with_mosec.py", "1"],
    "mosec, 10 ms": ["with_mosec.py", "10"],
}
TEXT = "How do I mend a flat tyre on my bike without a pump?"
CLIENTS = 64
ROUNDS = 3
REQUESTS = 512
LONE_REQUESTS = 30
SWAPS = 3
SWAP_CLIENTS = 4


def connect(port: int) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True)


async def ask(session: aiohttp.ClientSession) -> tuple[float, Any]:
    """The seconds that one request took, and its answer."""
    start = time.perf_counter()
    async with session.post("/embed", json={"text": TEXT}) as response:
        answer = await response.json(content_type=None)
    return time.perf_counter() - start, answer


async def first_vector(port: int) -> list[float]:
    """The peers listen before their model has loaded."""
    async with asyncio.timeout(120), connect(port) as session:
        while True:
            try:
                return list((await ask(session))[1]["vector"])
            except aiohttp.ClientResponseError:
                await asyncio.sleep(0.5)


async def rate(port: int, requests: int) -> float:
    """Answers a second, from the first request to the last answer."""

    async def client() -> None:
        for _ in unsent:
            await ask(session)

    unsent = iter(range(requests))
    async with connect(port) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return requests / (time.perf_counter() - start)


async def lone_wait(port: int) -> float:
    async with connect(port) as session:
        return 1000 * statistics.median([(await ask(session))[0] for _ in range(LONE_REQUESTS)])


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


@contextmanager
def suspended(servers: Iterable[Server]) -> Iterator[None]:
    """An idle server may poll its queue, which would take a core from the one being timed."""
    parents = [psutil.Process(server.pid) for server in servers]
    processes = [each for parent in parents for each in (parent, *parent.children(recursive=True))]
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            process.resume()


def peers() -> None:
    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    waits: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    servers: dict[str, Server] = {}
    vectors = []
    with ExitStack() as running:
        for name, (script, *arguments) in CONTENDERS.items():
            with suspended(servers.values()):
                servers[name] = server = running.enter_context(serve(SERVERS / script, *arguments))
                vectors.append(asyncio.run(first_vector(server.port)))
                asyncio.run(rate(server.port, CLIENTS))  # to warm up
        if any(math.dist(vector, vectors[0]) > 1e-4 for vector in vectors):
            raise RuntimeError("the servers' answers differ")
        for _ in range(ROUNDS):
            for name, server in servers.items():
                with suspended(other for other in servers.values() if other != server):
                    rates[name].append(asyncio.run(rate(server.port, REQUESTS)))
                    waits[name].append(asyncio.run(lone_wait(server.port)))
                print(f"{name}: {rates[name][-1]:.1f}/s, {waits[name][-1]:.1f} ms", file=sys.stderr)
    print(f"{'':20}{f'{CLIENTS} clients, answers/s':>28}{'one client, ms':>28}")
    for name in CONTENDERS:
        print(f"{name:20}{spread(rates[name]):>28}{spread(waits[name]):>28}")
    print(f"Against the best peer, the rate is {ratio(rates, max):.3f} (target: 0.95 or more)")
    print(f"and the wait is {ratio(waits, min):.3f} (target: under 1)\n")


def ratio(figures: dict[str, list[float]], best: Callable[..., float]) -> float:
    medians = {name: statistics.median(values) for name, values in figures.items()}
    return medians.pop("callq") / best(medians.values())


async def one_swap(session: aiohttp.ClientSession, version: int) -> None:
    """The stream stays open for five seconds after the first answer from the new version."""
    waits: list[float] = []
    failures: list[Exception] = []
    seen_new = asyncio.Event()

    async def client() -> None:
        while not swapping.done():
            try:
                seconds, answer = await ask(session)
            except aiohttp.ClientError as error:
                failures.append(error)
                continue
            waits.append(seconds)
            if answer["version"] == version:
                seen_new.set()

    async def put() -> Any:
        async with session.put(f"/model/{version}") as response:
            return await response.json()

    async with asyncio.timeout(120):
        async with session.get("/stream") as stream:
            await stream.content.readline()
            reading = asyncio.create_task(stream.content.read())
            swapping = asyncio.create_task(put())
            clients = asyncio.gather(*(client() for _ in range(SWAP_CLIENTS)))
            await seen_new.wait()
            await asyncio.sleep(5)
            if reading.done() or swapping.done():
                raise RuntimeError("the stream did not stay open through the swap")
            reading.cancel()
            stream.close()
        load = min(await swapping)
        await clients
    print(
        f"{len(waits) + len(failures):8}{len(failures):8}{1000 * statistics.median(waits):12.0f}"
        f"{1000 * max(waits):12.0f}{1000 * load:20.0f}{max(waits) / load:8.2f}"
    )


def swap() -> None:
    async def swaps() -> None:
        async with connect(port) as session:
            for version in range(1, SWAPS + 1):
                await one_swap(session, version)

    with serve(SERVERS / "swapping.py") as (port, _):
        print("requests  failed  median, ms  longest, ms  shortest load, ms   ratio")
        asyncio.run(swaps())
    print("(target: none fails, and the ratio is under 0.5)")


def main() -> None:
    parts = {"peers": peers, "swap": swap}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    part = parser.parse_args().part
    snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", MOSEC_LOG_LEVEL="error")
    for run in [parts[part]] if part else parts.values():
        run()


if __name__ == "__main__":
    main()
