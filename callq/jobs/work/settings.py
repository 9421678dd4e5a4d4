"""How `callq work` is set up."""

from dataclasses import dataclass

from callq.jobs.stores import StoreAddress


@dataclass(frozen=True)
class WorkSettings:
    store: StoreAddress
    functions: dict[str, str]  # each queue's `module:function`, in order of preference
    setup: str | None
    preload: list[str]
    workers: int | None
    timeout: float | None
    lease: float
    max_attempts: int | None
    burst: bool
    batch: int | None  # the most jobs in a list; None calls the function with a bare job
