"""Finds the pipeline in a Python file."""

import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from callq.pipeline.code.home import BY_PATH
from callq.pipeline.errors import DefinitionError
from callq.pipeline.pipeline import Pipeline
from callq.pipeline.report import users_traceback


def load(location: str) -> Pipeline:
    """`location` is a file, followed by `:variable` if that defines more than one pipeline."""
    file, variable = location, ""
    if not Path(file).is_file() and ":" in location:
        file, _, variable = location.rpartition(":")
    if not Path(file).is_file():
        raise DefinitionError(f"there is no file {file}")
    try:
        # A target that uses `__file__` must find it the same from whichever folder it is built.
        path = Path(file).resolve() if ".." in Path(file).parts else Path(file).absolute()
        module = _import(path)
    except Exception as error:
        raise DefinitionError(f"cannot load {file}:\n{users_traceback(error).rstrip()}") from error
    found = {
        value: name
        for name, value in vars(module).items()
        if isinstance(value, Pipeline) and variable in ("", name)
    }
    if len(found) > 1:
        choices = " or ".join(f"{file}:{name}" for name in found.values())
        raise DefinitionError(f"{file} has several pipelines: choose {choices}")
    if not found:
        raise DefinitionError(f"{file} defines no callq.Pipeline {variable}".rstrip())
    return next(iter(found))


def _import(path: Path) -> ModuleType:
    """Run the file as `python FILE` would, but under another name than `__main__`."""
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    if path.stem.isidentifier() and path.stem not in sys.modules:
        spec = importlib.util.find_spec(path.stem)
        if spec and spec.origin == str(path):
            return importlib.import_module(path.stem)
    loader = SourceFileLoader(BY_PATH, str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))  # Never from a .pyc.
    return module
