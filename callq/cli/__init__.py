"""The `callq` command."""

import argparse
import os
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
        status = int(arguments.run(arguments))
        print(end="", flush=True)  # so that a closed pipe shows here
        return status
    except CallqError as error:
        print(f"callq: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`; Python would flush, and fail, again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
