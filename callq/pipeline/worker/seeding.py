"""Seeds torch and the user's global generators. The queue seeds `random` and numpy."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint
from callq.shipping.objects.generators import is_generator, reseed


def derive_seed(*sources: Any) -> int:
    return int(checksum(list(sources)), 16) % 2**63


@contextmanager
def seeded(reach: Fingerprint, seed: int, is_alone: bool) -> Iterator[None]:
    """A global generator's new stream depends on the task and on the state that the caller gave it.

    Like any other global that a task changes, it has the caller's state again for the next task.
    """
    generators = [each for each in reach.objects if is_generator(each)]
    for each, digest in [(each, reach.digest(each)) for each in generators]:
        reseed(each, derive_seed(seed, digest))
    torch = importlib.import_module("torch") if "torch" in reach.packages else None
    torch = torch or sys.modules.get("torch")
    callers = torch.get_rng_state() if torch and not is_alone else None
    if torch:  # Only now, because a module may have seeded it as it was imported.
        (torch.manual_seed if is_alone else torch.default_generator.manual_seed)(seed)
    try:
        yield
    finally:
        if torch and callers is not None:
            torch.set_rng_state(callers)
