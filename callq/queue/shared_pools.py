"""The mailboxes of queues that several processes share. `callq.named` loads only for those."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from callq import children, shipping
from callq.backend import Backend
from callq.errors import SerializationError, Unsupported
from callq.pool import Mailbox
from callq.queue.setups import Factory

if TYPE_CHECKING:
    from callq.named.service import Service

is_hosting = False  # `callq pool` is importing its file, and any queue may be the one to serve


@contextmanager
def hosting() -> Iterator[None]:
    global is_hosting
    is_hosting = True
    try:
        yield
    finally:
        is_hosting = False


def host(
    backend: Backend,
    parameters: tuple[Any, ...],
    seed: int | None,
    env: Callable[[int], Mapping[str, str]],
) -> "Service":
    from callq.named.messages import Plan
    from callq.named.served_pool import ServedPool
    from callq.named.service import Service

    return Service(ServedPool(backend, Plan("", "", *parameters), seed, env))


def join(
    name: str, backend: Backend, registered: str | None, parameters: tuple[Any, ...], call: Factory
) -> Mailbox:
    """`registered` is the backend's name, if it was chosen by one. `call` is the initializer's."""
    if sys.platform == "win32":
        raise Unsupported("a named queue needs Unix sockets: use one process, or a JobQueue")
    children.python()  # raises if there is none to start
    from callq.named.joining import NamedConnection
    from callq.named.messages import Plan

    # A backend with its own `__reduce__` holds state that its name alone would not restore.
    by_name = registered if type(backend).__reduce__ is object.__reduce__ else None
    recipe, signature = (by_name, b"") if by_name else _pack(backend)
    with suppress(SerializationError):  # no worker will start, and each future will say why
        signature += shipping.signatures.signature(call, None)
    return NamedConnection(Plan(name, recipe, *parameters), signature, backend)


def _pack(backend: Backend) -> tuple[bytes, bytes]:
    import cloudpickle

    try:
        return cloudpickle.dumps(backend), shipping.signatures.signature((backend, (), {}), None)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(
            f"a named queue opens its backend in another process, and this {type(backend).__name__}"
            f" cannot be pickled for that: {error}"
        ) from error
