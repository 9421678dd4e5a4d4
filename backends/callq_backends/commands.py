"""The commands `callq keygen` and `callq worker`."""

import argparse
import os
import signal
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING

from callq.errors import CallqError
from callq.plugins import require_posix

if TYPE_CHECKING:
    from callq_backends.remote.addresses import Address
    from callq_backends.zeromq.keys import Key

_REDIAL_SECONDS = 0.25  # time for a queue that is shutting down to stop listening


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    keygen = commands.add_parser(
        "keygen",
        help="TaskQueue over TCP: make the key that it shares with `callq worker`",
        description="Make the secret key with which a TaskQueue that listens on TCP and its "
        "`callq worker` commands prove who they are. A JobQueue does not use it.",
    )
    keygen.add_argument("file", metavar="FILE", help="a new file, which only you can read")
    keygen.set_defaults(run=_keygen)

    worker = commands.add_parser(
        "worker",
        help="TaskQueue over TCP: lend it this machine (for a JobQueue, see `work`)",
        description="Run workers on this machine for a running program's TaskQueue, made with "
        "backend=ZmqBackend(listen=...). To run the stored jobs of a JobQueue, use `callq work`.",
    )
    add = worker.add_argument
    add("address", metavar="tcp://HOST:PORT", type=_address, help="where the queue listens")
    add("--key-file", metavar="FILE", required=True, help="from `callq keygen`; - reads stdin")
    add("--workers", metavar="N", type=_count, default=1, help="the most to run (%(default)s)")
    add(
        "--preload",
        metavar="MODULE",
        type=_modules,
        action="extend",
        default=[],
        help="import it once, and fork the workers from that process; "
        "repeat this, or put commas between names",
    )
    add(
        "--reconnect",
        action="store_true",
        help="when the queue is lost or shuts down, dial again, and start new workers",
    )
    add("--launch", help=argparse.SUPPRESS)  # the token of the launcher's command
    worker.set_defaults(run=_work)


def _address(text: str) -> "Address":
    from callq_backends.remote import addresses

    try:
        address = addresses.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not address.can_be_dialled:
        raise argparse.ArgumentTypeError(f"a worker needs the queue's host and port, not {text!r}")
    return address


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _modules(text: str) -> tuple[str, ...]:
    from callq.queue.arguments import module_names

    try:
        return module_names(text.split(","))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _keygen(arguments: argparse.Namespace) -> int:
    from callq_backends.remote.files import write_private
    from callq_backends.zeromq.keys import Key

    try:
        write_private(os.path.expanduser(arguments.file), Key().text)
    except OSError as error:
        raise CallqError(f"cannot write a new key to {arguments.file}: {error.strerror}") from None
    return 0


def _work(arguments: argparse.Namespace) -> int:
    require_posix("callq worker")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # until there are workers to drain

    from callq_backends.zeromq.keys import Key

    key = Key.from_stdin() if arguments.key_file == "-" else Key.load(arguments.key_file)
    while _serve_a_queue(arguments, key):
        time.sleep(_REDIAL_SECONDS)
    return 0


def _serve_a_queue(arguments: argparse.Namespace, key: "Key") -> bool:
    """Returns whether to dial again. Nothing of this connection or its workers is kept."""
    import zmq

    from callq_backends.remote.supervisor import QueueLost, Supervisor
    from callq_backends.zeromq.dealer import dial

    if by_hand := arguments.launch is None:
        print(f"callq: dialling the queue at {arguments.address}", file=sys.stderr)
    # A launcher's queue was listening before the launch, so if it is not now, it never will be.
    with zmq.Context() as context, closing(dial(context, arguments.address, key, by_hand)) as link:
        if by_hand:
            print("callq: connected", file=sys.stderr)
        path = [os.getcwd()] if by_hand else []
        supervisor = Supervisor(link, arguments.workers, arguments.launch, path, arguments.preload)
        try:
            supervisor.run()
        except QueueLost as lost:
            if not arguments.reconnect:
                raise
            print(f"callq: {lost}", file=sys.stderr)
    return arguments.reconnect and not supervisor.is_terminated
