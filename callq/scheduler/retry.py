"""When a failed task runs again."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from callq.errors import SerializationError
from callq.wire.replies import class_names

# It would fail in the same way again, perhaps after repeating all the work.
_HOPELESS = class_names(SerializationError)[0]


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

    def delay(self, attempt: int, failure: Collection[str]) -> float | None:
        """How long to wait after this attempt's failure, or None if that was the last."""
        assert isinstance(self.on, tuple)
        wanted = {class_names(cls)[0] for cls in self.on}
        if attempt > self.retries or wanted.isdisjoint(failure) or _HOPELESS in failure:
            return None
        return min(self.backoff * 2.0 ** min(attempt - 1, 64), self.max_backoff)
