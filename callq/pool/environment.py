"""The environment variables that a worker starts with."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress

from callq.backend import WORKER_VARIABLE, Backend
from callq.wire import inheritance

_CGROUP = "/sys/fs/cgroup"
_QUOTA_FILES = (
    [f"{_CGROUP}/cpu.max"],
    [f"{_CGROUP}/cpu/cpu.cfs_quota_us", f"{_CGROUP}/cpu/cpu.cfs_period_us"],
)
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
    """The CPUs that this process may use, by its affinity, its cgroup and `LOKY_MAX_CPU_COUNT`.

    loky counts them in the same way, but importing it is slow, and patches `multiprocessing`.
    """
    limits = [os.cpu_count() or 1]
    if most := os.environ.get("LOKY_MAX_CPU_COUNT", "").strip():
        try:
            limits.append(int(most))
        except ValueError:
            raise ValueError(f"LOKY_MAX_CPU_COUNT must be a whole number, not {most!r}") from None
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, " ".join(map(_read, files)).split())
            limits += [math.ceil(quota / period)] if quota > 0 else []
    return max(1, min(limits))


def _read(path: str) -> str:
    with open(path, encoding="ascii") as file:
        return file.read()


def cpu_share(workers: int) -> int:
    return max(1, cpu_count() // workers)


def with_thread_caps(variables: Mapping[str, str], cpus: int) -> dict[str, str]:
    """Cap a worker's thread pools at its share of the CPUs, unless the user set their sizes."""
    share = str(cpus)
    ours = os.environ.get(_OURS, "").split()
    users = {name: value for name, value in os.environ.items() if f"{name}={value}" not in ours}
    users |= variables
    # The other libraries fall back on OpenMP's variable, so a cap on them would overrule it.
    cap = users.get("OMP_NUM_THREADS", "").partition(",")[0].strip() or share
    caps = {name: cap for name in _THREAD_CAPS if not users.get(name)}
    listed = " ".join(f"{name}={value}" for name, value in caps.items())
    return {**caps, _OURS: listed, "LOKY_MAX_CPU_COUNT": share, **variables}


def for_worker(
    backend: Backend, chosen: Mapping[str, str], pool_size: int, hash_seed: str
) -> dict[str, str]:
    """The variables to launch a worker with. A remote one gets thread caps on its own machine."""
    if backend.in_process:
        return {}
    variables = {WORKER_VARIABLE: "1", **inheritance.with_hash_seed(hash_seed, chosen)}
    if not backend.local:
        return variables
    variables |= with_thread_caps(chosen, cpu_share(pool_size))
    return variables | inheritance.describe(variables, chosen)
