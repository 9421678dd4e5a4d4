"""Packing what every worker is to run: set-ups, and the factories of resources.

A later worker replays these against the present version of each resource. If one of them used an
earlier version, that worker would differ from the rest. So a resource is either in use by them or
being swapped, and never both.
"""

import weakref
from functools import partial
from types import MethodType
from typing import Any

from callq.queue.calls import FutureCall
from callq.queue.client import Client
from callq.shipping.resources import Handle, Resource, key_of
from callq.wire import messages
from callq.wire.requests import Release, SetUp, Submit, Swap, Terms


def pack(
    client: Client,
    id: int,
    terms: Terms,
    call: tuple[Any, Any, Any],
    replace: bool = False,
    builds: Resource | None = None,
) -> SetUp:
    """What it uses is kept until the pool says that no worker will run it again."""
    body, frames, shared, kept = client.sender.pack_call(*call, is_setup=True)
    for used in (each for each in kept if isinstance(each, Resource)):
        if used is builds:
            raise ValueError(
                f"the new {used.name} cannot be made from the old one, which later workers lack"
            )
        if used.last_swap is not None and not used.last_swap.done():
            raise ValueError(f"{used.name} is being swapped: wait for the swap's future first")
        used.users[id] = weakref.ref(builds) if builds else None
    client.kept[id] = kept
    task = Submit(client.id, id, (body, replace), frames, shared, terms, messages.SETUP)
    return SetUp(client.id, task, _identity(call[0]), replace)


def make_resource(client: Client, terms: Terms, call: tuple[Any, Any, Any]) -> Handle:
    pending = FutureCall(client)
    name = getattr(call[0], "__name__", type(call[0]).__name__)
    resource = Resource(client.sender.script, pending.id, name)
    task = _pack_build(client, pending.id, terms, call, resource)
    client.mailbox.post_when_dropped(resource, Release(client.id, resource.key))
    client.follow_interpreter()
    pending.post(SetUp(client.id, task, resource.key))
    return Handle(resource)


def pack_swap(pending: FutureCall, resource: Resource, call: tuple[Any, Any, Any]) -> Swap:
    client = pending.client
    if resource.users:
        client.settle()  # so that those that have been replaced are known to be
    for id, builds in list(resource.users.items()):
        if id in client.kept and (builds is None or builds()):
            raise ValueError(
                f"{resource.name} cannot be swapped, because a set-up or another resource's "
                "factory uses it, and would not run again. Do that work in its own factory, or "
                "pass the handle to each task"
            )
    task = _pack_build(client, pending.id, pending.terms, call, resource)
    pending.kept, resource.last_swap = [resource], pending.future
    return Swap(client.id, task, resource.key)


def _pack_build(
    client: Client, id: int, terms: Terms, call: tuple[Any, Any, Any], resource: Resource
) -> Submit:
    """The id of the task is also the version of the resource."""
    if not callable(call[0]):
        raise TypeError(f"a resource needs a class or a function that makes it, not {call[0]!r}")
    task = pack(client, id, terms, call, builds=resource).task
    task.kind, task.call = messages.BUILD, (resource.key, id, task.call[0])
    return task


def _identity(fn: Any) -> object:
    """What makes two set-ups calls of one function, even after a notebook has redefined it."""
    if isinstance(fn, Handle):
        return key_of(fn)
    if isinstance(fn, partial):
        return _identity(fn.func)
    if isinstance(fn, MethodType):
        return _identity(fn.__func__), id(fn.__self__)
    if getattr(fn, "__name__", "") == "<lambda>":
        return fn.__code__
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return getattr(named, "__module__", None), named.__qualname__
