"""The settings of well-known libraries: how each one's are read, written and watched.

Each function takes the library's module, so nothing here imports one. `options.py` carries the
settings to a queue's workers, and a pipeline also makes them part of a target's fingerprint.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import cache, partial, reduce
from operator import attrgetter, call, getitem
from types import ModuleType
from typing import Any

from callq import _compat
from callq.shipping.importable import Missing, is_own
from callq.shipping.settings.rows import Library, Scope, Values, Watch, copied, watching


def _reader(touch: Callable[[], object], public: Callable[[], Any]) -> Callable[..., Any]:
    """A quick reader: the `get` of the context variable that `touch` sets, or else `public`."""
    (context := Context()).run(touch)
    return next(iter(context)).get if len(context) == 1 else lambda _: public()


def _single(get: str, set: str, default: Any) -> Library:
    """One setting of Python's own, with its getter and its setter."""
    return Library(
        lambda module: {get: getattr(module, get)()},
        lambda _: {get: default},
        lambda module, values: getattr(module, set)(values[get]),
        lambda module: watching(getattr(module, get)),
    )


def _attributes(**defaults: Any) -> Library:
    """Settings that a program assigns to a module's globals."""
    return Library(
        lambda module: {name: getattr(module, name) for name in defaults},
        lambda _: defaults,
        lambda module, values: vars(module).update(values),
        lambda module: watching(partial(attrgetter(*defaults), module)),
    )


# dask

# Any other scheduler, like a pool, is a connection or a set of threads of the caller's.
_LOCAL_SCHEDULERS = "sync", "synchronous", "single-threaded", "threads", "threading", "processes"


def _leaves(config: Values, above: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Flattens a config. Each key is a path joined by tabs, since a step may have dots in it."""
    for key, value in config.items():
        if type(value) is dict and value:
            yield from _leaves(value, (*above, key))
        elif above or (key != "pool" and (key != "scheduler" or value in _LOCAL_SCHEDULERS)):
            yield "\t".join(map(str, (*above, key))), copied(value)


@cache
def _configured_dask(dask: Any, _defaults: int) -> Values:
    """The config that dask's files and variables give.

    `_defaults` is only a key for the cache: importing `distributed` adds to the defaults.
    """
    dask.config.refresh(config := dict[str, Any]())
    return dict(_leaves(config))


def _dask_defaults(dask: Any) -> Values:
    usual = _configured_dask(dask, len(dask.config.defaults))
    return dict.fromkeys(dict(_leaves(dask.config.config)), Missing) | usual


def _write_dask(dask: Any, values: Values) -> None:
    for key, value in copied(values).items():
        *above, last = key.split("\t")
        holder = reduce(lambda inner, step: inner.setdefault(step, {}), above, dask.config.config)
        holder.pop(last, None) if value is Missing else holder.update({last: value})


# decimal

_DECIMAL = {"prec": 28, "rounding": "ROUND_HALF_EVEN", "Emin": -999999, "Emax": 999999}
_DECIMAL |= {"capitals": 1, "clamp": 0}


def _decimal_context(decimal: Any) -> Callable[[], Any]:
    """`getcontext` would give the caller a context, which its asyncio tasks would then share."""
    return partial(_reader(decimal.getcontext, decimal.getcontext), decimal.DefaultContext)


def _read_decimal(decimal: Any) -> Values:
    context = _decimal_context(decimal)()
    traps = sorted(signal.__name__ for signal, is_on in context.traps.items() if is_on)
    return {key: getattr(context, key) for key in _DECIMAL} | {"traps": traps}


def _write_decimal(decimal: Any, values: Values) -> None:
    """Sets a new context, since a coroutine that is still running may have the old one."""
    values = _read_decimal(decimal) | values
    values["traps"] = [getattr(decimal, name) for name in values["traps"]]
    decimal.setcontext(decimal.Context(**values))


def _watch_decimal(decimal: Any) -> Watch:
    context, fields = _decimal_context(decimal), attrgetter(*_DECIMAL, "traps")
    copy = context().copy()
    seen = copy, fields(copy)  # the traps point into the copy, but do not keep it alive
    return lambda: fields(context()) == seen[1]


# jax

_JAX: Values = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_debug_nans": False,
    "jax_disable_jit": False,
}
_JAX |= {"jax_numpy_dtype_promotion": "standard", "jax_numpy_rank_promotion": "allow"}
_JAX |= {"jax_default_prng_impl": "threefry2x32"}


def _read_jax(jax: Any) -> Values:
    return {key: getattr(jax.config, key) for key in _JAX}


# keras

_KERAS = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last"}


def _read_keras(keras: Any) -> Values:
    return {key: getattr(keras.config, key)() for key in _KERAS}


# locale

# The categories that Python leaves at "C". It takes LC_CTYPE from the environment by itself.
_CATEGORIES = "LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"


def _write_locale(locale: Any, values: Values) -> None:
    for category, name in values.items():
        locale.setlocale(getattr(locale, category), name)


def _watch_locale(locale: Any) -> Watch:
    query = _compat.query_locale()
    a, b, c, d = (getattr(locale, each) for each in _CATEGORIES)  # LC_ALL's long name is slower
    seen = query(a), query(b), query(c), query(d)
    return lambda: (query(a), query(b), query(c), query(d)) == seen


# matplotlib


def _of_figures(parameters: Any) -> Values:
    """The parameters, without those that say where figures show, which differ in a notebook."""
    items = dict.items(parameters)
    return {key: copied(x) for key, x in items if not key.startswith(("backend", "interactive"))}


def _letters(colors: Any) -> Values:
    """The colours that one letter names, which seaborn's themes change."""
    return {f"letter.{letter}": colors[letter] for letter in "bgrcmyk"}


def _read_matplotlib(matplotlib: Any) -> Values:
    return _of_figures(matplotlib.rcParams) | _letters(matplotlib.colors.get_named_colors_mapping())


def _write_matplotlib(matplotlib: Any, values: Values) -> None:
    for key, value in copied(values).items():
        if key.startswith("letter."):
            matplotlib.colors.get_named_colors_mapping()[key[-1]] = value
        else:
            matplotlib.rcParams[key] = value


def _watch_matplotlib(matplotlib: Any) -> Watch:
    parameters, colors = (
        dict.values(matplotlib.rcParams),
        matplotlib.colors.get_named_colors_mapping(),
    )
    return watching(lambda: [*parameters, colors["b"]])


@cache
def _matplotlib_defaults(matplotlib: Any) -> Values:
    """Fonts are read from the file, since editing their lists in place edits the defaults too."""
    with open(os.path.join(matplotlib.get_data_path(), "matplotlibrc"), encoding="utf-8") as file:
        fonts = re.findall(r"(?m)^#(font\.(?:family|serif|sans-serif|monospace)):(.*)", file.read())
    parameters = _of_figures(matplotlib.rcParamsOrig) | _of_figures(matplotlib.RcParams(fonts))
    return parameters | _letters(matplotlib.colors.BASE_COLORS)


# numpy

_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_PRINTING: Values = {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75}
_PRINTING |= {"sign": "-", "suppress": False, "nanstr": "nan", "infstr": "inf"}
_PRINTING |= {"floatmode": "maxprec", "formatter": None, "legacy": False}


def _prefixed(values: Values) -> Values:
    return {f"print.{key}": value for key, value in values.items()}


def _write_numpy(numpy: Any, values: Values) -> None:
    if errors := {key: values[key] for key in _ERRORS.keys() & values.keys()}:
        numpy.seterr(**errors)
    if printing := {
        key.removeprefix("print."): x for key, x in values.items() if key not in errors
    }:
        numpy.set_printoptions(**numpy.get_printoptions() | printing)


def _watch_numpy(numpy: Any) -> Watch:
    errors = _reader(numpy.seterr, numpy.geterr)
    current = numpy.get_printoptions
    printing = _reader(lambda: numpy.set_printoptions(**current()), current)
    seen = errors(None), printing(None)
    return lambda: (errors(None), printing(None)) == seen


def _numpy_scope(numpy: Any, key: str) -> Scope:
    is_before_2_1 = "override_repr" not in numpy.get_printoptions()
    return Scope.PROCESS if is_before_2_1 and key not in _ERRORS else Scope.CONTEXT


# pandas


def _read_pandas(_: Any) -> Values:
    options, keys = _compat.pandas_options()
    return {key: reduce(getitem, key.split("."), options) for key in keys}


# torch

_TORCH = {
    "default_dtype": ("get_default_dtype", "set_default_dtype"),
    "matmul_precision": ("get_float32_matmul_precision", "set_float32_matmul_precision"),
    "grad_enabled": ("is_grad_enabled", "set_grad_enabled"),
}
_DEVICES = "cpu", "cuda"


def _torch_readers(torch: Any) -> dict[str, Callable[[], Any]]:
    def autocast(device: str) -> Any:
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)

    def determinism() -> bool | str:
        is_on = torch.are_deterministic_algorithms_enabled()
        return "warn" if is_on and torch.is_deterministic_algorithms_warn_only_enabled() else is_on

    readers = {key: getattr(torch, names[0]) for key, names in _TORCH.items()}
    readers |= {f"autocast.{device}": partial(autocast, device) for device in _DEVICES}
    readers["deterministic"] = determinism
    readers["device"] = partial(_compat.torch_default_device, torch)
    for key, read in list(readers.items()):
        try:
            read()
        # The setting was made through a newer API, or this torch is too old.
        except (RuntimeError, TypeError):
            del readers[key]
    return readers


def _torch_defaults(torch: Any) -> Values:
    values = dict(zip(_TORCH, (torch.float32, "highest", True), strict=True)) | {"device": None}
    return values | dict.fromkeys(("deterministic", *map("autocast.{}".format, _DEVICES)), False)


def _write_torch(torch: Any, values: Values) -> None:
    for key, value in values.items():
        if key in _TORCH:
            getattr(torch, _TORCH[key][1])(value)
        elif key == "device":
            torch.set_default_device(value)
        elif key == "deterministic":
            torch.use_deterministic_algorithms(bool(value), warn_only=value == "warn")
        else:
            torch.set_autocast_enabled(device := key.partition(".")[2], bool(value))
            if value:
                torch.set_autocast_dtype(device, value)
            # Only leaving a `with` block empties the cache, which would keep old weights.
            torch.set_autocast_cache_enabled(not any(map(torch.is_autocast_enabled, _DEVICES)))


def _watch_torch(torch: Any) -> Watch:
    readers = list(_torch_readers(torch).values())
    return watching(lambda: [*map(call, readers)])


# xarray


@cache
def _xarray_defaults(xarray: Any) -> Values:
    """xarray keeps no record of its defaults but the literal that its options start from."""
    from callq.shipping.modules import bytecode

    code = bytecode.code_of(sys.modules[xarray.set_options.__module__].__spec__)
    return bytecode.literals(code)["OPTIONS",]  # type: ignore[no-any-return]


_DIGITS = sys.flags.int_max_str_digits
LIBRARIES = {
    "PIL.Image": _attributes(MAX_IMAGE_PIXELS=2**30 // 12, WARN_POSSIBLE_FORMATS=False),
    "PIL.ImageFile": _attributes(LOAD_TRUNCATED_IMAGES=False, MAXBLOCK=2**16),
    "PIL.PngImagePlugin": _attributes(MAX_TEXT_CHUNK=2**20, MAX_TEXT_MEMORY=2**26),
    "calendar": _single("firstweekday", "setfirstweekday", 0),
    "csv": _single("field_size_limit", "field_size_limit", 2**17),
    "dask": Library(
        lambda dask: dict(_leaves(dask.config.config)),
        _dask_defaults,
        _write_dask,
        lambda dask: partial(copied(dask.config.config).__eq__, dask.config.config),
    ),
    "decimal": Library(
        _read_decimal,
        lambda _: _DECIMAL | {"traps": ["DivisionByZero", "InvalidOperation", "Overflow"]},
        _write_decimal,
        _watch_decimal,
        lambda *_: Scope.CONTEXT,
    ),
    "jax": Library(
        _read_jax,
        lambda _: _JAX,
        lambda jax, values: [jax.config.update(*item) for item in values.items()],
        lambda jax: watching(partial(attrgetter(*_JAX), jax.config)),
    ),
    "keras": Library(
        _read_keras,
        lambda _: _KERAS,
        lambda keras, values: [getattr(keras.config, f"set_{k}")(x) for k, x in values.items()],
        lambda keras: watching(partial(_read_keras, keras)),
    ),
    "locale": Library(
        lambda locale: {each: locale.setlocale(getattr(locale, each)) for each in _CATEGORIES},
        lambda _: dict.fromkeys(_CATEGORIES, "C"),
        _write_locale,
        _watch_locale,
    ),
    "matplotlib": Library(
        _read_matplotlib, _matplotlib_defaults, _write_matplotlib, _watch_matplotlib
    ),
    "mpmath": Library(
        lambda mpmath: {"prec": mpmath.mp.prec},
        lambda _: {"prec": 53},
        lambda mpmath, values: setattr(mpmath.mp, "prec", values["prec"]),
        lambda mpmath: watching(partial(getattr, mpmath.mp, "prec")),
    ),
    "numpy": Library(
        lambda numpy: numpy.geterr() | _prefixed(numpy.get_printoptions()),
        lambda _: _ERRORS | _prefixed(_PRINTING),
        _write_numpy,
        _watch_numpy,
        _numpy_scope,
    ),
    "pandas": Library(
        _read_pandas,
        lambda _: _compat.pandas_options()[1],
        lambda pandas, values: [pandas.set_option(*item) for item in values.items()],
        lambda _: partial(copied(options := _compat.pandas_options()[0]).__eq__, options),
    ),
    "sklearn": Library(
        lambda sklearn: sklearn.get_config(),
        lambda _: _compat.sklearn_defaults(),
        lambda sklearn, values: sklearn.set_config(**values),
        lambda sklearn: watching(sklearn.get_config),
        lambda *_: Scope.THREAD,
    ),
    "socket": _single("getdefaulttimeout", "setdefaulttimeout", None),
    "sys": _single(
        "get_int_max_str_digits",
        "set_int_max_str_digits",
        sys.int_info.default_max_str_digits if _DIGITS < 0 else _DIGITS,
    ),
    "torch": Library(
        lambda torch: {key: read() for key, read in _torch_readers(torch).items()},
        _torch_defaults,
        _write_torch,
        _watch_torch,
        lambda _, key: Scope.THREAD if re.match("grad|autocast|device", key) else Scope.PROCESS,
    ),
    "xarray": Library(
        lambda xarray: dict(xarray.get_options()),
        _xarray_defaults,
        lambda xarray, values: xarray.set_options(**values),
        lambda xarray: watching(lambda: xarray.get_options().mapping),
    ),
}


def module_of(name: str) -> Any:
    """The library's module, if it is loaded. None for a mock, a lazy stub or a user's namesake."""
    module = sys.modules.get(name)
    if module is None or module is sys:
        return module
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return module if file and (file.endswith("__init__.py") or not is_own(file)) else None
