"""Tells a copy of the environment that is made for a command from one that the task looks through.

Both go through every variable, and what becomes of a plain dict cannot be watched. So the source is
read, and `environ` followed through copies, variables and helpers' results. It has to end in an
`env=` argument, or in a look-up of one name. Anything else may depend on every variable.
"""

import ast
import linecache
from collections.abc import Iterable
from functools import lru_cache
from types import FunctionType

from callq.shipping.settings import texts

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def only_go_to_commands(functions: Iterable[FunctionType]) -> bool:
    """False too if the source of a function that matters is not to be had."""
    names, parents = {"environ", "environb"}, dict[ast.AST, ast.AST]()
    for function in functions:
        code = function.__code__
        if not (definitions := _definitions(function)) and not names.isdisjoint(code.co_names):
            return False
        names |= {"env"}.intersection(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        nodes = (node for each in definitions for node in ast.walk(each))
        parents |= {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    count = 0
    while count < (count := len(names)):
        uses = [node for node in parents if _loaded_name(node) in names]
        if not all(_ends_well(node, parents, names) for node in uses):
            return False
    return True


def _definitions(function: FunctionType) -> list[_Definition]:
    code = function.__code__
    in_file = _definitions_in("".join(linecache.getlines(code.co_filename)))
    return in_file.get((code.co_name, code.co_firstlineno), [])


@lru_cache(maxsize=64)
def _definitions_in(source: str) -> dict[tuple[str, int], list[_Definition]]:
    """By name and first line, which lambdas can share."""
    found: dict[tuple[str, int], list[_Definition]] = {}
    for node in ast.walk(texts.parse(source)):
        if isinstance(node, _Definition):
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    return found


def _loaded_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
            return name
    return None


def _ends_well(node: ast.AST, parents: dict[ast.AST, ast.AST], names: set[str]) -> bool:
    """Adds to `names` the variable or the helper that the copy goes on in."""
    match parent := parents[node]:
        case ast.keyword("env") | ast.Subscript() | ast.Compare(_, [ast.In() | ast.NotIn()]):
            return True
        case ast.Attribute(_, "get" | "pop" | "setdefault" | "update"):
            return True
        case ast.Attribute(_, "copy") | ast.Call(ast.Name("dict")) | ast.BinOp() | ast.Dict():
            return _ends_well(parent, parents, names)
        case ast.Call(callee) if callee is node:
            return _ends_well(parent, parents, names)
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            names.add(name)
            return True
        case ast.Return() if isinstance(helper := parents[parent], ast.FunctionDef):
            names.add(helper.name)
            return True
    return False
