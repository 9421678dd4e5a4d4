"""Random generators, whose copies would make every worker draw the same numbers."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

from callq.shipping.changes import cell_values

# The hidden instances behind `random.random` and `numpy.random.rand`.
_DEFAULTS = {"Random": ("random", "_inst"), "RandomState": ("numpy.random.mtrand", "_rand")}
_KINDS = [
    ("random", "Random"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "Generator"),
    ("numpy.random", "BitGenerator"),
    ("torch", "Generator"),
]


def reduce_default(generator: Any) -> Any:
    """A library's global generator stands for the receiver's own."""
    module, name = _DEFAULTS[type(generator).__name__]
    if generator is getattr(sys.modules.get(module), name, None):
        return _default, (module, name)
    return NotImplemented


def _default(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def is_generator(value: object) -> bool:
    """Whether this is a generator of the user's own, with a state that a copy would repeat."""
    name = type(value).__name__
    if name == "SystemRandom" or (name in _DEFAULTS and reduce_default(value) != NotImplemented):
        return False
    if value is _loaded("torch", "default_generator", ()):
        return False
    return any(isinstance(value, getattr(sys.modules.get(m), kind, ())) for m, kind in _KINDS)


def generators_in(value: Any, module: str, depth: int = 4) -> Iterator[Any]:
    """Generators that a script's global is or holds. A library's objects are left alone."""
    if is_generator(value):
        yield value
    elif depth:
        for part in _parts(value, module):
            yield from generators_in(part, module, depth - 1)


def _parts(value: Any, module: str) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if type(value) is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) is FunctionType and value.__module__ == module:
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*defaults, *cell_values(value.__closure__).values()]
    if type(value).__module__ in (module, "types"):
        return list(getattr(value, "__dict__", {}).values())
    return [value.__self__] if hasattr(type(value), "__self__") else []


def reseed_all(value: Any, module: str) -> None:
    for generator in generators_in(value, module):
        if hasattr(generator, "seed"):
            generator.seed()
        else:
            bits = getattr(generator, "bit_generator", generator)
            bits.state = type(bits)(int.from_bytes(os.urandom(16))).state


def reseed(generator: Any, seed: int) -> None:
    """Start a new stream in place, so that all who hold the generator get it. `seed` < 2**63."""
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


def _loaded(module: str, name: str, otherwise: Any) -> Any:
    """A library that was never imported has made no generator."""
    return getattr(sys.modules.get(module), name, otherwise)
