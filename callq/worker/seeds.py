"""Deriving seeds, and keeping every random generator in a worker on the right stream.

Each worker has its own copy of a script's or a module's generator, and all copies start alike. So
such a generator has two streams. Set-ups draw from the one that its own seed gave it, and so build
the same thing in every worker. Tasks draw from another, which starts from the task's seed if there
is one, and otherwise from the operating system. The libraries' default generators are treated like
that once an import has used them, as `torch.manual_seed(0)` at the top of a module does.
"""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, ClassVar, TypeAlias
from weakref import WeakSet

from callq.locks import holding
from callq.shipping.objects import generators, imported
from callq.shipping.objects.generators import get_state, reseed, set_state
from callq.wire.messages import derive_seed

Saved: TypeAlias = list[tuple[Any, Any]]  # generators, each with a state


def _seed_for(seed: int | None, name: str, position: int = 0) -> int:
    return int.from_bytes(os.urandom(8)) >> 1 if seed is None else derive_seed(seed, name, position)


@cache
def _import_generators() -> None:
    """Import them now, since in the caller's process no hook would see a task import them."""
    import random  # noqa: F401

    try:
        import numpy.random  # noqa: F401
    except ImportError:
        return


def _seed_default(module: str, generator: Any, seed: int | None, own_process: bool) -> None:
    if module == "random":
        generator.seed(seed)
    elif module != "torch":
        # Both are Mersenne Twisters: given the same key, they would be the same stream.
        generator.seed(divmod(_seed_for(seed, "numpy"), 1 << 32))
    else:  # the GPUs' generators too, except the caller's, which could not be restored
        (sys.modules[module] if own_process else generator).manual_seed(_seed_for(seed, module))


def _in_modules(modules: list[str]) -> Iterator[tuple[str, str, Any]]:
    for module in modules:
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if not name.startswith("__"):
                yield module, name, value


def _find(variables: Iterable[tuple[str, str, Any]], known: set[int]) -> dict[str, list[Any]]:
    """The generators that some globals hold, under names that are the same in every worker."""
    found = {}
    for module, name, value in variables:
        held = {id(each): each for each in generators.generators_in(value, module)}
        if new := [each for key, each in held.items() if key not in known]:
            found[f"{module} {name}"] = new
            known |= held.keys()
    return found


def _callers_own() -> dict[str, list[Any]]:
    """The generators in the user's modules, for a worker in the caller's process."""
    return {} if generators.claims else _search_modules(len(sys.modules))


@lru_cache(maxsize=1)
def _search_modules(_count: int) -> dict[str, list[Any]]:
    imported.index.update()
    return _find(_in_modules(imported.index.own_modules), set())


class Streams:
    """The generators of one worker."""

    def __init__(self, own_process: bool) -> None:
        self._own_process = own_process
        self._seed: int | None = None  # the seed of the running task
        self._in_setup = False
        self._tracked: dict[tuple[Any, str], Saved] = {}  # with the states that set-ups left
        # The states of default generators that an import has used.
        self._defaults: dict[str, Any] = {}
        self._made: dict[str, list[Any]] = {}  # made by set-ups; only a seeded task reseeds these
        self._first_states: dict[Hashable, Saved] = {}  # by set-up
        self._modules: list[str] = []
        self._imports = threading.local()

    def adopt(self, owner: Any, name: str, found: list[Any]) -> None:
        """Take charge of generators that still have the state that the caller or an import gave."""
        self._tracked[owner, name] = [(each, get_state(each)) for each in found]
        if not self._in_setup:
            _start(name, found, self._seed)

    def seed(self, seed: int | None) -> None:
        """Start every stream anew. None draws from the operating system."""
        self._seed = seed
        if seed is not None:
            _import_generators()
        for (_, name), saved in self._tracked.items():
            _start(name, [each for each, _ in saved], seed)
        for name, found in self._made.items():
            _start(name, found, seed)
        if self._own_process or seed is not None:
            for module, generator in generators.defaults().items():
                _seed_default(module, generator, seed, self._own_process)
            for name, found in ({} if self._own_process else _callers_own()).items():
                _start(name, found, seed)

    def inherit(self, modules: list[str]) -> None:
        """Adopt the generators of these modules, which the caller had imported before the fork."""
        self._after_imports(modules, {})

    def diverge(self, unseeded: list[Any]) -> None:
        """Reseed after a fork. Set-ups draw as in sibling forks, except from `unseeded`."""
        with self.setting_up(list):
            _start("", unseeded, None)
        self.seed(None)

    @contextmanager
    def setting_up(self, assigned: Callable[[], list[tuple[str, str, Any]]]) -> Iterator[None]:
        """`assigned` lists the script's globals that the worker has assigned."""
        restore([pair for saved in self._tracked.values() for pair in saved])
        restore([(generators.defaults()[name], state) for name, state in self._defaults.items()])
        self._in_setup = True
        try:
            yield
        finally:
            self._in_setup = False
            for (owner, name), saved in list(self._tracked.items()):
                self.adopt(owner, name, [each for each, _ in saved])
            for name in self._defaults:
                self._defaults[name] = get_state(generator := generators.defaults()[name])
                _seed_default(name, generator, None, self._own_process)
            known = {id(each) for saved in self._tracked.values() for each, _ in saved}
            self._made = _find([*_in_modules(self._modules), *assigned()], known)

    def begin(self, key: Hashable, replaces: bool) -> None:
        """Start a replacing set-up from the first one's states, as a new worker would run it."""
        defaults = [generators.defaults()[name] for name in self._defaults]
        own = [each for saved in self._tracked.values() for each, _ in saved]
        first = self._first_states.setdefault(key, [(x, get_state(x)) for x in [*own, *defaults]])
        restore(first if replaces else [])

    @contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        """Until the outermost import ends, each module draws as it would in the caller."""
        imports = vars(self._imports)
        is_outermost = not imports
        if is_outermost:
            imports.update(modules=[], before={})
            self._note_defaults(generators.defaults())
        try:
            yield
            imports["modules"].append(module.__name__)
        finally:
            if is_outermost:
                self._after_imports(imports.pop("modules"), imports.pop("before"))

    def on_library(self, library: str) -> None:
        """Handle a library that was just imported. Others may be half imported, and could crash."""
        loaded = generators.defaults().items()
        own = {name: each for name, each in loaded if name.startswith(library)}
        if "torch" in own and self._seed is not None:
            _seed_default("torch", own["torch"], self._seed, self._own_process)
        self._note_defaults(own)

    def _note_defaults(self, loaded: dict[str, Any]) -> None:
        if (before := vars(self._imports).get("before")) is not None:
            before |= {name: get_state(each) for name, each in loaded.items() if name not in before}

    def _after_imports(self, modules: list[str], before: dict[str, Any]) -> None:
        self._modules += modules
        known = {id(each) for saved in self._tracked.values() for each, _ in saved}
        for name, found in _find(_in_modules(modules), known).items():
            self.adopt(None, name, found)
        for name, state in before.items():
            generator = generators.defaults()[name]
            if _comparable(now := get_state(generator)) != _comparable(state):
                self._defaults[name] = now
                if not self._in_setup:
                    set_state(generator, state)


def _comparable(state: Any) -> Any:
    return state.tolist() if hasattr(state, "tolist") else pickle.dumps(state)


def _start(name: str, found: list[Any], seed: int | None) -> None:
    for position, generator in enumerate(found):
        reseed(generator, _seed_for(seed, name, position))


def save() -> Saved:
    """The caller's own generators, as a worker in its process finds them."""
    _import_generators()
    own = [each for found in _callers_own().values() for each in found]
    return [(each, get_state(each)) for each in [*generators.defaults().values(), *own]]


def restore(saved: Saved) -> None:
    for generator, state in saved:
        set_state(generator, state)


class Loan:
    """Lends the caller's generators to seeded tasks in its own process, and gives them back."""

    _lock = threading.RLock()
    _open: ClassVar["WeakSet[Loan]"] = WeakSet()  # a loan that a Ctrl-C cuts short drops out
    _callers: Saved
    _thread = threading.local()

    def __enter__(self) -> None:
        holding(Loan._lock, self._borrow)
        self._nested = getattr(Loan._thread, "borrowing", False)
        Loan._thread.borrowing = True

    def __exit__(self, *_: object) -> None:
        Loan._thread.borrowing = self._nested
        holding(Loan._lock, self._give_back)

    def _borrow(self) -> None:
        self._found = save()
        if not Loan._open:
            Loan._callers = self._found
        Loan._open.add(self)

    def _give_back(self) -> None:
        Loan._open.discard(self)
        if not Loan._open:
            restore(Loan._callers)
        elif self._nested:
            restore(self._found)
