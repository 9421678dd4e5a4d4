"""Making a worker's assignments visible, even those that change nothing.

A name that the worker has assigned is the worker's. But `COUNT = 0` leaves no trace if the name
already held 0, and Python has no hook for it. So in the code that a worker gets, each such
assignment is followed by a second one, to a mark among the globals. The worker collects the marks
later.
"""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

_MARK = "<assigned> "


def marked(code: CodeType, values: dict[str, Any]) -> CodeType:
    """The code with marks added. `values` are its globals, which show which names are classes."""
    constants = [marked(c, values) if type(c) is CodeType else c for c in code.co_consts]
    code = code.replace(co_consts=tuple(constants))
    instructions = (each for each in dis.get_instructions(code) if each.opcode != dis.EXTENDED_ARG)
    steps = [(each.opname, each.argval) for each in instructions]
    if not any(_mark_for(*pair, values) for pair in pairwise(steps)):
        return code
    from bytecode import Bytecode, Instr

    listing = Bytecode.from_code(code)
    rewritten: list[Any] = []
    last: tuple[str, Any] = "", None
    for each in listing:
        rewritten.append(each)
        step: tuple[str, Any] = (each.name, each.arg) if isinstance(each, Instr) else ("", None)
        if isinstance(each, Instr) and (mark := _mark_for(last, step, values)):
            holder = last if step[0] == "STORE_ATTR" else ("LOAD_CONST", None)
            if "LOAD_FAST" in holder[0]:  # from 3.13 it may also load or store another variable
                holder = "LOAD_FAST", "cls"
            rewritten += (
                Instr(*holder, location=each.location),
                Instr("STORE_GLOBAL", mark, location=each.location),
            )
        last = step
    listing[:] = rewritten
    return listing.to_code()


def _mark_for(last: tuple[str, Any], step: tuple[str, Any], values: dict[str, Any]) -> str | None:
    """The mark for `NAME = ...`, `Class.name = ...` or `cls.name = ...`. None for other code."""
    operation, name = step
    if operation == "STORE_GLOBAL" and not name.startswith(_MARK):
        return f"{_MARK}{name}"
    is_global = last[0] == "LOAD_GLOBAL"
    if operation == "STORE_ATTR" and (
        is_global or "LOAD_FAST" in last[0] or last[0] == "LOAD_DEREF"
    ):
        holder = last[1][-1] if type(last[1]) is tuple else getattr(last[1], "name", last[1])
        if issubclass(type(values.get(holder)), type) if is_global else holder == "cls":
            return f"{_MARK}{holder}.{name}"
    return None


def collect(values: dict[str, Any]) -> Iterator[tuple[Any, str]]:
    """Removes the marks from some globals. Yields each name's class, or None, and the name."""
    for mark in [name for name in list(values) if name.startswith(_MARK)]:
        yield values.pop(mark), mark.removeprefix(_MARK).rpartition(".")[2]
