"""Carrying a traceback to another process, as a real one that every tool can print."""

from traceback import walk_tb
from types import FunctionType, TracebackType

Location = tuple[str, str, int, str]  # file, function, line, module


def places(traceback: TracebackType | None) -> list[Location]:
    """The frames that the error passed through, without the worker's own."""
    found: list[Location] = []
    for frame, line in walk_tb(traceback):
        if not (module := str(frame.f_globals.get("__name__", ""))).startswith("callq.worker"):
            found.append(
                (frame.f_code.co_filename, frame.f_code.co_name, max(line or 0, 0), module)
            )
    return found


def _stand_in() -> object:
    # A generator that never runs has a frame with no caller, which keeps no other frame alive.
    yield


def rebuild(passed: list[Location]) -> TracebackType | None:
    traceback = None
    for file, function, line, module in reversed(passed):
        code = _stand_in.__code__.replace(co_filename=file, co_name=function, co_firstlineno=line)
        frame = FunctionType(code, {"__name__": module})().gi_frame
        traceback = TracebackType(traceback, frame, 0, line)  # instruction 0 has no columns to mark
    return traceback
