"""What the machine itself takes for the rows of `pools.py`: `python benchmarks/limits.py`."""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter, sleep
from typing import Any

from pools import PAYLOADS, number
from workloads import payload_values

ROUNDS = 200


def microseconds(work: Callable[[], object], pause: float = 0.0) -> float:
    times = []
    for _ in range(ROUNDS):
        if pause:
            sleep(pause)
        started = perf_counter()
        work()
        times.append(perf_counter() - started)
    return median(times) * 1e6


def echo_process() -> socket.socket:
    ours, theirs = socket.socketpair()
    if not os.fork():
        ours.close()
        while data := theirs.recv(1):
            theirs.send(data)
        os._exit(0)
    theirs.close()
    return ours


def there_and_back(value: Any) -> None:
    """Plain pickle, with one copy of each buffer each way, and no other process."""
    for _ in range(2):
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(value, 5, buffer_callback=buffers.append)
        value = pickle.loads(data, buffers=[bytearray(each.raw()) for each in buffers])


def main() -> None:
    with echo_process() as line:
        for title, pause in (("round trip", 0), ("after a pause of 3 ms", 0.003)):
            cost = microseconds(lambda: line.send(b".") and line.recv(1), pause)
            print(f"one byte to a process and back, {title}: {number(cost)} µs")
    for title, value in zip(PAYLOADS, payload_values(), strict=True):
        print(f"pickling alone, {title}: {number(microseconds(partial(there_and_back, value)))} µs")
    start = microseconds(partial(subprocess.run, [sys.executable, "-c", "pass"]))
    print(f"starting Python: {number(start / 1e3)} ms")


if __name__ == "__main__":
    main()
