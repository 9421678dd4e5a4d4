"""`callq.connect`: a TaskQueue whose pool is a service."""

import os
from functools import partial
from typing import TYPE_CHECKING, cast

from callq import forks, shipping
from callq.backend import Backend
from callq.plugins import require_posix
from callq.queue import arguments, lifetime, shared_pools
from callq.queue.client import Client
from callq.queue.taskqueue import MOST_WORKERS, TaskQueue
from callq.worker import context

if TYPE_CHECKING:
    from callq.named.addresses import Address
    from callq.named.messages import Welcome


def connect(
    address: str | os.PathLike[str],
    *,
    key_file: str | os.PathLike[str] | None = None,
    timeout: float = 10,
) -> TaskQueue:
    """Join the pool that `callq pool` serves at this address. It never starts one.

    The queue behaves as a named one does, but its tasks run in the pool's folder and environment,
    with the pool's modules. `shutdown` ends only this process's use of it. If the pool is lost,
    unfinished futures fail, and the queue connects again by itself.

    Args:
        address: A Unix socket's path, or "tcp://HOST:PORT".
        key_file: For TCP, a copy of the pool's.
        timeout: Seconds to wait for the pool: now, and whenever a task needs it and it is away.

    Raises:
        CallqError: The pool refused this process, or could not be reached in time.
    """
    require_posix("callq.connect")
    from callq.named import addresses

    forks.notice()
    seconds = arguments.seconds("timeout", timeout, zero=False)
    return _Connected(addresses.parse(address, key_file), seconds)


class Service:
    """Stands in for the service's backend, of which a client reads only these flags."""

    can_interrupt = needs_driver = True
    local = in_process = False


class _Connected(TaskQueue):
    def __init__(self, address: "Address", timeout: float) -> None:
        from callq.named.dialling import Dialler, ServiceConnection

        # The pool and its workers may import the app's module too, which must not wait for them.
        is_lazy = shared_pools.is_hosting or context.is_importing()
        mailbox = ServiceConnection(dialler := Dialler(address), timeout, is_lazy)
        script = shipping.signatures.script_identity()
        client = Client(mailbox, cast(Backend, Service()), script=script)
        client.name, client.indices = address.where, MOST_WORKERS
        client.sends_module_changes, client.dormant = False, context.is_importing()
        self.name, self.seed, self._env, self._variables = None, None, None, []
        mailbox.on_welcome = partial(_follow, client)
        if not is_lazy:
            with dialler.look(timeout) as (_, welcome):
                assert welcome.about is not None
                self.name, self.seed = welcome.name, welcome.about.seed
                client.size = client.indices = welcome.size
                mailbox.on_welcome(welcome)
        self._begin(client)
        lifetime.start(client, self, None, None)
        if not (is_lazy or mailbox.is_deferred):
            client.settle(patient=False)


def _follow(client: Client, welcome: "Welcome") -> None:
    """A pool that has restarted may have other parameters."""
    if (about := welcome.about) is not None:
        client.max_pending, client.output = about.max_pending, about.output
        client.backend.can_interrupt = about.can_interrupt
