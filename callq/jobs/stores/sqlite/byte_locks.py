"""Locks on single bytes of a file, which end with the process that holds them.

On POSIX they are record locks: forks do not inherit them, and closing any descriptor of the file
drops them all, which is why a process has only one. On Windows they are `LockFileEx`'s.

`holder` gives None if no other process holds the byte. Otherwise it gives the holder's pid, or 0
where the system does not tell: on Windows, and for a process in another container.
"""

import struct
import sys

if sys.platform == "win32":
    from callq import _win32

    class ByteLocks:
        def __init__(self, descriptor: int) -> None:
            self.descriptor = descriptor

        def try_lock(self, offset: int, exclusive: bool) -> bool:
            self.unlock(offset)  # On Windows our own lock would block us, or count twice.
            return _win32.lock_byte(self.descriptor, offset, exclusive, wait=False)

        def share(self, offset: int) -> None:
            _win32.lock_byte(self.descriptor, offset, exclusive=False, wait=True)

        def unlock(self, offset: int) -> None:
            _win32.unlock_byte(self.descriptor, offset)

        def holder(self, offset: int) -> int | None:
            """Windows can only test a lock by taking it, so never ask about a byte that we hold."""
            try:
                return None if self.try_lock(offset, exclusive=True) else 0
            finally:
                self.unlock(offset)

else:
    import fcntl

    # `struct flock`, as Linux and as the BSDs lay it out.
    _FLOCK, _FIELDS = (
        (struct.Struct("hhqqi4x"), ["type", "whence", "start", "length", "pid"])
        if sys.platform == "linux"
        else (struct.Struct("qqihh"), ["start", "length", "pid", "type", "whence"])
    )

    class ByteLocks:
        def __init__(self, descriptor: int) -> None:
            self.descriptor = descriptor

        def try_lock(self, offset: int, exclusive: bool) -> bool:
            kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            try:
                fcntl.lockf(self.descriptor, kind | fcntl.LOCK_NB, 1, offset)
            except (BlockingIOError, PermissionError):
                return False
            return True

        def share(self, offset: int) -> None:
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH, 1, offset)

        def unlock(self, offset: int) -> None:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, offset)

        def holder(self, offset: int) -> int | None:
            asked = {"type": fcntl.F_WRLCK, "start": offset, "length": 1}
            query = _FLOCK.pack(*(asked.get(field, 0) for field in _FIELDS))
            reply = _FLOCK.unpack(fcntl.fcntl(self.descriptor, fcntl.F_GETLK, query))
            found: dict[str, int] = dict(zip(_FIELDS, reply, strict=True))
            return None if found["type"] == fcntl.F_UNLCK else found["pid"]
