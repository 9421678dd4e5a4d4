"""What a source text says about names: which it binds as it is imported, and which it changes.

Nothing here looks at a live object. A dotted name is a tuple of its words, with any calls and
subscripts on the way left out: `config.get().DB["x"].host` is `("config", "get", "DB", "host")`.
"""

import ast
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

Dotted: TypeAlias = tuple[str, ...]
# `a.b = 1` assigns `a.b`, `a[0] = 1` and `a.append(1)` edit `a`, `a.load()` and `load(a)` may edit
# it, and anything else only reads it.
How: TypeAlias = Literal["assigns", "may assign", "edits", "may edit", "reads"]

ANY = "*"  # a name that is computed, as in `setattr(config, key, value)`

_EDITS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "update"}
_EDITS |= {"popitem", "reverse", "setdefault", "sort"}
_ASSIGN_BY_NAME = {"setattr", "patch", "object"}  # the last is `mock.patch.object`
_ONLY_SHOW = {"print", "pprint", "display", "debug", "info", "warning", "error", "exception"}
_MAGICS = {"run_line_magic", "run_cell_magic"}


class Use(NamedTuple):
    words: Dotted
    how: How
    function: str  # that it stands in, or "" at the top level


class Binding(NamedTuple):
    """Something that an import computes. Its keys are globals, or dotted paths from them."""

    keys: list[str]
    words: frozenset[str]  # that it is computed from


class Text(ast.NodeVisitor):
    """Empty if it does not parse: a cell that never ran, or a file that has been edited since."""

    def __init__(self, source: str) -> None:
        self.uses: list[Use] = []
        self.aliases: dict[str, Dotted] = {}
        self.imported: set[str] = set()  # every word of its import statements
        self.declared_global: set[str] = set()
        self._function = ""
        self._top = parse(source)
        self.visit(self._top)

    def literals(self) -> dict[str, Any]:
        """The names that only `NAME = literal` binds."""
        found = {}
        for statement in self._top.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    with suppress(ValueError, TypeError):
                        found[name] = ast.literal_eval(value)  # type: ignore[arg-type]
        bound = list(_bound(self._top))
        return {name: value for name, value in found.items() if bound.count(name) == 1}

    def bindings(self) -> Iterator[Binding]:
        """In the order in which an import makes them."""
        return _bindings(self._top.body, "")

    def _note(self, node: ast.AST, how: How, *more: str) -> None:
        if words := dotted(node):
            self.uses.append(Use((*words, *more), how, self._function))

    def _note_effect(self, node: ast.AST) -> None:
        """A call whose result nobody keeps is made for what it changes."""
        call = node.value if isinstance(node, ast.Await) else node
        self._note(call, "may edit")
        if isinstance(call, ast.Call) and _ONLY_SHOW.isdisjoint(dotted(call)[-1:]):
            for argument in (*call.args, *(each.value for each in call.keywords)):
                self._note(argument, "may edit")

    def _note_alias(self, target: ast.AST | None, value: ast.AST | None) -> None:
        if isinstance(target, ast.Name) and value is not None and (words := dotted(value)):
            self.aliases[target.id] = words

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        for decorator in node.decorator_list:
            self._note_effect(decorator)
        outer, self._function = self._function, node.name
        self.generic_visit(node)
        self._function = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Global(self, node: ast.Global) -> None:
        self.declared_global.update(node.names)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        home = (getattr(node, "module", None) or "").split(".")
        for each in node.names:
            self.imported.update(words := (*home, *each.name.split(".")))
            if each.asname:
                self.aliases[each.asname] = words

    visit_ImportFrom = visit_Import

    def generic_visit(self, node: ast.AST) -> None:
        match node:
            case ast.Attribute(ctx=context):
                self._note(node, "reads" if isinstance(context, ast.Load) else "assigns")
            case ast.Subscript(holder, _, ast.Store() | ast.Del()) | ast.AugAssign(holder):
                self._note(holder, "edits")
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                self._note_alias(target, value)
            case ast.For(target, value):
                self._note_alias(target, value)
            case ast.Expr(ast.Call() | ast.Await() as call) | ast.withitem(call):
                self._note_effect(call)
            case ast.ClassDef(decorator_list=decorators):
                for decorator in decorators:
                    self._note_effect(decorator)
            case ast.Call():
                self._note_call(node)
        super().generic_visit(node)

    def _note_call(self, call: ast.Call) -> None:
        name = "".join(dotted(call)[-1:])
        match call.args:
            case [ast.Constant(str()) as path, *_] if name in _ASSIGN_BY_NAME:
                self._note(path, "assigns")
            case [holder, ast.Constant(str(key)), *_] if name in _ASSIGN_BY_NAME:
                self._note(holder, "assigns", key)
            case [holder, *_] if name == "setattr":
                self._note(holder, "assigns", ANY)
            case [*_, ast.Constant(str(code))] if name in _MAGICS:
                self.visit(parse(code))
        if name in _EDITS and isinstance(call.func, ast.Attribute):
            self._note(call.func.value, "edits")


read = lru_cache(maxsize=256)(Text)


def dotted(node: ast.AST) -> Dotted:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(holder, "__dict__") | ast.Call(ast.Name("vars"), [holder]):
            return *dotted(holder), ANY
        case ast.Attribute(holder, name):
            return *dotted(holder), name
        case ast.Subscript(holder) | ast.Call(holder):
            return dotted(holder)
        case ast.Constant(str(text)) if "." in text and text.replace(".", "").isidentifier():
            return tuple(text.split("."))
    return ()


def parse(source: str | bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the text
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _bound(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.FunctionDef(name):
                yield name
            case ast.ClassDef(name):
                yield name
            case ast.alias(name, alias):
                yield alias or name


def words_in(nodes: Iterable[ast.AST | None]) -> frozenset[str]:
    inner = (each for node in filter(None, nodes) for each in ast.walk(node))
    return frozenset(
        filter(None, (getattr(x, "id", None) or getattr(x, "attr", "") for x in inner))
    )


def _bindings(body: list[ast.stmt], owner: str) -> Iterator[Binding]:
    for statement in body:
        match statement:
            case ast.FunctionDef(name, given) | ast.AsyncFunctionDef(name, given):
                names = [*given.posonlyargs, *given.args, *given.kwonlyargs]
                defaults = [*given.defaults, *given.kw_defaults]
                for each, default in zip(names[::-1], defaults[::-1], strict=False):
                    yield Binding([f"{owner}{name}.{each.arg}"], words_in([default]))
            case ast.ClassDef(name, body=members) if not owner:
                yield from _bindings(members, f"{name}.")
            case ast.ImportFrom(names=names):
                yield from (Binding([x.asname or x.name], frozenset([x.name])) for x in names)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs = zip(targets, values, strict=True)
                yield from _bindings([ast.Assign([name], value) for name, value in pairs], owner)
            case _:
                # A dataclass or a named tuple takes its defaults from its body.
                places = (owner, f"{owner}__init__.", f"{owner}__new__.") if owner else ("",)
                keys = [place + name for name in _bound(statement) for place in places]
                edits = filter(_is_edit, ast.walk(statement))
                keys += [word for each in edits for word in dotted(each)[:1]]
                yield Binding(keys, words_in([statement]))


def _is_edit(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load) or getattr(node, "attr", None) in _EDITS
    return False
