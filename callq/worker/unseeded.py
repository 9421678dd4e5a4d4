"""Telling the generators that the operating system seeded from those that some code did.

The first kind would have differed from one process to the next, so each fork of a template needs
its own, even of a library's. The second kind would have been alike anyway.
"""

import gc
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from callq.shipping.objects import generators

# numpy asks the system for 128 bits and torch for at least 53. A seed that was typed is shorter.
_TYPED_BITS = {"numpy": 80, "torch": 32}


@contextmanager
def finding_unseeded() -> Iterator[list[Any]]:
    """Gives a list that, when the block ends, holds the generators that the system seeded."""
    found: list[Any] = []
    with _noting_seeds() as seeds:
        yield found
    found += [generator for generator, seed in seeds.values() if seed is None]
    torch = generators.defaults().get("torch")
    if torch is not None and torch.initial_seed() >> _TYPED_BITS["torch"]:
        found.append(torch)
    if kind := getattr(sys.modules.get("numpy.random"), "BitGenerator", None):
        found += [
            each for each in gc.get_objects() if issubclass(type(each), kind) and _is_long(each)
        ]


def _is_long(bit_generator: Any) -> bool:
    entropy = getattr(getattr(bit_generator, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy.bit_length() > _TYPED_BITS["numpy"]


@contextmanager
def _noting_seeds() -> Iterator[dict[int, tuple[Any, Any]]]:
    """Record the last seed of each `random.Random`, which does not remember its own."""
    default = generators.defaults()["random"]
    seeds = {id(default): (default, None)}
    method, function = random.Random.seed, random.seed

    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        method(self, a, version)
        seeds[id(self)] = self, a

    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = default.seed
    try:
        yield seeds
    finally:
        random.Random.seed, random.seed = method, function  # type: ignore[method-assign]
