"""numba's functions, which pickle differently in every process and compile their globals in."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

_compiled_for: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def is_jitted(value: object) -> bool:
    return type(value).__name__ == "CPUDispatcher" and type(value).__module__.startswith("numba.")


def is_vectorized(value: object) -> bool:
    kind = type(value)
    return kind.__name__ in ("DUFunc", "GUFunc") and kind.__module__.startswith("numba.")


def definition(jitted: Any) -> tuple[Callable[..., Any], list[Any] | None, dict[str, Any]]:
    """What `numba.jit` was given: the function, its signatures if they are fixed, and options."""
    signatures = None if jitted._can_compile else list(jitted.nopython_signatures)
    return jitted.py_func, signatures, jitted.targetoptions | {"locals": jitted.locals}


def description(value: Any) -> list[Any]:
    """All that decides what a jitted or vectorized function computes."""
    if is_jitted(value):
        function, signatures, options = definition(value)
        return [function, str(signatures), str(sorted(options.items(), key=str))]
    is_frozen = value._frozen
    inner = getattr(value, "_dispatcher", None) or value.gufunc_builder
    types = value.types if is_frozen else None
    return [inner.py_func, types, getattr(value, "signature", None), str(inner.targetoptions)]


def rebuild(function: Callable[..., Any], signatures: Any, options: dict[str, Any]) -> Any:
    import numba

    return numba.jit(signatures, **options)(function)


def refresh(jitted: Any, digest: str, is_suspect: bool) -> None:
    """Compile again if the code or globals, which have `digest`, differ from the compiled ones.

    A function that was compiled before callq first saw it is recompiled only if `is_suspect`.
    """
    if _compiled_for.get(jitted, "" if is_suspect else digest) != digest:
        jitted.recompile()
    _compiled_for[jitted] = digest
