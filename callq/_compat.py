"""Every private name of CPython or a dependency that callq relies on, and why.

Each is used only through this file, and `tests/test_compat.py` checks each on the running
interpreter. Workers import this, so anything slow is imported where it is used.
"""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import FrameType, SimpleNamespace
from typing import Any, ClassVar

# A future's states. `concurrent.futures.wait` and `as_completed` read `_state`, `_condition` and
# `_waiters` directly, so a subclass with its own way of waiting must keep those three true.
PENDING, RUNNING, CANCELLED, FINISHED = "PENDING", "RUNNING", "CANCELLED_AND_NOTIFIED", "FINISHED"


def before_threads_are_joined(hook: Callable[[], None]) -> None:
    """Run `hook` at exit, as the standard pools do.

    `atexit` is too late: threads can no longer start, and multiprocessing has already waited for
    loky's workers.
    """
    threading._register_atexit(hook)  # type: ignore[attr-defined]


def reset_after_fork(lock: Any) -> None:
    """Free a lock in a fork, which lacks the thread that held it and alone could release it."""
    lock._at_fork_reinit()


def interpreter_flags() -> list[str]:
    """Options such as -O and -X, which a worker must share to behave as the caller does."""
    import subprocess

    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # That function knows only a few of the -X options.
    options = (key if value is True else f"{key}={value}" for key, value in sys._xoptions.items())
    return flags + [part for each in options if each not in flags for part in ("-X", each)]


def forget_exit_handlers() -> None:
    """Drop exit handlers in a fork, which must not finish the caller's work or remove its files."""
    import atexit
    import weakref

    atexit._clear()
    weakref.finalize._registry.clear()  # type: ignore[attr-defined]
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """What Python does before it exits, for a fork that has to leave by `os._exit`."""
    import atexit

    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def forget_import_locks() -> None:
    """Drop the import locks in a fork, where the imports that hold them will never end."""
    sys.modules["_frozen_importlib"]._module_locks.clear()


def renew_multiprocessing() -> None:
    """In a fork, as `multiprocessing` does in its own: its locks, queues and proxies start anew."""
    import atexit
    from multiprocessing import process

    process._children = set()  # type: ignore[attr-defined]
    process.current_process()._config.pop("daemon", None)  # type: ignore[attr-defined]
    if util := sys.modules.get("multiprocessing.util"):
        util._finalizer_registry.clear()
        util._run_after_forkers()
        atexit.register(util._exit_function)  # this sends what is still in a queue


def name_process(name: str, number: int, parent: tuple[str, int]) -> None:
    """Have `multiprocessing` take this process for a child, with that parent's name and pid."""
    from multiprocessing import process

    own: Any = process
    own.current_process().name, own.current_process()._identity = name, (number,)
    # A worker never outlives its caller, so the sentinel is a pipe that never turns readable.
    own._parent_process = own._ParentProcess(*parent, os.pipe()[0])


def is_shared_memory(buffer: Any) -> bool:
    """Whether a buffer is an mmap, or a `multiprocessing.RawArray`, which alone has a wrapper."""
    return type(buffer).__module__ == "mmap" or "_wrapper" in getattr(buffer, "__dict__", ())


def pickle_for_child(value: Any, hand_down: Callable[[int], int], holder: type) -> bytes:
    """As `multiprocessing` pickles a new process's arguments. Its locks refuse any other way.

    Each descriptor is given to `hand_down`, and the result is pickled in a `holder`.
    """
    from multiprocessing import context, reduction

    starter: Any = SimpleNamespace(duplicate_for_child=hand_down, DupFd=holder)
    context.set_spawning_popen(starter)
    try:
        return bytes(reduction.ForkingPickler.dumps(value))
    finally:
        context.set_spawning_popen(None)


def sleepers_event() -> int:
    """On Windows, the event that makes the main thread leave `time.sleep` and run its handlers.

    The public way to set it is to raise SIGINT, whose handler many an initializer replaces.
    """
    import ctypes

    function = ctypes.pythonapi["_PyOS_SigintEvent"]
    function.restype = ctypes.c_void_p
    return int(function())


class Inherited:
    """Among a process's arguments, it arrives as the child's own descriptor, or handle on Windows.

    The public ways pass only connections and sockets, and on Windows neither is a plain pipe.
    """

    def __init__(self, descriptor: int) -> None:
        self._number = descriptor
        if sys.platform == "win32":
            import msvcrt

            self._number = msvcrt.get_osfhandle(descriptor)

    def __reduce__(self) -> Any:
        from multiprocessing.context import get_spawning_popen

        starter: Any = get_spawning_popen()
        return int, (starter.duplicate_for_child(self._number),)


@contextmanager
def loky_in_any_folder() -> Iterator[None]:
    """loky asks for the current folder's name to start a process, and a deleted one has none."""
    from loky.backend import spawn

    try:
        os.getcwd()
    except OSError:
        spawn.os = SimpleNamespace(**vars(os) | {"getcwd": lambda: os.curdir})
    try:
        yield
    finally:
        spawn.os = os


@contextmanager
def loky_with_command(python: str) -> Iterator[None]:
    """On POSIX, loky starts a worker as `sys.executable`, with none of the caller's options."""
    if sys.platform == "win32":
        yield
        return
    from loky.backend import fork_exec as module

    original = module.fork_exec

    def fork_exec(command: list[str], *args: Any, **kwargs: Any) -> Any:
        return original([python, *interpreter_flags(), *command[1:]], *args, **kwargs)

    module.fork_exec = fork_exec
    try:
        yield
    finally:
        module.fork_exec = original


@contextmanager
def trackers_with_python(python: str) -> Iterator[None]:
    """Start loky's resource trackers with this Python. Under uWSGI, `sys.executable` is uWSGI."""
    from multiprocessing import spawn as standard

    from loky.backend import spawn

    if python == sys.executable:  # the program may have chosen another
        yield
        return
    originals = standard.get_executable(), spawn._python_exe
    standard.set_executable(python)
    spawn._python_exe = python
    try:
        yield
    finally:
        standard.set_executable(originals[0])
        spawn._python_exe = originals[1]


def disown_trackers() -> None:
    """Have the helper processes that loky starts count as inherited, so that nobody waits for them.

    Recent Pythons do so in a finalizer, at exit, and by then gevent's `waitpid` never returns.
    """
    for module in ("multiprocessing.resource_tracker", "loky.backend.resource_tracker"):
        sys.modules[module]._resource_tracker._pid = None


def emptied_when_levels_change() -> dict[Any, bool]:
    """A dict that `logging` clears whenever any logger's level is set.

    It has no hook for that, and reading every logger at each `submit` would cost more than the
    rest of the call. A key of ours in this cache is never looked up by `logging` itself.
    """
    import logging

    return logging.root._cache  # type: ignore[attr-defined,no-any-return]


@contextmanager
def ignoring_warnings() -> Iterator[None]:
    """Two threads in `catch_warnings` at once can leave its filter in the process for good."""
    if getattr(sys.flags, "context_aware_warnings", False):  # each thread has its own filters there
        with warnings.catch_warnings(action="ignore"):
            yield
        return
    filters: Any = warnings.filters
    ours = "ignore", None, BaseException, None, 0  # no filter of the user's is for this class
    try:
        filters.insert(0, ours)
        yield
    finally:
        with suppress(ValueError):  # the filters were reset meanwhile
            filters.remove(ours)


def is_import(frame: FrameType) -> bool:
    """Whether this frame is importing a module.

    Nothing public says that an import is under way in a thread. An interrupt must wait for one,
    because a half-imported numpy can never be imported again; and a queue that is made during one
    in a worker must not start, or workers would start workers without end.
    """
    return frame.f_code.co_filename == "<frozen importlib._bootstrap>"


def came_from_raise_statement(error: BaseException) -> bool:
    """Tells a task's own `raise KeyboardInterrupt` from the user's Ctrl-C, in an inline worker.

    The only other way is a signal handler of our own, and the caller's must never be changed.
    """
    import dis

    if (traceback := error.__traceback__) is None:
        return False
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    return dis.opname[traceback.tb_frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"


def called_by_asyncio() -> bool:
    """Whether our caller's caller is `asyncio.wrap_future`, copying a future's outcome.

    It passes on whatever `exception()` gives, and has no hook. A task's SystemExit would then end
    the caller's event loop, and on 3.11 its StopIteration would leave the wrapper pending for ever.
    """
    return sys._getframe(2).f_globals.get("__name__") == "asyncio.futures"


@contextmanager
def outside_any_loop() -> Iterator[None]:
    """Let an inline worker run its event loop, though a task of the caller's loop called it."""
    import asyncio

    loop: Any = asyncio._get_running_loop()
    task = loop and asyncio.current_task()
    if task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if task:
            asyncio._enter_task(loop, task)


def virtual_subclasses(cls: type) -> tuple[type, ...]:
    """What `register` was given, which an abstract class's copy needs and nothing public lists."""
    import abc

    references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return tuple(subclass for reference in references if (subclass := reference()))


def lazy_import_target(placeholder: Any) -> tuple[str, str | None]:
    """The module of a `lazy import`, and the name taken from it. Its repr runs the two together."""
    import gc

    module, *name = (each for each in gc.get_referents(placeholder) if type(each) is str)
    return module, name[0] if name else None


def shiny_connection(session: Any) -> Any:
    """The object through whose `send` all of a Shiny session's messages go."""
    return session.root_scope()._conn


def start_at_once(coroutine: Any) -> None:
    """Run a coroutine until it waits, and then as a task. asyncio can do so only from 3.12."""
    sys.modules["shiny._utils"].run_coro_hybrid(coroutine)


def redis_socket(connection: Any) -> Any:
    """The socket of one of redis-py's connections, or None while it is closed.

    Only shutting that down ends a blocking read from another thread. The public `disconnect` also
    takes the parser's buffer from under the reader.
    """
    return connection._sock


# cloudpickle gives each class that it sends by value a name. A task may load such a class itself,
# as joblib's do, and only under that same name does it come home as the caller's original.


def tracking_name(cls: type) -> str:
    from cloudpickle.cloudpickle import _get_or_create_tracker_id

    return str(_get_or_create_tracker_id(cls))


def tracked_class(name: str | None) -> type | None:
    from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID

    return _DYNAMIC_CLASS_TRACKER_BY_ID.get(name)  # type: ignore[no-any-return]


def name_class(name: str, cls: type) -> None:
    """Send a class under this name from now on. A class that arrives under it stays separate."""
    from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS

    _DYNAMIC_CLASS_TRACKER_BY_CLASS[cls] = name


def track_class(name: str, cls: type) -> type:
    """Returns the class that has the name, which is another if some thread was quicker."""
    from cloudpickle.cloudpickle import _lookup_class_or_track

    return _lookup_class_or_track(name, cls)  # type: ignore[no-any-return]


# The generators behind `random.random`, `numpy.random.rand` and `torch.rand`. A script's
# `from random import random` is a method of the first, and must draw from the worker's own.
DEFAULT_GENERATORS = [
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
]


def edit_counter(mapping: dict[Any, Any]) -> Any:
    """An object whose `value` is new after each edit of a dict. None from 3.14, which has none.

    It is the version tag of PEP 509. Any other way to see an edit takes time for each item. The
    caller must keep the dict alive.
    """
    if sys.version_info >= (3, 14) or sys.implementation.name != "cpython":
        return None
    import ctypes

    after_size = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
    return ctypes.c_uint64.from_address(id(mapping) + after_size + -after_size % 8)


def folder_probe() -> Callable[[], object] | None:
    """A function whose value changes with the current folder's identity, and with its times.

    `os.stat` lets go of the GIL. The pool's thread would then take every task of a burst by itself,
    which halves the rate. This keeps the GIL, so it must not block: it looks up no name, and asks
    only for what the kernel has cached, never a server. None where there is no `statx`.
    """
    import ctypes

    try:
        statx = ctypes.PyDLL(None).statx
    except (AttributeError, OSError, TypeError):
        return None
    current_folder, empty_path, dont_sync, inode_and_change_time = -100, 0x1000, 0x4000, 0x180
    status = ctypes.create_string_buffer(256)
    arguments = current_folder, b"", empty_path | dont_sync, inode_and_change_time, status
    return None if statx(*arguments) else lambda: statx(*arguments) or status.raw


def query_locale() -> Callable[[int], str]:
    """`locale.setlocale` without its wrapper in Python, which triples the cost at each `submit`."""
    import _locale

    return _locale.setlocale


def raw_environment() -> dict[Any, Any]:
    """The dict behind `os.environ`, which decodes every variable to be read in any other way."""
    return getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]


def merged_blocks(obj: Any, most_cells: int) -> Any:
    """A small table's storage with its blocks merged, as pandas may at any time leave it itself."""
    is_storage = type(obj).__name__ == "BlockManager"
    return obj.consolidate() if is_storage and obj.shape[0] * obj.shape[1] <= most_cells else None


def without_pandas_cache(state: Any) -> Any:
    """A pandas object's pickled state, less what it has only remembered."""
    if type(state) is tuple:
        return tuple(map(without_pandas_cache, state))
    if type(state) is dict:
        return {name: value for name, value in state.items() if name != "_cache"}
    return state


def pandas_options() -> tuple[dict[str, Any], dict[str, Any]]:
    """The nested dicts that hold its options, and each option's default.

    The public functions take a microsecond for each option, and give the defaults only as text.
    """
    config = sys.modules["pandas._config.config"]
    return config._global_config, {key: x.defval for key, x in config._registered_options.items()}


def sklearn_defaults() -> dict[str, Any]:
    """The configuration that each thread starts with."""
    return dict(sys.modules["sklearn._config"]._global_config)


def torch_default_device(torch: Any) -> str | None:
    """torch's default device. The public function makes a tensor, and so starts the GPU."""
    modes = torch.overrides._get_current_function_mode_stack()
    devices = (str(x.device) for x in modes[::-1] if type(x).__name__ == "DeviceContext")
    return next(devices, None) if modes else None


def is_half_imported(module: Any) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


class _WatchedSpec(ModuleSpec):
    observer: ClassVar[Callable[[str, bool], None]]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing":
            super().__setattr__("__class__", _WatchedSpec if value else ModuleSpec)
            _WatchedSpec.observer(self.name, value)


def on_execution(spec: ModuleSpec, observer: Callable[[str, bool], None]) -> None:
    """Tell a process's one `observer` as an import starts to run this module, and as it ends.

    The public way is to wrap the loader. That cannot see the end of an import that is under way,
    and would put a frame of ours into the user's tracebacks, and where their warnings point.
    """
    _WatchedSpec.observer = observer
    if type(spec) is ModuleSpec:
        spec.__class__ = _WatchedSpec


def pydantic_scratch(cls: type) -> dict[str, Any]:
    """Empty values for what a model keeps for itself: a cache, and its maker's local variables."""
    empty: dict[str, Any] = {"__pydantic_setattr_handlers__": {}}
    if vars(cls).get("__pydantic_complete__"):
        empty["__pydantic_parent_namespace__"] = None
    return {name: value for name, value in empty.items() if name in vars(cls)}


def loguru_state(logger: Any) -> tuple[Any, set[int], int, dict[str, int]]:
    """What all of loguru's loggers share; its sinks' ids, their lowest level, and every level.

    loguru has no public way to list any of these.
    """
    core = logger._core
    levels = {name: level.no for name, level in core.levels.items()}
    return core, set(core.handlers), core.min_level, levels


def autoreloaded_sources() -> dict[str, str] | None:
    """By module, the text that IPython's `%autoreload` has brought it to. None if that is off.

    From IPython 9 it patches functions and constants in place, and nothing public says that it has.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    try:
        reloader = shell.magics_manager.registry["AutoreloadMagics"]._reloader  # type: ignore[union-attr]
        sources: dict[str, str] = reloader.deduper_reloader.source_by_modname
    except (AttributeError, KeyError):
        return None
    return sources
