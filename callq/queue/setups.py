"""Packing what every worker is to run: set-ups, and the factories of resources."""

from collections.abc import Hashable
from functools import partial
from types import MethodType
from typing import Any

from callq.queue.client import Client
from callq.shipping.resources import Handle, key_of
from callq.wire import messages
from callq.wire.requests import SetUp, Submit, Terms


def pack(
    client: Client, id: int, terms: Terms, fn: Any, args: Any, kwargs: Any, replace: bool
) -> SetUp:
    """What it uses is kept until the pool says that no worker will run it again."""
    call, frames, shared, client.kept[id] = client.sender.pack_call(fn, args, kwargs, False)
    task = Submit(client.id, id, call, frames, shared, terms, messages.SETUP)
    return SetUp(client.id, task, _identity(fn), replace)


def pack_build(
    client: Client, id: int, terms: Terms, key: Hashable, factory: Any, args: Any, kwargs: Any
) -> Submit:
    """The id of the task is also the version of the resource."""
    if not callable(factory):
        raise TypeError(f"a resource needs a class or a function that makes it, not {factory!r}")
    task = pack(client, id, terms, factory, args, kwargs, False).task
    task.kind, task.call = messages.BUILD, (key, id, task.call)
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
