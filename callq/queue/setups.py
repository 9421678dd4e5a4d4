"""Packing what every worker is to run: set-ups, and the factories of resources.

A later worker replays these against the present version of each resource. If one of them used an
earlier version, that worker would differ from the rest. So a resource is either in use by them or
being swapped, and never both.
"""

import os
import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic
from types import MethodType
from typing import Any, TypeAlias

from callq import shipping
from callq._compat import FINISHED
from callq.errors import SerializationError
from callq.queue.calls import FutureCall
from callq.queue.client import Client
from callq.queue.failures import without_frames
from callq.queue.future import Future
from callq.queue.submitter import Submitter, name_of
from callq.shipping.resources import IN_USE, Handle, Resource, key_of, target_of
from callq.wire import messages
from callq.wire.requests import Release, SetUp, Submit, Swap, Terms

Factory: TypeAlias = tuple[Any, Any, Any]  # a function, its arguments and its keywords


def set_up(view: Submitter, call: Factory, replace: bool) -> Future[None]:
    return _post(view, "set-up", lambda new: pack(view._client, new.id, new.terms, call, replace))


def make_resource(view: Submitter, call: Factory) -> Handle:
    _refuse_if_pinned(view, "resource")
    client, pending = view._client, FutureCall(view._client)
    name = name_of(call[0]).rpartition(".")[2]
    # In a named queue, the same call is the same resource, whichever client makes it.
    key = (
        pending.id
        if client.name is None
        else shipping.signatures.signature(call, client.sender.script)
    )
    resource = Resource(client.sender.script, key, name)
    request = _pack_build(client, pending.id, Terms(timeout=view._terms.timeout), call, resource)
    client.mailbox.post_when_dropped(resource, Release(client.id, key, pending.id))
    client.follow_interpreter()
    pending.post(request)
    return Handle(resource)


def swap(view: Submitter, handle: object, call: Factory) -> Future[None]:
    if not isinstance(handle, Handle) or target_of(handle, view._client.sender.script)[1]:
        raise TypeError(f"swap takes the handle that resource() returned, not {handle!r}")
    resource, _ = target_of(handle, view._client.sender.script)
    return _post(view, "swap", lambda new: _pack_swap(new, resource, call))


def _refuse_if_pinned(view: Submitter, what: str) -> None:
    view._refuse_if_closed()
    if view._terms.pin is not None:
        raise ValueError(f"a {what} is for every worker, so it cannot be tied to one")


def _post(view: Submitter, what: str, make: Callable[[FutureCall], SetUp | Swap]) -> Future[None]:
    """A set-up or a swap takes only the view's limits on time."""
    _refuse_if_pinned(view, what)
    call = FutureCall(view._client)
    call.scopes = view._scopes
    call.terms = Terms(timeout=view._terms.timeout, deadline=view._terms.deadline)
    try:
        request = make(call)
    except SerializationError as error:
        call.settle(FINISHED, None, without_frames(error))
    else:
        request.task.expires = call.terms.deadline and monotonic() + call.terms.deadline
        view._client.follow_interpreter()
        call.post(request)
    return call.future


def pack(
    client: Client,
    id: int,
    terms: Terms,
    call: Factory,
    replace: bool = False,
    builds: Resource | None = None,
) -> SetUp:
    """Pack a set-up. Its objects are kept until the pool says that no worker will run it again."""
    body, frames, shared, kept = client.sender.pack_call(*call, is_setup=True)
    uses = [each for each in kept if isinstance(each, Resource)]
    for used in uses:
        if builds is not None and used.key == builds.key:
            raise ValueError(
                f"the new {used.name} cannot be made from the old one, which later workers lack. "
                "If its methods read its handle as a global, have them use `self`"
            )
        if used.last_swap is not None and not used.last_swap.done():
            raise ValueError(f"{used.name} is being swapped: wait for the swap's future first")
        used.users[id] = weakref.ref(builds) if builds else None
    if builds is not None:
        builds.classes |= dict.fromkeys(each for each in kept if isinstance(each, type))
    client.kept[id] = kept
    task = Submit(client.id, id, (body, replace), frames, shared, terms, messages.SETUP)
    task.name, task.at = builds.name if builds else name_of(call[0]), monotonic()
    task.uses = [used.key for used in uses]
    return SetUp(client.id, task, _identity(call[0]), replace)


def _pack_swap(pending: FutureCall, resource: Resource, call: Factory) -> Swap:
    client = pending.client
    if resource.users:
        client.settle()  # so that replaced set-ups have been released
    for id, builds in list(resource.users.items()):
        if id in client.kept and (builds is None or builds()):
            raise ValueError(f"{resource.name} {IN_USE}")
    build = _pack_build(client, pending.id, pending.terms, call, resource)
    pending.kept, resource.last_swap = [resource], pending.future
    return Swap(client.id, build.task, resource.key)


def _pack_build(client: Client, id: int, terms: Terms, call: Factory, resource: Resource) -> SetUp:
    """The id of the task is also the version of the resource."""
    if not callable(call[0]):
        raise TypeError(f"a resource needs a class or a function that makes it, not {call[0]!r}")
    request = pack(client, id, terms, call, builds=resource)
    request.task.kind, request.task.call = messages.BUILD, (resource.key, id, request.task.call[0])
    return request._replace(key=resource.key)


def _identity(fn: Any) -> object:
    """What makes two set-ups calls of one function, even after a notebook has redefined it."""
    if isinstance(fn, Handle):
        return key_of(fn)
    if isinstance(fn, partial):
        return _identity(fn.func)
    if isinstance(fn, MethodType):
        return _identity(fn.__func__), os.getpid(), id(fn.__self__)
    if getattr(fn, "__name__", "") == "<lambda>":
        return shipping.code.to_bytes(fn.__code__)
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return shipping.signatures.home_of(named), named.__qualname__
