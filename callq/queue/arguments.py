"""Checking the values that users pass."""

import operator
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Real
from types import ModuleType
from typing import Any, TypeAlias

Env: TypeAlias = Mapping[str, str] | Callable[[int], Mapping[str, str]]

_LONGEST_NAME, _LONGEST_KEY = 100, 1000


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be >= {least}, not {number}")
    return number


def worker_index(index: int, size: int) -> None:
    if index >= size:
        raise ValueError(f"there is no worker {index}: they are numbered 0 to {size - 1}")


def seconds(name: str, value: Any, zero: bool = True) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not (float(value) > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be {'0 or more' if zero else 'more than 0'}, not {value!r}")
    return float(value)


def queue_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be text, not {name!r}")
    if not 0 < len(name := name.strip()) <= _LONGEST_NAME:
        raise ValueError(f"name must have 1 to {_LONGEST_NAME} characters, not {len(name)}")
    if "/" in name or "\\" in name or not name.isprintable():
        raise ValueError(f"name cannot hold a path separator or a control character: {name!r}")
    return name


def session_key(key: object) -> str:
    """A key is not trimmed or folded, since two that look alike may be two people's."""
    if not isinstance(key, str):
        raise TypeError(f"a session's key must be text, not {key!r}")
    if not 0 < len(key) <= _LONGEST_KEY:
        raise ValueError(f"a session's key has 1 to {_LONGEST_KEY} characters, not {len(key)}")
    return str.__str__(key)  # the pool may lack a subclass's module


def affinity(key: object) -> bytes:
    """A short digest, equal in every process. Two keys with one `str` merely share a worker."""
    from hashlib import blake2b

    if not isinstance(key, Hashable):
        raise TypeError(f"affinity must be hashable, such as text or a number, not {key!r}")
    return blake2b(str(key).encode(errors="backslashreplace"), digest_size=12).digest()


def module_names(modules: Iterable[ModuleType | str]) -> tuple[str, ...]:
    """One module alone is taken for a list of one."""
    names = []
    for module in [modules] if isinstance(modules, ModuleType | str) else modules:
        name = module.__name__ if isinstance(module, ModuleType) else module
        if not isinstance(name, str):
            raise TypeError(f"preload takes modules or their names, not {module!r}")
        if name == "__main__" or not all(map(str.isidentifier, name.strip().split("."))):
            raise ValueError(f"preload takes importable modules, and {name!r} is not one")
        names.append(name.strip())
    return tuple(dict.fromkeys(names))


def variables(env: Env | None, index: int) -> dict[str, str]:
    chosen = env(index) if callable(env) else {} if env is None else env
    if not isinstance(chosen, Mapping):
        raise TypeError(f"env must be or return a mapping, not {chosen!r}")
    texts = {}
    for name, value in chosen.items():
        if not isinstance(name, str) or not isinstance(value, str | int | os.PathLike):
            raise TypeError(f"env needs text names and values, not {name!r}: {value!r}")
        texts[name] = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if not name or "=" in name or "\0" in name + texts[name]:
            raise ValueError(f"{name!r}: {value!r} cannot be an environment variable")
    return texts
