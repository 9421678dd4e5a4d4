"""Packing a call in the caller, with the script's globals and classes that it reaches.

Code that travels by value names globals, which hold more code: a graph of nodes. Every message
carries the version of each node that it reaches, and one pickle of their values, which a worker
loads only if it is behind. So no message depends on an earlier one having started.
"""

import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from callq.backend import Frame
from callq.errors import SerializationError
from callq.shipping.changes import cell_values
from callq.shipping.modules import is_importable
from callq.shipping.pickling import Body
from callq.shipping.replies import unsendable
from callq.shipping.script import CallPickler, Class, Global, Node, Recipe, Script, Variable
from callq.shipping.shared import Shared, SharedObject
from callq.wire.messages import all_plain

# A call, its frames, the ids of its shared objects, and what must stay alive until it has ended.
Packed: TypeAlias = tuple[tuple[Any, ...], Sequence[Frame], Sequence[int], Sequence[Any]]

_NAMED = (FunctionType, BuiltinFunctionType, type)
_TABLE_CACHE_BYTES = 1 << 27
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
    ) -> None:
        """`publish` gives the pool each new shared object, for as long as that object lives."""
        self._local, self._ids, self._publish = local, ids, publish
        self._shared_frames: WeakValueDictionary[bytes, SharedObject] = WeakValueDictionary()
        self.script = Script()
        self.modules: dict[str, ModuleType] = {}  # whose functions were sent by name
        self.replaced = replaced  # those that have since been imported afresh
        self._lock = threading.RLock()
        self._tables: dict[tuple[Any, ...], tuple[tuple[Any, ...], list[SharedObject]]] = {}
        self._walks: dict[Node, tuple[tuple[Any, ...], list[tuple[Global, int]]]] = {}
        self._cached_bytes = 0

    def pack_call(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        seeded: bool,
        needs: list[Node] | None = None,
    ) -> Packed:
        """`needs` is what values that were packed apart depend on. Raises SerializationError."""
        needs = needs or []
        plain = all_plain(args) and (not kwargs or all_plain([*kwargs, *kwargs.values()]))
        target = self._target(fn, needs)
        call: tuple[Any, ...]
        frames: Sequence[Frame] = ()
        if plain and target is not None:
            if not needs:
                # With no dict in it, the garbage collector soon stops looking at this.
                return (None, target, args, kwargs or None), (), (), ()
            call = target, args, kwargs
        else:
            body, frames = self.pack((fn, args, kwargs), needs, "the function or an argument")
            call = None, body, None
        return self._complete(call, frames, needs, seeded)

    def pack(self, value: Any, needs: list[Node], what: str) -> tuple[Body, list[Frame]]:
        try:
            return CallPickler(self.script, needs).pack(value, copy=True)
        except Exception as error:
            raise unsendable(what, "pickled", error) from error

    def _target(self, fn: Any, needs: list[Node]) -> tuple[Any, ...] | None:
        """A plain description of the function, if there is one, to spare it the pickler."""
        if type(fn) not in _NAMED:
            return None
        name, home = fn.__qualname__, fn.__module__
        module = sys.modules.get(home)
        if type(module) is ModuleType and module.__dict__.get(name) is fn:
            if self.modules.get(home) is module:
                return home, name
            if home != "__main__" and is_importable(module):
                if home in self.modules:
                    self.replaced.append(home)
                self.modules[home] = module
                return home, name
            origin = self.script.origin(module.__dict__)
            needs.append(origin.node(name))
            return origin.key, name
        if type(fn) is not FunctionType or "<" not in name or fn.__dict__ or fn.__kwdefaults__:
            return None
        closure = fn.__closure__
        cells: Any = closure and tuple(cell_values(closure).values())
        if closure and (len(cells) < len(closure) or not all_plain(cells)):
            return None
        if fn.__defaults__ and not all_plain(fn.__defaults__):
            return None
        recipe = self.script.recipe(fn)
        if recipe.needs:
            needs.append(recipe)
        return *recipe.arguments, fn.__defaults__, cells

    def _complete(
        self, call: tuple[Any, ...], frames: Sequence[Frame], needs: list[Node], seeded: bool
    ) -> Packed:
        """Put the table of what a call needs in front of it."""
        if not needs:
            return (None, *call), frames, (), ()
        reached: dict[Node, None] = {}
        with self._lock:
            if len(needs) == 1 and (table := self._unchanged_table(needs[0])):
                return (table, *call), frames, (), ()
            _visit(needs, set(), reached)
            versions = tuple([node.version for node in reached])
            if (cached := self._tables.get(versions)) is None:
                cached = self._remember(versions, *self._table(list(reached)))
            if len(needs) == 1 and not cached[1]:
                self._remember_walk(needs[0], reached, cached[0])
        if seeded:
            _refuse_generators(reached)
        kept = [node.kept for node in reached if node.kept is not None] + cached[1]
        shared = [each.id for each in kept if type(each) is SharedObject]
        return (cached[0], *call), frames, shared, kept

    def _unchanged_table(self, root: Node) -> tuple[Any, ...] | None:
        table, watched = self._walks.get(root, (None, ()))
        for node, version in watched:
            if node.version != version or not node.is_unchanged():
                return None
        return table

    def _remember_walk(self, root: Node, nodes: dict[Node, None], table: tuple[Any, ...]) -> None:
        """Code and immutable values reach the same nodes for as long as none of them changes."""
        named = [node for node in nodes if not isinstance(node, Recipe)]
        watched = [(n, n.version) for n in named if isinstance(n, Global) and n.is_unchanged()]
        if len(watched) == len(named):
            self._walks[root] = table, watched

    def _table(self, nodes: list[Node]) -> tuple[tuple[Any, ...], list[SharedObject]]:
        named = [node for node in nodes if isinstance(node, Global) and node.version]
        classes = [node for node in nodes if isinstance(node, Class)]
        imports = {name for n in nodes if isinstance(n, Recipe) for name in n.submodules()}
        # Functions, modules and constants first: unpickling the rest may call on them.
        named.sort(key=lambda node: not node.immutable)
        try:
            pickler = CallPickler(self.script, [], defining=True)
            body, frames = pickler.pack([*named, *(node.kept for node in classes)], copy=False)
        except Exception as error:
            raise unsendable("the globals of the function", "pickled", error) from error
        names = tuple((node.origin.key, node.name, node.version) for node in named)
        keys = tuple((node.key, node.version) for node in classes)
        withheld = tuple((n.origin.key, n.name, n.withheld) for n in named if n.withheld)
        objects = [self._share_frame(frame) for frame in frames]
        large = tuple(shared.id for shared in objects)
        return (names, keys, tuple(sorted(imports)), body, large, withheld), objects

    def _share_frame(self, frame: Frame) -> SharedObject:
        """A large global goes to each worker once, however often the others change."""
        import hashlib

        digest = hashlib.sha256(frame).digest()
        if (shared := self._shared_frames.get(digest)) is None:
            mapped = self._local and len(frame) >= _WORTH_A_DESCRIPTOR
            shared = self._shared_frames[digest] = self._share(_ONE_BUFFER, [frame], [], mapped)
            self._cached_bytes += len(frame)
        return shared

    def _share(
        self, body: Body, frames: list[Frame], needs: list[Node], mapped: bool
    ) -> SharedObject:
        shared = SharedObject(next(self._ids), body, frames, needs, mapped)
        self._publish(shared)
        return shared

    def _remember(
        self, versions: tuple[Any, ...], table: tuple[Any, ...], objects: list[SharedObject]
    ) -> tuple[tuple[Any, ...], list[SharedObject]]:
        if len(self._tables) >= 256 or self._cached_bytes > _TABLE_CACHE_BYTES:
            self.clear()
        self._tables[versions] = table, objects
        return table, objects

    def clear(self) -> None:
        """Let go of the cached globals, whose shared objects hold memory and descriptors."""
        self._tables.clear()
        self._walks.clear()
        self._cached_bytes = 0

    def share(self, value: Any) -> Shared[Any]:
        needs: list[Node] = []
        try:
            body, frames = CallPickler(self.script, needs, threshold=0).pack(value, copy=False)
        except Exception as error:
            raise unsendable("the object to share", "pickled", error) from error
        return Shared(self.script, self._share(body, frames, needs, self._local))


def _visit(nodes: Sequence[Node], seen: set[Node], reached: dict[Node, None]) -> None:
    """Refresh each node, and list it after those that it needs."""
    for node in nodes:
        if node not in seen:
            seen.add(node)
            if needs := node.refresh():
                _visit(needs, seen, reached)
            reached[node] = None


def _refuse_generators(nodes: dict[Node, None]) -> None:
    for node in nodes:
        for variable in node.variables.values() if isinstance(node, Class) else [node]:
            if isinstance(variable, Variable) and variable.random:
                raise SerializationError(
                    f"{variable.title} is a random generator, so a seeded task's numbers would "
                    "depend on its worker; make one in the task from callq.current().seed"
                )
