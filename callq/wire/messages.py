"""The heads of messages: tuples of plain values, so that reading one runs no user code.

order   (kind, attempt, seed, session, timed, call)
reply   (kind, seconds, failure, done, outcome), where `failure` names the error's classes
report  (kind, content)
"""

import marshal
import struct
from collections.abc import Iterable
from typing import Any

PROTOCOL = 1

# Orders.
CALL, CHUNK, STREAM, SETUP, CONFIGURE, PARCEL, FORGET, STOP = range(8)
# The reply that ends an order, and reports on the way there.
REPLY, STARTED, ITEM, PROGRESS, LOG, WARNING = range(8, 14)

# A signal: a send number, and how many items that stream may have made. 0 stops the task.
SIGNAL = struct.Struct("<QQ")
STREAM_WINDOW = 16

# From this size, data travels as a frame of its own and is not copied into a head.
LARGE = 1 << 16

SCALARS = frozenset({type(None), bool, int, float, complex})
TEXTS = frozenset({str, bytes})

decode = marshal.loads


def encode(head: tuple[Any, ...]) -> bytes:
    # Version 2 keeps no table of repeated objects, which triples the cost of a list of numbers.
    return marshal.dumps(head, 2)


def all_plain(values: Iterable[Any]) -> bool:
    """Whether these are immutable and small, so that they need no pickling and no snapshot."""
    for value in values:
        kind = type(value)
        if kind not in SCALARS and not (kind in TEXTS and len(value) < LARGE):
            return False
    return True
