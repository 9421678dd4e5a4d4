"""Dates, times, paths, UUIDs and decimals, as plain data and back.

Only these exact classes are taken. A subclass, such as pandas' Timestamp, may hold more than
would come back.
"""

import os
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo


class Codec(NamedTuple):
    code: int  # The msgpack extension's code. Stored data depends on it.
    describe: Callable[[Any], Any]
    build: Callable[[Any], Any]


def _describe_moment(moment: datetime | time) -> list[Any]:
    """A named zone is kept, so that arithmetic still follows its rules. Others become offsets."""
    zone = moment.tzinfo.key if isinstance(moment.tzinfo, ZoneInfo) else None
    return [moment.isoformat(), moment.fold, zone]


def _build_moment(kind: type[datetime | time], text: str, fold: int, zone: str | None) -> Any:
    moment = kind.fromisoformat(text)
    return moment.replace(fold=fold, tzinfo=ZoneInfo(zone) if zone else moment.tzinfo)


def _path_codec(code: int, kind: Callable[[str], Any]) -> Codec:
    # A path is stored as bytes, since it need not be valid text, and always with forward slashes.
    return Codec(
        code, lambda path: os.fsencode(path.as_posix()), lambda name: kind(os.fsdecode(name))
    )


CODECS: dict[type, Codec] = {
    datetime: Codec(3, _describe_moment, lambda parts: _build_moment(datetime, *parts)),
    time: Codec(4, _describe_moment, lambda parts: _build_moment(time, *parts)),
    date: Codec(5, date.isoformat, date.fromisoformat),
    timedelta: Codec(6, lambda t: [t.days, t.seconds, t.microseconds], lambda p: timedelta(*p)),
    UUID: Codec(7, lambda value: value.bytes, lambda data: UUID(bytes=data)),
    Decimal: Codec(8, str, Decimal),
    type(Path()): _path_codec(9, Path),
    PurePosixPath: _path_codec(10, PurePosixPath),
    PureWindowsPath: _path_codec(11, PureWindowsPath),
}
