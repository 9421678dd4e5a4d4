"""Tells from the stack whether an access is the user's, a library's or an import's."""

from collections.abc import Iterator
from types import FrameType

from callq.pipeline.code.origins import is_users_code
from callq.pipeline.observed.access import Action
from callq.watching import SETTINGS_LIBRARIES, asker, package_of

# These modules look for code and read it.
_MACHINERY = (
    *("importlib", "_frozen_importlib", "zipimport", "pkgutil", "linecache", "inspect"),
    *("callq.pipeline.code", "numba"),
)
# These modules look at a file for their caller.
_PATH_HELPERS = {"pathlib", "genericpath", "posixpath", "ntpath"}
# The helpers' other functions tell only whether a path exists, and what kind it is.
_MEASURES: dict[str, Action] = {
    "getsize": "size",
    "getmtime": "measure",
    "stat": "measure",
    "lstat": "measure",
}


def library_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From this frame outwards, up to the user's code or callq's call of it."""
    while frame and not is_users_code(frame.f_code.co_filename):
        if frame.f_globals.get("__name__") == "callq.pipeline.observed.watch":
            return
        yield frame
        frame = frame.f_back


def is_machinery(frame: FrameType) -> bool:
    modules = (str(each.f_globals.get("__name__")) for each in library_frames(frame))
    return any(module.startswith(_MACHINERY) for module in modules)


def is_direct(frame: FrameType) -> bool:
    """Whether the user's code uses a path itself, or through `pathlib` or `os.path`."""
    return all(package_of(each) in _PATH_HELPERS for each in library_frames(frame))


def is_glob(frame: FrameType) -> bool:
    return any(
        package_of(each) == "glob"
        or (package_of(each) == "pathlib" and each.f_code.co_name in ("glob", "rglob"))
        for each in library_frames(frame)
    )


def purpose_of_stat(frame: FrameType) -> Action:
    """How much of a `stat` gets back to code that may use it."""
    action: Action = "measure"
    while frame.f_back and package_of(frame) in _PATH_HELPERS:
        action, frame = _MEASURES.get(frame.f_code.co_name, "probe"), frame.f_back
    is_ours = package_of(frame) == "callq"  # A queue in the task checks the files of its modules.
    return "probe" if action == "probe" or is_ours or is_machinery(frame) else action


def is_for_the_user(frame: FrameType) -> bool:
    """Whether the user's own code wants a variable."""
    frame = asker(frame)
    return package_of(frame) in SETTINGS_LIBRARIES or not any(library_frames(frame))
