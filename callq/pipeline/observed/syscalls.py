"""Says which paths a stopped thread's system call is about to use. This runs in the tracer."""

import os
import socket
import struct
from collections.abc import Iterator

from callq.pipeline.observed import kernel, traits
from callq.pipeline.observed.access import ABSENT, Access, accessed, opened, signature_of

_AT_FDCWD = 2**32 - 100
_PAGE = 4096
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
    "execve": "execveat",
}


class Decoder:
    """Yields None for a call whose paths it cannot tell."""

    def __init__(self) -> None:
        self._folders: dict[int, Access] = {}  # The folders last opened, by inode.

    def program(self, thread: int) -> Iterator[Access | None]:
        """The kernel reads a command's own file without an `open`."""
        if _view_of(thread) != _view_of(os.getpid()):  # In a container, its paths are not ours.
            yield None
        else:
            yield accessed("read", os.readlink(f"/proc/{thread}/exe"), "")

    def accesses(self, call: kernel.Syscall) -> Iterator[Access | None]:
        thread, name, arguments = call
        if name == "creat":
            arguments = [arguments[0], os.O_CREAT | os.O_WRONLY | os.O_TRUNC]
        if name in ("rename", "link"):
            arguments = [arguments[0], _AT_FDCWD, arguments[1]]
        if name in _WITHOUT_FOLDER:
            name, arguments = _WITHOUT_FOLDER[name], [_AT_FDCWD, *arguments]
        match name:
            case None:
                yield None
            case "openat" | "openat2":
                flags = arguments[2]
                if name == "openat2":
                    (flags,) = struct.unpack("=Q", kernel.read_memory(thread, flags, 8))
                yield from self._open(opened(*_path(thread, *arguments[:2]), flags))
            case "getdents" | "getdents64":
                descriptor = arguments[0] % 2**32
                folder = self._folders.get(signature_of(f"/proc/{thread}/fd/{descriptor}")[2])
                if folder and _is_at_the_start(thread, descriptor):
                    yield accessed("list", folder.path, "")._replace(folder=folder.folder)
            case "renameat" | "renameat2" | "linkat":
                source = _path(thread, *arguments[:2])
                yield accessed("read" if name == "linkat" else "update", *source)
                yield accessed("write", *_path(thread, *arguments[2:4]))
            case "unlinkat":
                yield accessed("write", *_path(thread, *arguments[:2]))
            case "readlinkat":
                # libc tries this on each part of a path that it resolves.
                access = accessed("follow", *_path(thread, *arguments[:2]))
                if access.names:
                    yield access
                elif access.signature == ABSENT:
                    yield access._replace(action="probe")
            case "faccessat" | "faccessat2":
                access = accessed("probe", *_path(thread, *arguments[:2]))
                yield access._replace(traits=traits.tested_by(arguments[2]))
            case "execveat":
                yield _run(thread, _path(thread, *arguments[:2]), arguments[2])
            case "mkdirat":
                yield accessed("mkdir", *_path(thread, *arguments[:2]))
            case "bind" | "connect":
                address = kernel.read_memory(thread, arguments[1], min(arguments[2] % 2**32, 128))
                yield from _socket(thread, name == "bind", address)
            case _:
                yield accessed("measure", *_path(thread, *arguments[:2]))

    def _open(self, access: Access) -> Iterator[Access]:
        yield access
        if access.signature[0] == "folder":
            self._folders.pop(access.signature[2], None)  # So that it is the last to be forgotten.
            self._folders[access.signature[2]] = access
            if len(self._folders) > _MOST_REMEMBERED:
                del self._folders[next(iter(self._folders))]
        elif access.action == "read" and os.path.islink(access.path):
            # The link may be a scratch file that is gone when the task ends.
            yield access._replace(path=os.path.realpath(access.path), folder="")


def _run(thread: int, path: tuple[str, str], words: int) -> Access:
    """A program that was looked for on the `PATH` is given its bare name as its first word."""
    (first,) = struct.unpack("P", kernel.read_memory(thread, words, 8)) if words else (0,)
    is_searched = bool(first) and os.sep not in _string(thread, first)
    access = accessed("probe" if is_searched else "run", *path)
    return access._replace(traits=traits.tested_by(os.X_OK))


def _socket(thread: int, is_bind: bool, address: bytes) -> Iterator[Access]:
    (family,), (port,) = struct.unpack_from("=H", address), struct.unpack_from("!H", address, 2)
    if family == socket.AF_UNIX and (path := address[2:].partition(b"\0")[0]):
        folder = os.readlink(f"/proc/{thread}/cwd")
        yield accessed("bind" if is_bind else "connect", os.fsdecode(path), folder)
    elif family in (socket.AF_INET, socket.AF_INET6) and port and not is_bind:
        host = address[4:8] if family == socket.AF_INET else address[8:24]
        yield Access("connect", f"{socket.inet_ntop(family, host)}:{port}", "", ABSENT)


def _path(thread: int, descriptor: int, address: int) -> tuple[str, str]:
    """A path, and the folder that it starts from."""
    if not (path := _string(thread, address)):
        raise FileNotFoundError
    if os.path.isabs(path):
        return path, ""
    if descriptor % 2**32 == _AT_FDCWD:
        return path, os.readlink(f"/proc/{thread}/cwd")
    return os.path.join(os.readlink(f"/proc/{thread}/fd/{descriptor % 2**32}"), path), ""


def _string(thread: int, address: int) -> str:
    """Read a C string a page at a time, since the page after its end may be unmapped."""
    data = kernel.read_memory(thread, address, _PAGE - address % _PAGE)
    if b"\0" not in data:
        data += kernel.read_memory(thread, address + len(data), _PAGE)
    return os.fsdecode(data.partition(b"\0")[0])


def _is_at_the_start(thread: int, descriptor: int) -> bool:
    """A listing takes several calls, and other processes may open the folder between them."""
    with open(f"/proc/{thread}/fdinfo/{descriptor}", "rb") as file:
        return file.readline().split() == [b"pos:", b"0"]


def _view_of(thread: int) -> list[str]:
    return [os.readlink(f"/proc/{thread}/{link}") for link in ("root", "ns/mnt")]
