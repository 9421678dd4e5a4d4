"""What SQLAlchemy's models need beyond their class statements.

The models of one base name each other in strings and share one `MetaData`, so they travel together,
and a table that belongs to that metadata must arrive as a part of the worker's.
"""

import sys
from typing import Any

from callq.shipping.objects import classes


def _base_of(cls: Any) -> Any:
    """The declarative base that a class is or descends from, if any."""
    registry = getattr(sys.modules.get("sqlalchemy.orm"), "registry", None)
    if registry is None or not issubclass(type(cls), type):
        return None
    return next((x for x in cls.__mro__ if isinstance(vars(x).get("registry"), registry)), None)


def is_model(cls: Any) -> bool:
    return _base_of(cls) is not None


def related(cls: type) -> list[type]:
    if (base := _base_of(cls)) is None:
        return []
    mapped = [mapper.class_ for mapper in base.registry.mappers]
    return sorted(filter(classes.goes_by_value, mapped), key=lambda each: each.__qualname__)


def base_call(cls: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """How to make a base that `declarative_base()` made, since that has no class statement."""
    if _base_of(cls) is not cls or not cls.__module__.startswith("sqlalchemy."):
        return None
    metadata = cls.metadata
    return _new_base, (cls.__name__, cls.__bases__, metadata.schema, metadata.naming_convention)


def _new_base(name: str, bases: Any, schema: Any, naming_convention: Any) -> Any:
    from sqlalchemy import MetaData, orm

    metadata = MetaData(schema, naming_convention=naming_convention)
    return orm.declarative_base(metadata=metadata, cls=bases, name=name)


def loose_tables(cls: Any) -> Any:
    """For a base: a function that adds the tables that no model maps, and those tables.

    Else None.
    """
    if _base_of(cls) is not cls:
        return None
    tables = cls.metadata.tables.values()
    return _add_tables, [_detached(table) for table in tables if _model_of(cls, table) is None]


def _add_tables(base: Any, tables: list[Any]) -> None:
    for table in tables:
        _table(base, table)


def reduce_schema(obj: Any) -> Any:
    """Reduces the metadata of a script's base, and the tables in it. None for anything else."""
    kind = type(obj)
    if kind.__name__ not in ("Table", "MetaData") or kind.__module__ != "sqlalchemy.sql.schema":
        return None
    metadata = getattr(obj, "metadata", obj)
    values = list(getattr(sys.modules.get("__main__"), "__dict__", {}).values())
    bases = (base for value in values if (base := _base_of(value)))
    if (base := next((each for each in bases if each.metadata is metadata), None)) is None:
        return None
    if obj is metadata:
        return getattr, (base, "metadata")
    if (model := _model_of(base, obj)) is not None:
        return getattr, (model, "__table__")
    return _table, (base, _detached(obj))


def _model_of(base: Any, table: Any) -> Any:
    return next((x.class_ for x in base.registry.mappers if x.local_table is table), None)


def _detached(table: Any) -> Any:
    return table.to_metadata(type(table.metadata)())


def _table(base: Any, table: Any) -> Any:
    tables = base.metadata.tables
    return tables[table.key] if table.key in tables else table.to_metadata(base.metadata)
