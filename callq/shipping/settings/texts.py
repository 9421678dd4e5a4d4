"""What a source text says about names: which it binds to literals, and which it changes.

Nothing here looks at a live object. A dotted name is a tuple of its words, with any calls and
subscripts on the way left out: `config.get().DB["x"].host` is `("config", "get", "DB", "host")`.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

from callq import _compat

Dotted: TypeAlias = tuple[str, ...]
# `a.b = 1` assigns `a.b`, `a[0] = 1` and `a.append(1)` edit `a`, `a.load()` and `load(a)` may edit
# it, and anything else only reads it.
How: TypeAlias = Literal["assigns", "may assign", "edits", "may edit", "reads"]

ANY = "*"  # a name that is computed, as in `setattr(config, key, value)`

EDITS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "update"}
EDITS |= {"popitem", "reverse", "setdefault", "sort"}
_ASSIGN_BY_NAME = {"setattr", "patch", "object"}  # the last is `mock.patch.object`
_ONLY_SHOW = {"print", "pprint", "display", "debug", "info", "warning", "error", "exception"}
_MAGICS = {"run_line_magic", "run_cell_magic"}
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_BRANCHES = (
    ast.If,
    ast.IfExp,
    ast.BoolOp,
    ast.For,
    ast.While,
    ast.ExceptHandler,
    ast.Match,
    ast.Lambda,
)


class Use(NamedTuple):
    words: Dotted
    how: How
    function: str  # that it stands in, or "" at the top level
    line: int
    literal: str = ""  # the text of what is assigned, if that is one
    is_optional: bool = False  # it stands under a condition
    is_patch: bool = False  # as by `monkeypatch.setattr`, which is undone unseen


class Step(NamedTuple):
    """An import, or a call of a function by its own name or through its module."""

    words: Dotted
    is_import: bool
    function: str
    line: int
    is_optional: bool = False


class Imported(NamedTuple):
    name: str
    words: Dotted  # what it stands for
    function: str


class Text(NamedTuple):
    uses: set[Use]
    steps: list[Step]
    imports: list[Imported]
    aliases: dict[str, Dotted]
    bound: Counter[str]  # how many statements bind each name
    literals: dict[str, Any]  # of the names that only `NAME = literal` binds
    computed: list[tuple[str, set[str]]]  # what its top level binds, and from which words
    declared_global: set[str]


def parse(source: str | bytes) -> ast.Module:
    """Empty for a cell that never ran, or a file that has been broken since."""
    while True:
        try:
            with _compat.ignoring_warnings():  # Python gave them when it ran the text
                return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])
        except SystemError as error:  # Python 3.11.5 to 3.12.1, if another thread parses meanwhile
            if "recursion depth mismatch" not in str(error):
                raise


@lru_cache(maxsize=1 << 13)
def read(source: str, with_reads: bool) -> Text:
    bound, tree, given = Counter[str](), parse(source), dict[ast.AST, str]()
    text = Text(set(), [], [], {}, bound, {}, [], set())
    for node, function, is_optional in _walk(tree):
        match node:
            case ast.Name(_, ast.Load()) | ast.Constant():
                continue
            case ast.Attribute(_, _, ast.Load()) if not with_reads:
                continue
            case ast.Name(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                bound[name] += 1
            case ast.alias(name, alias):
                bound[alias or name] += 1
                text.aliases.update({alias: tuple(name.split("."))} if alias else {})
            case ast.Assign([ast.Name(name)], value) | ast.For(ast.Name(name), value):
                text.aliases.update({name: words} if (words := dotted(value)) else {})
            case ast.Assign([ast.Attribute() as target], ast.Constant() as value):
                given[target] = ast.unparse(value)
            case ast.Import(modules) | ast.ImportFrom(_, modules):
                path = ".".join([getattr(node, "module", None) or "", *(x.name for x in modules)])
                text.steps.append(Step(tuple(path.split(".")), True, function, node.lineno))
                text.imports.extend(Imported(*each, function) for each in _bound_by(node))
            case ast.Call(ast.Name() | ast.Attribute(ast.Name())):
                text.steps.append(Step(dotted(node), False, function, node.lineno, is_optional))
            case ast.Global(names):
                text.declared_global.update(names)
        for subject, how, *last in _uses(node):
            if words := dotted(subject):
                line, literal = subject.lineno, given.get(subject, "")
                manner = is_optional, isinstance(node, ast.Call)
                text.uses.add(Use((*words, *last), how, function, line, literal, *manner))
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], x) | ast.AnnAssign(ast.Name(name), _, x) if x:
                text.computed.append((name, set(map(_last_word, ast.walk(x)))))
                with suppress(ValueError, TypeError, RecursionError):
                    text.literals.update({name: ast.literal_eval(x)} if bound[name] == 1 else {})
            case ast.ImportFrom(_, names=taken):
                text.computed.extend((x.asname or x.name, {x.name}) for x in taken)
    return text


@lru_cache(maxsize=1024)
def keys_given(source: str, name: str) -> frozenset[str]:
    """The keywords and strings with which a dotted name is called or indexed, split at dots.

    If some are computed, those of the whole text.
    """
    words, tree = tuple(name.split(".")), parse(source)
    given: list[ast.AST] = []
    for node, *_ in _walk(tree):
        match node:
            case ast.Call(_, arguments, keywords) if dotted(node)[: len(words)] == words:
                is_computed = any(x.arg is None for x in keywords) or not all(
                    isinstance(x, ast.Constant | ast.Dict) for x in arguments[:1]
                )
                given += [tree] if is_computed else [*arguments, *keywords]
            case ast.Call(_, [first, *arguments], keywords) if dotted(first) == words:  # a set-up
                given += [*arguments, *keywords]
            case ast.Subscript(_, key) if dotted(node) == words:
                given.append(key if isinstance(key, ast.Constant) else tree)
    nodes = (node for each in dict.fromkeys(given) for node, *_ in _walk(each))
    found = (x.arg if isinstance(x, ast.keyword) else getattr(x, "value", None) for x in nodes)
    keys = [each.replace("-", "_") for each in found if type(each) is str and len(each) < 200]
    return frozenset(word for key in keys for word in (key, *re.split(r"\.|__", key)))


@lru_cache(maxsize=256)
def without(source: str, functions: frozenset[str]) -> str:
    """The text, with nothing in these functions."""
    tree = parse(source)
    for node, *_ in _walk(tree):
        if isinstance(node, _FUNCTIONS) and node.name in functions:
            node.body = [ast.Pass()]
    return ast.unparse(tree)


def _walk(tree: ast.AST) -> Iterator[tuple[ast.AST, str, bool]]:
    """Each node, the function that it runs in, and whether that may end without running it.

    Generated code is too deep for recursion.
    """
    pending = [(tree, "", False)]
    while pending:
        yield (entry := pending.pop())
        node, function, is_optional = entry
        if isinstance(node, _FUNCTIONS):
            function, is_optional = node.name, False
        elif isinstance(node, _BRANCHES):
            is_optional |= not is_main_guard(node)
        pending += [(x, function, is_optional) for x in ast.iter_child_nodes(node) if x._fields]
        match node:
            case ast.Call(ast.Attribute(_, name), [*_, ast.Constant(str(code))]) if name in _MAGICS:
                pending.append((parse(code), function, is_optional))


def is_main_guard(node: ast.AST) -> bool:
    match node:
        case ast.If(ast.Compare(ast.Name("__name__"))):
            return True
    return False


def _bound_by(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Dotted]]:
    for each in statement.names:
        words = tuple(each.name.split("."))
        if isinstance(statement, ast.Import):
            yield (each.asname, words) if each.asname else (words[0], words[:1])
        elif not statement.level:
            yield each.asname or each.name, (*str(statement.module).split("."), each.name)


def _uses(node: ast.AST) -> Iterator[tuple[Any, ...]]:
    """An expression, what the node does to it, and perhaps one more word."""
    match node:
        case ast.Attribute(_, _, context):
            yield node, "reads" if isinstance(context, ast.Load) else "assigns"
        case ast.Call(callee, given):
            name = _last_word(callee)
            if name in EDITS and isinstance(callee, ast.Attribute):
                yield callee.value, "edits"
            elif name in _ASSIGN_BY_NAME:
                yield from _assigned_by_name(name, given)
        case ast.Subscript(holder, _, ast.Store() | ast.Del()) | ast.AugAssign(holder):
            yield holder, "edits"
        case ast.Expr(ast.Await(call) | call) | ast.withitem(call):
            # A call whose result nobody keeps is made for what it changes.
            if isinstance(call, ast.Call) and _last_word(call.func) not in _ONLY_SHOW:
                parts = call.func, *call.args, *(each.value for each in call.keywords)
                yield from ((each, "may edit") for each in parts)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield from ((each, "may edit") for each in node.decorator_list)


def _assigned_by_name(callee: str, given: list[ast.expr]) -> Iterator[tuple[Any, ...]]:
    match given:
        case [ast.Constant(str()) as path, *_]:
            yield path, "assigns"
        case [holder, ast.Constant(str(key)), *_]:
            yield holder, "assigns", key
        case [holder, *_] if callee == "setattr":
            yield holder, "assigns", ANY


def dotted(node: ast.AST) -> Dotted:
    words: Dotted = ()
    while True:
        match node:
            case ast.Name(name):
                return name, *words
            case ast.Attribute(node, "__dict__") | ast.Call(ast.Name("vars"), [node]):
                words = ANY, *words
            case ast.Attribute(node, name):
                words = name, *words
            case ast.Subscript(inner) | ast.Call(inner):
                node = inner
            case ast.Constant(str(text)) if "." in text and text.replace(".", "").isidentifier():
                return *text.split("."), *words
            case _:
                return ()


def _last_word(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")
