"""Linux's side of tracing: a seccomp filter stops chosen system calls, and ptrace shows them.

A thread that ptrace has stopped takes no signal until it goes on, so its call does what it would
have done. A seccomp listener would be simpler, but there a signal makes `stat` and `open` fail.

The layouts are those of <linux/seccomp.h>, <linux/filter.h> and <linux/ptrace.h>. libseccomp would
build the same filter, but it has no wheel and is often not installed.
"""

import ctypes
import errno
import os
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
        | {"bind": 200, "connect": 203, "readlinkat": 78, "execve": 221},
    ),
    "x86_64": (
        0xC000003E,
        317,
        319,
        {"openat": 257, "newfstatat": 262, "statx": 332, "faccessat": 269, "getdents64": 217}
        | {"mkdirat": 258, "unlinkat": 263, "linkat": 265, "renameat": 264, "renameat2": 316}
        | {"bind": 49, "connect": 42, "open": 2, "creat": 85, "stat": 4, "lstat": 6, "access": 21}
        | {"getdents": 78, "mkdir": 83, "rmdir": 84, "unlink": 87, "link": 86, "rename": 82}
        | {"readlink": 89, "readlinkat": 267, "execve": 59},
    ),
}
_ARCHITECTURE, _SECCOMP, _MEMFD_CREATE, _OWN = _MACHINES.get(os.uname().machine, (0, 0, 0, {}))
RECORDED = _OWN | _ON_BOTH
# The calls that a signal can cut short, with their numbers on Arm64 and on x86-64.
_CUT_SHORT = {
    "write": (64, 1), "writev": (66, 20), "pwritev2": (287, 328), "sendfile": (71, 40),
    "splice": (76, 275), "sendto": (206, 44), "sendmsg": (211, 46), "sendmmsg": (269, 307),
    "recvfrom": (207, 45), "recvmsg": (212, 47), "recvmmsg": (243, 299), "getrandom": (278, 318),
    "epoll_wait": (None, 232), "epoll_pwait": (22, 281), "epoll_pwait2": (441, 441),
    "semop": (193, 65), "semtimedop": (192, 220), "rt_sigtimedwait": (137, 128),
    "io_getevents": (4, 208), "accept": (202, 43), "accept4": (242, 288), "connect": (203, 42),
    "read": (63, 0), "pread64": (67, 17), "readv": (65, 19), "preadv": (69, 295),
    "preadv2": (286, 327),
}  # fmt: skip
SHIELDED = {
    name: number
    for name, both in _CUT_SHORT.items()
    if (number := both[os.uname().machine == "x86_64"]) is not None
}
_NAMES = {number: name for name, number in (RECORDED | SHIELDED).items()}
_DO_NOT_WAIT, _WAIT_FOR_ALL, _WHOLE_RANDOM_BYTES, _SMALLEST_PAGE = 0x40, 0x100, 256, 4096
_IO_URING_SETUP = 425
# libc makes `fstat` of these, with AT_EMPTY_PATH in this argument. That names no path.
_FLAGS_ARGUMENT = {"newfstatat": 3, "statx": 2}
_AT_EMPTY_PATH = 0x1000
_X32 = 0x40000000  # Set in the calls of an x32 program, which has the AUDIT_ARCH of x86-64.

_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_SET, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _TRACE, _FAIL = 0x7FFF0000, 0x7FF00000, 0x00050000
_SET_FILTER, _ALL_THREADS, _KEEP_SPECULATION = 1, 0x01, 0x04
_PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 38, 0x59616D61
_PR_SET_NAME, _PR_GET_CHILD_SUBREAPER = 15, 37
_CLOSE_ON_EXEC = 1

_CONTINUE, _SET_OPTIONS, _SEIZE, _INTERRUPT, _LISTEN = 7, 0x4200, 0x4206, 0x4207, 0x4208
_UNTIL_A_CALL, _SET_SIGNAL_MASK, _GET_SYSCALL_INFO = 24, 0x420B, 0x420E
# Mark the stops at calls, and stop at fork, vfork, clone, exec, and where the filter says.
_FOLLOW = 0x01 | 0x02 | 0x04 | 0x08 | 0x10 | 0x80
_KILL_ON_EXIT = 0x100000
_SYSCALL_INFO = struct.Struct("=4xI16xQ6Q")

ANY_THREAD = 0x40000000
"""The option of `waitpid` without which it leaves out threads."""

EXECUTED, FILTERED, STOPPED = 4, 7, 128
"""Why a thread has stopped, in the third byte of its status. For a signal that byte is 0."""

AT_A_CALL = 0x85
"""In place of a signal's number, for a thread that is leaving a call."""

_libc = ctypes.CDLL(None, use_errno=True)


class Syscall(NamedTuple):
    thread: int
    name: str | None
    """None if the program is built for another architecture, whose numbers differ."""
    arguments: list[int]


def is_supported() -> bool:
    return bool(_ARCHITECTURE) and sys.maxsize > 2**32


def install_filter() -> None:
    """Filter this process and its children for good. Without a tracer, filtered calls fail."""
    program = b"".join(struct.pack("=HBBI", *instruction) for instruction in _program())
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if _call("syscall", _SECCOMP, _SET_FILTER, _ALL_THREADS | _KEEP_SPECULATION, header):
        raise OSError("a thread has a filter of its own")


def _program() -> list[tuple[int, int, int, int]]:
    """Each instruction is an operation, how many to skip if true and if false, and a constant."""
    trace, allow = (_RETURN, 0, 0, _TRACE), (_RETURN, 0, 0, _ALLOW)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), trace, (_LOAD, 0, 0, 0)]
    program += (_IF_SET, 0, 1, _X32), trace
    # What io_uring opens passes no filter. Its users fall back to plain calls, as in Docker.
    program += (_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    bodies = {
        name: [_argument(at), (_IF_SET, 0, 1, _AT_EMPTY_PATH), allow, trace]
        for name, at in _FLAGS_ARGUMENT.items()
    }
    bodies["getrandom"] = [_argument(1), (_IF_ABOVE, 0, 1, _WHOLE_RANDOM_BYTES), trace, allow]
    for name in "read", "pread64":  # A device looks for signals only between pages.
        bodies[name] = [_argument(2), (_IF_ABOVE, 0, 1, _SMALLEST_PAGE), trace, allow]
    for name in "epoll_wait", "epoll_pwait":  # With a timeout of 0, neither waits.
        bodies[name] = [_argument(3), (_IF_ABOVE, 0, 1, 0), trace, allow]
    for name, at in ("sendto", 3), ("sendmsg", 2):
        bodies[name] = [_argument(at), (_IF_SET, 0, 1, _DO_NOT_WAIT), allow, trace]
    for name, at in ("recvfrom", 3), ("recvmsg", 2):
        bodies[name] = [_argument(at), (_IF_SET, 0, 1, _WAIT_FOR_ALL), trace, allow]
    for name, number in (RECORDED | SHIELDED).items():
        body = bodies.get(name, [trace])
        program += (_IF_EQUAL, 0, len(body), number), *body
    return [*program, allow]


def _argument(position: int) -> tuple[int, int, int, int]:
    return _LOAD, 0, 0, 16 + 8 * position


def allow_tracer(pid: int) -> None:
    """Under Yama, as on Ubuntu, only ancestors and this one process may trace us."""
    with suppress(OSError):  # There is no Yama.
        _call("prctl", _PR_SET_PTRACER, pid, 0, 0, 0)


def seize(thread: int) -> None:
    """Trace a thread and all that it starts, and have it stop once."""
    _call("ptrace", _SEIZE, thread, 0, _FOLLOW)
    _call("ptrace", _INTERRUPT, thread, 0, 0)


def kill_with_tracer(thread: int) -> None:
    """Have a stopped thread, and all that it starts, killed if its tracer ends."""
    _call("ptrace", _SET_OPTIONS, thread, 0, _FOLLOW | _KILL_ON_EXIT)


def resume(thread: int, signal: int, until_a_call: bool) -> None:
    _call("ptrace", _UNTIL_A_CALL if until_a_call else _CONTINUE, thread, 0, signal)


def leave_stopped(thread: int) -> None:
    """Leave a thread stopped until a SIGCONT, as job control would."""
    _call("ptrace", _LISTEN, thread, 0, 0)


def syscall_of(thread: int) -> Syscall:
    """The call that a stopped thread is about to make. This needs Linux 5.3."""
    buffer = ctypes.create_string_buffer(_SYSCALL_INFO.size)
    _call("ptrace", _GET_SYSCALL_INFO, thread, _SYSCALL_INFO.size, ctypes.addressof(buffer))
    architecture, number, *arguments = _SYSCALL_INFO.unpack(buffer)
    return Syscall(thread, _NAMES.get(number) if architecture == _ARCHITECTURE else None, arguments)


def set_signal_mask(thread: int, mask: int) -> None:
    _call("ptrace", _SET_SIGNAL_MASK, thread, 8, struct.pack("=Q", mask))


def read_memory(pid: int, address: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    ours = struct.pack("PN", ctypes.addressof(buffer), size)
    count = _call("process_vm_readv", pid, ours, 1, struct.pack("PN", address, size), 1, 0)
    return buffer.raw[:count]


def status(thread: int, *fields: bytes, base: int = 10) -> list[int]:
    """Numbers from the kernel's account of a thread. Raises ProcessLookupError."""
    try:
        with open(f"/proc/{thread}/status", "rb", buffering=0) as file:
            text = file.read()
    except OSError:
        raise ProcessLookupError from None
    return [int(text.partition(b"\n%s:" % field)[2].split(None, 1)[0], base) for field in fields]


def file_in_memory(name: bytes) -> int:
    """A Python that was built for an old libc, as conda's is, has no `os.memfd_create`."""
    return _call("syscall", _MEMFD_CREATE, name, _CLOSE_ON_EXEC)


def set_name(name: bytes) -> None:
    """Set the name that `ps` shows, which a process keeps as a zombie."""
    _call("prctl", _PR_SET_NAME, name, 0, 0, 0)


def adopts_orphans() -> bool:
    is_subreaper = ctypes.c_int()
    with suppress(OSError):
        _call("prctl", _PR_GET_CHILD_SUBREAPER, ctypes.addressof(is_subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(is_subreaper)


def _call(function: str, *arguments: int | bytes) -> int:
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := getattr(_libc, function)(*wide)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
