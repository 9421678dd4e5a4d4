"""Targets, and the order that their parameters put them in."""

import difflib
import graphlib
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import callq
from callq.pipeline.elements import elements_of
from callq.pipeline.errors import DefinitionError

DEFAULT_QUEUE = "default"

Cue = Literal["changed", "always", "never"]
OnError = Literal["block", "skip"]
Axes = str | Mapping[str, Iterable[Any]] | Iterable[str | Mapping[str, Iterable[Any]]]
"""Parameters to branch over: each names a target, or comes with its own values."""
Ignore = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Target:
    name: str
    function: Callable[..., Any]
    map: tuple[str, ...]
    cross: tuple[str, ...]
    file: bool
    cue: Cue
    timeout: float | None
    retries: "int | callq.Retry"
    on_error: OnError
    ignore: tuple[str, ...]
    trace: bool
    on: str
    literals: Mapping[str, Sequence[Any]]
    """The elements of the axes that name no target."""

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise DefinitionError(f"target `{self.name}`: {problem}")

    @property
    def axes(self) -> tuple[str, ...]:
        """The parameters that a branch gets one element of."""
        return self.map + self.cross

    def upstream(self, targets: Mapping[str, "Target"]) -> list[str]:
        """A parameter with a default keeps it, unless another target has its name."""
        return [
            name
            for name, parameter in self.parameters().items()
            if name not in self.literals
            if parameter.default is parameter.empty
            or name in self.axes
            or (name in targets and name != self.name)
        ]

    def check_parameters(self, targets: Mapping[str, "Target"]) -> None:
        message = f"target `{self.name}` has a parameter that names no target:"
        check_known(self.upstream(targets), targets, message)

    def parameters(self) -> dict[str, inspect.Parameter]:
        return {
            name: parameter
            for name, parameter in inspect.signature(self.function).parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    def _problem(self) -> str | None:
        parameters = self.parameters()
        lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(test(self.function) for test in lazy):
            return "it must return its value, so it cannot be async or a generator"
        if any(each.kind is each.POSITIONAL_ONLY for each in parameters.values()):
            return "upstream values are passed by name, so no parameter can be positional-only"
        if unknown := [axis for axis in self.axes if axis not in parameters]:
            return f"it branches over `{unknown[0]}`, which is not one of its parameters"
        if len(set(self.axes)) < len(self.axes):
            return "`map` and `cross` name a parameter twice"
        if not isinstance(self.on, str):
            return f"on is the name of one of the pipeline's queues, not {self.on!r}"
        if self.cue not in ("changed", "always", "never"):
            return f'cue must be "changed", "always" or "never", not {self.cue!r}'
        if self.on_error not in ("block", "skip"):
            return f'on_error must be "block" or "skip", not {self.on_error!r}'
        if self.on_error == "skip" and not self.axes:
            return 'on_error="skip" leaves out failed branches, so it needs `map` or `cross`'
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and self.timeout > 0
        ):
            return f"timeout must be a positive number of seconds, not {self.timeout!r}"
        is_count = isinstance(self.retries, int) and self.retries >= 0
        if not is_count and not isinstance(self.retries, callq.Retry):
            return f"retries must be a whole number from 0 or a callq.Retry, not {self.retries!r}"
        return None


def split_axes(title: str, given: Axes, literals: dict[str, Sequence[Any]]) -> tuple[str, ...]:
    """The names of the parameters to branch over. Values given with them go into `literals`."""
    names: list[str] = []
    for axis in [given] if isinstance(given, str | Mapping) else given:
        if isinstance(axis, Mapping):
            names += axis
            for name, value in axis.items():
                literals[name] = elements_of(value, f"target `{title}`: `{name}` must be")
        else:
            names.append(axis)
    return tuple(names)


def ignored_entries(title: str, given: Any) -> tuple[str, ...]:
    entries = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if wrong := [each for each in entries if not isinstance(each, str | os.PathLike) or not each]:
        raise DefinitionError(
            f'target `{title}`: ignore takes paths, variables and "network", not {wrong[0]!r}'
        )
    return tuple(sorted(map(os.fspath, entries)))


def in_order(
    targets: Mapping[str, Target], wanted: Iterable[str] = (), is_strict: bool = True
) -> dict[str, list[str]]:
    """The wanted targets (default: all) and all they need, upstream first, each with its inputs.

    Mistakes in other targets do not matter. Without `is_strict`, a parameter that names no
    target is left out and not refused.
    """
    needs: dict[str, list[str]] = {}
    pending = check_known(list(wanted), targets, "there is no target") or list(targets)
    while pending:
        if (name := pending.pop()) not in needs:
            if is_strict:
                targets[name].check_parameters(targets)
            needs[name] = [each for each in targets[name].upstream(targets) if each in targets]
            pending += needs[name]
    graph = graphlib.TopologicalSorter({name: needs[name] for name in targets if name in needs})
    try:
        return {name: needs[name] for name in graph.static_order()}
    except graphlib.CycleError as error:
        raise DefinitionError(f"targets form a cycle: {' -> '.join(error.args[1])}") from None


def check_known(names: list[str], known: Collection[str], message: str) -> list[str]:
    for name in names:
        if not isinstance(name, str):
            raise DefinitionError(f"targets are named by strings, one an argument, not {name!r}")
        if name not in known:
            raise DefinitionError(f"{message} `{name}`{suggestion(name, known)}")
    return names


def suggestion(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f" (did you mean `{close[0]}`?)" if close else ""
