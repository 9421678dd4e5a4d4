"""Workers on machines that the system's ssh can reach."""

import os
import secrets
import shlex
import subprocess
from collections.abc import Iterable

from callq import children
from callq.children import ExitCleaner, spawn
from callq_backends.launchers.base import Command, Launcher, Running
from callq_backends.launchers.process import Process
from callq_backends.remote.addresses import Address

# Below the ports that Linux hands out by itself. If one is taken, the next launch draws another.
_TUNNEL_PORTS = range(20000, 32768)
# These follow the user's options, and ssh keeps the first value that it is given.
_DEFAULTS = ("BatchMode=yes", "ConnectTimeout=30", "ControlMaster=no", "RemoteCommand=none")
# No configuration file is read, or ssh would cancel the user's own tunnels too.
_CANCEL = 'ssh -F /dev/null -o ConnectTimeout=30 -S "$1" -O cancel -R "$2" -- "$3"'


class SSH(Launcher):
    """Worker `i` runs on `hosts[i % len(hosts)]`. Each host gets one connection.

    `options` are more arguments for ssh, and `python` is the interpreter on the hosts.
    """

    def __init__(
        self,
        hosts: str | Iterable[str],
        *,
        python: str | os.PathLike[str] | None = None,
        options: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        self._hosts = [_host(host) for host in ([hosts] if isinstance(hosts, str) else hosts)]
        if not self._hosts:
            raise ValueError("SSH needs at least one host")
        if isinstance(options, str):
            raise TypeError(f'options must be a list, such as ["-p", "2222"], not {options!r}')
        self._options = [str(option) for option in options]
        # Quoting would hide a tilde from the remote shell, which starts in the home folder anyway.
        python = children.python() if python is None else os.fspath(python)
        self._python = f".{python[1:]}" if python.startswith("~/") else python
        first = {host: index for index, host in reversed(list(enumerate(self._hosts)))}
        self._places = [first[host] for host in self._hosts]

    def place(self, worker: int) -> int:
        return self._places[worker % len(self._places)]

    def start(self, command: Command) -> Running:
        remote_end, queue = (
            Address("127.0.0.1", secrets.choice(_TUNNEL_PORTS)),
            command.local_address,
        )
        tunnel = f"{remote_end.host}:{remote_end.port}:{queue.bracketed}:{queue.port}"
        options = [*self._options, *(f"-o{option}" for option in _DEFAULTS), "-T", "-R", tunnel]
        remote = "exec " + shlex.join(command.argv(self._python, remote_end))
        host = self._hosts[command.place]
        argv = ["ssh", *options, "--", host, remote]
        if (socket := _control_path(argv)) is None:
            return Process(argv, command.key)
        return _Multiplexed(argv, command.key, socket.replace("%", "%%"), tunnel, host)


class _Multiplexed(Process):
    """A tunnel that is opened through a master connection stays until someone cancels it."""

    def __init__(self, argv: list[str], key: str, socket: str, tunnel: str, host: str) -> None:
        self._cleaner = ExitCleaner(_CANCEL, socket, tunnel, host)
        try:
            super().__init__(argv, key)
        except BaseException:
            self._cleaner.finish()
            raise

    def stop(self) -> None:
        try:
            super().stop()
        finally:
            self._cleaner.finish()


def _control_path(argv: list[str]) -> str | None:
    """Where this ssh command would look for a master connection. -G connects to nothing."""
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    settings = spawn(["ssh", "-G", *argv[1:]], stdout=subprocess.PIPE, **quiet).communicate()[0]
    rows = (row.partition(" ") for row in os.fsdecode(settings).splitlines())
    return next((value for name, _, value in rows if name == "controlpath"), None)


def _host(host: str) -> str:
    words = host.split() if isinstance(host, str) else []
    if len(words) != 1 or words[0].startswith("-"):
        raise ValueError(f"{host!r} is not a host; arguments for ssh go in options=[...]")
    return words[0]
