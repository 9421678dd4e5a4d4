"""The `callq` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points

from callq.errors import CallqError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Each entry point adds its own, with `run(arguments) -> exit status`."""
    parser = argparse.ArgumentParser(prog="callq", description="Pipelines, job queues and workers.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for entry in entry_points(group="callq.commands"):
        entry.load()(commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except CallqError as error:
        print(f"callq: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
