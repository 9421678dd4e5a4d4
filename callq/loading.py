"""Finding an object in a Python file, for the commands that take `FILE[:VARIABLE]`."""

import importlib
import importlib.util
import os
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from callq.errors import CallqError

T = TypeVar("T")


def load(
    location: str, kind: type[T], plural: str, fallback: str, failure: type[Exception] = CallqError
) -> tuple[str, T]:
    """The variable's name and value. It need not be named if the file has only one of this kind.

    A file that no import would find is loaded as the module `fallback`.
    """
    file, variable = location, ""
    if not Path(file).is_file() and ":" in location:
        file, _, variable = location.rpartition(":")
    if not Path(file).is_file():
        raise failure(f"there is no file {file}")
    try:
        # Code that uses `__file__` must find it the same from whichever folder it is run.
        path = Path(file).resolve() if ".." in Path(file).parts else Path(file).absolute()
        module = _import(path, fallback)
    except Exception as error:
        raise failure(f"cannot load {file}:\n{users_traceback(error).rstrip()}") from error
    found = {
        value: name
        for name, value in vars(module).items()
        if isinstance(value, kind) and variable in ("", name)
    }
    if len(found) > 1:
        choices = " or ".join(f"{file}:{name}" for name in found.values())
        raise failure(f"{file} has several {plural}: choose {choices}")
    if not found:
        raise failure(f"{file} defines no callq.{kind.__name__} {variable}".rstrip())
    value, name = found.popitem()
    return name, value


def _import(path: Path, fallback: str) -> ModuleType:
    """Run the file as `python FILE` would, but under another name than `__main__`."""
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    if path.stem.isidentifier() and path.stem not in sys.modules:
        spec = importlib.util.find_spec(path.stem)
        if spec and spec.origin == str(path):
            return importlib.import_module(path.stem)
    loader = SourceFileLoader(fallback, str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))  # Never from a .pyc.
    return module


def users_traceback(error: BaseException) -> str:
    """A traceback that starts in the user's code, without the frames that called it."""
    callq, python = os.path.dirname(__file__) + os.sep, os.path.dirname(os.__file__)
    plumbing = callq, "<frozen importlib", f"{python}/importlib/", f"{python}/contextlib.py"
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(plumbing):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
