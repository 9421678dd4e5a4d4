"""The kinds of Python object that a fingerprint has to treat in a way of their own."""

import enum
import functools
import inspect
import logging
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

from callq.pipeline.code.digest import is_atom
from callq.shipping.importable import is_named
from callq.shipping.objects import imported
from callq.shipping.objects.stdlib import LOCKS

# These find code by a name that is only known at run time.
DYNAMIC = (
    *("builtins.eval", "builtins.exec", "builtins.globals", "builtins.__import__"),
    *("importlib.import_module", "importlib.__import__", "importlib.reload", "importlib.util.spec"),
    *("importlib.machinery", "_frozen_importlib", "pkgutil.", "pydoc.locate", "runpy."),
    *("sys.modules", "sys.path", "site.addsitedir"),
    *("cloudpickle.load", "dill.load"),  # They load functions whose modules no class names.
)
DYNAMIC_ATTRIBUTES = {"__subclasses__", "__globals__", "f_globals"}
# The workers that these start import the user's files, and read others, for themselves.
POOLS = {"TaskQueue", "Controller", "Pool", "Process", "ProcessPoolExecutor", "Parallel"}
# Code that uses one of these names may read docstrings and annotations.
INTROSPECTION = {
    *("__doc__", "getdoc", "signature"),
    *("__annotations__", "get_annotations", "get_type_hints"),
}
MODULE_BOOKKEEPING = {"__name__", "__builtins__", "__cached__", "__loader__", "__spec__"}

_INERT = (
    *LOCKS,
    *(threading.Barrier, threading.Condition, threading.Event, threading.Semaphore),
    *(logging.Logger, logging.Handler),
)
_INERT_IN_LIBRARIES = {("rich.console", "Console"), ("loguru._logger", "Logger")}
# Users add accessors to these classes.
_EXTENSIBLE = {
    "pandas": ("DataFrame", "Series", "Index"),
    "polars": ("DataFrame", "LazyFrame", "Series", "Expr"),
    "xarray": ("Dataset", "DataArray"),
}
_COMPILED_FUNCTIONS = {"cython_function_or_method", "fused_cython_function", "ufunc"}
_CLASS_BOOKKEEPING = {
    *("__module__", "__doc__", "__firstlineno__", "__static_attributes__", "__slotnames__"),
    *("__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__"),
    "__classdictcell__",
    *("__abstractmethods__", "_abc_impl", "__signature__", "_value2member_map_", "_member_map_"),
    # pydantic derives these from the rest of the class, and puts memory addresses in them.
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
    *("__pydantic_decorators__", "__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
}
_MUTABLE_TYPE_MASK, _MUTABLE_TYPE = 0x300, 0x200  # A heap type, not marked immutable.


def public_name(package: str) -> str:
    """Python's own modules take their functions from others, as `csv` does from `_csv`."""
    if package in ("posix", "nt", "posixpath", "ntpath", "genericpath"):
        return "os"
    return package[1:] if package[0] == "_" and package[1:] in sys.stdlib_module_names else package


def is_inert(value: object) -> bool:
    """Whether no result can depend on the object's state."""
    kind = type(value)
    return issubclass(kind, _INERT) or (kind.__module__, kind.__name__) in _INERT_IN_LIBRARIES


def is_marker(value: object, is_own: Callable[[str], bool]) -> bool:
    """Whether the value is a bare `object()`, or an empty instance of one of the user's classes."""
    kind = type(value)
    plain = all(is_own(str(base.__module__)) for base in kind.__mro__[:-1])
    return plain and object.__getstate__(value) is None


def has_identity(value: Any) -> bool:
    """Whether the value is mutable data, so that it matters which parts share it."""
    named = callable(value) or isinstance(value, enum.Enum | ModuleType)
    return not (named or is_atom(value) or isinstance(value, tuple))


def is_patch(value: object, is_own: Callable[[str], bool]) -> bool:
    """Whether an attribute of a library's module is a function of the user's."""
    module = value.__globals__.get("__name__") if type(value) is FunctionType else None
    return module in sys.modules and is_own(str(module))


def extensions(names: set[str], is_own: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """The user's accessors and methods on the classes of data frames that have one of `names`."""
    for package, titles in _EXTENSIBLE.items():
        for title in titles:
            host = getattr(sys.modules.get(package), title, object)
            for name in sorted(names & vars(host).keys()):
                value = getattr(host, name, None)
                if isinstance(value, type | FunctionType) and value.__module__ in sys.modules:
                    yield from [(f"{package}.{title}.{name}", value)] * is_own(value.__module__)


def c_recipe(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The call that makes a ctypes array, pointer or function type, which no module defines."""
    ctypes = sys.modules.get("ctypes")
    if ctypes is None or not isinstance(value, type) or is_named(value):
        return None
    match type(value).__name__:
        case "PyCArrayType":
            return operator.mul, (vars(value)["_type_"], vars(value)["_length_"])
        case "PyCPointerType":
            return ctypes.POINTER, (vars(value)["_type_"],)
        case "PyCFuncPtrType" if value.__name__ == "CFunctionType":
            return ctypes.CFUNCTYPE, (vars(value)["_restype_"], *vars(value)["_argtypes_"])
    return None


def is_of_an_orm(attribute: object) -> bool:
    """SQLAlchemy's parts of a model cannot be pickled, and change as they are used."""
    return str(type(attribute).__module__).startswith("sqlalchemy.")


def is_compiled(module: object) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return str(file).endswith(tuple(EXTENSION_SUFFIXES))


def compiled_in(value: Any) -> ModuleType | None:
    """The module of a function written in C, in Cython or as a numpy ufunc."""
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType):
        return value.__self__
    if type(value).__name__ not in _COMPILED_FUNCTIONS:
        return None
    if module := getattr(value, "__module__", None):
        return sys.modules.get(module)
    compiled = (each for each in list(sys.modules.values()) if is_compiled(each))
    return next((each for each in compiled if vars(each).get(value.__name__) is value), None)


def is_generated(cls: type) -> bool:
    """Whether a library made this class to order, as `make_dataclass` does."""
    made_to_order = "<locals>" in cls.__qualname__ or cls.__module__ in sys.stdlib_module_names
    mutable = cls.__flags__ & _MUTABLE_TYPE_MASK == _MUTABLE_TYPE
    return made_to_order and mutable and not is_named(cls)


def find(namespace: dict[str, Any], qualname: str) -> Any:
    first, *rest = qualname.split(".")
    return functools.reduce(
        lambda found, name: getattr(found, name, None), rest, namespace.get(first)
    )


def process_wide(value: object) -> tuple[str, str] | None:
    """The module and name of an object of which each process must use its own."""
    if address := imported.process_wide(value):
        return address
    if value is getattr(sys.modules.get("loguru"), "logger", DYNAMIC):
        return "loguru", "logger"
    if inspect.isroutine(value):  # `random.random` is a method of a hidden generator.
        name = getattr(value, "__name__", "")
        for module in ("random", "numpy.random"):
            if getattr(sys.modules.get(module), name, None) is value:
                return module, name
    return None


def public_globals(namespace: dict[str, Any]) -> list[str]:
    return sorted(
        name
        for name, value in namespace.items()
        if (not name.startswith("__") or name in ("__getattr__", "__all__", "__version__"))
        and not is_pipeline(value)
    )


def is_pipeline(value: object) -> bool:
    return str(type(value).__module__).startswith("callq.pipeline")


def class_attributes(cls: type) -> list[str]:
    return sorted(
        name
        for name, value in vars(cls).items()
        if name not in _CLASS_BOOKKEEPING
        and not isinstance(value, GetSetDescriptorType | MemberDescriptorType)
        and type(value).__name__ != "CField"  # ctypes derives these from `_fields_`.
        and not is_of_an_orm(value)
        # A Protocol's subclass copies in its inherited `__init__` when it is first called.
        and not (name == "__init__" and any(vars(x).get(name) is value for x in cls.__mro__[1:]))
    )


def declarations(cls: type) -> list[Any]:
    """What a class declares apart from its attributes."""
    declared: list[Any] = [inspect.get_annotations(cls)]
    if issubclass(cls, enum.Enum):
        declared += [(name, vars(member)["_value_"]) for name, member in cls.__members__.items()]
    if validators := vars(cls).get("__pydantic_decorators__"):
        groups = (getattr(validators, name) for name in validators.__dataclass_fields__)
        declared += [(name, each.info) for group in groups for name, each in group.items()]
        declared.append(cls.__doc__)
    return declared
