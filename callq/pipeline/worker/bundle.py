"""A target's code, packed with all that a worker needs to prove that it runs that very code."""

import os
import sys
import uuid
from dataclasses import dataclass, field
from typing import Any

from callq.pipeline.code import kinds
from callq.pipeline.code.configuration import values_in
from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.code.origins import travels_by_name
from callq.pipeline.code.slots import ABSENT
from callq.pipeline.code.top_level import Configuration
from callq.pipeline.values import Names
from callq.pipeline.worker import copying
from callq.shipping.objects import imported
from callq.shipping.objects.strings import Name

Tied = tuple[str, dict[str, Any]]
"""A statement and its globals, which travel in one pickle with the code."""


@dataclass
class CodeBundle:
    home: str
    copied: set[str]
    """The user's modules that a worker cannot import. Their code comes anew with every task."""
    imported: list[str]
    packages: set[str]
    passed: frozenset[Name]
    roots: tuple[str, ...]
    expected: dict[str, str] = field(default_factory=dict)
    """The parts that the worker supplies itself, and so has to check."""
    indirect: set[str] = field(default_factory=set)
    """Those that it may lack, because a script's annotations lead to them only in the caller."""
    setters: dict[str, list[tuple[str, bytes]]] = field(default_factory=dict)
    """The statements of copied modules that configure a library, with the globals that they use."""
    unrepeated: list[Configuration] = field(default_factory=list)
    """Those that a worker cannot run."""
    code: bytes = b""
    state: bytes = b""
    """The caller's values, for the slots where the worker finds others."""
    sharing: dict[str, set[str]] = field(default_factory=dict)
    problem: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    folder: str = field(default_factory=os.getcwd)


def pack(
    roots: list[Any],
    reach: Fingerprint,
    names: Names,
    home_is_script: bool,
    configurations: list[Configuration],
) -> CodeBundle:
    home = reach.origins.home
    modules = *reach.modules.values(), home, *(each.module for each in configurations)
    own = {name for name in modules if name and reach.origins.is_own(name)}
    copied = {
        name for name in own if not travels_by_name(name) or (name == home and home_is_script)
    }
    bundle = CodeBundle(
        home,
        copied,
        sorted(own - copied),
        reach.packages,
        reach.passed,
        reach.origins.roots,
        indirect=reach.indirect,
        sharing=reach.sharing,
    )
    links = _links(reach, copied)
    data = {label: slot.get() for label, slot in reach.slots.items() if slot.holds_data}
    bundle.expected = {
        label: digest
        for label, digest in reach.parts.items()
        if reach.modules.get(label) not in (*copied, "") or (links and label in data)
    }
    state = {label: value for label, value in data.items() if label in bundle.expected}
    with copying.by_value(copied):
        tied = _add_setters(bundle, [x for x in configurations if x.module in copied], reach)
        try:
            bundle.code = _code(roots, reach, names, copied, links, tied)
        except Exception as error:
            bundle.problem = f"{_culprit(reach, copied)} cannot be sent to a worker: {error}"
        try:
            bundle.state = copying.dump(state, names)
        except Exception:
            bundle.state = copying.dump(_picklable(state, names), names)
    return bundle


def _add_setters(
    bundle: CodeBundle, setters: list[Configuration], reach: Fingerprint
) -> list[Tied]:
    """Returns those that register one of the target's classes, of which each load makes a copy."""
    classes = {id(each) for each in reach.definitions.values() if isinstance(each, type)}
    tied = []
    for each in setters:
        used = values_in(each.module, [name.partition(".")[0] for name in each.names])
        if not (each.can_be_repeated and _can_dump(used)):
            bundle.unrepeated += [each] if each.is_needed else []
        elif classes.isdisjoint(map(id, used.values())):
            bundle.setters.setdefault(each.library, []).append((each.text, copying.dump(used)))
        else:
            tied.append((each.text, used))
    return tied


def _code(
    roots: list[Any],
    reach: Fingerprint,
    names: Names,
    copied: set[str],
    links: copying.Links,
    tied: list[Tied],
) -> bytes:
    definitions = *reach.definitions.values(), *reach.caches
    table = {name: each for each in definitions if (name := names.name_of(each))}
    unlisted = [
        (function, _picklable({name: function.__globals__[name] for name in wanted}))
        for function, wanted in reach.unlisted
        if function.__globals__.get("__name__") in copied
    ]
    script = {each.__qualname__: each for each in table.values() if each.__module__ == "__main__"}
    for label, slot in reach.slots.items():
        if slot.is_global and reach.modules[label] == "__main__" and slot.get() is not ABSENT:
            is_sent_anyway = not reach.unlisted and label not in reach.indirect
            if is_sent_anyway or _can_dump(slot.get()):
                script[slot.key] = slot.get()
    return copying.dump((roots, table, unlisted, script, tied), links=links)


def _links(reach: Fingerprint, copied: set[str]) -> copying.Links:
    """Objects that a script imported from a module, and that must still be that module's own."""
    held = {id(slot.get()) for label, slot in reach.slots.items() if reach.modules[label] in copied}
    links = {
        id(slot.get()): (reach.modules[label], slot.key)
        for label, slot in reach.slots.items()
        if slot.is_global and reach.modules[label] not in copied
        if id(slot.get()) in held and kinds.has_identity(slot.get())
    }
    # One that cannot be pickled, such as a registry of units, has no other way to a worker.
    imported.index.update(reread=bool(reach.unknown))
    for value in (x.get() for label, x in reach.slots.items() if reach.parts[label] == "unknown"):
        if (address := imported.address_of(value, False)) and address[0] not in copied:
            links[id(value)] = address
    return links


def _picklable(values: dict[str, Any], names: Names | None = None) -> dict[str, Any]:
    return {key: value for key, value in values.items() if _can_dump(value, names)}


def _can_dump(value: Any, names: Names | None = None) -> bool:
    try:
        copying.dump(value, names)
    except Exception:
        return False
    return True


def _culprit(reach: Fingerprint, copied: set[str]) -> str:
    """The last that fails to pickle, since a helper fails along with any value that it uses."""
    suspects = (label for label in reversed(reach.slots) if reach.modules[label] in copied)
    return next(
        (label for label in suspects if not _can_dump(reach.slots[label].get())), "its code"
    )
