"""Importing a pipeline's script in a worker, for the effects of its top-level statements."""

import ast
import os
import sys
from contextlib import chdir
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from types import CodeType, ModuleType
from typing import NamedTuple

from callq.pipeline.code.origins import SCRIPT_IN_WORKERS
from callq.pipeline.worker.isolation import Mismatch


class Script(NamedTuple):
    """A script with its source, since the file may be on another machine or have been edited."""

    name: str
    file: str
    source: bytes
    package: str | None
    last_line: float  # the caller has not run the statements from this line on
    folder: str  # the folder and `argv` are those that the script started with
    argv: list[str]

    @property
    def name_in_workers(self) -> str:
        return SCRIPT_IN_WORKERS if self.name == "__main__" else self.name


class _Loader(SourceFileLoader):
    script: Script

    def get_code(self, _: str) -> CodeType:
        tree = ast.parse(self.script.source, self.path)
        tree.body = [each for each in tree.body if each.lineno < self.script.last_line]
        return self.source_to_code(tree, self.path)


_imported: dict[str, Script] = {}


def imported(script: Script) -> ModuleType:
    """Import the script once. A worker started with `mp_context` may have imported it already."""
    name = script.name_in_workers
    if _imported.setdefault(name, script) != script:
        raise Mismatch("it has imported another script, or another version of this one")
    if getattr(sys.modules.get(name), "__file__", None) == script.file:
        return sys.modules[name]
    import_module("multiprocessing")  # Importing it later would replace `__mp_main__`.
    loader = _Loader(name, script.file)
    loader.script, spec = script, spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    module.__package__, module.__spec__ = script.package, None  # as a script has
    argv, sys.argv[:] = list(sys.argv), script.argv
    try:
        with chdir(script.folder if os.path.isdir(script.folder) else os.curdir):
            loader.exec_module(module)
    except BaseException as error:
        del sys.modules[name], _imported[name]
        raise Mismatch(
            f"it imports {script.file} for its top-level statements, and that raised {error!r}; "
            'move what must run only once under `if __name__ == "__main__":`'
        ) from error
    finally:
        sys.argv[:] = argv
    return module
