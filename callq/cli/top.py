"""`callq top`: a live view of this user's named pools, or of a `callq pool`."""

import sys
import time
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from callq.cli import pool
from callq.errors import CallqError, Unsupported
from callq.wire.notices import Answer, Status, WorkerStatus
from callq.wire.requests import GetStatus

if TYPE_CHECKING:
    from callq.named.endpoint import Endpoint
    from callq.named.messages import Welcome

_INTERVAL = 1.0
_REPLY_TIMEOUT = 2.0
_ROW = "  {:>6}  {:>8}  {:<8}  {:>9}  {:>9}  {:>9}  {}"
_CLEAR = "\x1b[H\x1b[J"
_NAME_HELP = "show only the queue of this name, or the `callq pool` at this address"


class Sample(NamedTuple):
    name: str
    project: str
    pid: int
    clients: int
    status: Status
    taken_at: float


def add_commands(commands: Any) -> None:
    pool.add_command(commands)
    parser = commands.add_parser("top", help="watch the workers and backlog of this user's queues")
    parser.add_argument("name", nargs="?", metavar="NAME", help=_NAME_HELP)
    parser.add_argument("--key-file", metavar="FILE", help="for an address on TCP")
    parser.add_argument("--once", action="store_true", help="print it once, as when it is piped")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> int:
    if sys.platform == "win32":
        raise Unsupported("there are no named queues on Windows")
    name, is_live = arguments.name, sys.stdout.isatty() and not arguments.once
    # A queue's name has no slash. Neither has a socket in this folder, so that is tested too.
    is_address = name and ("/" in name or arguments.key_file or Path(name).is_socket())
    if is_address:
        sample = partial(_sample_address, name, arguments.key_file)
    else:
        sample = partial(_sample_named_pools, name)
    earlier = sample()
    time.sleep(_INTERVAL / 2 if earlier else 0)  # A rate needs two samples.
    while True:
        try:
            samples = sample()
        except CallqError as error:  # The pool may be restarting.
            if not is_live:
                raise
            print(_CLEAR + _printable(str(error)), flush=True)
            time.sleep(_INTERVAL)
            continue
        if not samples and name is not None and not is_live:
            raise CallqError(f"no queue named {name!r} is running for this user")
        parts = [_describe(each, earlier.get(pid, each)) for pid, each in samples.items()]
        print(_CLEAR * is_live + ("\n\n".join(parts) or "No named queue is running."), flush=True)
        if not is_live:
            return 0
        earlier = samples
        time.sleep(_INTERVAL)


def _sample_address(address: str, key_file: str | None) -> dict[int, Sample]:
    from callq.named.dialling import Dialler

    dialler = Dialler(pool.parse_address(address, key_file))
    with dialler.look(2 * _REPLY_TIMEOUT) as (endpoint, welcome):
        try:
            return {welcome.pid: _read_sample(endpoint, welcome)}
        except (EOFError, OSError):
            raise CallqError(f"the pool at {address} has stopped answering") from None


def _request(endpoint: "Endpoint", request: Any) -> Any:
    began = time.monotonic()

    def check_timeout() -> None:
        if time.monotonic() > began + _REPLY_TIMEOUT:
            raise TimeoutError

    return endpoint.ask(request, check_timeout)[0]


def _read_sample(endpoint: "Endpoint", welcome: "Welcome") -> Sample:
    if not isinstance(answer := _request(endpoint, GetStatus(0, 0)), Answer):
        raise EOFError  # The pool has just ended.
    about = welcome.name, welcome.project, welcome.pid, welcome.clients
    return Sample(*about, answer.value, time.monotonic())


def _sample_named_pools(name: str | None) -> dict[int, Sample]:
    """Sample this user's pools, by pid. It does not join as a client, so it keeps no pool alive."""
    from callq.named import folders
    from callq.named.endpoint import Endpoint
    from callq.named.messages import Hello

    samples, root = [], folders.users_folder(folders.temporary_folder())
    deleted = folders.deleted(root)
    for each in {*folders.listed(root), *deleted}:
        with (
            suppress(EOFError, OSError),
            folders.connect(root / each, deleted.get(each, {})) as end,
        ):
            welcome = _request(endpoint := Endpoint(end), Hello(0))
            if name is None or name.strip().casefold() == welcome.name.casefold():
                samples.append(_read_sample(endpoint, welcome))
    return {sample.pid: sample for sample in sorted(samples, key=lambda sample: sample[:3])}


def _describe(now: Sample, before: Sample) -> str:
    status, seconds = now.status, now.taken_at - before.taken_at
    rate = (status.finished - before.status.finished) / seconds if seconds else 0.0
    clients = "1 client" if now.clients == 1 else f"{now.clients} clients"
    lines = [
        f"{_printable(now.name)}  pid {now.pid}  {_printable(now.project)}",
        f"  {clients}, {status.running} running, {status.pending} pending, "
        f"{rate:,.1f} tasks/s, {status.finished:,} finished, {status.crashes} crashes",
        _ROW.format("WORKER", "PID", "STATE", "FINISHED", "MEMORY", "FOR", "TASK"),
    ]
    return "\n".join([*lines, *map(_row, status.workers)])


def _row(worker: WorkerStatus) -> str:
    memory = "-" if worker.rss is None else f"{worker.rss / 1e6:,.0f} MB"
    since = "-" if worker.since is None else f"{worker.since:.1f} s"
    activity = _printable((worker.task or worker.error or "-").splitlines()[0])
    cells = worker.index, worker.pid or "-", worker.state, worker.finished, memory, since, activity
    return _ROW.format(*cells)


def _printable(text: str) -> str:
    """A name or an error must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)
