"""What a backend is: something that launches workers and moves their bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from callq.errors import Unsupported

# Set in the environment of every worker process.
WORKER_VARIABLE = "CALLQ_WORKER"

Frame: TypeAlias = bytes | bytearray | memoryview

# A send number, a head and any large buffers. A backend reads only the number. It counts up
# for each worker, except that 0 marks data for the next message, which is never taken back.
Message: TypeAlias = tuple[int, Frame, Sequence[Frame]]
Lender: TypeAlias = Callable[[Message], Iterator[object] | None]


class Launch(NamedTuple):
    """A request for one worker. An identity is never reused; an index is."""

    identity: int
    worker: int
    env: Mapping[str, str]  # to lay over the worker's environment
    capture: bool  # whether to report what it prints, or let it inherit the streams
    pool_size: int = 1  # the most workers that the queue may have
    preload: Sequence[str] = ()  # modules that it will import first, unless it already has them
    # For a backend that imports those ahead of the worker. This order readies an interpreter for
    # them, and what was imported for an earlier generation may be stale.
    settings: bytes = b""
    generation: int = 0


class Joined(NamedTuple):
    """The worker can now be sent to."""

    identity: int
    pid: int


class Spoke(NamedTuple):
    identity: int
    messages: Sequence[Message]


class Printed(NamedTuple):
    """Report this before any message that the worker sent after printing it."""

    identity: int
    stream: int  # 1 or 2
    data: bytes


class Leaving(NamedTuple):
    """The worker asks to be dismissed once its running task has ended."""

    identity: int


class Recalled(NamedTuple):
    """The answer to `recall`, unless the worker is lost first, with what `revoke` would return."""

    identity: int
    last_started: int | None


class Lost(NamedTuple):
    """The last event of every launch, whether or not the worker joined."""

    identity: int
    exitcode: int | None = None  # as `subprocess` reports it
    last_started: int | None = None  # later messages surely never started; None if unknown
    reason: str = ""  # finishes "the worker ...", where the exit code does not say it


Event: TypeAlias = Joined | Spoke | Printed | Leaving | Recalled | Lost


class Backend(ABC):
    """One queue's workers.

    The pool calls everything here from one thread, and only `poll` may block. The exceptions are
    `wake`, and those that a caller's thread makes before any launch: `hand_down`, `open` and
    `fork_caller`, in that order. A call that names a worker that is gone does nothing.
    """

    can_interrupt = False  # a stop signal raises inside the running task
    can_kill = False  # workers are processes that `kill` really ends
    can_send_ahead = False  # `revoke` is implemented
    can_recall = False  # `recall` is implemented, so tasks can be sent ahead over a network
    can_fork = False  # `fork_caller` is implemented
    local = True  # workers see the caller's files, and start promptly
    launches = True  # False when someone else starts the workers, who may never come
    in_process = False  # workers share the caller's interpreter
    needs_driver = True  # False when `poll` itself runs the tasks
    # Attributes that `open` sets. A named pool opens a copy, and passes them to its clients.
    known_once_open: Sequence[str] = ()

    def open(self) -> None:  # noqa: B027
        """Acquire what the backend needs. An error here reaches whoever made the queue."""

    def hand_down(self, descriptor: int) -> None:
        """Have every worker inherit this descriptor, under the same number."""
        raise Unsupported(f"{type(self).__name__} cannot pass a descriptor to its workers")

    def fork_caller(self, preload: Sequence[str], capture: bool) -> None:
        """Fork a template from this thread now, and every worker from that. See `Launch`."""
        raise NotImplementedError

    @abstractmethod
    def launch(self, launch: Launch) -> None:
        """Start a worker, without waiting for it."""

    @abstractmethod
    def send(self, identity: int, messages: Sequence[Message]) -> None:
        """Deliver messages in order. Frames must arrive as the receiver's own, and writable."""

    @abstractmethod
    def signal(self, identity: int, data: bytes) -> None:
        """Deliver a few bytes that must reach the worker even while it runs a task."""

    def revoke(self, identity: int) -> int | None:
        """Keep every message that has not started from ever starting.

        Returns the highest number that may have started, or None if nothing was taken back.
        """
        return None

    def recall(self, identity: int) -> None:
        """As `revoke`, for a worker that is too far away to wait for. `Recalled` must follow."""
        raise NotImplementedError

    def last_started(self, identity: int, last_sent: int) -> int | None:
        """The highest number that has started, or None if all that was sent must count as such."""
        return None

    def lend(self, identity: int) -> Lender | None:
        """A way for another thread to send one small message to this idle worker, if there is one.

        Given the message, it returns an iterator of two steps that send it whole and run no Python
        code, or None if it is too large. It must stay safe to use until the second `poll` from now.
        """
        return None

    def pause_output(self, identity: int, paused: bool) -> None:  # noqa: B027
        """Stop reading what a worker prints, so that it has to wait, or start again.

        What it printed before a message must still be reported with that message.
        """

    @abstractmethod
    def poll(self, timeout: float | None) -> Sequence[Event]:
        """Wait for events, for `wake` or for the timeout."""

    @abstractmethod
    def wake(self) -> None:
        """Make the current or next `poll` return. Any thread calls this, also after `close`.

        It must take no lock, because a Ctrl-C may stop it at any instruction.
        """

    @abstractmethod
    def kill(self, identity: int, gently: bool = False) -> None:
        """End a worker and its process group, or withdraw its launch. `Lost` must follow."""

    @abstractmethod
    def close(self) -> None:
        """End every worker that is left, and release everything."""


class Channel(Protocol):
    """A worker's end of its private connection to the queue."""

    def receive(self) -> Message:
        """Wait for the next message that may start. Raises EOFError once the queue is gone."""

    def send(self, message: Message, /, final: bool) -> None:
        """Send, and keep no hold on the frames. Unless `final`, it must survive a crash."""
