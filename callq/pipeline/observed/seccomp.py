"""Linux's seccomp notifications: a filter holds chosen system calls until a listener has seen them.

Nothing is ever refused, so this is no sandbox. The layouts are those of <linux/seccomp.h> and
<linux/filter.h>. libseccomp would do the same, but it has no wheel and is often not installed.
"""

import ctypes
import fcntl
import os
import re
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

# Each machine's AUDIT_ARCH, its `seccomp` and `memfd_create`, and its calls that name a path.
_ON_BOTH = {"openat2": 437, "faccessat2": 439}
_MACHINES = {
    "aarch64": (
        0xC00000B7,
        277,
        279,
        {"openat": 56, "newfstatat": 79, "statx": 291, "faccessat": 48, "getdents64": 61}
        | {"mkdirat": 34, "unlinkat": 35, "linkat": 37, "renameat": 38, "renameat2": 276}
        | {"bind": 200, "connect": 203, "readlinkat": 78},
    ),
    "x86_64": (
        0xC000003E,
        317,
        319,
        {"openat": 257, "newfstatat": 262, "statx": 332, "faccessat": 269, "getdents64": 217}
        | {"mkdirat": 258, "unlinkat": 263, "linkat": 265, "renameat": 264, "renameat2": 316}
        | {"bind": 49, "connect": 42, "open": 2, "creat": 85, "stat": 4, "lstat": 6, "access": 21}
        | {"getdents": 78, "mkdir": 83, "rmdir": 84, "unlink": 87, "link": 86, "rename": 82}
        | {"readlink": 89, "readlinkat": 267},
    ),
}
_ARCHITECTURE, _SECCOMP, _MEMFD_CREATE, _OWN = _MACHINES.get(os.uname().machine, (0, 0, 0, {}))
_NUMBERS = _OWN | _ON_BOTH
_NAMES = {number: name for name, number in _NUMBERS.items()}
# libc makes `fstat` of these, with AT_EMPTY_PATH in this argument. That names no path.
_FLAGS_ARGUMENT = {"newfstatat": 3, "statx": 2}
_AT_EMPTY_PATH = 0x1000
_X32 = 0x40000000  # Set in the calls of an x32 program, which has the AUDIT_ARCH of x86-64.

_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_ALL_THREADS, _KEEP_SPECULATION, _NEW_LISTENER, _WAIT_KILLABLE = 0x11, 0x04, 0x08, 0x20
_PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 38, 0x59616D61
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NOTIFICATION = struct.Struct("=QI4xiI8x6Q")
_RESPONSE = struct.Struct("=Q12xI")
_CONTINUE = _SYNCHRONOUS = _CLOSE_ON_EXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


class Syscall(NamedTuple):
    id: int
    thread: int
    name: str | None
    """None if the program is built for another architecture, whose numbers differ."""
    arguments: list[int]


def is_supported() -> bool:
    """From Linux 5.8 a listener is told when the last process under its filter has gone."""
    release = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]]
    return bool(_ARCHITECTURE) and sys.maxsize > 2**32 and release >= [5, 8]


def install() -> int:
    """Put the filter on this process, and on all that it starts, for good. Returns its descriptor.

    Until someone listens on that, any thread that uses a path waits.
    """
    program = b"".join(struct.pack("=HBBI", *instruction) for instruction in _program())
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    flags = _ALL_THREADS | _KEEP_SPECULATION | _NEW_LISTENER
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    with suppress(OSError):  # From 5.19, a signal need not interrupt a call that is held.
        return _call("syscall", _SECCOMP, 1, flags | _WAIT_KILLABLE, header)
    return _call("syscall", _SECCOMP, 1, flags, header)


def _program() -> list[tuple[int, int, int, int]]:
    """Each instruction is an operation, how many to skip if true and if false, and a constant."""
    notify, allow = (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), notify, (_LOAD, 0, 0, 0)]
    program += (_IF_SET, 0, 1, _X32), notify
    for name, number in _NUMBERS.items():
        body = [notify]
        if name in _FLAGS_ARGUMENT:
            flags = (_LOAD, 0, 0, 16 + 8 * _FLAGS_ARGUMENT[name])
            body = [flags, (_IF_SET, 0, 1, _AT_EMPTY_PATH), allow, notify]
        program += (_IF_EQUAL, 0, len(body), number), *body
    return [*program, allow]


def hand_over_directly(descriptor: int) -> None:
    """From 6.6, the listener can run on the CPU of the thread that waits for it."""
    with suppress(OSError):
        fcntl.ioctl(descriptor, _SET_FLAGS, _SYNCHRONOUS)


def receive(descriptor: int) -> Syscall:
    data = fcntl.ioctl(descriptor, _RECEIVE, bytes(_NOTIFICATION.size))
    identity, thread, number, architecture, *arguments = _NOTIFICATION.unpack(data)
    name = _NAMES.get(number) if architecture == _ARCHITECTURE else None
    return Syscall(identity, thread, name, arguments)


def let_continue(descriptor: int, call: Syscall) -> None:
    fcntl.ioctl(descriptor, _SEND, _RESPONSE.pack(call.id, _CONTINUE))


def allow_reader(pid: int) -> None:
    """Under Yama, as on Ubuntu, only ancestors and this one process may read our memory."""
    with suppress(OSError):  # There is no Yama.
        _call("prctl", _PR_SET_PTRACER, pid, 0, 0, 0)


def file_in_memory(name: bytes) -> int:
    """A Python that was built for an old libc, as conda's is, has no `os.memfd_create`."""
    return _call("syscall", _MEMFD_CREATE, name, _CLOSE_ON_EXEC)


def read_memory(pid: int, address: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    ours = struct.pack("PN", ctypes.addressof(buffer), size)
    count = _call("process_vm_readv", pid, ours, 1, struct.pack("PN", address, size), 1, 0)
    return buffer.raw[:count]


def _call(function: str, *arguments: int | bytes) -> int:
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := getattr(_libc, function)(*wide)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
