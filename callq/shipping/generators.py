"""Random generators, of which every copy would draw the same numbers until it is seeded anew."""

import sys
from functools import lru_cache
from typing import Any

_KINDS = [
    ("random", "Random"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "Generator"),
    ("numpy.random", "BitGenerator"),
    ("torch", "Generator"),
]
# The instances behind `random.random`, `numpy.random.rand` and `torch.rand`.
_DEFAULTS = [("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")]


def is_generator(value: object) -> bool:
    """Whether this is a generator with a state of its own, other than a library's default one."""
    kind: type = type(value)
    return _has_state(kind) and not any(value is _loaded(*each, None) for each in _DEFAULTS)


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


@lru_cache(maxsize=256)
def _has_state(kind: type) -> bool:
    return kind.__name__ != "SystemRandom" and any(
        issubclass(kind, _loaded(*x, ())) for x in _KINDS
    )


def _loaded(module: str, name: str, otherwise: Any) -> Any:
    """A library that was never imported has made no generator."""
    return getattr(sys.modules.get(module), name, otherwise)
