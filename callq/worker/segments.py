"""Keeping a worker's end from removing `multiprocessing.shared_memory` that others still use.

Python's resource tracker removes every segment that its processes have opened, once they have all
ended. The standard pool's workers share the caller's tracker, but ours each start their own. So a
worker does not track segments: the caller's tracker has those that the caller made or was sent.
"""

from typing import Any

_SEGMENT = "shared_memory"


def leave_untracked(tracker: Any) -> None:
    """`tracker` is the module `multiprocessing.resource_tracker`."""
    track, forget = tracker.register, tracker.unregister

    def register(name: str, kind: str) -> None:
        if kind != _SEGMENT:
            track(name, kind)

    def unregister(name: str, kind: str) -> None:
        # A fork's tracker is the caller's, and must hear of it. Any other complains of a new name.
        if kind == _SEGMENT:
            track(name, kind)
        forget(name, kind)

    tracker.register, tracker.unregister = register, unregister
