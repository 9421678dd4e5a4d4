"""The commands `callq server`, `callq work` and `callq jobs`."""

import argparse
import os
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from callq.errors import MissingExtra


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    _define_server(commands.add_parser("server", help="serve job queues over HTTP"))
    _define_work(commands.add_parser("work", help="run a function on each job of a queue"))
    _define_jobs(commands.add_parser("jobs", help="list, inspect and requeue jobs"))


def _define_server(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs CALLQ_TOKEN (%(default)s)")
    add("--port", type=int, default=9000, help="0 picks a free one (%(default)s)")
    add("--cert", metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--key", metavar="FILE", help="the certificate's private key")
    add(
        "--max-request-mb",
        type=_checked("positive", int),
        default=256,
        metavar="MB",
        help="the largest request (%(default)s)",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="on loopback, also answer to this name, as a proxy passes it on",
    )
    add("--verbose", action="store_true", help="log each request")
    _define_store(parser)
    parser.set_defaults(run=_serve)


def _define_work(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("queue", metavar="QUEUE", type=_checked("name"))
    add("function", metavar="module:function", type=_function, help="called with each job")
    add("--workers", metavar="N", type=_checked("positive", int), help="(one for each core)")
    add("--setup", metavar="module:function", type=_function, help="called once in each worker")
    add("--timeout", metavar="S", type=_checked("lease", float), help="fail a job that runs longer")
    add("--lease", metavar="S", type=_checked("lease", float), default=30, help="(%(default)s)")
    add(
        "--max-attempts", metavar="N", type=_checked("positive", int), help="(the producer's, or 5)"
    )
    _define_store(parser)
    parser.set_defaults(run=_work)


def _define_jobs(parser: argparse.ArgumentParser) -> None:
    _define_store(parser)
    parser.set_defaults(run=_report("list_jobs"), queue=None)
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    name = _checked("name")

    listing = actions.add_parser("list", help="all queues (the default), or the jobs of one")
    listing.add_argument("queue", metavar="QUEUE", nargs="?", type=name)
    listing.add_argument("--state", choices=["waiting", "delayed", "held", "dead"])
    listing.add_argument(
        "--limit", type=_checked("positive", int), default=50, help="for each state (%(default)s)"
    )

    inspect = actions.add_parser("inspect", help="one job's value and errors")
    inspect.add_argument("queue", metavar="QUEUE", type=name)
    inspect.add_argument("id", metavar="ID", type=name)
    inspect.set_defaults(run=_report("inspect_job"))

    requeue = actions.add_parser("requeue", help="give dead jobs a fresh set of attempts")
    requeue.add_argument("queue", metavar="QUEUE", type=name)
    requeue.add_argument("ids", metavar="ID", nargs="*", type=name, help="(all dead jobs)")
    requeue.set_defaults(run=_report("requeue_jobs"))

    for action in (listing, inspect, requeue):
        _define_store(action, default=argparse.SUPPRESS)  # Keeps what was given before the action.


def _define_store(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--store",
        "--uri",
        metavar="URI",
        default=default,
        help="where the jobs are (CALLQ_URI, or a file in your data directory)",
    )
    parser.add_argument(
        "--allow-volatile",
        action="store_true",
        default=default or False,
        help="accept a Redis that does not persist",
    )


def _checked(check: str, convert: Callable[[str], Any] = str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = convert(text)
        try:
            return getattr(import_module("callq.jobs.checks"), check)(value, "it")
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    parse.__name__ = convert.__name__  # argparse then says "invalid int value"
    return parse


def _function(text: str) -> str:
    if not (match := re.fullmatch(r"([\w.]+?)(?:\.py)?(:[\w.]+)", text.strip())):
        raise argparse.ArgumentTypeError(f"write module:function, not {text!r}")
    return match[1] + match[2]


def _report(name: str) -> Callable[[argparse.Namespace], Any]:
    return lambda arguments: getattr(import_module("callq.cli.job_reports"), name)(arguments)


def _serve(arguments: argparse.Namespace) -> int:
    try:
        from callq.jobs.server import Settings, serve
    except ModuleNotFoundError as error:
        raise MissingExtra("callq server", "server") from error
    from callq.jobs.stores.address import Address, default_file

    _log_to_stderr("callq.server", "INFO" if arguments.verbose else "WARNING")
    store = Address.parse(arguments.store, patience=10, allow_volatile=arguments.allow_volatile)
    if store.kind == "http" and not arguments.store:  # CALLQ_URI points clients at this server.
        store = Address.parse(default_file())
    settings = Settings(
        store=store,
        host=arguments.host.strip().strip("[]"),
        port=arguments.port,
        token=os.environ.get("CALLQ_TOKEN", "").strip(),
        max_request=arguments.max_request_mb * 1_000_000,
        allowed_hosts=[name.strip().lower().partition(":")[0] for name in arguments.allow_host],
        cert=arguments.cert,
        key=arguments.key,
    )
    serve(settings)
    return 0


def _work(arguments: argparse.Namespace) -> int:
    from callq.jobs import JobQueue
    from callq.jobs.feeder import work

    _log_to_stderr("callq.work", "INFO")
    with JobQueue(
        arguments.queue,
        arguments.store,
        lease=arguments.lease,
        max_attempts=arguments.max_attempts,
        allow_volatile=arguments.allow_volatile,
    ) as jobs:
        return work(jobs, arguments.function, arguments.setup, arguments.workers, arguments.timeout)


def _log_to_stderr(logger: str, level: str) -> None:
    import logging

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger(logger).setLevel(level)
