"""Ending a queue, and what becomes of open ones when the program exits or forks."""

import sys
from typing import Any
from weakref import WeakSet

from callq import _compat, forks
from callq.queue.client import Client
from callq.wire import requests
from callq.wire.notices import Reply
from callq.worker.control import Interrupt, uninterruptible

_LAUNCH_SECONDS = 0.004  # enough for the first few workers

_clients: WeakSet[Client] = WeakSet()
_exiting = False


@uninterruptible
def start(
    client: Client, queue: object, initializer: requests.SetUp | None, failure: Reply | None
) -> None:
    """Start a client's pool. Dropping `queue` closes the client, even if this never returns."""
    if _exiting:
        raise RuntimeError("cannot start a queue after interpreter shutdown")
    if not (forks.is_imminent() and not client.before_launch and client.mailbox.defer()):
        client.mailbox.open()
    try:
        if not client.dormant:
            client.wake()
    except BaseException:  # the template could not be forked
        client.backend.close()
        raise
    client.mailbox.post_when_dropped(queue, requests.Close(client.id, dropped=True))
    client.join(initializer, failure)
    if client.mailbox.is_deferred:
        _clients.add(client)
        return
    client.mailbox.start()
    _clients.add(client)
    # Wait briefly. Otherwise the caller keeps the GIL, and no worker is launched until it blocks.
    client.settle(_LAUNCH_SECONDS)


def close(client: Client, cancel: bool = False, failed: bool = False) -> None:
    if not client.forked:
        if not cancel:
            client.feed_unread_maps(None)
        client.close(requests.Close(client.id, cancel, failed=failed))


def terminate(client: Client, gently: bool) -> None:
    if not client.forked:
        client.close(requests.Terminate(client.id, gently))


def terminate_all() -> None:
    for client in list(_clients):
        terminate(client, gently=False)


def finish(client: Client, error: BaseException | None) -> None:
    """End a queue because its `with` block or the program has ended, perhaps on `error`."""
    if isinstance(error, KeyboardInterrupt | Interrupt):
        terminate(client, gently=False)
        client.wait(1.0)
        return
    try:
        close(client, failed=error is not None)
        client.wait()
    except (KeyboardInterrupt, Interrupt) as interrupt:
        finish(client, interrupt)
        raise


def _at_exit() -> None:
    global _exiting
    _exiting = True
    forks.notice()
    # At a prompt, the last error did not end the program.
    error: Any = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    interrupted = None
    for client in list(_clients):  # one queue's task may await another's stream, which nobody reads
        if client.mailbox.is_running and client.calls:
            client.post(requests.Hurry(client.id, list(client.calls)))
    for client in list(_clients):
        try:
            if client.mailbox.is_running:
                finish(client, interrupted or error)
        except KeyboardInterrupt as interrupt:
            interrupted = interrupt
    if interrupted is not None:
        raise interrupted


def _after_fork() -> None:
    for client in list(_clients):
        client.after_fork()
        if client.forked:
            _clients.remove(client)


_compat.before_threads_are_joined(_at_exit)
forks.on_fork(_after_fork)
