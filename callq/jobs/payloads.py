"""Values to msgpack and back. Nothing is pickled, so reading a job runs no code of its sender's.

Arrays, tensors and images directly under a top-level dict take zaku's form: a map with a `ztype`,
announced by the key `_greedy`. Anywhere else that map is wrapped in a msgpack extension, so that
no dict of the user's can be mistaken for one. The types of scalars.py are extensions everywhere.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import msgpack

from callq.jobs import arrays, sizes
from callq.jobs.errors import PayloadError
from callq.jobs.scalars import CODECS
from callq.jobs.sizes import PLAIN_SCALARS

MAX_BYTES = 500_000_000  # Redis takes 512 MiB.
_MAX_DEPTH = 100
_MARKER = "_greedy"
_FORM, _LITERAL = 1, 2


def encode(value: Any, path: str = "value", limit: int | None = None) -> bytes:
    return encode_all([value], path, limit)[0]


def encode_all(values: Iterable[Any], path: str, limit: int | None = None) -> list[bytes]:
    """Encode each value. `path` names it in errors, with `{}` standing for its index."""
    pack = msgpack.Packer(strict_types=True, buf_size=1024).pack
    payloads: list[bytes] = []
    limit = limit or MAX_BYTES
    for value in values:
        try:
            bound = sizes.plain_bound(value, limit)
            if bound > limit:
                if (size := sizes.measure(value, limit)) > limit:
                    raise _too_large(path.format(len(payloads)), size, limit)
                bound = sizes.plain_bound(value)
            is_plain = bound < math.inf and not (type(value) is dict and _MARKER in value)
            payload = pack(value) if is_plain else None
        except (ValueError, OverflowError, RecursionError):
            payload = None
        # The slower walk converts what is not plain data, or names the part that cannot be stored.
        payload = payload or msgpack.packb(_convert_top(value, path.format(len(payloads))))
        if len(payload) > limit:
            raise _too_large(path.format(len(payloads)), len(payload), limit)
        payloads.append(payload)
    return payloads


def _too_large(path: str, size: int, limit: int) -> PayloadError:
    return PayloadError(f"{path} takes {size:,} bytes; the limit is {limit:,}")


def decode(payload: bytes) -> Any:
    try:
        value = msgpack.unpackb(payload, strict_map_key=False, ext_hook=_open_extension)
        if type(value) is dict and value.pop(_MARKER, False):
            value = {key: arrays.build(v) if _is_form(v) else v for key, v in value.items()}
    except Exception as error:  # numpy, torch and PIL each have errors of their own.
        raise PayloadError(f"the payload cannot be read here: {error!r}") from error
    return value.value if type(value) is _Literal else _without_literals(value)


class _Literal:
    """A dict of the user's that only looks like one of zaku's conventions."""

    def __init__(self, value: dict[Any, Any]) -> None:
        self.value = value


_BUILDERS: dict[int, Callable[[Any], Any]] = {_FORM: arrays.build, _LITERAL: _Literal} | {
    codec.code: codec.build for codec in CODECS.values()
}


def _without_literals(value: Any) -> Any:
    if type(value) is dict and _Literal in map(type, value.values()):
        return {key: v.value if type(v) is _Literal else v for key, v in value.items()}
    return value


def _open_extension(code: int, data: bytes) -> Any:
    if code not in _BUILDERS:  # zaku's client passes unknown extensions through.
        return msgpack.ExtType(code, data)
    return _BUILDERS[code](msgpack.unpackb(data, strict_map_key=False, ext_hook=_open_extension))


def _extension(code: int, content: Any) -> Any:
    return msgpack.ExtType(code, msgpack.packb(content))


def _is_form(value: Any) -> bool:
    return type(value) is dict and "ztype" in value


def _convert_top(value: Any, path: str) -> Any:
    if not isinstance(value, dict):
        return _convert(value, path, 0)
    if _MARKER in value:
        return _extension(_LITERAL, _convert(value, path, 0))
    entries = {_key(key, path): _convert_entry(v, f"{path}[{key!r}]") for key, v in value.items()}
    return entries | {_MARKER: True}


def _convert_entry(value: Any, path: str) -> Any:
    if form := _form(value, path):
        return form if arrays.zaku_reads(form) else _extension(_FORM, form)
    converted = _convert(value, path, 1)
    return _extension(_LITERAL, converted) if _is_form(converted) else converted


def _convert(value: Any, path: str, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise PayloadError(f"{path[:80]}... contains itself, or is over {_MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {_key(k, path): _convert(v, f"{path}[{k!r}]", depth + 1) for k, v in value.items()}
    if type(value) in (list, tuple):
        return [_convert(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    if type(value) not in PLAIN_SCALARS and (form := _form(value, path)):
        return _extension(_FORM, form)
    return _scalar(bytes(value) if type(value) in (bytearray, memoryview) else value, path)


def _form(value: Any, path: str) -> arrays.Form | None:
    try:
        return arrays.describe(value)
    except Exception as error:
        raise PayloadError(f"{path} cannot be stored: {error}") from error


def _key(key: Any, path: str) -> Any:
    return _scalar(key, f"the key {key!r} of {path}")


def _scalar(value: Any, path: str) -> Any:
    if codec := CODECS.get(type(value)):
        try:
            return _extension(codec.code, codec.describe(value))
        except ValueError as error:
            raise PayloadError(f"{path} cannot be stored: {error}") from error
    value = arrays.unwrap_scalar(value)
    if type(value) not in PLAIN_SCALARS:
        raise PayloadError(
            f"{path} has the type {type(value).__name__}, which cannot be stored. Use None, bool, "
            "int, float, str, bytes, list, dict, datetime, date, time, timedelta, Path, UUID, "
            "Decimal, a numpy array, a torch tensor or a PIL image"
        )
    if type(value) in (int, str):
        try:
            msgpack.packb(value)
        except (OverflowError, UnicodeError) as error:
            raise PayloadError(f"{path} cannot be stored: {error}") from error
    return value
