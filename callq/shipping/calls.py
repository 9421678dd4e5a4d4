"""Packing a call in the caller, with all that follows it to the worker.

    call = (surroundings, table, target, args, kwargs)

`settings/surroundings.py` makes the first part, and `script/tables.py` the second. `target`
describes the function in plain values (see `Sender._describe`). Where that cannot be done, `target`
is None and `args` is a pickle of the function and its arguments. Where only the arguments need
pickling, `args` is None and `kwargs` is a pickle of both kinds.

If there were futures among the arguments, the worker gets a pair: the call, and for each future a
call that holds its result, with the count of its frames.
"""

import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeAlias
from weakref import WeakValueDictionary, proxy

from callq.backend import Frame
from callq.locks import holding
from callq.shipping.handles import Inputs
from callq.shipping.importable import is_importable
from callq.shipping.modules.baselines import Baseline
from callq.shipping.modules.history import history
from callq.shipping.modules.plans import Planner
from callq.shipping.objects.fingerprints import digest
from callq.shipping.objects.functions import cell_values
from callq.shipping.objects.pickling import Body, Reused
from callq.shipping.objects.replies import unsendable
from callq.shipping.objects.shared import Shared, SharedObject
from callq.shipping.script.graph import Script
from callq.shipping.script.module_nodes import Code
from callq.shipping.script.picklers import CallPickler, Needs
from callq.shipping.script.tables import NO_TABLE, Tables
from callq.shipping.settings.process import ProcessState
from callq.shipping.settings.surroundings import CallersSurroundings, Surroundings
from callq.wire.messages import SCALARS, all_plain

# A call, its frames, the ids of its shared objects, and what must stay alive until it has ended.
Packed: TypeAlias = tuple[tuple[Any, ...], Sequence[Frame], Sequence[int], Sequence[Any]]

_NAMED = (FunctionType, BuiltinFunctionType, type)
_MOST_NAMED = 1024
_WORTH_A_DESCRIPTOR = 1 << 24  # a global may differ for each of thousands of waiting tasks
_ONE_BUFFER = pickle.NEXT_BUFFER + pickle.STOP  # a pickle of its first frame, as it is


class Sender:
    """Packs the calls of one queue."""

    def __init__(
        self,
        local: bool,
        ids: Iterator[int],
        publish: Callable[[SharedObject], None],
        replaced: list[str],
        baseline: ProcessState | None,
        module_baselines: dict[str, Baseline] | None,
    ) -> None:
        """`publish` gives the pool each new shared object, for as long as that object lives.

        `module_baselines` are for a `Planner`. Workers in the caller's own process need none.
        """
        planner = None if module_baselines is None else Planner(module_baselines)
        self._local, self._ids, self._publish = local, ids, publish
        self._surroundings = (
            CallersSurroundings(baseline) if baseline else Surroundings(not planner)
        )
        self._shared_frames: WeakValueDictionary[bytes, SharedObject] = WeakValueDictionary()
        me = proxy(self)  # the script's nodes form cycles, which must not keep the queue
        self.script = Script(lambda frame: me._share_frame(frame), planner, local)
        self._planner = planner or Planner({})
        self._tables = Tables(self.script)
        self._picklers = Reused(partial(CallPickler, self.script, []))
        self.modules: dict[str, ModuleType] = {}  # those whose functions were sent by name
        self.replaced = replaced  # the names of such modules that the caller has imported afresh
        # By the id of an importable function: its module's globals, its target, its code nodes, and
        # the function, which is held so that its id is not reused.
        self._by_name: dict[int, tuple[Any, tuple[str, str], tuple[Code, ...], Any]] = {}
        self._lock = threading.RLock()

    def pack_call(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        needs: Needs | None = None,
        items: Sequence[Any] = (),
        is_setup: bool = False,
        takes_futures: bool = True,
    ) -> Packed:
        """Returns the call as it travels. Raises SerializationError.

        For a map, `items` are its columns, and `needs` is what their pickles depend on.
        """
        plain = all_plain([*args, *kwargs, *kwargs.values()] if kwargs else args)
        cached, planner, target = self._by_name.get(id(fn)), self._planner, None
        if history.running and not is_setup:
            history.note_task()
        surroundings = self._surroundings.now(changed := planner.changed)
        code: tuple[Code, ...] = ()
        # The fastest path: an importable function that was sent before, and needs no table.
        if cached and cached[0].get(cached[1][1]) is fn:
            _, target, code, _ = cached
            if code and (is_setup or not planner.is_known_empty(code)):
                needs, code = [*(needs or ()), *code], ()
            if plain and not needs:
                # A call with no dict in it is soon untracked by the garbage collector.
                return (surroundings, None, target, args, kwargs or None), (), (), ()
        needs = needs or []
        call: tuple[Any, ...]
        frames: Sequence[Frame] = ()
        inputs = None
        if (target := target or self._describe(fn, needs)) is not None and plain:
            is_bare = not (needs or items or kwargs)
            if is_bare and SCALARS.issuperset(map(type, args)):
                return (surroundings, None, target, args, None), (), (), ()
            call = target, args, kwargs or None
        else:
            inputs = Inputs() if takes_futures and not is_setup else None
            is_named = target is not None and len(target) == 2
            value = (args, kwargs) if is_named else (fn, args, kwargs)
            body, frames = self.pack(value, needs, "the function or an argument", inputs)
            call = (target, None, body) if is_named else (None, body, None)
        is_script = type(fn) is FunctionType and id(fn) not in self._by_name
        if is_script and (items or kwargs or not SCALARS.issuperset(map(type, args))):
            # A query or a formula among the arguments may name the script's globals.
            data = [*args, *kwargs.values(), *(list(column[:1000]) for column in items)]
            needs += self.script.origin(fn.__globals__).named_by(data)
        needs += code if needs else ()  # the function may store to what the arguments' code reaches
        table, shared, kept = (
            holding(self._lock, self._tables.table, needs, is_setup) if needs else NO_TABLE
        )
        # Making the table may have found new changes in the user's modules.
        if planner.changed is not changed:
            surroundings = self._surroundings.now(planner.changed)
        return (surroundings, table, *call), frames, shared, [*kept, inputs] if inputs else kept

    def pack(
        self, value: Any, needs: Needs, what: str, inputs: Inputs | None = None
    ) -> tuple[Body, list[Frame]]:
        """Pickles a value, and adds what it depends on to `needs`.

        Futures in the value are added to `inputs`. If that is None, they are refused.
        """
        pickler = self._picklers.take()
        pickler.needs, pickler.inputs = needs, inputs
        try:
            body, frames = pickler.pack(value, copy=True)
        except Exception as error:
            raise unsendable(what, "pickled", error) from error
        pickler.needs, pickler.inputs = [], None
        self._picklers.give_back(pickler, body)
        return body, frames

    def _describe(self, fn: Any, needs: Needs) -> tuple[Any, ...] | None:
        """Describes the function in plain values, to save pickling it. None if that is impossible.

        An importable function is its module and name. A script's is the slot of the global that
        holds it. A lambda or a closure is its code, origin, package, defaults and cells.
        """
        if type(fn) not in _NAMED:
            return None
        if "<" not in (name := fn.__qualname__):
            module = sys.modules.get(home := fn.__module__)
            if type(module) is not ModuleType or module.__dict__.get(name) is not fn:
                return None
            if self.modules.get(home) is module or (home != "__main__" and is_importable(module)):
                return self._name(fn, module, (home, name), needs)
            needs.append(node := self.script.origin(module.__dict__).node(name))
            return node.slot
        if type(fn) is not FunctionType or fn.__dict__ or fn.__kwdefaults__:
            return None
        closure, defaults = fn.__closure__, fn.__defaults__
        cells: Any = closure and tuple(cell_values(closure))
        if closure and (len(cells) < len(closure) or not all_plain(cells)):
            return None
        if defaults and not all_plain(defaults):
            return None
        recipe = self.script.recipe(fn)
        if recipe.origin.nodes or not recipe.is_bare:
            needs.append(recipe)
        if cells or defaults:
            needs += recipe.origin.named_by([cells, defaults])
        elif not closure:
            return recipe.plain_target
        return *recipe.arguments, defaults, cells

    def _name(
        self, fn: Any, module: ModuleType, target: tuple[str, str], needs: Needs
    ) -> tuple[str, str]:
        if self.modules.get(target[0], module) is not module:
            self.replaced.append(target[0])
            self._by_name.clear()
        self.modules[target[0]] = module
        if len(self._by_name) >= _MOST_NAMED:
            self._by_name.clear()
        code = self.script.module_code(fn)
        self._by_name[id(fn)] = vars(module), target, tuple(code), fn
        needs += code
        return target

    def _share_frame(self, frame: Frame) -> tuple[SharedObject, Frame]:
        """Shares a large part of a global, so that it goes to each worker only once."""
        if (shared := self._shared_frames.get(digest(frame))) is None:
            mapped = self._local and len(frame) >= _WORTH_A_DESCRIPTOR
            shared = self._share(_ONE_BUFFER, [frame], [], mapped)
            # Another thread may have edited `frame`.
            self._shared_frames[digest(shared.read_frames()[0])] = shared
        return shared, shared.read_frames()[0]

    def _share(self, body: Body, frames: list[Frame], needs: Needs, mapped: bool) -> SharedObject:
        shared = SharedObject(next(self._ids), body, frames, needs, mapped)
        self._publish(shared)
        return shared

    def after_fork(self, ids: Iterator[int]) -> None:
        self._ids, self._lock = ids, threading.RLock()

    def clear(self) -> None:
        """Let go of the globals' pickles, whose shared objects hold memory and descriptors."""
        self._tables.clear()
        self.script.clear()

    def share(self, value: Any) -> Shared[Any]:
        needs: Needs = []
        try:
            body, frames = CallPickler(self.script, needs, threshold=0).pack(value, copy=False)
        except Exception as error:
            raise unsendable("the object to share", "pickled", error) from error
        return Shared(self.script, self._share(body, frames, needs, self._local))
