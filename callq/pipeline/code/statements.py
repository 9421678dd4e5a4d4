"""The top-level statements of a text that are there for their effect.

Those are a bare call, a store to an attribute or an item, and a decorator. Each is cut out with the
conditions and loops around it, so that an edit of the statement beside it does not show in it.
"""

import ast
import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, cast

from callq import _compat
from callq.shipping.objects.code import parse

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_BLOCKS = "body", "orelse", "finalbody", "handlers", "cases"


class Statement(NamedTuple):
    title: str  # the statement alone
    text: str  # with the conditions, loops and assignments that decide what it does
    line: int  # the line on which the statement ends
    is_guarded: bool  # it lies under `if __name__ == "__main__":`
    subjects: tuple[tuple[str, ...], ...]  # the dotted names that it calls or stores to
    makers: tuple[str, ...]  # the assignments that bind the first of those names
    is_decorator: bool


class ParsedSource(NamedTuple):
    statements: list[Statement]
    guards: dict[range, int]  # each guard's lines, and the first line past its `else`
    guarded_names: frozenset[str]  # the names that are bound under the guard
    assignments: list[tuple[set[str], ast.stmt]]  # outside the guard, with the names they bind


@lru_cache(maxsize=1024)
def read(source: str | bytes) -> ParsedSource:
    body = parse(source).body
    guards = [each for each in body if isinstance(each, ast.If) and _is_main_guard(each)]
    guarded = [statement for guard in guards for statement in guard.body]
    simple = [*_simple_statements([x for x in body if x not in guards], ())]
    simple += (each for guard in guards for each in _simple_statements(guard.orelse, ()))
    under_guard = list(_simple_statements(guarded, ()))
    found = [x for each in simple for x in _effects(*each, simple, under_guard, False)]
    found += (x for each in under_guard for x in _effects(*each, [], [], True))
    lines = {range(each.lineno, _after(each.body[-1])): _after(each) for each in guards}
    names = frozenset(name for each in under_guard for name in _bound_by(*each))
    assignments = [(_bound_by(node, ()), node) for node, _ in simple if _is_assignment(node)]
    return ParsedSource(sorted(found, key=lambda each: each.line), lines, names, assignments)


@lru_cache(maxsize=4096)
def compiled(text: str | bytes) -> CodeType:
    """Empty for a file that has been broken since. A notebook's cell may `await`."""
    with suppress(SyntaxError, ValueError), _compat.ignoring_warnings():
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return cast(CodeType, compile(text, "", "exec", flags, dont_inherit=True))
    return compiled("")


def _after(node: ast.stmt) -> int:
    return (node.end_lineno or 0) + 1


def _is_main_guard(node: ast.If) -> bool:
    """Whether it tests `__name__ == "__main__"`, either way round, alone or in an `and`."""
    test = node.test
    tests = test.values if isinstance(test, ast.BoolOp) and type(test.op) is ast.And else [test]
    for each in tests:
        match each:
            case ast.Compare(
                ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]
            ) | ast.Compare(ast.Constant("__main__"), [ast.Eq()], [ast.Name("__name__")]):
                return True
    return False


# The compound statements around a simple one, outermost first, each with the block that it is in.
_Around = tuple[tuple[Any, str], ...]
_Simple = tuple[ast.stmt, _Around]


def _simple_statements(body: list[Any], around: _Around) -> Iterator[_Simple]:
    for node in body:
        blocks = [] if isinstance(node, _DEFINITIONS) else [x for x in _BLOCKS if hasattr(node, x)]
        if not blocks:
            yield node, around
        for block in blocks:
            yield from _simple_statements(getattr(node, block), (*around, (node, block)))


def _effects(
    node: ast.stmt, around: _Around, others: list[_Simple], guarded: list[_Simple], is_guarded: bool
) -> Iterator[Statement]:
    def statement(effect: ast.stmt, subjects: list[ast.expr]) -> Statement:
        before = [x for x in others if x[0].lineno <= node.lineno]
        earlier = [x for x in before if _is_assignment(x[0])]
        binders = [x for x in before if _is_assignment(x[0]) or isinstance(x[0], _DEFINITIONS)]
        text = _with_its_inputs(effect, around, binders, others + guarded)
        names = tuple(map(_dotted, subjects))
        roots = {name for each in names for name in each[:1]}
        makers = tuple(ast.unparse(x) for x, _ in earlier if not roots.isdisjoint(_bound_by(x, ())))
        where = node.end_lineno or 0, is_guarded
        return Statement(ast.unparse(effect), text, *where, names, makers, effect is not node)

    if isinstance(node, _DEFINITIONS):
        for each in node.decorator_list:
            applied = ast.Expr(ast.Call(each, [ast.Name(node.name)], []))
            yield statement(applied, [each])
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        # As in `options |= {...}`, which may edit an object that a library holds.
        imports = (x for x, _ in others if isinstance(x, ast.ImportFrom))
        if any(node.target.id in _bound_by(each, ()) for each in imports):
            yield statement(node, [node.target])
    elif subjects := list(_calls(node.value) if isinstance(node, ast.Expr) else _stores(node)):
        yield statement(node, subjects)


def _calls(node: ast.AST) -> Iterator[ast.expr]:
    """The callees of the outermost calls, as in a comprehension or in `ready or start()`."""
    if isinstance(node, ast.Call):
        yield node.func
    elif not isinstance(node, ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _calls(child)


def _stores(node: ast.stmt) -> Iterator[ast.expr]:
    for each in ast.walk(node):
        if isinstance(each, ast.Attribute | ast.Subscript) and not isinstance(each.ctx, ast.Load):
            yield each


def _dotted(node: ast.expr) -> tuple[str, ...]:
    """An expression's first name, and its attributes as far as the first call or item."""
    words: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        words = [node.attr, *words] if isinstance(node, ast.Attribute) else []
        node = node.func if isinstance(node, ast.Call) else node.value
    return (node.id, *words) if isinstance(node, ast.Name) else ()


def _with_its_inputs(
    effect: ast.stmt, around: _Around, earlier: list[_Simple], others: list[_Simple]
) -> str:
    """The statement's text, with the statements that bind any name which is bound again.

    Such a name may no longer have the value that the statement used, so its binding counts instead.
    """
    kept, earlier = [_enclosed(effect, around)], list(earlier)
    for statement in kept:
        names = {x.id for x in ast.walk(statement) if isinstance(x, ast.Name)}
        rebound = {x for x in names if sum(x in _bound_by(*each) for each in others) > 1}
        for each in [each for each in earlier if not rebound.isdisjoint(_bound_by(each[0], ()))]:
            earlier.remove(each)
            kept.append(_enclosed(*each))
    return "\n".join(map(ast.unparse, reversed(kept)))


def _is_assignment(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)


@lru_cache(maxsize=1 << 14)
def _bound_by(node: ast.stmt, around: _Around) -> set[str]:
    """The names that a statement binds, and that the loops and `with` blocks around it bind."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    found = set()
    for each in ast.walk(_enclosed(node, around)):
        if isinstance(each, ast.Name) and not isinstance(getattr(each, "ctx", None), ast.Load):
            found.add(each.id)
        elif isinstance(each, ast.alias):
            found.add((each.asname or each.name).partition(".")[0])
    return found


def _enclosed(node: Any, around: _Around) -> Any:
    """The statement inside otherwise empty copies of the blocks around it, other than a `try`."""
    for outer, block in reversed(around):
        if not isinstance(outer, ast.Try | ast.TryStar | ast.ExceptHandler):
            inner, node = node, copy.copy(outer)
            vars(node).update({name: [] for name in _BLOCKS if hasattr(node, name)})
            vars(node).update({"body": [ast.Pass()]} if hasattr(node, "body") else {})
            setattr(node, block, [inner])
    return node
