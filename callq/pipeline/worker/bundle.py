"""A target's code, packed with all that a worker needs to prove that it runs that very code."""

import os
import sys
import uuid
from dataclasses import dataclass, field
from typing import Any

from callq.pipeline.code import kinds, statements
from callq.pipeline.code.effects import Effect
from callq.pipeline.code.fingerprint import Fingerprint
from callq.pipeline.code.home import Home
from callq.pipeline.code.origins import travels_by_name
from callq.pipeline.code.slots import ABSENT
from callq.pipeline.values import Names
from callq.pipeline.worker import copying
from callq.pipeline.worker.script import Script
from callq.shipping.objects import imported
from callq.shipping.objects.strings import Name
from callq.shipping.settings.process import FIRST_ARGV, FIRST_FOLDER


@dataclass
class CodeBundle:
    home: str
    copied: set[str]
    """The user's modules that a worker cannot import. Their code is sent with every task."""
    imported: list[str]
    packages: set[str]
    passed: frozenset[Name]
    roots: tuple[str, ...]
    expected: dict[str, str] = field(default_factory=dict)
    """The parts that the worker supplies itself, and so has to check."""
    indirect: set[str] = field(default_factory=set)
    """Parts that the worker may lack, because only the caller has the script's annotations."""
    script: Script | None = None
    """The pipeline's file, if it has statements that count, and no import would find it."""
    code: bytes = b""
    state: bytes = b""
    """The caller's values, to put in the slots where the worker has other values."""
    sharing: dict[str, set[str]] = field(default_factory=dict)
    problem: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    folder: str = field(default_factory=os.getcwd)


def pack(
    roots: list[Any], reach: Fingerprint, names: Names, home: Home, effects: list[Effect]
) -> CodeBundle:
    effective = {each.module for each in effects if each.is_in_workers}
    modules = *reach.modules.values(), home.name, *effective
    own = {name for name in modules if name and reach.origins.is_own(name)}
    copied = {
        x for x in own if not travels_by_name(x) or (x == home.name and not home.is_importable)
    }
    script = None
    if home.name in copied & effective:
        file, package = home.values["__file__"], home.values["__package__"]
        start = FIRST_FOLDER, FIRST_ARGV
        script = Script(home.name, file, home.source, package, home.last_line, *start)
        # A library has the imported script's classes, so the target must have those very ones.
        copied -= {home.name} if not _needs_the_guard(reach, home) else set()
    bundle = CodeBundle(
        home.name,
        copied,
        sorted(own - copied - ({home.name} if script else set())),
        reach.packages,
        reach.passed,
        reach.origins.roots,
        indirect=reach.indirect,
        script=script,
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
    with copying.by_value(copied, script.name if script and script.name not in copied else None):
        try:
            bundle.code = _code(roots, reach, names, copied, links)
        except Exception as error:
            bundle.problem = f"{_culprit(reach, copied)} cannot be sent to a worker: {error}"
        try:
            bundle.state = copying.dump(state, names)
        except Exception:
            bundle.state = copying.dump(_picklable(state, names), names)
    return bundle


def _needs_the_guard(reach: Fingerprint, home: Home) -> bool:
    """Whether the code uses a name that the script binds under its guard, where no import goes."""
    names = {slot.key for slot in reach.slots.values() if slot.holder is home.values}
    names |= {getattr(x, "__qualname__", "").partition(".")[0] for x in reach.definitions.values()}
    return not names.isdisjoint(statements.read(home.source).guarded_names)


def _code(
    roots: list[Any], reach: Fingerprint, names: Names, copied: set[str], links: copying.Links
) -> bytes:
    definitions = *reach.definitions.values(), *reach.caches
    table = {name: each for each in definitions if (name := names.name_of(each))}
    unlisted = [
        (function, _picklable({name: function.__globals__[name] for name in wanted}))
        for function, wanted in reach.unlisted
        if function.__globals__.get("__name__") in copied
    ]
    script = {each.__qualname__: each for each in table.values() if each.__module__ == "__main__"}
    for label, slot in reach.slots.items() if "__main__" in copied else ():
        if slot.is_global and reach.modules[label] == "__main__" and slot.get() is not ABSENT:
            is_sent_anyway = not reach.unlisted and label not in reach.indirect
            if is_sent_anyway or can_dump(slot.get()):
                script[slot.key] = slot.get()
    return copying.dump((roots, table, unlisted, script), links=links)


def _links(reach: Fingerprint, copied: set[str]) -> copying.Links:
    """Objects that a script imported from a module, and that must still be that module's own."""
    held = {id(slot.get()) for label, slot in reach.slots.items() if reach.modules[label] in copied}
    links = {
        id(slot.get()): (reach.modules[label], slot.key)
        for label, slot in reach.slots.items()
        if slot.is_global and reach.modules[label] not in copied
        if id(slot.get()) in held and kinds.has_identity(slot.get())
    }
    # An object that cannot be pickled, such as a registry of units, can travel only as a link.
    imported.index.update(reread=bool(reach.unknown))
    for value in (x.get() for label, x in reach.slots.items() if reach.parts[label] == "unknown"):
        if (address := imported.address_of(value, False)) and address[0] not in copied:
            links[id(value)] = address
    return links


def _picklable(values: dict[str, Any], names: Names | None = None) -> dict[str, Any]:
    return {key: value for key, value in values.items() if can_dump(value, names)}


def can_dump(value: Any, names: Names | None = None) -> bool:
    try:
        copying.dump(value, names)
    except Exception:
        return False
    return True


def _culprit(reach: Fingerprint, copied: set[str]) -> str:
    """The last slot that fails to pickle, since a helper fails along with any value it uses."""
    suspects = (label for label in reversed(reach.slots) if reach.modules[label] in copied)
    return next((label for label in suspects if not can_dump(reach.slots[label].get())), "its code")
