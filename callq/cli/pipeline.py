"""`callq make`, `status`, `outdated`, `read`, `log`, `graph`, `accept` and `prune`."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

from callq.cli.intermixed import allow_options_anywhere

if TYPE_CHECKING:
    from callq.pipeline import Pipeline, Progress, Results, StoredTarget

_DEFAULT_FILE = "pipeline.py"
_SIZES = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12}
_TIMES = {"ms": 1, "s": 1e3, "min": 60e3, "h": 3600e3, "days": 86400e3}


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def add(run: Callable[[argparse.Namespace], int], targets: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        parser.set_defaults(run=run)
        parser.add_argument(
            "file",
            nargs="?",
            metavar="FILE",
            help=f"the pipeline's file, or FILE:VARIABLE (default: {_DEFAULT_FILE})",
        )
        if targets:
            parser.add_argument("targets", nargs="*", metavar="TARGET", help=targets)
            _sort_words(parser)
        return parser

    parser = add(make, "default: all")
    parser.add_argument(
        "--workers", type=_count, metavar="N", help="default: one a CPU; 0 runs in this process"
    )
    parser.add_argument("--backend", metavar="B", help="the queue's backend")
    parser.add_argument("--force", action="store_true", help="run the targets even if up to date")
    store = "read the store in this folder, with no FILE"
    add(status, "default: all").add_argument("--store", metavar="FOLDER", help=store)
    add(outdated, "default: all")
    add(read, "the one whose value to print").add_argument("--store", metavar="FOLDER", help=store)
    add(log, "default: all").add_argument("--all", action="store_true", help="show every branch")
    add(graph, "default: all")
    add(accept, "default: all")
    add(prune, "").add_argument("--dry-run", action="store_true", help="only count them")


def make(arguments: argparse.Namespace) -> int:
    """build a pipeline's outdated targets"""
    pipeline = _load(arguments)
    display = _Display()
    try:
        report = pipeline.make(
            *arguments.targets,
            max_workers=arguments.workers,
            backend=arguments.backend,
            keep_going=True,
            force=arguments.force,
            progress=display.show,
        )
    finally:
        display.close()
    if report.failed:
        print(f"\n{report.describe_failures()}\n", file=sys.stderr)
    print(f"{len(report.built)} built, {len(report.skipped)} skipped, {len(report.failed)} failed")
    return 1 if report.failed else 0


def status(arguments: argparse.Namespace) -> int:
    """show each target's state, branches, size, run time and age"""
    from callq.pipeline.graph import check_known
    from callq.pipeline.results import describe

    if arguments.store:
        stored = {each.name: each for each in _results(arguments).targets()}
        check_known(arguments.targets, stored, "the store has no value of a target")
        states = dict.fromkeys(stored, "stored")
    else:
        survey = _load(arguments)._survey(arguments.targets, is_strict=False)
        states, planner = {name: survey.state_of(name) for name in survey.order}, survey.planner
        values = {name: planner.stored_value(name) for name in states}
        stored = {name: describe(planner.store, name, x) for name, x in values.items() if x}
    rows = [
        [name, states[name], *_figures(stored.get(name))] for name in arguments.targets or states
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def outdated(arguments: argparse.Namespace) -> int:
    """list the targets that a build might run, and why"""
    reasons = _load(arguments).outdated(*arguments.targets)
    for name, reason in reasons.items():
        print(f"{name}: {reason}")
    if not reasons:
        print("everything is up to date", file=sys.stderr)
    return 0


def read(arguments: argparse.Namespace) -> int:
    """print a target's stored value"""
    from pprint import pformat

    from callq.pipeline import DefinitionError, OutdatedWarning

    if len(arguments.targets) != 1:
        raise DefinitionError("name the one target to read")
    source = _results(arguments) if arguments.store else _load(arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OutdatedWarning)
        value = source.read(*arguments.targets)
    for each in caught:
        print(f"callq: {each.message}", file=sys.stderr)
    print(value if isinstance(value, str | os.PathLike) else pformat(value, sort_dicts=False))
    return 0


def log(arguments: argparse.Namespace) -> int:
    """show when and why each target last ran, how it ended and what it read"""
    print(_load(arguments).log(*arguments.targets, all_branches=arguments.all))
    return 0


def graph(arguments: argparse.Namespace) -> int:
    """print a pipeline as a Mermaid flowchart, coloured by state"""
    print(_load(arguments).graph(*arguments.targets))
    return 0


def accept(arguments: argparse.Namespace) -> int:
    """keep targets' stored values for today's code, after an edit that changes no result"""
    from callq.pipeline import DefinitionError

    pipeline = _load(arguments)
    accepted = pipeline.accept(*arguments.targets)
    print(f"accepted: {', '.join(accepted) or 'nothing'}")
    # Targets that were not named may use the edited code too.
    with suppress(DefinitionError):  # A cycle among those is for `make` to report.
        for name, reason in pipeline._survey((), is_strict=False).reasons.items():
            print(f"callq: `{name}` is still outdated: {reason}", file=sys.stderr)
    return 0


def prune(arguments: argparse.Namespace) -> int:
    """delete stored values that a pipeline no longer uses"""
    pruned = _load(arguments).prune(dry_run=arguments.dry_run)
    fate = "to remove" if arguments.dry_run else "removed"
    print(f"values {fate}: {pruned.objects:,} ({pruned.bytes:,} bytes)")
    return 0


def _load(arguments: argparse.Namespace) -> "Pipeline":
    from callq.pipeline.loading import load

    # What the file prints must not end up in a graph or a value.
    with redirect_stdout(sys.stdout if arguments.run is make else sys.stderr):
        return load(arguments.file or _DEFAULT_FILE)


def _results(arguments: argparse.Namespace) -> "Results":
    from callq.pipeline import DefinitionError, Results

    if arguments.file:
        raise DefinitionError("give either a pipeline's file or --store")
    sys.path.append(os.getcwd())  # For the modules of a value's classes, as under `python -m`.
    return Results(arguments.store)


def _figures(stored: "StoredTarget | None") -> list[str]:
    if stored is None:
        return ["-"] * 4
    age = time.time() - stored.built.timestamp() if stored.built else None
    return [
        f"{stored.branches:,} {'branch' if stored.branches == 1 else 'branches'}",
        _in_units(stored.bytes, _SIZES),
        "-" if stored.seconds is None else _in_units(stored.seconds * 1000, _TIMES),
        "-" if age is None else f"{_in_units(age * 1000, _TIMES)} ago",
    ]


def _in_units(amount: float, units: dict[str, float]) -> str:
    """The amount, in the largest unit of which it has at least one."""
    unit = max((x for x in units if units[x] <= max(amount, 1)), key=units.__getitem__)
    return f"{amount / units[unit]:.{int(units[unit] > 1)}f} {unit}"


def _sort_words(parser: Any) -> None:
    """The first word is a target unless it looks like a file."""
    allow_options_anywhere(parser)
    parse = parser.parse_known_args

    def parse_all(*given: Any) -> tuple[argparse.Namespace, list[str]]:
        arguments, rest = parse(*given)
        words = [*filter(None, [arguments.file]), *arguments.targets]
        is_file = words and _is_file(words[0], bool(getattr(arguments, "store", None)))
        arguments.file = words.pop(0) if is_file else None
        arguments.targets = words
        return arguments, rest

    parser.parse_known_args = parse_all


def _is_file(word: str, has_store: bool) -> bool:
    """A target may well share its name with a data file or a folder."""
    paths = word, word.rpartition(":")[0]
    if any(path.lower().endswith(".py") for path in paths):
        return True
    is_certain = os.sep in word or not os.path.exists(_DEFAULT_FILE)
    return is_certain and not has_store and any(map(os.path.isfile, paths))


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, not {text!r}")
    return int(text)


class _Display:
    """A line as each target starts and ends, and on a terminal a bar of the tasks known so far."""

    def __init__(self) -> None:
        from tqdm import tqdm

        self._bar = tqdm(total=0, unit="task", disable=None, leave=False)
        self._latest: dict[str, Progress] = {}

    def show(self, progress: "Progress") -> None:
        before = self._latest.get(progress.target)
        self._latest[progress.target] = progress
        if before is None or progress.state != "running":
            tasks = f" ({progress.total:,} branches)" if progress.total > 1 else ""
            self._bar.write(f"{progress.state:8}{progress.target}{tasks}", file=sys.stdout)
            sys.stdout.flush()
        self._bar.total += 0 if before else progress.total
        self._bar.update(progress.done - (before.done if before else 0))
        if before is None:
            self._bar.refresh()

    def close(self) -> None:
        self._bar.close()
