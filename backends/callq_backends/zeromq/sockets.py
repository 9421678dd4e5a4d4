"""ZeroMQ sockets, with safe settings and without pyzmq's slower wrappers."""

from typing import Any

import zmq

# Plain integers: arithmetic on pyzmq's enums costs more than the calls.
MORE, _EVENTS, _POLLIN = int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)
_get: Any = zmq.backend.Socket.get
send: Any = zmq.backend.Socket.send


def socket(context: "zmq.Context[Any]", kind: int) -> Any:
    """A socket that neither drops messages at a high-water mark nor hangs at exit."""
    made = context.socket(kind)
    made.linger = made.sndhwm = made.rcvhwm = 0
    return made


def has_input(sock: Any) -> bool:
    return bool(_get(sock, _EVENTS) & _POLLIN)
