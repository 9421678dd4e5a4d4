"""The settings of well-known libraries, and `sys.argv`: globals that are not the user's own.

Those that the caller has changed are part of a target's fingerprint, and a task runs with just
those. Only changes count, so it makes no difference whether a library has been imported yet.
"""

import ast
import importlib
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

from callq.pipeline.code.fingerprint import Fingerprint

Values = dict[str, Any]
Settings = dict[str, Values]
"""For each library, the settings that differ from its defaults."""


class _Library(NamedTuple):
    """Each function takes the library's module."""

    read: Callable[[Any], Values]
    defaults: Callable[[Any], Values]
    write: Callable[[Any, Values], object]


def _of_figures(parameters: Any) -> Values:
    """Without those that say where figures show, which differ in a notebook."""
    return {x: parameters[x] for x in parameters if not x.startswith(("backend", "interactive"))}


def _pandas_options(pandas: Any, which: str) -> Values:
    """As text, from the one public place that has the defaults. How frames print is left out."""
    return _options_in(pandas.describe_option(r"^(?!display|styler)", _print_desc=False), which)


@lru_cache(maxsize=8)
def _options_in(text: str, which: str) -> Values:
    pattern = r"(?ms)^(?P<key>\w+\.\S+).*?\[default: (?P<default>.*?)] \[currently: (?P<now>.*?)]"
    return {each["key"]: each[which] for each in re.finditer(pattern, text)}


def _set_pandas_options(pandas: Any, texts: Values) -> None:
    for key, text in texts.items():
        is_literal = re.fullmatch(r"True|False|None|\d+", text)
        with warnings.catch_warnings(action="ignore"):  # The caller was told if it is deprecated.
            pandas.set_option(key, ast.literal_eval(text) if is_literal else text)


def _set_decimal_context(decimal: Any, values: Values) -> None:
    for key, value in values.items():
        setattr(decimal.getcontext(), key, value)


_TORCH = {
    "default_dtype": ("get_default_dtype", "set_default_dtype"),
    "matmul_precision": ("get_float32_matmul_precision", "set_float32_matmul_precision"),
    "deterministic": ("are_deterministic_algorithms_enabled", "use_deterministic_algorithms"),
}
_LIBRARIES = {
    "decimal": _Library(
        lambda decimal: {x: getattr(decimal.getcontext(), x) for x in ("prec", "rounding")},
        lambda decimal: {"prec": 28, "rounding": decimal.ROUND_HALF_EVEN},
        _set_decimal_context,
    ),
    "matplotlib": _Library(
        lambda matplotlib: _of_figures(matplotlib.rcParams),
        lambda matplotlib: _of_figures(matplotlib.rcParamsOrig),
        lambda matplotlib, values: matplotlib.rcParams.update(values),
    ),
    "numpy": _Library(
        lambda numpy: numpy.geterr(),
        lambda _: {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        lambda numpy, values: numpy.seterr(**values),
    ),
    "pandas": _Library(
        lambda pandas: _pandas_options(pandas, "now"),
        lambda pandas: _pandas_options(pandas, "default"),
        _set_pandas_options,
    ),
    "sklearn": _Library(
        lambda sklearn: sklearn.get_config(),
        lambda _: {"transform_output": "default", "enable_metadata_routing": False},
        lambda sklearn, values: sklearn.set_config(**values),
    ),
    "sys": _Library(
        lambda sys: {"argv": sys.argv[1:]},
        lambda _: {"argv": []},
        lambda sys, values: setattr(sys, "argv", sys.argv[:1] + values["argv"]),
    ),
    "torch": _Library(
        lambda torch: {key: getattr(torch, names[0])() for key, names in _TORCH.items()},
        lambda torch: dict(zip(_TORCH, (torch.float32, "highest", False), strict=True)),
        lambda torch, values: [getattr(torch, _TORCH[key][1])(x) for key, x in values.items()],
    ),
}
_HINTS = {"savefig": "matplotlib", "Decimal": "decimal"}
_HINTS |= dict.fromkeys(("argv", "parse_args", "parse_known_args"), "sys")


def label(library: str) -> str:
    return "the command line" if library == "sys" else f"the settings of `{library}`"


def libraries_in(reach: Fingerprint) -> list[str]:
    """Those that the code uses itself, or through a package that requires them."""
    used = reach.packages.union(*(reach.origins.versions(x) or () for x in reach.packages))
    used |= {_HINTS[name] for name in _HINTS.keys() & reach.names}
    return [name for name in _LIBRARIES if name in used]


def changed(libraries: Iterable[str] = _LIBRARIES) -> Settings:
    return {name: _changed(name) if sys.modules.get(name) else {} for name in libraries}


@contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Afterwards they are as before, also where the task changed them."""
    before = changed(settings)
    _move(before, settings)
    try:
        yield
    finally:
        _move(changed(settings), before)


def _changed(name: str) -> Values:
    now, defaults = _LIBRARIES[name].read(importlib.import_module(name)), _defaults(name)
    return {key: now[key] for key in defaults if now.get(key, defaults[key]) != defaults[key]}


def _move(present: Settings, wanted: Settings) -> None:
    for name in [name for name in wanted if wanted[name] != present[name]]:
        undone = {key: _defaults(name)[key] for key in present[name]}
        _LIBRARIES[name].write(importlib.import_module(name), undone | wanted[name])


@cache
def _defaults(name: str) -> Values:
    return _LIBRARIES[name].defaults(importlib.import_module(name))
