"""A value's outline, and the parts of a live value.

An outline says enough about a value to tell later what has changed in it. It holds only numbers,
short texts and code, so it keeps no data alive, and taking one runs none of the user's code.

A value that cannot change is its own outline. Dicts, namespaces, and the user's instances and
classes are split into parts, and lists and sets into items. Arrays, frames and large containers
have a digest. Any other object is known by its identity alone.
"""

import sys
import weakref
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import chain
from math import prod
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeAlias

from callq.shipping.importable import Address, Missing, globals_of, is_own
from callq.shipping.objects.frozen import is_frozen
from callq.wire.messages import SCALARS, TEXTS

# An attribute's name, an item's position, or a dict's key in a tuple of its own.
Step: TypeAlias = str | int | tuple[Any]
Path: TypeAlias = tuple[Step, ...]
Homes: TypeAlias = dict[int, tuple[Address, Path]]  # by id: where each object was first seen

# Data is large beyond either limit. The second also counts the items of nested containers.
MOST_ITEMS, MOST_IN_ALL = 1000, 10_000
_DEEPEST = 20

CONTAINERS = dict, list, tuple, set, frozenset, deque
WRAPPERS = UserDict, UserList, ChainMap  # containers that keep their items in an attribute
_NAMESPACES = {("types", "SimpleNamespace"), ("argparse", "Namespace")}
_ARRAYS = {("builtins", "bytearray"), ("array", "array"), ("numpy", "ndarray")}
_ARRAYS |= {(home, name) for home in ("pandas", "polars") for name in ("DataFrame", "Series")}
_ARRAYS |= {
    ("numpy", "MaskedArray"),
    ("torch", "Tensor"),
    *(("builtins", x) for x in ("str", "bytes")),
}
_REDUCING = {"__new__", "__reduce__", "__reduce_ex__"}


class Form(Enum):
    PARTS = "parts"
    ITEMS = "items"
    DIGEST = "digest"
    IDENTITY = "identity"


class Outline(NamedTuple):
    form: Form
    kind: Any
    id: int
    # By form: the outline at each step; a size and a digest; or a weak reference or None.
    content: Any


class _TooLarge(Exception):
    pass


class Outliner:
    """Outlines the value of one global, and notes what it meets on the way.

    An object whose home is elsewhere is outlined there alone. `digest` gives the digest of large
    data, or None to compare it by size.

    Attributes:
        opened: The path of each object that was split into parts, by its id.
        digested: The objects that have a digest.
        known: The objects that are known by identity alone.
        held: The functions, classes and modules in the value, by id.
        methods: The methods of the classes that were split, each with its name. Not in `held`.
        borrowed: The homes of the objects that were not split here, since they lie elsewhere.
    """

    def __init__(self, address: Address, homes: Homes, digest: Callable[[Any], Any]) -> None:
        self.address, self._homes, self._digest = address, homes, digest
        self.opened: dict[int, Path] = {}
        self.digested: list[Any] = []
        self.known: list[Any] = []
        self.held: dict[int, Any] = {}
        self.methods: list[tuple[str, Any]] = []
        self.borrowed: Homes = {}
        self._items_left: int | None = None  # how many more items the outermost container may hold

    @property
    def elsewhere(self) -> set[Address]:
        """The globals that are home to the borrowed objects."""
        return {address for address, _ in self.borrowed.values()}

    def outline(self, value: Any, path: Path = ()) -> Any:
        kind = type(value)
        if kind in SCALARS or (kind in TEXTS and len(value) <= MOST_IN_ALL):
            return value
        form = _form(kind, value)
        # Equal tuples in different places may be one object by chance.
        home = None if kind in (tuple, frozenset) else home_of(value, self._homes)
        is_elsewhere = home is not None and home != (self.address, path)
        if form is None:
            if issubclass(kind, type) and not is_elsewhere and self._is_defined_here(value, path):
                return self._split(value, path)
            self.held[id(value)] = value
            return value
        if home and is_elsewhere:
            self.borrowed[id(value)] = home
            return self._known(value)
        if form is Form.IDENTITY or id(value) in self.opened:
            return self._known(value)
        if form is Form.DIGEST or (is_a(value, CONTAINERS) and len(value) > MOST_ITEMS):
            return self._whole(value)
        if self._items_left is not None or not (path or is_a(value, CONTAINERS)):
            return self._split(value, path)
        self._items_left, before = MOST_IN_ALL, len(self.opened)
        try:
            return self._split(value, path)
        except _TooLarge:
            self.opened = dict(list(self.opened.items())[:before])
            return self._whole(value)
        finally:
            self._items_left = None

    def _is_defined_here(self, cls: Any, path: Path) -> bool:
        """Whether the module defines this class, at its top or inside another class."""
        is_in_place = not path or cls.__qualname__.split(".")[1:] == list(path)
        return is_in_place and cls.__module__ == self.address[0] and not issubclass(cls, Enum)

    def _split(self, value: Any, path: Path) -> Outline:
        form, parts = parts_of(value)
        if self._items_left is not None:
            self._items_left -= len(parts)
            if self._items_left < 0 or len(path) > _DEEPEST:
                raise _TooLarge
        self.opened[id(value)] = path
        is_class = issubclass(type(value), type)
        self.held[id(value if is_class else type(value))] = value if is_class else type(value)
        for step, part in parts.items():
            if is_class and is_method(part):
                self.methods.append((str(step), part))
            elif type(part) not in SCALARS:
                parts[step] = self.outline(part, (*path, step))
        return Outline(form, type(value), id(value), parts)

    def _whole(self, value: Any) -> Outline:
        self.digested.append(value)
        digest, held = self._digest(value) if is_large(value) else digest_of(value)
        self.held |= held
        return Outline(Form.DIGEST, type(value), id(value), (size_of(value), digest))

    def _known(self, value: Any) -> Outline:
        self.known.append(value)
        code = value if callable(value) or type(value) is MappingProxyType else type(value)
        self.held[id(code)] = code
        try:
            reference = weakref.ref(value)
        except TypeError:
            reference = None
        return Outline(Form.IDENTITY, type(value), id(value), reference)


def is_a(value: Any, kinds: Any) -> bool:
    """Like `isinstance`, which would ask the object for its class and so load a lazy one."""
    return issubclass(type(value), kinds)


def is_method(value: Any) -> bool:
    return type(value) is FunctionType or hasattr(type(value), "__get__")


def _form(kind: type, value: Any) -> Form | None:
    """How the value is outlined. None for code, and for anything else that cannot change."""
    if (form := form_of_class(kind)) is Form.IDENTITY and kind is not object and is_frozen(value):
        return None
    return Form.IDENTITY if form is Form.DIGEST and not _is_in_memory(value) else form


def form_of(value: object) -> Form | None:
    kind: type = type(value)
    return form_of_class(kind)


@lru_cache(maxsize=1 << 13)
def form_of_class(kind: type) -> Form | None:
    if kind is FunctionType or issubclass(kind, type | ModuleType | Enum):
        return None
    key = str(kind.__module__).partition(".")[0], kind.__name__
    if key in _ARRAYS:
        return Form.DIGEST
    if issubclass(kind, CONTAINERS) or kind in WRAPPERS or key in _NAMESPACES:
        return Form.PARTS
    is_users = kind.__module__ == "__main__" or is_own(globals_of(kind.__module__).get("__file__"))
    if not is_users or any(map(_is_native, kind.__mro__[:-1])):
        return Form.IDENTITY
    # An instance that is hashed by value, and is made in its own way, has only caches to change.
    is_a_value = kind.__hash__ not in (None, object.__hash__) and not is_plain(kind)
    return Form.IDENTITY if is_a_value else Form.PARTS


def _is_native(cls: type) -> bool:
    is_a_namespace = (cls.__module__, cls.__name__) in _NAMESPACES
    return type(vars(cls).get("__new__")) is BuiltinFunctionType and not is_a_namespace


def is_plain(kind: type) -> bool:
    """Whether an instance's parts are all its state."""
    bases = (base for base in kind.__mro__[:-1] if base.__module__ not in sys.stdlib_module_names)
    return all(_REDUCING.isdisjoint(vars(base)) for base in bases)


def _is_in_memory(array: Any) -> bool:
    """False for a read-only array, or a large or GPU tensor, which may be costly to read."""
    if type(array).__name__ == "Tensor":
        return bool(array.is_cpu and array.numel() <= MOST_IN_ALL)
    return type(array).__name__ != "ndarray" or bool(array.flags.writeable)


def size_of(value: Any) -> Any:
    return tuple(value.shape) if hasattr(type(value), "shape") else _length(value)


def _length(value: Any) -> int:
    return len(value) if is_a(value, (*CONTAINERS, *TEXTS)) or is_array(value) else 0


def is_array(value: Any) -> bool:
    return form_of(value) is Form.DIGEST


def is_large(value: Any) -> bool:
    """Whether a value that has a digest is too large to digest at every `submit`."""
    size = size_of(value)
    return (prod(size) if type(size) is tuple else size) > MOST_IN_ALL or not is_array(value)


def digest_of(value: Any) -> tuple[bytes | None, dict[int, Any]]:
    """The value's digest, and the code that it holds, by id."""
    from callq.shipping.modules import digests  # few imports need it

    return digests.of(value, _reduce)


def _reduce(value: Any) -> Any:
    """What stands for an object in large data: its parts, itself if it is an array, or None."""
    form = _form(type(value), value)
    return value if form is Form.DIGEST else parts_of(value)[1] if form is Form.PARTS else None


def by_size(_: Any) -> tuple[None, dict[int, Any]]:
    return None, {}


# Reading and writing the parts of a live object.


def parts_of(value: Any) -> tuple[Form, dict[Step, Any]]:
    """A value's parts, by step.

    Each container is copied at once, in case a thread is editing it.
    """
    kind: Any = type(value)
    if is_a(value, type):
        return Form.PARTS, {k: x for k, x in vars(value).copy().items() if is_a_place(k, x)}
    form, parts = Form.PARTS, dict[Step, Any]()
    if issubclass(kind, dict):
        items = list(dict.items(value) if kind.__module__ != "collections" else value.items())
        if all(type(key) is str or _is_a_key(key) for key, _ in items):
            parts = {(key,): item for key, item in items}
        else:
            form, parts = Form.ITEMS, dict(enumerate(chain.from_iterable(items)))
    elif issubclass(kind, CONTAINERS):
        base: Any = next(each for each in CONTAINERS if issubclass(kind, each))
        form, parts = Form.ITEMS, dict(enumerate(list(base.__iter__(value))))
        parts |= {"maxlen": deque.maxlen.__get__(value)} if base is deque else {}
    if kind.__dictoffset__:
        parts |= own_dict(value).copy()
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            parts[name] = slot.__get__(value)
    return form, parts


def own_dict(value: Any) -> dict[Any, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def is_a_place(name: str, value: Any) -> bool:
    """False for the special names under which Python and libraries keep their own records."""
    return type(name) is str and (name[:2] != "__" or (callable(value) and not is_a(value, type)))


def _is_a_key(key: Any) -> bool:
    """Whether a dict's key is plain enough to name a part in a message."""
    kind = type(key)
    return (
        kind is str
        or kind in (int, bool, bytes)
        or key is None
        or (kind is tuple and all(map(_is_a_key, key)))
    )


@lru_cache(maxsize=1 << 12)
def _slots(kind: type) -> dict[str, Any]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base) or base is defaultdict)
    found = ((name, x) for base in bases for name, x in vars(base).items())
    return {name: x for name, x in found if type(x) is MemberDescriptorType}


def part_at(value: Any, path: Path) -> Any:
    for step in path:
        if form_of(value) is not Form.PARTS and not is_a(value, type | ModuleType):
            return Missing
        if type(step) is tuple:
            value = dict.get(value, step[0], Missing) if is_a(value, dict) else Missing
        elif issubclass(type(value), type | ModuleType):
            value = vars(value).get(step, Missing)
        else:
            value = parts_of(value)[1].get(step, Missing)
    return value


def value_at(address: Address, path: Path = ()) -> Any:
    return part_at(globals_of(address[0]).get(address[1], Missing), path)


def overlap(one: Path, other: Path) -> bool:
    """Whether one of these paths lies within the other."""
    return one[: len(other)] == other[: len(one)]


def home_of(value: Any, homes: Homes) -> tuple[Address, Path] | None:
    """The object's home, or None. The home is checked, since an id may have been reused."""
    home = homes.get(id(value))
    return home if home and value_at(*home) is value else None


def put(holder: Any, step: Any, value: Any) -> None:
    """Set an attribute past any hook of its class, as pickle does. `Missing` removes the part."""
    kind: Any = type(holder)
    if is_a(holder, type) and value is Missing:
        type.__delattr__(holder, step)
    elif is_a(holder, type):
        type.__setattr__(holder, step, value)
    elif type(step) is int:
        holder[step] = value
    elif slot := _slots(kind).get(step):
        slot.__delete__(holder) if value is Missing else slot.__set__(holder, value)
    else:
        mapping, key = (holder, step[0]) if type(step) is tuple else (own_dict(holder), step)
        mapping.pop(key, None) if value is Missing else mapping.__setitem__(key, value)


def refill(container: Any, items: Any) -> bool:
    """Exchange what a built-in container holds. False if it is something else."""
    if not is_a(container, dict | set | list | deque | bytearray):
        return False
    container.clear()
    fill = container.update if is_a(container, dict | set) else container.extend
    fill(items)
    return True


# Reading an outline.


def identity(outline: Any) -> int:
    """The id of the value, or 0 if an equal one would do as well."""
    if type(outline) is Outline:
        return outline.id
    return id(outline) if callable(outline) else 0


def outline_at(outline: Any, path: Path) -> Any:
    for step in path:
        is_split = type(outline) is Outline and outline.form in (Form.PARTS, Form.ITEMS)
        outline = outline.content.get(step, Missing) if is_split else Missing
    return outline


def rebuild(outline: Any) -> Any:
    """A value that has this outline. Raises LookupError if too little was kept of it."""
    if type(outline) is not Outline:
        return outline
    form, kind, _, content = outline
    if form is Form.IDENTITY and content and (value := content()) is not None:
        return value
    if form is Form.ITEMS and kind in (list, tuple, set, frozenset):
        return kind(map(rebuild, content.values()))
    if form is not Form.PARTS or not is_plain(kind) or issubclass(kind, type):
        raise LookupError(kind)
    value = kind.__new__(kind)
    for step, part in content.items():
        put(value, step, rebuild(part))
    return value
