"""Telling whether a value has changed since it was last sent.

A missed change serves a stale value, and a false one wipes the worker's copy. A value that cannot
change is known by its identity, and any other by the fingerprint of its pickle.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

from callq.backend import Frame
from callq.shipping.objects.functions import cell_values
from callq.shipping.objects.pickling import Body
from callq.shipping.objects.stdlib import LOCKS, CachedFunction
from callq.wire.messages import SCALARS, TEXTS

# What a function holds is watched on its own account, and so is a class.
_FROZEN = {*SCALARS, *TEXTS, *LOCKS, range, object}
_FROZEN |= {FunctionType, CodeType, CachedFunction, MemberDescriptorType}
_FROZEN_IN = {"datetime", "decimal", "fractions", "pathlib", "pathlib._local", "uuid", "zoneinfo"}
_LONGEST_KEPT = 1 << 22


def is_frozen(value: Any, depth: int = 20) -> bool:
    """Whether it pickles the same for as long as the functions in it hold the same objects."""
    kind = type(value)
    if kind in _FROZEN or issubclass(kind, type | ModuleType | Enum):
        return True
    if issubclass(kind, tuple | frozenset) and not kind.__dictoffset__:
        return are_frozen(value, depth - 1)
    if kind is BuiltinFunctionType:
        return is_frozen(value.__self__, depth - 1)
    if kind is classmethod or kind is staticmethod:
        return is_frozen(value.__func__, depth - 1)
    if kind is property:
        return are_frozen((value.fget, value.fset, value.fdel), depth - 1)
    if kind.__module__ == "numpy":
        return any(base.__name__ in ("number", "bool", "ufunc") for base in kind.__mro__)
    if kind.__module__ == "re":
        return kind.__name__ == "Pattern"
    return kind.__module__ in _FROZEN_IN and kind.__hash__ is not None


def is_constant(value: Any) -> bool:
    is_code = callable(value) or issubclass(type(value), ModuleType)
    return not is_code and type(value) not in (object, *LOCKS) and is_frozen(value, depth=3)


def are_frozen(values: Iterable[Any], depth: int = 20) -> bool:
    if _FROZEN.issuperset(map(type, values)):
        return True
    return depth > 0 and all(is_frozen(value, depth) for value in values)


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
    """Whether pickles taken in a row differ from `old` only where each differs from the next."""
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
