"""The messages between a pool and a worker.

The head of a message is a tuple of plain values, so reading one runs no user code:

    order   (kind, client, attempt, seed, session, timed, trace, call)
    reply   (REPLY, seconds, failure, done, outcome)
    report  (kind, content)

`call`, `outcome` and `content` are between the client and the worker. `failure` names the classes
of the error, if there was one, and `done` counts the items of a chunk that ran. `timed` is the
task's timeout, or None.

A signal travels on a channel of its own, so that it arrives while a task is running.
"""

import marshal
import struct
from collections.abc import Iterable
from typing import Any, TypeAlias

PROTOCOL = 5

# Orders. Those before SETUP are the user's tasks.
CALL, CHUNK, STREAM, BATCH, SETUP, BUILD, SETTLE, CONFIGURE, SHARE, FORGET, STOP = range(11)
# The reply that ends an order, and the reports that may come before it.
REPLY = 20
STARTED = 21  # a task with a timeout has loaded, and its function begins
DETACHED = 22  # the task is a coroutine, so the worker can take another order
ITEM, PROGRESS, LOG, WARNING = range(23, 27)
LEAVING = 27  # the worker was sent SIGTERM
OVER_MEMORY = 28  # the worker has grown past `max_memory`
TRACEABLE = 29  # the worker will answer SHOW_STACK from now on
STACK = 30  # that answer
TIDYING = 31  # the pool has paused a task that is being stopped, before it could clean up
SOURCES = 32  # modules and settings that the worker has loaded
SEGMENT = 33  # the name of some shared memory, and whether it still exists

# A reply's failure for a task that has not run, and is to wait again.
DECLINED = ("declined",)

# Signals: what to do, the number of the order that it concerns, and a count of items or bytes.
SIGNAL = struct.Struct("<BQQ")
INTERRUPT, ALLOW, PAUSE, RESUME, ACKNOWLEDGE, SHOW_STACK = range(6)

# A Linux worker that gets this real-time signal writes its stack to a file, without the GIL.
STACK_SIGNAL = 61

# A worker writes this to stdout and stderr where what follows is for another client.
OUTPUT_MARK = b"\0callq %x\0"

# How many bytes of records and warnings a worker may send ahead of the pool's last ACKNOWLEDGE. A
# transport may buffer without limit, and a PAUSE alone could then come too late.
REPORT_WINDOW = 1 << 22

# How many items a stream may make ahead of its reader.
STREAM_WINDOW = 16

# From this size, data travels as a frame of its own and is not copied into a head.
LARGE = 1 << 16

SCALARS = frozenset({type(None), bool, int, float, complex})
TEXTS = frozenset({str, bytes})

# A base seed, a family of streams, and a position in it.
SeedSource: TypeAlias = tuple[int, str, int]

decode = marshal.loads


def encode(head: tuple[Any, ...]) -> bytes:
    # Version 2 keeps no table of repeated objects, which triples the cost of a list of numbers.
    return marshal.dumps(head, 2)


def encode_bare(kind: int, content: Any = None) -> bytes:
    """Encode an order that belongs to no client's task."""
    return encode((kind, 0, 0, None, None, None, None, content))


def derive_seed(base: int, family: str, position: int) -> int:
    """63 bits, so that a seed fits a signed 64-bit column."""
    if family == "view" and position == 0:
        return base
    from hashlib import blake2b

    return int.from_bytes(blake2b(f"{base:x} {family} {position}".encode()).digest()[:8]) >> 1


def all_plain(values: Iterable[Any]) -> bool:
    """Whether these are immutable and small, so that they need no pickling and no snapshot."""
    for value in values:
        kind = type(value)
        if kind not in SCALARS and not (kind in TEXTS and len(value) < LARGE):
            return False
    return True


def class_names(kind: type) -> tuple[str, ...]:
    """Lets the scheduler match an error against a retry policy without unpickling it."""
    return tuple(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)
