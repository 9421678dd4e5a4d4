"""The small process that is told of each path that a worker, or any command of its, uses.

It appends an event to a log that the worker shares, and only then lets the system call go on. So
when a task ends its log is complete, and the worker need not ask for it. It is a process because a
thread would need the GIL that the waiting call may hold. It ends with the last process it watches.
"""

import marshal
import os
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from callq.pipeline.observed import seccomp, traits
from callq.pipeline.observed.access import ABSENT, Access, accessed, opened, signature_of

REQUEST = struct.Struct("=QQQ")
"""A thread, an address and a size: memory that the worker is asked to read for the listener."""

_AT_FDCWD = 2**32 - 100
_PAGE = 4096
_LONGEST_RELAY = 5.0
_MOST_REMEMBERED = 10_000
# The older calls are the newer ones, with every path starting from the current folder.
_WITHOUT_FOLDER = {
    "open": "openat",
    "creat": "openat",
    "mkdir": "mkdirat",
    "link": "linkat",
    "readlink": "readlinkat",
    "stat": "statx",
    "lstat": "statx",
    "access": "faccessat",
    "unlink": "unlinkat",
    "rmdir": "unlinkat",
    "rename": "renameat",
}


class TraceEvent(NamedTuple):
    thread: int
    is_worker: bool
    """As opposed to a process that the worker started."""
    access: Access | None
    """None if the call could not be read."""


def main(line_descriptor: int, log: int, worker: int) -> None:
    """Say who we are, prove that we can read the worker's memory, then take its filter."""
    if os.fork():  # An orphan is not mistaken for a command that a task started.
        os._exit(0)
    line = socket.socket(fileno=line_descriptor)
    line.send(b"%d" % os.getpid())
    line.send(seccomp.read_memory(*REQUEST.unpack(line.recv(REQUEST.size))))
    for descriptor in socket.recv_fds(line, 1, 1)[1]:
        line.settimeout(_LONGEST_RELAY)
        _Listener(line, log, worker).serve(descriptor)


class _Listener:
    def __init__(self, line: socket.socket, log: int, worker: int) -> None:
        self._line, self._log, self._worker = line, log, worker
        self._programs: dict[int, str] = {}  # What each thread outside the worker runs.
        self._folders: dict[int, Access] = {}  # Those last opened, by inode.

    def serve(self, descriptor: int) -> None:
        seccomp.hand_over_directly(descriptor)
        waiting = select.poll()
        waiting.register(descriptor, select.POLLIN)
        while waiting.poll()[0][1] & select.POLLIN:
            with suppress(OSError):  # A signal or a kill has withdrawn the call.
                call = seccomp.receive(descriptor)
                try:
                    self._record(call)
                finally:
                    seccomp.let_continue(descriptor, call)

    def _record(self, call: seccomp.Syscall) -> None:
        is_worker = os.access(f"/proc/{self._worker}/task/{call.thread}", os.F_OK)
        accesses: list[Access | None] = []
        try:
            accesses += () if is_worker else self._program(call.thread)
            accesses += self._decode(call) if call.name else [None]
        except (PermissionError, TimeoutError, ConnectionError):
            accesses.append(None)
        except (OSError, ValueError, struct.error):
            pass  # A bad address or descriptor, on which the call itself will fail.
        events: Iterator[Any] = (
            (call.thread, is_worker, each and tuple(each)) for each in accesses
        )
        os.write(self._log, b"".join(marshal.dumps(each) for each in events))
        for table in (self._programs, self._folders):
            if len(table) > _MOST_REMEMBERED:
                del table[next(iter(table))]

    def _program(self, thread: int) -> Iterator[Access | None]:
        """The kernel reads a command's own file without an `open`."""
        program = os.readlink(f"/proc/{thread}/exe")
        if self._programs.get(thread) != program:
            self._programs[thread] = program
            # In a container of its own, its paths are not ours.
            is_apart = _view_of(thread) != _view_of(os.getpid())
            yield None if is_apart else accessed("read", program, "")

    def _decode(self, call: seccomp.Syscall) -> Iterator[Access]:
        thread, name, arguments = call.thread, str(call.name), call.arguments
        if name == "creat":
            arguments = [arguments[0], os.O_CREAT | os.O_WRONLY | os.O_TRUNC]
        if name in ("rename", "link"):
            arguments = [arguments[0], _AT_FDCWD, arguments[1]]
        if name in _WITHOUT_FOLDER:
            name, arguments = _WITHOUT_FOLDER[name], [_AT_FDCWD, *arguments]
        match name:
            case "openat" | "openat2":
                flags = arguments[2]
                if name == "openat2":
                    (flags,) = struct.unpack("=Q", self._read(thread, flags, 8))
                yield from self._open(opened(*self._path(thread, *arguments[:2]), flags))
            case "getdents" | "getdents64":
                descriptor = arguments[0] % 2**32
                folder = self._folders.get(signature_of(f"/proc/{thread}/fd/{descriptor}")[2])
                if folder and _is_at_the_start(thread, descriptor):
                    yield accessed("list", folder.path, "")._replace(folder=folder.folder)
            case "renameat" | "renameat2" | "linkat":
                source = self._path(thread, *arguments[:2])
                yield accessed("read" if name == "linkat" else "update", *source)
                yield accessed("write", *self._path(thread, *arguments[2:4]))
            case "unlinkat":
                yield accessed("write", *self._path(thread, *arguments[:2]))
            case "readlinkat":
                # libc tries this on each part of a path that it resolves.
                access = accessed("follow", *self._path(thread, *arguments[:2]))
                if access.names:
                    yield access
                elif access.signature == ABSENT:
                    yield access._replace(action="probe")
            case "faccessat" | "faccessat2":
                access = accessed("probe", *self._path(thread, *arguments[:2]))
                yield access._replace(traits=traits.tested_by(arguments[2]))
            case "mkdirat":
                yield accessed("mkdir", *self._path(thread, *arguments[:2]))
            case "bind" | "connect":
                address = self._read(thread, arguments[1], min(arguments[2] % 2**32, 128))
                yield from self._socket(thread, name == "bind", address)
            case _:
                yield accessed("probe", *self._path(thread, *arguments[:2]))

    def _open(self, access: Access) -> Iterator[Access]:
        yield access
        if access.signature[0] == "folder":
            self._folders.pop(access.signature[2], None)  # So that it is the last to be forgotten.
            self._folders[access.signature[2]] = access
        elif access.action == "read" and os.path.islink(access.path):
            # The link may be a scratch file that is gone when the task ends.
            yield access._replace(path=os.path.realpath(access.path), folder="")

    def _socket(self, thread: int, is_bind: bool, address: bytes) -> Iterator[Access]:
        (family,), (port,) = struct.unpack_from("=H", address), struct.unpack_from("!H", address, 2)
        if family == socket.AF_UNIX and (path := address[2:].partition(b"\0")[0]):
            folder = os.readlink(f"/proc/{thread}/cwd")
            yield accessed("bind" if is_bind else "connect", os.fsdecode(path), folder)
        elif family in (socket.AF_INET, socket.AF_INET6) and port and not is_bind:
            host = address[4:8] if family == socket.AF_INET else address[8:24]
            yield Access("connect", f"{socket.inet_ntop(family, host)}:{port}", "", ABSENT)

    def _path(self, thread: int, descriptor: int, address: int) -> tuple[str, str]:
        """A path, and the folder that it starts from. The page after its end may be unmapped."""
        data = self._read(thread, address, _PAGE - address % _PAGE)
        if b"\0" not in data:
            data += self._read(thread, address + len(data), _PAGE)
        path = os.fsdecode(data.partition(b"\0")[0])
        if not path:
            raise FileNotFoundError
        if os.path.isabs(path):
            return path, ""
        if descriptor % 2**32 == _AT_FDCWD:
            return path, os.readlink(f"/proc/{thread}/cwd")
        return os.path.join(os.readlink(f"/proc/{thread}/fd/{descriptor % 2**32}"), path), ""

    def _read(self, thread: int, address: int, size: int) -> bytes:
        with suppress(PermissionError):
            return seccomp.read_memory(thread, address, size)
        # Under Yama a command's memory is open only to its ancestors, such as the worker.
        request = REQUEST.pack(thread, address, size)
        self._line.send(request)
        while (reply := self._line.recv(REQUEST.size + _PAGE)) and not reply.startswith(request):
            pass  # The answer to a request that had timed out.
        if len(reply) <= REQUEST.size:
            raise PermissionError
        return reply[REQUEST.size :]


def _is_at_the_start(thread: int, descriptor: int) -> bool:
    """A listing takes several calls, and other processes may open the folder between them."""
    with open(f"/proc/{thread}/fdinfo/{descriptor}", "rb") as file:
        return file.readline().split() == [b"pos:", b"0"]


def _view_of(thread: int) -> list[str]:
    return [os.readlink(f"/proc/{thread}/{link}") for link in ("root", "ns/mnt")]
