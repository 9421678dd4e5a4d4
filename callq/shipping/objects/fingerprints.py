"""Telling whether a value has changed since it was last sent.

A missed change serves a stale value, and a false one wipes the worker's copy. An immutable value is
compared by identity, and any other by the fingerprint of its pickle.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from types import CellType
from typing import Any, NamedTuple

from callq.backend import Frame
from callq.shipping.objects import arrays
from callq.shipping.objects.functions import cell_values
from callq.shipping.objects.pickling import Body, Pickler
from callq.wire.messages import TEXTS

_LONGEST_KEPT = 1 << 22


def held_by(holder: Any) -> list[Any]:
    """The objects in a function or a cell that can be exchanged for others."""
    if type(holder) is CellType:
        return cell_values((holder,))
    return function_parts(holder.__code__, holder.__defaults__, holder.__kwdefaults__, vars(holder))


def function_parts(code: Any, defaults: Any, keywords: Any, own: dict[str, Any]) -> list[Any]:
    if not keywords and not own:
        return [code, defaults]
    return [code, defaults, *itertools.chain(*(keywords or {}).items(), *own.items())]


def identical(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def digest(data: Frame) -> bytes:
    from xxhash import xxh3_128_digest

    return xxh3_128_digest(data)


def steady_pickle(array: Any) -> list[Frame]:
    """The pieces of a pickle that stays the same while an array or a frame is only read."""
    body, frames = _SteadyPickler().pack(array, copy=False)
    return [body, *frames] if isinstance(body, bytes) else frames


class _SteadyPickler(Pickler):
    def __init__(self) -> None:
        super().__init__()
        self.fast = True  # no memo, so it does not matter which equal strings are one object

    def reducer_override(self, obj: Any) -> Any:
        if type(obj).__name__ == "Tensor":  # a tensor's own pickle has an address in it
            return list, (obj.tolist(),)
        return arrays.reduce_without_caches(obj) or super().reducer_override(obj)


class Fingerprint(NamedTuple):
    pickle: bytes  # empty if it is too long to keep
    digests: list[bytes]  # of what is not in `pickle`
    known: int  # how many objects were in the memo from the start

    @classmethod
    def of(cls, body: Body, frames: Sequence[Frame], known: int) -> "Fingerprint":
        if isinstance(body, int) and sum(map(len, frames[:body])) <= _LONGEST_KEPT:
            frames, body = frames[body:], b"".join(frames[:body])
        return cls(body if isinstance(body, bytes) else b"", [*map(digest, frames)], known)


def is_noise(old: Fingerprint, samples: list[Fingerprint]) -> bool:
    """Whether pickles taken in a row differ from `old` only where they differ from each other."""
    if any(sample.digests != old.digests for sample in samples):
        return False
    for before, *now in itertools.zip_longest(*map(_steps, [old, *samples])):
        varies = len(now) > 1 and all(one != other for one, other in itertools.pairwise(now))
        if before != now[0] and not varies:
            return False
    return True


def _steps(fingerprint: Fingerprint) -> Iterator[Any]:
    """A pickle's instructions, as they would be if equal strings were never one object."""
    import pickletools

    memo: dict[int, Any] = {position: position for position in range(fingerprint.known)}
    others = itertools.count()
    step: Any = None
    for opcode, argument, _ in pickletools.genops(fingerprint.pickle):
        if opcode.name == "MEMOIZE":
            memo[len(memo)] = step if type(step[1]) in TEXTS else ("GET", next(others))
        elif opcode.name.endswith("GET"):
            yield memo[argument or 0]
        elif opcode.name != "FRAME":
            step = opcode.name, (argument.hex() if type(argument) is float else argument)
            yield step
