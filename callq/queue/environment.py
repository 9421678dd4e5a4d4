"""The environment variables that a worker starts with."""

import os
from collections.abc import Callable, Mapping
from typing import TypeAlias

Env: TypeAlias = Mapping[str, str] | Callable[[int], Mapping[str, str]]

_THREAD_CAPS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# Lists the caps that callq set, so that a queue inside a worker does not take them for the user's.
_OURS = "CALLQ_THREAD_CAPS"


def cpu_count() -> int:
    import loky

    return int(loky.cpu_count())


def cpu_share(workers: int) -> int:
    if (os.cpu_count() or 1) < 2 * workers:
        return 1  # whatever the limits are, so loky need not be imported
    return max(1, cpu_count() // workers)


def chosen(env: Env | None, index: int) -> dict[str, str]:
    variables = env(index) if callable(env) else {} if env is None else env
    if not isinstance(variables, Mapping):
        raise TypeError(f"env must be or return a mapping, not {variables!r}")
    texts = {}
    for name, value in variables.items():
        if not isinstance(name, str) or not isinstance(value, str | int | os.PathLike):
            raise TypeError(f"env needs text names and values, not {name!r}: {value!r}")
        texts[name] = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if not name or "=" in name or "\0" in name + texts[name]:
            raise ValueError(f"{name!r}: {value!r} cannot be an environment variable")
    return texts


def with_thread_caps(variables: Mapping[str, str], cpus: int) -> dict[str, str]:
    """Hold a worker to its share of the CPUs, unless the user chose."""
    share = str(cpus)
    ours = os.environ.get(_OURS, "").split()
    users = {name: value for name, value in os.environ.items() if f"{name}={value}" not in ours}
    users |= variables
    # The other libraries fall back on OpenMP's variable, so a cap on them would overrule it.
    cap = users.get("OMP_NUM_THREADS", "").partition(",")[0].strip() or share
    caps = {name: cap for name in _THREAD_CAPS if not users.get(name)}
    listed = " ".join(f"{name}={value}" for name, value in caps.items())
    return {**caps, _OURS: listed, "LOKY_MAX_CPU_COUNT": share, **variables}
