"""Workers load a slow "model" once, and keep it through a timeout and a crash."""

import os
import time

import callq

PRIMES = bytearray()


def load(limit: int) -> None:
    global PRIMES
    PRIMES = bytearray([0, 0]) + bytearray([1]) * (limit - 2)
    for n in range(2, int(limit**0.5) + 1):
        if PRIMES[n]:
            PRIMES[n * n :: n] = bytes(len(range(n * n, limit, n)))
    print(f"sieved the numbers below {limit:,}")


def primes_below(limit: int) -> int:
    return PRIMES[:limit].count(1)


for backend in ("subprocess", "zmq"):
    print(f"--- {backend}")
    with callq.TaskQueue(2, backend=backend, initializer=load, initargs=(10**7,)) as q:
        q.ready().result()
        print("primes below 10, 100, ...:", list(q.map(primes_below, [10**n for n in range(1, 8)])))
        print("a timeout:", q.options(timeout=0.1).submit(time.sleep, 60).exception())
        print("a crash:", q.submit(os._exit, 3).exception())
        print("every worker still answers:", [f.result() for f in q.broadcast(primes_below, 100)])
