"""Cutting a module's top level down to the statements that call or assign certain names."""

import ast
import copy
import re
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

from callq.shipping.settings.texts import EDITS, Dotted, dotted, is_main_guard

# A name is called for its effect or for its result, or it is assigned. The last two are an effect
# on some value, as in `plot(...).set_title(...)`, and any other use of one.
Use: TypeAlias = Literal["effect", "result", "assigned", "effect on a value", "on a value"]
Wanted: TypeAlias = Callable[[Dotted, Use], bool]

_WRITES = re.compile(r"(?i)write|dump|save|^to_|log|handler|print")
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


def prune(body: list[ast.stmt], is_wanted: Wanted) -> list[ast.stmt]:
    """What an import runs of the wanted statements, with the conditions and loops around them."""
    kept: list[ast.stmt] = []
    for statement in body:
        match statement:
            case ast.If() if is_main_guard(statement):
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
    return any(is_wanted(words, use) for words, use, _ in uses(node))


def uses(tree: ast.AST) -> Iterator[tuple[Dotted, Use, ast.AST]]:
    """Apart from those in the functions that it only defines."""
    pending = [tree]
    for node in pending:
        pending += (x for x in ast.iter_child_nodes(node) if not isinstance(x, _FUNCTIONS))
        use: Use
        match node:
            case ast.Expr(ast.Call() as subject):
                use = "effect"
            case ast.Call() as subject:
                use = "result"
            case ast.Attribute(_, _, ast.Store()) | ast.Subscript(_, _, ast.Store()):
                use, subject = "assigned", node  # type: ignore[assignment]
            case _:
                continue
        if words := dotted(subject):
            if _is_on_a_value(subject, words):
                use = "effect on a value" if use == "effect" else "on a value"
            yield words, use, subject


def _is_on_a_value(node: ast.AST, words: Dotted) -> bool:
    if re.fullmatch(r"set_\w*(attributes?|properties)", words[-1]):  # such as a graph's
        return True
    inner = node
    while isinstance(inner, ast.Call):  # twice for a decorator
        inner = inner.func
    while isinstance(inner, ast.Attribute | ast.Subscript) or is_getter(inner):
        inner = inner.func if isinstance(inner, ast.Call) else inner.value  # type: ignore[attr-defined]
    return isinstance(inner, ast.Call)


def is_getter(node: ast.AST) -> bool:
    """As `gmpy2.get_context()` is, which gives a part of the library itself."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [], []):
            return name.startswith("get")
    return False


def changed_in(body: list[ast.stmt]) -> set[str]:
    """The names whose values a top level edits, or binds again at each turn of a loop."""
    found: set[str] = set()
    for statement in (x for x in body if not isinstance(x, _FUNCTIONS)):
        for words, use, _ in uses(statement):
            found.update(words[:1] if use == "assigned" or words[-1] in EDITS else ())
        for loop in (x for x in ast.walk(statement) if isinstance(x, ast.For | ast.While)):
            found |= bound_in(loop)
    return found


def bound_in(tree: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(tree) if type(x) is ast.Name and type(x.ctx) is ast.Store}


def names_in(tree: ast.AST) -> list[Dotted]:
    """The names that it reads, each with the attributes that it takes from them."""
    nodes = [node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Load)]
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    named = (x for x in nodes if isinstance(x, ast.Name | ast.Attribute) and x not in inner)
    return sorted(set(filter(None, map(dotted, named))))


def inputs_in(tree: ast.AST) -> tuple[list[Dotted], set[str]]:
    """Its names and its strings, apart from those that go to a call which writes."""
    kept = _WithoutWrites().visit(copy.deepcopy(tree))
    constants = (node.value for node in ast.walk(kept) if isinstance(node, ast.Constant))
    return names_in(kept), {each for each in constants if type(each) is str}


class _WithoutWrites(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = "".join(dotted(node)[-1:])
        modes = (getattr(x, "value", x) for x in (*node.args, *(x.value for x in node.keywords)))
        opens = name == "open" and any(re.fullmatch("[wax][bt+]*", str(x)) for x in modes)
        return ast.Constant(None) if opens or _WRITES.search(name) else self.generic_visit(node)
