"""The `callq` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points, version
from typing import Any

from callq.errors import CallqError

# The heading in `callq --help` for each entry point's commands.
_HEADINGS = {
    "top": "For a TaskQueue that several processes share, by name= or by callq.connect",
    "workers": "For a TaskQueue whose workers are on other machines",
    "pipeline": "For a Pipeline, which caches its results and reruns only what is outdated",
    "jobs": "For a JobQueue, whose jobs are stored and outlast every program",
}


class _Group:
    """Stands in for argparse's subparsers, and lists the commands it adds under a heading."""

    def __init__(self, commands: Any, heading: str) -> None:
        self._commands, self.lines = commands, [f"{heading}:"]

    def add_parser(self, name: str, help: str = "", **options: Any) -> Any:
        self.lines.append(f"  {name:<10}{help}")
        return self._commands.add_parser(name, **{"description": help, **options})


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Each entry point adds its own, with `run(arguments) -> exit status`."""
    parser = argparse.ArgumentParser(prog="callq", formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--version", action="version", version=f"callq {version('callq')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, help="one of those below")
    places = {name: place for place, name in enumerate(_HEADINGS)}
    groups = []
    for entry in sorted(entry_points(group="callq.commands"), key=lambda e: places.get(e.name, 99)):
        group = _Group(commands, _HEADINGS.get(entry.name, entry.name))
        entry.load()(group)
        groups.append("\n".join(group.lines))
    parser.epilog = "\n\n".join(groups)
    arguments = parser.parse_args(argv)
    try:
        status = int(arguments.run(arguments))
        print(end="", flush=True)  # Flushing makes a closed pipe raise here.
        return status
    except CallqError as error:
        print(f"callq: {error}", file=sys.stderr)
        return 1
    # The reader has left, as under `| head`. Python would flush stdout, and fail again, at exit.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
