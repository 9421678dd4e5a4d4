"""Carrying the caller's edits of a module's object into the worker's own copy of that object.

Both sides may have changed it: a set-up fills `MODELS`, and the caller sets `settings.rate`. So it
is a three-way merge. The caller sends an outline, in which dicts and the user's own instances are
split into their parts. The worker compares that with a baseline, which is at first the object as
its import left it and then the last outline, and applies in place only what differs.

A part that cannot be pickled, such as a connection, stays the worker's own.
"""

import copy
import copyreg
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from callq.errors import SerializationError
from callq.shipping.importable import goes_by_name, is_own
from callq.shipping.objects import generators, imported, paths
from callq.shipping.objects.changes import digest
from callq.shipping.objects.paths import Missing
from callq.shipping.objects.pickling import Pickler
from callq.shipping.settings import edits, originals
from callq.shipping.settings.edits import Edits, refill_container
from callq.wire.messages import LARGE, SCALARS, TEXTS

_DICTS = dict, defaultdict, OrderedDict
_MOST_PARTS = 1000
_DEEPEST = 5


class Parts(NamedTuple):
    """A dict or an instance, taken apart. `shell` is an empty dict of its kind, or its class."""

    shell: Any
    items: dict[Any, Any]


class Unsent:
    """Stands for a part that stays the worker's own."""


class _Unread(NamedTuple):
    """A baseline that was not taken at import, because that would have been slow or run code."""

    id: int


def outline(value: Any, leaf: Callable[[Any], Any], above: tuple[int, ...] = ()) -> Any:
    """Split a value into `Parts`, and give what cannot be split to `leaf`."""
    if id(value) in above or generators.is_generator(value) or imported.process_wide(value):
        return Unsent
    mapping = _mapping(value)
    if mapping is None or len(mapping) > _MOST_PARTS or len(above) > _DEEPEST:
        return leaf(value)
    items = dict(mapping)
    if not (SCALARS | TEXTS).issuperset(map(type, items)) or (above and _is_marker(value)):
        return leaf(value)
    shell: Any = type(value)
    if mapping is value:
        shell = copy.copy(value)
        shell.clear()
    above += (id(value),)
    return Parts(shell, {key: outline(part, leaf, above) for key, part in items.items()})


def _is_marker(value: object) -> bool:
    return imported.reduce_sentinel(value) is not None


def _mapping(value: Any) -> dict[Any, Any] | None:
    kind = type(value)
    if kind in _DICTS:
        return value  # type: ignore[no-any-return]
    if kind is SimpleNamespace or (_is_plain(kind) and _is_users(kind)):
        return vars(value)  # type: ignore[no-any-return]
    return None


def has_parts(value: Any) -> bool:
    """Whether those of its parts that can be pickled would be merged without the rest."""
    return _mapping(value) is not None


def _is_plain(kind: Any) -> bool:
    """Whether an instance's `__dict__` is all its state."""
    usual = "__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__slots__", "__class__"
    return bool(kind.__dictoffset__) and not any(
        name in vars(base) for base in kind.__mro__[:-1] for name in usual
    )


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "argparse" or is_own(file)


def sendable(value: Any, can_pickle: Callable[[Any], bool]) -> Any:
    """The outline that the caller sends."""
    return outline(value, lambda part: part if can_pickle(part) else Unsent)


def is_named_code(value: Any) -> bool:
    """Whether it is a function in all but type, such as one that numba has compiled."""
    try:
        return callable(value) and goes_by_name(value)
    except Exception:  # it has no name, or is a proxy
        return False


# In the worker.

_baselines: WeakKeyDictionary[ModuleType, dict[str, tuple[int, Any]]] = WeakKeyDictionary()
_edited_by: dict[str, set[imported.Address]] = {}


class _DigestPickler(Pickler):
    """Equal values give equal bytes, whichever of their parts are one object."""

    def __init__(self, only_plain: bool) -> None:
        super().__init__(limit=LARGE if only_plain else None)
        self.fast, self._only_plain = True, only_plain

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), type | FunctionType) and not goes_by_name(obj):
            return int, (id(obj),)
        if self._only_plain and not issubclass(type(obj), type | FunctionType):
            raise TypeError("not plain")
        return super().reducer_override(obj)


def _digest(value: Any, only_plain: bool = False) -> Any:
    """What it gives for a value that it cannot pickle equals nothing else."""
    if type(value) in (set, frozenset):  # their order differs from one process to the next
        with suppress(TypeError):
            value = type(value), sorted(value)
    try:
        body, frames = _DigestPickler(only_plain).pack(value, copy=False)
    except Exception:
        return _Unread(id(value)) if only_plain else object()
    return [*map(digest, [body, *frames] if isinstance(body, bytes) else frames)]


def _plain_digest(value: Any) -> Any:
    """Every import pays for this, so small values stand for themselves."""
    kind = type(value)
    if kind in SCALARS or (kind in TEXTS and len(value) < LARGE):
        return kind, repr(value)
    is_small = kind in (list, tuple, set, frozenset) and len(value) <= _MOST_PARTS
    return _digest(value, only_plain=True) if is_small else _Unread(id(value))


def note_import(module: ModuleType) -> None:
    """Take the baselines of one of the user's modules, whose import has just ended."""
    originals.note_import(module)
    _baselines[module] = {
        name: (id(value), outline(value, _plain_digest) if _may_be_sent(name, value) else None)
        for name, value in list(vars(module).items())
    }


def _may_be_sent(name: str, value: Any) -> bool:
    return not name.startswith("__") and imported.has_identity(value)


@contextmanager
def undoing_edits(module: str) -> Iterator[None]:
    """For an import whose edits have come with the caller's objects, and must not count twice."""

    def shallow(part: Any) -> Any:
        is_small = type(part) in (list, set, deque) or type(part) in SCALARS | TEXTS
        return copy.copy(part) if is_small else Unsent

    objects = map(imported.value_at, _edited_by.pop(module, ()))
    before = [(live, outline(live, shallow)) for live in objects]
    yield
    for live, old in before:
        _merge(live, _baseline_of(outline(live, shallow)), old, Edits())


def adopt(address: imported.Address, sent: Any, editors: list[str], may_edit: bool) -> Any:
    """The worker's object at this address, with the caller's edits.

    `editors` are the modules that edited it as the caller imported them.
    """
    try:
        module = import_module(address[0])
    except ModuleNotFoundError:
        if sent is Unsent:
            raise
        return _build(sent)  # with no module here, nothing else can hold the object
    name, values = address[1], vars(module)
    live = paths.get(values, name, None)
    if sent is Unsent and not imported.has_identity(live):
        raise SerializationError(
            f"{'.'.join(address)} cannot be pickled, and importing its module does not make it; "
            "make it in each worker with a set-up, and read it through its module"
        )
    if not may_edit:
        return live
    for editor in editors:
        _edited_by.setdefault(editor, set()).add(address)
    baselines = _baselines.setdefault(module, {})
    is_new = "__name__" not in baselines or name not in values  # only `note_import` lists it
    is_new |= "." in name and originals.is_as_imported(module, name)
    made, baseline = baselines.get(name) or (id(live) if is_new else 0, _Unread(id(live)))
    if made != id(live):
        return live  # the worker has assigned this name
    record = edits.made.setdefault(address, Edits())
    merged, baseline = _merge(live, baseline, sent, record)
    if merged is not live and is_own(values.get("__file__")):
        if name in values:
            record.note(values, name, live)
        _rebind(live, merged)
        paths.put(module, name, live := merged)
    baselines[name] = id(live), baseline
    return merged


def _rebind(old: Any, new: Any) -> None:
    imported.index.update()
    for module in imported.index.own_modules if imported.has_identity(old) else ():
        values = vars(sys.modules.get(module, SimpleNamespace()))
        values.update({name: new for name, value in list(values.items()) if value is old})


def _merge(live: Any, baseline: Any, sent: Any, record: Edits) -> tuple[Any, Any]:
    """Returns the merged value, which is `live` itself where possible, and the next baseline."""
    if sent is Unsent:
        return live, baseline
    if type(baseline) is _Unread:
        if baseline.id != id(live):
            return live, _baseline_of(sent)  # the worker has put its own value here
        baseline = outline(live, _comparable)
    mapping = _mapping(live)
    if type(sent) is type(baseline) is Parts and mapping is not None and _fits(live, sent):
        return live, Parts(None, _merge_parts(mapping, baseline.items, sent.items, record))
    now = _baseline_of(sent)
    if _is_same(baseline, now):
        return live, now
    if type(live) in (dict, list, set):
        record.note(live, edits.WHOLE, live.copy())
    return _refill(live, _build(sent)), now


def _merge_parts(
    live: dict[Any, Any], old: dict[Any, Any], sent: dict[Any, Any], record: Edits
) -> dict[Any, Any]:
    new = {}
    for key, part in sent.items():
        merged, new[key] = _merge(
            found := live.get(key, Unsent), old.get(key, Unsent), part, record
        )
        if merged is not found:
            record.note(live, key, live.get(key, Missing))
            live[key] = merged
    for key in old.keys() - sent.keys():
        record.note(live, key, live.pop(key, Missing))
    if [key for key in old if key in sent] != list(sent)[: len(old.keys() & sent.keys())]:
        live.update({key: live.pop(key) for key in sent if key in live})  # the caller's order
    return new


def _fits(live: Any, sent: Parts) -> bool:
    return type(live) is sent.shell or type(live) is type(sent.shell)


def _comparable(value: Any) -> Any:
    plain = _plain_digest(value)
    return _digest(value) if type(plain) is _Unread else plain


def _baseline_of(sent: Any) -> Any:
    if type(sent) is Parts:
        return Parts(None, {key: _baseline_of(part) for key, part in sent.items.items()})
    return sent if sent is Unsent else _comparable(sent)


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is type(new) is Parts:
        pairs = zip(old.items.values(), new.items.values(), strict=True)
        return list(old.items) == list(new.items) and all(_is_same(*pair) for pair in pairs)
    return new is Unsent or bool(old == new)


def _build(sent: Any) -> Any:
    if type(sent) is not Parts:
        return sent
    is_class = isinstance(sent.shell, type)
    value = sent.shell.__new__(sent.shell) if is_class else sent.shell
    parts = {key: _build(part) for key, part in sent.items.items() if part is not Unsent}
    (vars(value) if is_class else value).update(parts)
    return value


def _refill(live: Any, new: Any) -> Any:
    """Give `live` the state of `new`, so that all who hold it see the edit. Else returns `new`."""
    kind: Any = type(live)
    hashing: Any = kind.__hash__
    if kind is not type(new) or live is new or hashing not in (None, object.__hash__):
        return new
    if refill_container(live, new):
        return live
    if kind.__name__ != "ndarray":
        return _restore(live, new)
    if (live.shape, live.dtype, live.flags.writeable) != (new.shape, new.dtype, True):
        return new
    live[...] = new
    return live


def _restore(live: Any, new: Any) -> Any:
    """As pickle fills a new instance, if all that it is made from is its state."""
    try:
        reduced: Any = new.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except (TypeError, pickle.PicklingError):  # only a pickler's own reduction carries it
        return new
    make, _, state = (*reduced, None, None)[:3]
    if type(reduced) is str or make is not copyreg.__newobj__ or len(reduced[1]) > 1 or not state:  # type: ignore[attr-defined]
        return new
    if hasattr(type(live), "__setstate__"):
        live.__setstate__(state)
        return live
    own, slots = state if type(state) is tuple else (state, {})
    if own is not None:
        vars(live).clear()
        vars(live).update(own)
    for name, value in slots.items():
        object.__setattr__(live, name, value)
    return live
