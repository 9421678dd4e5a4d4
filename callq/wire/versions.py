"""What must match before two programs exchange a pickle."""

import sys

from callq.wire import messages


def versions() -> dict[str, str]:
    """A function pickled by another minor version of Python loads, and then crashes."""
    python = f"{sys.version_info[0]}.{sys.version_info[1]} ({sys.implementation.name})"
    return {"callq protocol": str(messages.PROTOCOL), "Python": python}


def mismatch(peer: str, theirs: dict[str, str]) -> str | None:
    """Why a queue must refuse this peer, if it must."""
    for what, ours in versions().items():
        if (other := theirs.get(what)) != ours:
            return f"the queue runs {what} {ours}, but {peer} runs {what} {other}"
    return None
