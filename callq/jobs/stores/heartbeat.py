"""The heartbeat process, which renewer.py starts to renew its parent's leases.

Standard input brings `[parent's pid, address]`, then `[token, queue, lease]` to keep a token alive
and `[token]` to drop it. One thread reads those messages, and another sends the renewals, so that a
silent store cannot keep this process running after its parent has gone.
"""

import math
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from queue import Empty, Queue, SimpleQueue
from typing import Any

import msgpack

from callq.jobs.errors import StoreError
from callq.jobs.operations import Renew
from callq.jobs.rules import BATCH_ITEMS
from callq.jobs.signals import STOP_SIGNALS
from callq.jobs.stores import JobStore, StoreAddress, open_store

_BEATS_PER_LEASE = 4
_PARENT_CHECK = 5

Kept = dict[str, tuple[str, float]]  # The queue and lease of each token.
Messages = SimpleQueue[list[Any] | None]  # None marks the end of the input.


def main() -> None:
    # A service manager sends SIGTERM to every process, while the parent may still be draining. The
    # Windows console does the same with Ctrl-C and Ctrl-Break.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    messages: Messages = SimpleQueue()
    threading.Thread(target=_read_into, args=(messages,), daemon=True).start()
    if (handshake := messages.get()) is None:
        return
    parent, address = handshake
    store = open_store(StoreAddress(*address))
    with suppress(OSError):
        os.write(1, b"!")
    beats: Queue[Kept] = Queue()
    sender = threading.Thread(target=_send_renewals, args=(beats, store), daemon=True)
    sender.start()
    _schedule_renewals(lambda: not _is_orphaned(parent) and sender.is_alive(), beats, messages)


def _is_orphaned(parent: int) -> bool:
    """Whether the parent has exited. The pipe may not show it: a fork made in C keeps it open.

    Windows has no forks, and in a venv there, this process's parent is only a launcher.
    """
    return sys.platform != "win32" and os.getppid() != parent


def _schedule_renewals(
    is_alive: Callable[[], bool], beats: Queue[Kept], messages: Messages
) -> None:
    kept: Kept = {}
    next_beat = math.inf
    while is_alive():
        if time.monotonic() >= next_beat:
            shortest = min((lease for _, lease in kept.values()), default=math.inf)
            next_beat = time.monotonic() + shortest / _BEATS_PER_LEASE
            if beats.empty():
                beats.put(kept)
        pause = min(max(next_beat - time.monotonic(), 0), _PARENT_CHECK)
        with suppress(Empty):
            if (message := messages.get(timeout=pause)) is None:
                return
            token, *fields = message
            if fields:
                kept[token] = (fields[0], fields[1])
                next_beat = min(next_beat, time.monotonic() + fields[1] / _BEATS_PER_LEASE)
            else:
                kept.pop(token, None)


def _read_into(messages: Messages) -> None:
    try:
        for message in msgpack.Unpacker(FileIO(0, closefd=False)):
            messages.put(message)
    finally:
        messages.put(None)


def _send_renewals(beats: Queue[Kept], store: JobStore) -> None:
    while True:
        by_queue = defaultdict(list)
        for token, (queue, _) in beats.get().copy().items():
            by_queue[queue].append(token)
        with suppress(StoreError):  # The next beat tries again.
            for queue, tokens in by_queue.items():
                for start in range(0, len(tokens), BATCH_ITEMS):
                    store.run(Renew(queue, tokens[start : start + BATCH_ITEMS]))
