"""`callq pool`: serving a file's TaskQueue to other programs."""

import signal
import sys
import time
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from callq import loading
from callq.errors import CallqError
from callq.plugins import require_posix
from callq.queue import TaskQueue, lifetime, shared_pools

if TYPE_CHECKING:
    from callq.named.addresses import Address
    from callq.named.service import Service

_LIVENESS = 10.0


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "pool",
        help="serve a file's TaskQueue to the programs that callq.connect to it",
        description="Import FILE, and let other programs use its TaskQueue through callq.connect. "
        "On SIGTERM it finishes the tasks that it has accepted, and exits.",
    )
    add = parser.add_argument
    add("file", metavar="FILE[:VARIABLE]", help="name the variable if the file has several queues")
    add("--listen", metavar="ADDRESS", required=True, help="a socket's path, or tcp://HOST:PORT")
    add("--key-file", metavar="FILE", help="from `callq keygen`; TCP needs one")
    add(
        "--liveness",
        metavar="SECONDS",
        type=float,
        default=_LIVENESS,
        help="over TCP, a client gives up on a silent pool after this long, and the pool on a "
        "client after twice that (%(default)g)",
    )
    parser.set_defaults(run=run)


def parse_address(text: str, key_file: str | None) -> "Address":
    require_posix("callq pool")
    from callq.named import addresses

    try:
        return addresses.parse(text, key_file)
    except ValueError as error:
        raise CallqError(str(error)) from None


def run(arguments: Namespace) -> int:
    address = parse_address(arguments.listen, arguments.key_file)
    if not 0.1 <= arguments.liveness <= 86400:
        raise CallqError("--liveness must be between 0.1 and 86400 seconds")
    from callq.named.service import reserve

    try:
        # The address comes first, so that no model is loaded for a pool that cannot have it.
        with reserve(address, arguments.liveness) as (bound, accept):
            name, queue, service = _load(arguments.file)
            signal.signal(signal.SIGTERM, service.on_sigterm)
            accept(service)
            print(f"callq: serving {name} at {bound}", file=sys.stderr, flush=True)
            while not (service.is_stopping or queue._client.closing):
                # Polled, since a signal handler can safely do no more than set a flag.
                time.sleep(0.1)
            print("callq: finishing the tasks that were accepted", file=sys.stderr, flush=True)
            service.drain()
    except BaseException:
        # Otherwise exiting would wait for the workers to load their models.
        lifetime.terminate_all()
        raise
    return 0


def _load(location: str) -> tuple[str, TaskQueue, "Service"]:
    from callq.named.service import Service

    with shared_pools.hosting():
        variable, queue = loading.load(location, TaskQueue, "queues", "__pool__")
    client, name = queue._client, queue.name or variable
    if not isinstance(service := client.mailbox, Service):
        raise CallqError(
            f"{variable} cannot be served: it needs worker processes of its own, and no "
            f"mp_context, but it is {queue!r}"
        )
    if client.closing:
        raise CallqError(f"{variable} was shut down as the file was imported: leave it open")
    service.pool.introduce(name)
    client.follow_interpreter()
    return name, queue, service
