"""The commands `callq server`, `callq work` and `callq jobs`."""

import argparse
import functools
import os
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from callq.cli.intermixed import allow_options_anywhere
from callq.errors import MissingExtra


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    work = commands.add_parser(
        "work",
        help="run a function on each of a JobQueue's jobs",
        description="Take the jobs that programs add to a callq.JobQueue, and call a function of "
        "yours on each, in a pool of workers. It runs until it is stopped.",
        epilog="Example: callq work renders tasks:render --store jobs.db",
    )
    jobs = commands.add_parser(
        "jobs",
        help="list, inspect, requeue and cancel a JobQueue's jobs",
        description="See and manage the jobs that programs have added to a callq.JobQueue. "
        "With no action, it shows every queue in the store and its counts.",
    )
    server = commands.add_parser(
        "server",
        help="let other machines reach a JobQueue's jobs over HTTP",
        description="Put a store of jobs behind HTTP, with a status page, so that other machines "
        'can use callq.JobQueue(uri="http://HOST:PORT"). It runs no jobs: `callq work` does. '
        "On one machine, a JobQueue needs no server.",
    )
    _define_work(work)
    _define_jobs(jobs)
    _define_server(server)


def _define_server(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs CALLQ_TOKEN (%(default)s)")
    add("--port", type=int, default=9000, help="0 picks a free one (%(default)s)")
    add("--cert", metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--key", metavar="FILE", help="the certificate's private key")
    add(
        "--no-tls",
        action="store_true",
        help="off loopback, serve plain HTTP: something else protects the link",
    )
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
    add("queue", metavar="QUEUE", help="the JobQueue's name, or several with commas between")
    add("function", metavar="module:function", help="called with each job; found from this folder")
    add(
        "more",
        metavar="QUEUE module:function",
        nargs="*",
        default=[],
        help="further pairs; a queue is served only while those before it are empty",
    )
    add("--burst", action="store_true", help="exit once the queues are empty")
    add(
        "--batch",
        metavar="N",
        type=_checked("positive", int),
        help="call the function with a list of up to N jobs",
    )
    add(
        "--workers",
        metavar="N",
        type=_checked("positive", int),
        help="how many (one for each core)",
    )
    add(
        "--preload",
        metavar="MODULE",
        action="extend",
        type=_modules,
        default=[],
        help="import it before --setup, once for all workers where they can be forked; "
        "repeat this, or put commas between names",
    )
    add("--setup", metavar="module:function", type=_function, help="called once in each worker")
    add("--timeout", metavar="S", type=_checked("lease", float), help="fail a job that runs longer")
    add(
        "--lease",
        metavar="S",
        type=_checked("lease", float),
        default=30,
        help="seconds until its jobs go to others, should this command die (%(default)s)",
    )
    add(
        "--max-attempts",
        metavar="N",
        type=_checked("positive", int),
        help="tries before a job is dead (the producer's, or 5)",
    )
    _define_store(parser)
    allow_options_anywhere(parser)
    parser.set_defaults(run=functools.partial(_work, parser))


def _define_jobs(parser: argparse.ArgumentParser) -> None:
    _define_store(parser)
    parser.set_defaults(run=_action("list_jobs"), queue=None)
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    name = _checked("name")

    listing = actions.add_parser("list", help="all queues (the default), or the jobs of one")
    listing.add_argument("queue", metavar="QUEUE", nargs="?", type=name)
    listing.add_argument("--state", type=_lowercase, choices=["waiting", "delayed", "held", "dead"])
    listing.add_argument(
        "--limit", type=_checked("positive", int), default=50, help="for each state (%(default)s)"
    )

    inspect = actions.add_parser(
        "inspect", help="one job's state, value, progress, result and errors"
    )
    inspect.add_argument("queue", metavar="QUEUE", type=name)
    inspect.add_argument("id", metavar="ID", type=name)
    inspect.set_defaults(run=_action("inspect_job"))

    requeue = actions.add_parser("requeue", help="give dead jobs a fresh set of attempts")
    requeue.add_argument("queue", metavar="QUEUE", type=name)
    requeue.add_argument("ids", metavar="ID", nargs="*", default=[], type=name, help="(all dead)")
    requeue.set_defaults(run=_action("requeue_jobs"))

    cancel = actions.add_parser("cancel", help="remove jobs, and stop those that are running")
    cancel.add_argument("queue", metavar="QUEUE", type=name)
    cancel.add_argument("ids", metavar="ID", nargs="+", type=name)
    cancel.set_defaults(run=_action("cancel_jobs"))

    for action in (listing, inspect, requeue, cancel):
        # SUPPRESS keeps a --store that came before the action.
        _define_store(action, default=argparse.SUPPRESS)
        allow_options_anywhere(action)


def _define_store(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--store",
        "--uri",
        metavar="URI",
        default=default,
        help="the JobQueue's uri: a file, redis://... or http://... "
        "(CALLQ_URI, or a file in your data directory)",
    )
    parser.add_argument(
        "--allow-volatile",
        action="store_true",
        default=default or False,
        help="accept a Redis that does not persist",
    )


def _checked(
    check: str, convert: Callable[[str], Any] = str, what: str = "it"
) -> Callable[[str], Any]:
    """An argparse type that converts a word and applies the named check from `jobs.checks`."""

    def parse(text: str) -> Any:
        value = convert(text)
        try:
            return getattr(import_module("callq.jobs.checks"), check)(value, what)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    parse.__name__ = convert.__name__  # argparse then says "invalid int value"
    return parse


def _lowercase(text: str) -> str:
    return text.strip().lower()


def _module(text: str) -> str | None:
    """The module's name, or None if invalid. A path is accepted, since shells complete paths."""
    name = re.sub(r"[/\\]", ".", re.sub(r"^\.[/\\]|(\.py|[/\\])$", "", text.strip()))
    return name if re.fullmatch(r"\w[\w.]*", name) else None


def _modules(text: str) -> list[str]:
    names = [_module(word) for word in text.replace(",", " ").split()]
    if not names or None in names:
        raise argparse.ArgumentTypeError(f"write modules' names, such as torch,numpy, not {text!r}")
    return list(filter(None, names))


def _function(text: str) -> str:
    module, _, function = text.strip().partition(":")
    if not (name := _module(module)) or not re.fullmatch(r"[\w.]+", function):
        raise argparse.ArgumentTypeError(f"write module:function, not {text!r}")
    return f"{name}:{function}"


def _functions_by_queue(words: list[str]) -> dict[str, str]:
    if len(words) % 2:
        raise argparse.ArgumentTypeError(f"{words[-1]!r} needs a module:function after it")
    functions = {}
    for queues, function in zip(words[::2], words[1::2], strict=True):
        names = re.split(r"\s*(?<!\\),\s*", queues)  # A backslash keeps a comma in a name.
        for name in (_checked("name", what="a queue's name")(n.replace("\\,", ",")) for n in names):
            if name in functions:
                raise argparse.ArgumentTypeError(f"the queue {name!r} is named twice")
            functions[name] = _function(function)
    return functions


def _action(name: str) -> Callable[[argparse.Namespace], Any]:
    """The named function of job_actions.py, imported late so that other commands start quickly."""
    return lambda arguments: getattr(import_module("callq.cli.job_actions"), name)(arguments)


def _serve(arguments: argparse.Namespace) -> int:
    try:
        from callq.jobs.server import ServerSettings, serve
    except ModuleNotFoundError as error:
        raise MissingExtra("callq server", "server") from error
    from callq.jobs.stores.address import StoreAddress, default_file

    _log_to_stderr("callq.server", "INFO" if arguments.verbose else "WARNING")
    store = StoreAddress.parse(arguments.store, allow_volatile=arguments.allow_volatile)
    if store.kind == "http" and not arguments.store:  # CALLQ_URI points clients at this server.
        store = StoreAddress.parse(default_file())
    settings = ServerSettings(
        store=store,
        host=arguments.host.strip().strip("[]"),
        port=arguments.port,
        token=os.environ.get("CALLQ_TOKEN", "").strip(),
        max_request=arguments.max_request_mb * 1_000_000,
        allowed_hosts=[name.strip().lower().partition(":")[0] for name in arguments.allow_host],
        cert=arguments.cert,
        key=arguments.key,
        no_tls=arguments.no_tls,
    )
    serve(settings)
    return 0


def _work(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from callq.jobs.rules import RECONNECT
    from callq.jobs.stores import StoreAddress
    from callq.jobs.work import WorkSettings, work

    try:
        functions = _functions_by_queue([arguments.queue, arguments.function, *arguments.more])
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    _log_to_stderr("callq.work", "INFO")
    store = StoreAddress.parse(
        arguments.store, patience=RECONNECT, allow_volatile=arguments.allow_volatile
    )
    settings = WorkSettings(
        store=store,
        functions=functions,
        setup=arguments.setup,
        preload=arguments.preload,
        workers=arguments.workers,
        timeout=arguments.timeout,
        lease=arguments.lease,
        max_attempts=arguments.max_attempts,
        burst=arguments.burst,
        batch=arguments.batch,
    )
    return work(settings)


def _log_to_stderr(logger: str, level: str) -> None:
    import logging

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger(logger).setLevel(level)
