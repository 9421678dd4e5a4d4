"""Which paths hold the user's data, and which a target has asked to leave out."""

import os
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES

import platformdirs

import callq
from callq.shipping.importable import installed_package

NETWORK, NATIVE, STATE, DATE = "network", "native", "state", "date"
"""The entries of `ignore` that are neither a path nor a variable."""

_OF_PACKAGES = tuple(name + os.sep for name in (f"{os.sep}__pycache__", ".dist-info", ".egg-info"))
# A bare ".so" may be a library that the task loads with ctypes.
_EXTENSIONS = [suffix for suffix in EXTENSION_SUFFIXES if suffix != ".so"]
_UNDER_A_PREFIX = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "etc", "ssl"),
    *("pyvenv.cfg", "conda-meta", "Lib", "DLLs", "Scripts", "Library"),
)
_LIBRARY_SCRATCH = "/tmp/polars-", "/tmp/torchinductor_"
_SYSTEM = (
    *(
        "/var/cache",
        "/var/run/nscd",
        "/var/run/dbus",
        "/var/lib/sss",
        "/run/systemd",
        "/run/dbus",
        "/run/nscd",
    ),
    *("/run/nvidia-persistenced", "/nix/store", "/snap", "/System", "/private/etc"),
    *("/usr/X11", "/usr/X11R6", "/opt/homebrew", "/usr/local/cuda", "/tmp/.X11-unix"),
)
_CACHES_AT_HOME = (
    *(".cache", ".config/matplotlib", ".config/fontconfig", ".matplotlib", ".fonts", ".duckdb"),
    *(".local/share/fonts", ".nv", ".triton", ".keras", ".ipython"),
    *(".fontconfig", ".fonts.conf", ".fonts.conf.d", ".pyenv"),
)


def is_within(path: str, folders: Iterable[str]) -> bool:
    return (path + os.sep).startswith(tuple(os.path.join(each, "") for each in folders))


def lineage(path: str) -> Iterator[str]:
    """The path, and each folder above it."""
    yield path
    while path != (path := os.path.dirname(path)):
        yield path


def is_installed(path: str) -> bool:
    """Whether the path is part of Python, a package or callq, which count by their versions."""
    path += os.sep
    is_packaged = installed_package(path) is not None or any(x in path for x in _OF_PACKAGES)
    return is_packaged or path.startswith(_installations())


def is_code(path: str) -> bool:
    """Whether the path is a file that an import would load."""
    return path.endswith((".py", ".pyc", *_EXTENSIONS)) or "__init__." in os.path.basename(path)


def is_pseudo(path: str) -> bool:
    """Whether the path is in one of the kernel's virtual file systems."""
    return is_within(path, ("/proc", "/sys", "/dev")) and not path.startswith("/dev/shm/")


def is_system(path: str) -> bool:
    """Whether the path belongs to the system or to a library's cache."""
    return (path + os.sep).startswith(_system()) or any(x in path for x in _LIBRARY_SCRATCH)


def is_searched(path: str) -> bool:
    """Whether starting any command or Python probes the path, whatever the task does."""
    is_archive = path.endswith("python{}{}.zip".format(*sys.version_info))
    return path in _above_the_system() or is_archive or path in sys.path


@cache
def _above_the_system() -> set[str]:
    return {above for each in (*_installations(), *_system()) for above in lineage(each)}


@cache
def _installations() -> tuple[str, ...]:
    prefixes = {sys.prefix, sys.base_prefix} - {"/", "/usr", "/usr/local"}
    folders = [os.path.join(prefix, name) for prefix in prefixes for name in _UNDER_A_PREFIX]
    folders += os.path.dirname(os.__file__), os.path.dirname(callq.__file__)
    folders += getattr(sys.modules.get("callq_backends"), "__path__", ())
    return _spellings(folders)


@cache
def _system() -> tuple[str, ...]:
    folders = [f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in _UNDER_A_PREFIX]
    folders += [os.path.expanduser(f"~/{name}") for name in _CACHES_AT_HOME]
    if sys.platform == "win32":
        return _spellings([*folders, os.environ.get("SYSTEMROOT", r"C:\Windows")])
    return _spellings([*folders, *_SYSTEM, platformdirs.user_cache_dir()])


def _spellings(folders: list[str]) -> tuple[str, ...]:
    both = (spell(each) for each in folders for spell in (os.path.abspath, os.path.realpath))
    return tuple({os.path.join(each, "") for each in both})


class Ignored:
    """A target's `ignore`. A relative entry is tried from each of `folders`."""

    def __init__(self, entries: Iterable[str], folders: Iterable[str]) -> None:
        self._entries = list(entries)
        self._patterns = [
            os.path.normpath(os.path.join(folder, os.path.expanduser(entry)))
            for folder in folders
            for entry in self._entries
        ]

    def has_word(self, word: str) -> bool:
        return word in (entry.lower() for entry in self._entries)

    def has_variable(self, name: str) -> bool:
        return any(fnmatch(name, entry.removeprefix("$")) for entry in self._entries)

    def has_path(self, path: str) -> bool:
        return any(
            is_within(path, [each]) or fnmatch(path, each) or fnmatch(path, each + os.sep + "*")
            for each in self._patterns
        )
