"""Packing what every worker is to run: set-ups, and the factories of resources."""

from functools import partial
from types import MethodType
from typing import Any

from callq.queue.client import Client
from callq.shipping.references import Needs
from callq.shipping.resources import Handle, Resource, name_of
from callq.wire import messages
from callq.wire.requests import SetUp, Submit, Terms


def pack(
    client: Client, id: int, terms: Terms, fn: Any, args: Any, kwargs: Any, replace: bool
) -> SetUp:
    """What it uses is kept until the pool says that no worker will run it again."""
    call, frames, shared, client.kept[id] = client.sender.pack_call(fn, args, kwargs, is_setup=True)
    # The scheduler orders the replay by the resources that each step uses.
    keys: list[Any] = [each.key for each in client.kept[id] if isinstance(each, Resource)]
    shared = [*shared, *keys]
    task = Submit(client.id, id, (call, replace), frames, shared, terms, messages.SETUP)
    return SetUp(client.id, task, _identity(fn), replace)


def pack_build(
    client: Client, id: int, terms: Terms, resource: Resource, factory: Any, args: Any, kwargs: Any
) -> Submit:
    """The id of the task is also the version of the resource."""
    if not callable(factory):
        raise TypeError(f"a resource needs a class or a function that makes it, not {factory!r}")
    task = pack(client, id, terms, factory, args, kwargs, False).task
    task.kind, task.call = messages.BUILD, (resource.key, id, task.call[0])
    if resource.key in task.shared:
        del client.kept[id]
        raise ValueError(
            f"the new {resource.name} cannot be made from the old one, which later workers lack; "
            "its factory must not take the handle, or read it as a global"
        )
    for each in _resources_given(client, id, factory, args, kwargs):
        each.holders.add(resource)
    return task


def _resources_given(client: Client, id: int, *call: Any) -> list[Resource]:
    """Those in a call itself. One that it reads as a global is looked up anew by each task."""
    needs: Needs = []
    if any(isinstance(each, Resource) for each in client.kept[id]):
        client.sender.pack(call, needs, "the function or an argument")
    return [each for each in needs if isinstance(each, Resource)]


def _identity(fn: Any) -> object:
    """What makes two set-ups calls of one function, even after a notebook has redefined it."""
    if isinstance(fn, Handle):
        return name_of(fn)
    if isinstance(fn, partial):
        return _identity(fn.func)
    if isinstance(fn, MethodType):
        return _identity(fn.__func__), id(fn.__self__)
    if getattr(fn, "__name__", "") == "<lambda>":
        return fn.__code__
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return getattr(named, "__module__", None), named.__qualname__
