"""Notices when the code that this process holds is no longer what its files say."""

import ast
import gc
import importlib
import marshal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import MAGIC_NUMBER, cache_from_source, decode_source
from pathlib import Path
from types import FunctionType, ModuleType

from callq import _compat
from callq.pipeline.code import bytecode
from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.code.origins import Origins
from callq.pipeline.code.slots import ABSENT
from callq.pipeline.errors import StaleCode
from callq.pipeline.filesystem import last_changed_ns
from callq.shipping.importable import installed_package
from callq.shipping.objects.code import nested, parse


@dataclass
class _Loaded:
    spec: ModuleSpec  # Reloading a module replaces its spec.
    path: Path
    source: bytes
    from_stale_bytecode: bool
    seen_ns: int = field(default_factory=time.time_ns)
    files: dict[str, str | None] = field(default_factory=dict)
    """The files that the module's import read, with their digests at that time."""
    autoreloaded: str | None = None
    """The source that `%autoreload` held at the last check, if it was on."""


_SECOND_AND_A_TICK = 1.02  # Files are stamped by a clock that lags a little.

_loaded: dict[str, _Loaded] = {}
_imported_here: dict[str, ModuleType] = {}


def read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _trusted_bytecode(path: Path) -> bytes:
    """The code in the file's .pyc, if Python would take it on the strength of a timestamp."""
    with suppress(OSError):
        status = path.stat()
        stamp = int(status.st_mtime) % 2**32 + (status.st_size % 2**32 << 32)
        cached = read_source(Path(cache_from_source(str(path))))
        if cached[:16] == MAGIC_NUMBER + bytes(4) + stamp.to_bytes(8, "little"):
            return cached[16:]
    return b""


def _has_stale_bytecode(path: Path) -> bool:
    """Python checks a file's size and the whole second of its last change, which may not move."""
    with suppress(EOFError, ValueError, SyntaxError), _compat.ignoring_warnings():
        cached = marshal.loads(_trusted_bytecode(path))
        fresh = compile(read_source(path), str(path), "exec", dont_inherit=True)
        return cached != fresh and bytecode.digest(cached) != bytecode.digest(fresh)
    return False


def wait_for_next_second() -> None:
    """If a module was written this very second, wait for the next, so that a later edit shows."""
    for module in list(_loaded.values()):
        with suppress(OSError):
            left = int(module.path.stat().st_mtime) + _SECOND_AND_A_TICK - time.time()
            if 0 < left <= _SECOND_AND_A_TICK and _trusted_bytecode(module.path):
                time.sleep(left)


def remember(origins: Origins) -> dict[str, _Loaded]:
    """Note the source of each of the user's modules, the first time that it is seen."""
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if type(module) is ModuleType else None
        if spec is None or type(spec.loader) is not SourceFileLoader or name == "__main__":
            _loaded.pop(name, None)
        elif (name not in _loaded or _loaded[name].spec is not spec) and _is_own(spec, origins):
            path = Path(spec.origin)
            _loaded[name] = _Loaded(spec, path, read_source(path), _has_stale_bytecode(path))
    found = {name: loaded for name, loaded in list(_loaded.items()) if name in sys.modules}
    if (texts := _compat.autoreloaded_sources()) is not None:
        for name, loaded in found.items():
            _follow_autoreload(loaded, texts.get(name, ""))
    return found


def _follow_autoreload(module: _Loaded, text: str) -> None:
    """`%autoreload` patches in only the edits since it first saw the file, perhaps after callq."""
    with suppress(SyntaxError, ValueError):  # The file cannot be decoded or compiled.
        was_in_step = module.autoreloaded is not None or text in ("", decode_source(module.source))
        if not was_in_step or text == module.autoreloaded:
            return
        module.autoreloaded = text
        if text == decode_source(source := read_source(module.path)):
            module.source, module.from_stale_bytecode = source, False
            _compile_as_imported(module)


def _compile_as_imported(module: _Loaded) -> None:
    """Give functions that were compiled alone the bytecode that a worker's import gives them.

    The two do the same, but `math.floor(x)` has other instructions where `math` is seen imported.
    """
    path, tree = str(module.path), parse(module.source)
    with _compat.ignoring_warnings():
        whole = compile(tree, path, "exec", dont_inherit=True)
        _WithoutImports().visit(tree)
        alone = compile(tree, path, "exec", dont_inherit=True)
    by_place = {(x.co_qualname, x.co_firstlineno): x for x in nested(whole)}
    twins = {
        bytecode.digest(x): by_place.get((x.co_qualname, x.co_firstlineno)) for x in nested(alone)
    }
    for each in gc.get_objects():
        if type(each) is FunctionType and _is_gone(each, module.path):
            each.__code__ = twins.get(bytecode.digest(each.__code__)) or each.__code__


class _WithoutImports(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Import | ast.ImportFrom):
            return ast.copy_location(ast.Pass(), node)
        is_inner = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        return node if is_inner else self.generic_visit(node)


def _is_own(spec: ModuleSpec, origins: Origins) -> bool:
    # Asking about every installed module would cost more than the rest of a small build.
    return installed_package(str(spec.origin)) is None and origins.is_own(spec.name)


@contextmanager
def importing(origins: Origins) -> Iterator[None]:
    """Note what a fingerprint or a target imports, since the user would not think to reload it."""
    before = set(sys.modules)
    yield
    if len(sys.modules) != len(before):
        loaded = remember(origins)
        _imported_here.update({n: sys.modules[n] for n in loaded if n not in before})


def refresh(origins: Origins) -> None:
    """Start a check: reload what earlier builds imported, if any of it has been edited."""
    importlib.invalidate_caches()
    loaded = remember(origins)
    ours = [name for name in loaded if _imported_here.get(name) is sys.modules[name]]
    if any(_is_edited(loaded[name]) or _has_newer_files(loaded[name]) for name in ours):
        for name in ours:  # In the order in which their imports ended, so dependencies come first.
            try:
                importlib.reload(sys.modules[name])
            except Exception:  # The fingerprint imports it again, and reports what happens.
                del sys.modules[name]


def check(reach: Fingerprint) -> None:
    """Refuse a fingerprint of code or constants that have been edited but not reloaded."""
    loaded = remember(reach.origins)
    for label, definition in reach.definitions.items():
        module = loaded.get(reach.modules[label])
        if module and isinstance(definition, FunctionType) and _is_gone(definition, module.path):
            raise stale(label, module.spec.name)
    used = {slot.key: label for label, slot in reach.slots.items() if slot.is_global}
    for module in loaded.values():
        if module.from_stale_bytecode:
            raise stale(f"module `{module.spec.name}`", module.spec.name)
        if _is_edited(module):
            for name in sorted(_reassigned(module.source, read_source(module.path)) & used.keys()):
                label = used[name]
                ours = vars(sys.modules[module.spec.name]).get(name)
                if reach.modules[label] == module.spec.name or reach.slots[label].get() is ours:
                    raise stale(label, module.spec.name)


def check_files(
    reach: Fingerprint,
    files_of: Callable[[str], Iterable[str]],
    digest: Callable[[str], str | None],
    until_ns: int,
) -> None:
    """Refuse values that a module made from a file which has changed since it was imported.

    Only workers watch imports, so `files_of` gives what their imports of a module have read.
    Changes after `until_ns` are left to the next build, as one of its own targets may make them.
    """
    for name, module in list(_loaded.items()):
        for path in files_of(name) if name in sys.modules else ():
            if (changed := last_changed_ns(path)) > until_ns:
                continue
            now = digest(path)
            held = module.files.setdefault(path, now if changed <= module.seen_ns else "earlier")
            if held != now and (label := next(_values_from(name, reach), None)):
                raise StaleCode(
                    f"{label} may come from {path}, which has changed since `{name}` was imported: "
                    "start Python again, or reload that module and those that import from it"
                )


def data_modules(reach: Fingerprint) -> list[str]:
    """The user's modules whose data the code uses, other than the pipeline's own."""
    modules = (name for name in list(_loaded) if name in sys.modules and name != reach.origins.home)
    return [name for name in modules if any(_values_from(name, reach))]


def _values_from(module: str, reach: Fingerprint) -> Iterator[str]:
    """The labels of the module's data that the code uses, there or through `from ... import`."""
    values = vars(sys.modules[module])
    for label, slot in reach.slots.items():
        value = slot.get()
        if value is ABSENT or not slot.holds_data or isinstance(value, FunctionType | type):
            continue
        # A function that has no defaults.
        is_unset = isinstance(slot.holder, FunctionType) and not value
        is_imported = slot.is_global and values.get(slot.key, ABSENT) is value
        if is_imported or (reach.modules[label] == module and not is_unset):
            yield label


def check_all(origins: Origins) -> None:
    """Refuse any edited module, for code that could use all that this process holds."""
    for name, module in remember(origins).items():
        if _is_edited(module) and module.path.exists():
            raise stale(f"module `{name}`", name)


def as_imported(name: str) -> bytes | None:
    """A module's source when this process first saw it."""
    module = _loaded.get(name)
    return module.source if module else None


def stale(label: str, name: str) -> StaleCode:
    module = _loaded[name]
    if _has_stale_bytecode(module.path):
        return StaleCode(
            f"{label} changed in {module.path} without a new size or time, so Python loads the "
            "earlier version: save the file again, then start Python again or reload that module"
        )
    return StaleCode(
        f"{label} changed in {module.path}, but this process holds the earlier version: "
        "start Python again, or reload that module and those that import from it"
    )


def _is_edited(module: _Loaded) -> bool:
    return module.from_stale_bytecode or read_source(module.path) != module.source


def _has_newer_files(module: _Loaded) -> bool:
    return any(last_changed_ns(path) > module.seen_ns for path in module.files)


def _is_gone(function: FunctionType, path: Path) -> bool:
    code = function.__code__
    return code.co_filename == str(path) and bytecode.digest(code) not in _digests(
        read_source(path)
    )


@lru_cache(maxsize=256)
def _digests(source: bytes) -> set[str]:
    with suppress(SyntaxError, ValueError), _compat.ignoring_warnings():
        module = compile(source, "", "exec", dont_inherit=True)
        return {bytecode.digest(code) for code in nested(module)}
    return set()


@lru_cache(maxsize=32)
def _reassigned(before: bytes, after: bytes) -> set[str]:
    """The globals that two versions of a module set differently."""
    old, new = _statements(before), _statements(after)
    return {name for name in old if old[name] != new.get(name)}


def _statements(source: bytes) -> dict[str, list[str]]:
    """For each global, the top-level statements that bind or fill it, without function bodies."""
    statements: dict[str, list[str]] = {}
    for node in ast.walk(tree := parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = []
    for statement in tree.body:
        for name in _bound_by(statement):
            statements.setdefault(name, []).append(ast.dump(statement))
    return statements


def _bound_by(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield statement.name
        return
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, ast.Store()) | ast.Subscript(ast.Name(name), _, ast.Store()):
                yield name
            case ast.alias(name, alias):
                yield alias or name
