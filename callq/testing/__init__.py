"""For tests: the `callq_queue` fixture, and `BackendContract`, which every backend must pass."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from callq.testing.contract import BackendContract

__all__ = ["BackendContract"]


def __getattr__(name: str) -> Any:
    """Import the contract late, so that workers can import `testing.tasks` without pytest."""
    if name not in __all__:
        raise AttributeError(f"module 'callq.testing' has no attribute {name!r}")
    import pytest

    pytest.register_assert_rewrite("callq.testing.contract")
    from callq.testing.contract import BackendContract

    return BackendContract
