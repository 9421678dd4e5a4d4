"""Cutting a module's top level down to the statements that call or assign certain names."""

import ast
import copy
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

from callq.shipping.texts import Dotted, dotted

# A name is called for its effect, called for its result, or assigned.
Use: TypeAlias = Literal["effect", "result", "assigned"]
Wanted: TypeAlias = Callable[[Dotted, Use], bool]


def prune(body: list[ast.stmt], is_wanted: Wanted) -> list[ast.stmt]:
    """What an import runs of the wanted statements, with the conditions and loops around them."""
    kept: list[ast.stmt] = []
    for statement in body:
        match statement:
            case ast.If(ast.Compare(ast.Name("__name__"))):
                pass
            case ast.If(head) | ast.For(_, head):
                inner = copy.copy(statement)
                first, inner.orelse = prune(inner.body, is_wanted), prune(inner.orelse, is_wanted)
                inner.body = first or [ast.Pass()]
                kept += [inner] if first or inner.orelse or _has(head, is_wanted) else []
            case ast.With():
                kept += prune(statement.body, is_wanted)
            case ast.Try():
                tried = prune([*statement.body, *statement.orelse, *statement.finalbody], is_wanted)
                ignored = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [ast.Pass()])
                kept += [ast.Try(tried, [ignored], [], [])] if tried else []
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                for each in statement.decorator_list:
                    words = dotted(each)
                    if "register" in "".join(words) and is_wanted(words, "effect"):
                        kept.append(ast.Expr(ast.Call(each, [ast.Name(name, ast.Load())], [])))
            case _ if _has(statement, is_wanted):
                kept.append(statement)
    return kept


def _has(node: ast.AST, is_wanted: Wanted) -> bool:
    return any(is_wanted(*each) for each in uses(node))


def uses(tree: ast.AST) -> Iterator[tuple[Dotted, Use]]:
    for node in ast.walk(tree):
        found: tuple[Dotted, Use]
        match node:
            case ast.Expr(ast.Call() as call):
                found = dotted(call), "effect"
            case ast.Call():
                found = dotted(node), "result"
            case ast.Attribute(_, _, ast.Store()) | ast.Subscript(_, _, ast.Store()):
                found = dotted(node), "assigned"
            case _:
                continue
        if found[0]:
            yield found


def names_in(tree: ast.AST) -> list[Dotted]:
    """The names that it reads, each with the attributes that it takes from them."""
    nodes = [node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Load)]
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    named = (x for x in nodes if isinstance(x, ast.Name | ast.Attribute) and x not in inner)
    return sorted(set(filter(None, map(dotted, named))))


def strings_in(tree: ast.AST) -> set[str]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {each for each in constants if type(each) is str}
