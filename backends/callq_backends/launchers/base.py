"""What a launcher is: something that runs a command somewhere, and can tell whether it ended."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Protocol

from callq import children
from callq.errors import Unsupported
from callq_backends.remote.addresses import Address


@dataclass(frozen=True)
class Command:
    """One `callq worker` to run, with `key` as a line on its standard input."""

    place: int
    workers: int  # the most workers that the command may run
    address: Address  # the queue's address, for other machines
    local_address: Address  # the queue's address for this machine, and so for a tunnel
    key: str = field(repr=False)
    token: str  # names this launch, and is no secret

    def argv(self, python: str | None = None, address: Address | None = None) -> list[str]:
        python = python or children.python()
        options = ["--key-file", "-", "--workers", str(self.workers), "--launch", self.token]
        return [python, "-P", "-m", "callq", "worker", str(address or self.address), *options]


class Running(Protocol):
    """A command that has been started, or that waits its turn."""

    def ended(self) -> str | None:
        """None until the command ends, then how, with its stderr. Asked ten times a second."""

    def stop(self) -> None:
        """End or withdraw the command, and clean up. Called once, even if it has ended."""


class Launcher(ABC):
    """A queue calls `start`, `ended` and `stop` in one thread of their own, so they may block."""

    listen = "tcp://127.0.0.1:0"  # the default for the queue's `listen`

    def place(self, worker: int) -> int:
        """Workers whose indices give the same place share one command."""
        return worker

    @abstractmethod
    def start(self, command: Command) -> Running:
        """Start the command, without waiting for it to end."""


class Manual(Launcher):
    """Starts nothing. Run `callq worker` yourself, wherever and whenever you like."""

    def start(self, command: Command) -> Running:
        raise Unsupported("with Manual, you run `callq worker` yourself")
