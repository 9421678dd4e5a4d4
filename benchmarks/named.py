"""What it costs to share a pool: `python benchmarks/named.py [--rounds N]`.

Every pool has two workers. The pools take turns within a round, and the median of the rounds is
shown.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import tasks

import callq

WORKERS, CLIENTS = 2, 3
TRIPS, SUBMITS = 5000, 30_000  # the second is for each client
LEAST_RATE = 20_000


def named_queue() -> callq.TaskQueue:
    queue = callq.TaskQueue(WORKERS, name="benchmark")
    queue.ready().result()
    return queue


def round_trip(pool: Executor) -> float:
    """The median, in µs."""
    times = []
    with pool:
        for number in range(TRIPS):
            started = time.perf_counter()
            result = pool.submit(tasks.no_op, number).result()
            times.append(time.perf_counter() - started)
            assert result == number
    return statistics.median(times) * 1e6


def round_trip_to_a_service(is_tcp: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        file, key = Path(folder, "service.py"), Path(folder, "key")
        here = f"sys.path.append({str(Path(__file__).parent)!r})"
        file.write_text(f"import callq, sys\n{here}\nq = callq.TaskQueue({WORKERS})")
        command = [sys.executable, "-m", "callq"]
        subprocess.run([*command, "keygen", key], check=True)
        listen = "tcp://127.0.0.1:0" if is_tcp else f"{folder}/socket"
        command += ["pool", file, "--listen", listen, "--key-file", key]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
            try:
                address = service.stderr.readline().split(" at ")[1]
                return round_trip(callq.connect(address, key_file=key))
            finally:
                service.terminate()
                service.communicate()


def be_a_client() -> None:
    with named_queue() as queue:
        print("ready", flush=True)
        sys.stdin.read()
        futures = [queue.submit(tasks.no_op, number) for number in range(SUBMITS)]
        assert [future.result() for future in futures] == list(range(SUBMITS))
        print("done", flush=True)


def rate_together() -> float:
    """Tasks a second, from the first submit until every client has all its results."""
    command, pipe = [sys.executable, __file__, "--client"], subprocess.PIPE
    with ExitStack() as stack:
        clients = [
            stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            for _ in range(CLIENTS)
        ]
        assert [client.stdout.readline() for client in clients] == ["ready\n"] * CLIENTS
        started = time.perf_counter()
        for client in clients:
            client.stdin.close()
        assert [client.stdout.readline() for client in clients] == ["done\n"] * CLIENTS
        return CLIENTS * SUBMITS / (time.perf_counter() - started)


def one_round() -> tuple[float, ...]:
    return (
        round_trip(ProcessPoolExecutor(WORKERS)),
        round_trip(callq.TaskQueue(WORKERS)),
        round_trip(named_queue()),
        round_trip_to_a_service(is_tcp=False),
        round_trip_to_a_service(is_tcp=True),
        rate_together(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--client", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.client:
        be_a_client()
        return
    rounds = [one_round() for _ in range(options.rounds)]
    standard, own, named, unix, tcp, rate = map(statistics.median, zip(*rounds, strict=True))
    print("| | measured | target | met |\n" + "|---" * 4 + "|")
    print(f"| round trip, `ProcessPoolExecutor` (µs) | {standard:.0f} | | |")
    print(f"| round trip, a queue with no name (µs) | {own:.0f} | | |")
    print(f"| round trip, a named queue (µs) | {named:.0f} | < {standard:.0f} |", end=" ")
    print("yes |" if named < standard else "**no** |")
    print(f"| round trip, `callq pool` on a Unix socket (µs) | {unix:.0f} | | |")
    print(f"| round trip, `callq pool` on loopback TCP (µs) | {tcp:.0f} | | |")
    print(f"| submits, {CLIENTS} clients together (/s) | {rate:,.0f} | ≥ {LEAST_RATE:,} |", end=" ")
    print("yes |" if rate >= LEAST_RATE else "**no** |")


if __name__ == "__main__":
    main()
