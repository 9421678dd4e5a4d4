"""Taking a function apart to send it by value. Where its globals come from is up to the sender."""

from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

_ATTRIBUTES = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__"


def attributes(function: FunctionType) -> dict[str, Any]:
    """A function's attributes but for its code, globals and cells, copied against other threads."""
    found = {name: getattr(function, name) for name in _ATTRIBUTES}
    found["__kwdefaults__"] = function.__kwdefaults__ and dict(function.__kwdefaults__)
    found["__dict__"] = dict(function.__dict__)
    with suppress(ImportError, NameError):  # from 3.14 they are evaluated here, and may fail
        found["__annotations__"] = dict(function.__annotations__)
    return found


def fill(function: FunctionType, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(function, name, value)


def cell_values(closure: tuple[CellType, ...] | None) -> list[Any]:
    """What the cells hold, leaving out those that are not yet assigned."""
    values = []
    for cell in closure or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            continue
    return values


def reduce_cell(contents: list[Any]) -> Any:
    """A cell travels as an object of its own, so that closures which share a cell still do."""
    return _new_cell, (), contents, None, None, _fill_cell


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
