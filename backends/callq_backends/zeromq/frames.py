"""Messages over a ZeroMQ socket."""

import struct
from typing import Any

import zmq

from callq.backend import Message

# A worker dials twice. Reports have a line of their own, so that any thread can wait for a receipt.
ADDRESS = struct.Struct("<BQ")
ORDERS, REPORTS = 1, 2

# Plain integers: arithmetic on pyzmq's enums costs more than the calls.
MORE, _EVENTS, _POLLIN = int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)
_HEADER = struct.Struct("<QI")
_get: Any = zmq.backend.Socket.get
_send: Any = zmq.backend.Socket.send


def socket(context: "zmq.Context[Any]", kind: int) -> Any:
    """One that neither drops at a high-water mark nor hangs at exit."""
    made = context.socket(kind)
    made.linger = made.sndhwm = made.rcvhwm = 0
    return made


def has_input(line: Any) -> bool:
    return bool(_get(line, _EVENTS) & _POLLIN)


def send(line: Any, message: Message, track: bool = False) -> list[Any]:
    """Frames are not copied. With `track`, the result tells when ZeroMQ has let go of them."""
    number, head, frames = message
    _send(line, _HEADER.pack(number, len(frames)) + head, MORE if frames else 0)
    return [
        _send(line, frame, MORE if position < len(frames) else 0, False, track)
        for position, frame in enumerate(frames, 1)
    ]


def receive(line: Any) -> Message:
    data = line.recv()
    number, count = _HEADER.unpack_from(data)
    return number, data[_HEADER.size :], [line.recv(copy=False).buffer for _ in range(count)]
