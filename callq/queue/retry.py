"""When a failed task runs again."""

from collections.abc import Iterable
from dataclasses import dataclass

from callq.wire.messages import class_names
from callq.wire.requests import RetryPolicy


@dataclass(frozen=True)
class Retry:
    """Run a task up to `retries` more times after an error of a class in `on`.

    The first retry waits `backoff` seconds, and each later one twice as long, up to `max_backoff`.
    """

    retries: int
    on: type[BaseException] | Iterable[type[BaseException]] = Exception
    backoff: float = 0.0
    max_backoff: float = 60.0

    def __post_init__(self) -> None:
        classes = tuple(self.on) if isinstance(self.on, Iterable) else (self.on,)
        if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
            raise TypeError(f"on must name exception classes, not {self.on!r}")
        if not isinstance(self.retries, int):
            raise TypeError(f"retries must be an integer, not {self.retries!r}")
        for name in ("retries", "backoff", "max_backoff"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} must be 0 or more, not {getattr(self, name)!r}")
        object.__setattr__(self, "on", classes)

    def _policy(self) -> RetryPolicy | None:
        assert isinstance(self.on, tuple)
        names = frozenset(class_names(cls)[0] for cls in self.on)
        policy = RetryPolicy(self.retries, names, self.backoff, self.max_backoff)
        return policy if self.retries else None
