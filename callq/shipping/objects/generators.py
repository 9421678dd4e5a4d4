"""Random generators, of which every copy would draw the same numbers until it is seeded anew."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from callq import _compat
from callq.shipping.importable import is_own
from callq.shipping.objects.functions import cell_values

_KINDS = [
    ("random", "Random"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "Generator"),
    ("numpy.random", "BitGenerator"),
    ("torch", "Generator"),
]
DEFAULTS = _compat.DEFAULT_GENERATORS
_MOST_ITEMS = 10_000  # a larger container is data
claims: list[object] = []  # one for each `left_alone` block that is running


def is_generator(value: object) -> bool:
    """Whether this is a generator with a state of its own, other than a library's default one."""
    kind: type = type(value)
    return _has_state(kind) and not any(value is _loaded(*each, None) for each in DEFAULTS)


def reseed(generator: Any, seed: int) -> None:
    """Starts a new stream in place, for every holder of the generator. `seed` is below 2**63."""
    if isinstance(generator, _loaded("random", "Random", ())):
        generator.seed(seed)
    elif isinstance(generator, _loaded("torch", "Generator", ())):
        generator.manual_seed(seed)
    elif isinstance(generator, _loaded("numpy.random", "RandomState", ())):
        kind = getattr(sys.modules["numpy.random"], generator.get_state(False)["bit_generator"])
        generator.set_state(type(generator)(kind(seed)).get_state(False))
    else:
        # Unlike `.state`, the pickled state has the seed sequence, from which `spawn` derives.
        bits = getattr(generator, "bit_generator", generator)
        bits.__setstate__(type(bits)(seed).__getstate__())


@contextmanager
def left_alone() -> Iterator[None]:
    """During this block, no worker in this process reseeds the generators in the user's modules."""
    claims.append(claim := object())
    try:
        yield
    finally:
        claims.remove(claim)


def defaults() -> dict[str, Any]:
    """The default generators of the libraries that are loaded, by module."""
    found = {module: _loaded(module, name, None) for module, name in DEFAULTS}
    return {module: generator for module, generator in found.items() if generator is not None}


def get_state(generator: Any) -> Any:
    if isinstance(generator, _loaded("random", "Random", ())):
        return generator.getstate()
    if isinstance(generator, _loaded("torch", "Generator", ())):
        return generator.get_state()
    return copy.deepcopy(getattr(generator, "bit_generator", generator).__getstate__())


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, _loaded("random", "Random", ())):
        generator.setstate(state)
    elif isinstance(generator, _loaded("torch", "Generator", ())):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).__setstate__(copy.deepcopy(state))


def generators_in(value: Any, module: str, depth: int = 4) -> Iterator[Any]:
    """The generators that a global of `module` is or holds.

    A library's objects are not searched.
    """
    if is_generator(value):
        yield value
    elif depth:
        for part in _parts(value, module):
            yield from generators_in(part, module, depth - 1)


def _parts(value: Any, module: str) -> list[Any]:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        if len(value) > _MOST_ITEMS:
            return []
        return list(dict.values(value) if issubclass(kind, dict) else value)
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is FunctionType:
        given = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*given, *cell_values(value.__closure__)] if value.__module__ == module else []
    if kind in (MethodType, BuiltinMethodType):
        return [value.__self__]
    if issubclass(kind, type):
        return list(vars(value).values()) if value.__module__ == module else []
    if kind.__module__ in (module, "types") or is_own(_loaded(kind.__module__, "__file__", None)):
        slots = [n for n, slot in vars(kind).items() if type(slot) is MemberDescriptorType]
        return [*getattr(value, "__dict__", {}).values(), *(getattr(value, n, 0) for n in slots)]
    return []


@lru_cache(maxsize=256)
def _has_state(kind: type) -> bool:
    return kind.__name__ != "SystemRandom" and any(
        issubclass(kind, _loaded(*x, ())) for x in _KINDS
    )


def _loaded(module: str, name: str, otherwise: Any) -> Any:
    """A library's attribute, or `otherwise` if the library is not loaded."""
    return getattr(sys.modules.get(module), name, otherwise)
