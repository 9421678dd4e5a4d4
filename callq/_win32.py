"""The calls of Windows that the standard library lacks. Import this only there."""

import ctypes
import os
import struct
import sys
from ctypes import byref, c_size_t, c_uint64, sizeof
from ctypes.wintypes import DWORD, HANDLE
from io import FileIO
from typing import Any

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
for _name in ("CreateFileW", "CreateJobObjectW", "CreateNamedPipeW", "OpenProcess"):
    getattr(_kernel32, _name).restype = ctypes.c_ssize_t

_LOCK_VIOLATION, _BROKEN_PIPE, _NOT_LOCKED, _MORE_DATA = 33, 109, 158, 234
_TICKS_BEFORE_1970 = 11_644_473_600 * 10**7


def _checked(result: int) -> int:
    if result in (0, -1):
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _succeeded(result: int, *expected: int) -> bool:
    """False for an expected error. Any other is raised."""
    return bool((result or ctypes.get_last_error() not in expected) and _checked(result))


def _handle(descriptor: int) -> HANDLE:
    return HANDLE(msvcrt.get_osfhandle(descriptor))


def set_event(handle: int) -> None:
    _checked(_kernel32.SetEvent(HANDLE(handle)))


def ignore_ctrl_c() -> None:
    """Ignore the console's Ctrl-C, in this process and in those that it starts."""
    _checked(_kernel32.SetConsoleCtrlHandler(None, True))


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are used."""

    _fields_ = [
        ("times", c_uint64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("classes", DWORD * 2),
        ("io", c_uint64 * 6),
        ("memory", c_size_t * 4),
    ]


class Job:
    """A process and its descendants, which die on `close` or when this process does."""

    def __init__(self, pid: int) -> None:
        extended_limits, kill_on_close, set_quota_and_terminate = 9, 0x2000, 0x101
        self._job = HANDLE(_checked(_kernel32.CreateJobObjectW(None, None)))
        limits, process = _JobLimits(flags=kill_on_close), HANDLE()
        try:
            set_limits = _kernel32.SetInformationJobObject
            _checked(set_limits(self._job, extended_limits, byref(limits), sizeof(limits)))
            process = HANDLE(_checked(_kernel32.OpenProcess(set_quota_and_terminate, False, pid)))
            _checked(_kernel32.AssignProcessToJobObject(self._job, process))
        except BaseException:
            self.close()
            raise
        finally:
            if process:
                _kernel32.CloseHandle(process)

    def pids(self, room: int = 128) -> set[int]:
        id_list, found = 3, ctypes.create_string_buffer(room)
        ok = _kernel32.QueryInformationJobObject(self._job, id_list, found, room, None)
        total, listed = struct.unpack_from("II", found)
        if not _succeeded(ok, _MORE_DATA) or listed < total:
            return self.pids(4 * room)
        return set(struct.unpack_from(f"II{listed}N", found)[2:])

    def close(self) -> None:
        job, self._job = self._job, HANDLE()
        if job:
            _kernel32.CloseHandle(job)


class PipeReader:
    """A pipe's end that never blocks, and that `multiprocessing.connection.wait` takes."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self._file = FileIO(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT))
        self.close = self._file.close

    def fileno(self) -> int:
        return self._handle

    def read(self, size: int) -> bytes | None:
        return self._file.read(size) if self._is_ready() else None

    def readinto(self, space: Any) -> int | None:
        return self._file.readinto(space) if self._is_ready() else None

    def _is_ready(self) -> bool:
        waiting = DWORD()
        ok = _kernel32.PeekNamedPipe(HANDLE(self._handle), None, 0, None, byref(waiting), None)
        return not _succeeded(ok, _BROKEN_PIPE) or waiting.value > 0


def pipe(size: int) -> tuple[PipeReader, FileIO]:
    """Only the reading end is overlapped, since any program may be given the other to print to."""
    name = rf"\\.\pipe\callq-{os.urandom(16).hex()}"
    inbound, first_instance, overlapped, local_only = 1, 0x80000, 0x40000000, 8
    mode = inbound | first_instance | overlapped
    # The pipe has one instance, so if another process connected first, this `open` would fail.
    reading = PipeReader(
        _checked(_kernel32.CreateNamedPipeW(name, mode, local_only, 1, 0, size, 0, None))
    )
    return reading, FileIO(os.open(name, os.O_WRONLY | os.O_BINARY), "w")


class _Position(ctypes.Structure):
    """OVERLAPPED, which is how a lock's offset is given."""

    _fields_ = [("status", c_size_t * 2), ("offset", c_uint64), ("event", HANDLE)]


def lock_byte(descriptor: int, offset: int, exclusive: bool, wait: bool) -> bool:
    flags, position = 2 * exclusive + (not wait), _Position(offset=offset)
    ok = _kernel32.LockFileEx(_handle(descriptor), flags, 0, 1, 0, byref(position))
    return _succeeded(ok, _LOCK_VIOLATION)


def unlock_byte(descriptor: int, offset: int) -> None:
    """Unlock a byte. A byte that is not locked is left as it is."""
    ok = _kernel32.UnlockFileEx(_handle(descriptor), 0, 1, 0, byref(_Position(offset=offset)))
    _succeeded(ok, _NOT_LOCKED, _LOCK_VIOLATION)  # the second is how wine says it


def set_size(descriptor: int, size: int) -> None:
    """Set a file's size without writing to it, where `os.ftruncate` writes zeros."""
    end_of_file, end = 6, c_uint64(size)
    set_information = _kernel32.SetFileInformationByHandle
    _checked(set_information(_handle(descriptor), end_of_file, byref(end), sizeof(end)))


def change_time_ns(path: str) -> int:
    """What POSIX calls ctime. It is 0 on a file system that keeps none, such as FAT."""
    read_attributes, share_all, existing, folders_too, basic_info = 0x80, 7, 3, 0x2000000, 0
    opened = _kernel32.CreateFileW(
        path, read_attributes, share_all, None, existing, folders_too, None
    )
    file, times = HANDLE(_checked(opened)), (c_uint64 * 5)()
    try:
        _checked(_kernel32.GetFileInformationByHandleEx(file, basic_info, times, sizeof(times)))
    finally:
        _kernel32.CloseHandle(file)
    return max(times[3] - _TICKS_BEFORE_1970, 0) * 100
