"""The places that a task's own code stores to, which stay the worker's.

A caller that has used a module has set its flags, such as `_state["ready"] = True`. A worker that
was given those flags would skip its own start-up. So exactly these mark a place:

- a store to a global;
- a store to an attribute, by its name;
- a store to an item of a chain that starts at a global or at `self`;
- a method that edits a dict, a list, a set or a deque, on such a chain.

A method's code counts only if reached code names it, and `__init__` never. No alias is followed.
"""

from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from callq.shipping.importable import Missing
from callq.shipping.modules import bytecode, comparing, outlines
from callq.shipping.modules.bytecode import ANY_KEY, Chain
from callq.shipping.modules.comparing import Change
from callq.shipping.modules.outlines import Outline
from callq.shipping.modules.reach import CodeBody, Place, Reach, names_in


def method_name(qualname: str) -> str:
    """The method's name in a qualified name. Empty for a plain function."""
    owner, _, name = qualname.rpartition(".")
    return "" if not owner or owner.endswith(">") else name


def markers(place: Place, change: Change, named: Reach) -> Iterator[CodeBody]:
    """The code in `named` that marks a changed part as the worker's."""
    trail = [outlines.value_at(place.address, change.path[:n]) for n in range(len(change.path) + 1)]
    attributes = {step for step in change.path if type(step) is str}
    others = named.places.values()
    aliases = (x.name for x in others if x.contents and place.address in x.contents.elsewhere)
    for body, code, method in _pieces_that_name({place.name, *attributes, *aliases}, named):
        uses = bytecode.uses(code)
        stored = [chain for chain in uses.chains if chain.is_stored]
        of_self = {x.steps[0] for x in stored if method and x.name == method.co_varnames[0]}
        if (
            (place.name in uses.stored_globals and body.values is place.baseline.values)
            or place.name in uses.stored_attributes - of_self  # `self` is never a module
            or not attributes.isdisjoint(uses.stored_attributes)
            or any(
                _edits(start, chain, place, change, trail)
                for chain in stored
                for start in _starts(chain, body, method, trail)
            )
        ):
            yield body


def _pieces_that_name(
    words: set[str], named: Reach
) -> Iterator[tuple[CodeBody, CodeType, CodeType | None]]:
    """Each function that has one of these names in it, with the method that it lies in.

    All of a script's functions count, since a script may know a value by any name.
    """
    for body in named.bodies.values():
        is_script = "__name__" in body.values and body.values["__name__"] not in named.modules
        if not is_script and words.isdisjoint(names_in(body.code)[0]):
            continue
        pending: list[tuple[CodeType, CodeType | None]] = [(body.code, None)]
        for code, method in pending:
            name = method_name(code.co_qualname) if code.co_argcount else ""
            if name == "__init__" or (name and code is not body.code and name not in named.words):
                continue
            method = code if name else method
            if is_script or not words.isdisjoint(code.co_names):
                yield body, code, method
            if not body.is_import:
                pending += ((each, method) for each in code.co_consts if type(each) is CodeType)


def _starts(
    chain: Chain, body: CodeBody, method: CodeType | None, trail: list[Any]
) -> Iterator[Any]:
    """The objects that a chain's first name may stand for.

    `self` may be any object of its class.
    """
    if chain.is_global:
        yield body.values.get(chain.name)
    elif method and chain.name == method.co_varnames[0]:
        owner = method.co_qualname.rpartition(".")[0]
        for each in trail:
            classes = (each if issubclass(type(each), type) else type(each)).__mro__
            yield from [each] if any(cls.__qualname__ == owner for cls in classes) else ()


def _edits(holder: Any, chain: Chain, place: Place, change: Change, trail: list[Any]) -> bool:
    """Whether the chain, starting at `holder`, ends in an item at or around the changed part."""
    if type(chain.steps[-1]) is str:
        return False
    old = outlines.outline_at(place.baseline.outlines.get(place.name, Missing), change.path)
    for position, step in enumerate(chain.steps, 1):
        if type(step) is str:
            holder = _attribute(holder, step)
            continue
        if outlines.is_a(holder, outlines.WRAPPERS):
            return any(each is holder for each in trail[:-1])
        is_array = outlines.is_array(holder) and not chain.by_method  # a frame's `add` only reads
        if not outlines.is_a(holder, outlines.CONTAINERS) and not is_array:
            return False
        # A worker has an object of its own to store to only if its import made one.
        if holder is trail[-1] and change.action is not comparing.Action.COPY:
            return type(old) is Outline and old.kind is type(holder)
        if step == ANY_KEY or position == len(chain.steps) or not outlines.is_a(holder, dict):
            around = (x for each, x in zip(trail, change.path, strict=False) if each is holder)
            return any(
                type(x) is int or (type(x) is tuple and step in (x, ANY_KEY)) for x in around
            )
        holder = dict.get(holder, step[0])
    return False


def _attribute(holder: Any, name: str) -> Any:
    kind = type(holder)
    classes = () if kind is ModuleType else (holder if issubclass(kind, type) else kind).__mro__
    found = (outlines.part_at(each, (name,)) for each in (holder, *classes))
    return next((each for each in found if each is not Missing), None)
