"""The graph of targets, as a Mermaid flowchart and as HTML that needs no script."""

import re
from collections import Counter
from html import escape
from typing import NamedTuple

from callq.pipeline.graph import Target

# Each state's fill and outline.
_COLOURS = {
    "current": ("#c8e6c9", "#2e7d32"),
    "outdated": ("#ffe9b3", "#b26a00"),
    "failed": ("#ffcdd2", "#c62828"),
}
_KEYWORDS = {
    *("accDescr", "accTitle", "call", "class", "classDef", "click", "default", "direction", "end"),
    *("flowchart", "graph", "href", "interpolate", "linkStyle", "style", "subgraph", "o", "v", "x"),
}
_LETTER, _PADDING, _HEIGHT, _ROW, _GAP = 8, 10, 28, 44, 48  # Pixels.


class DiagramNode(NamedTuple):
    target: Target
    upstream: list[str]
    state: str
    reason: str


class _Box(NamedTuple):
    left: int
    top: int
    width: int


def mermaid(nodes: list[DiagramNode]) -> str:
    names = [node.target.name for node in nodes]
    ids = {name: name if _is_an_id(name) else f"_{index}" for index, name in enumerate(names)}
    lines = []
    for target, _, state, _ in nodes:
        left, right = ("[[", "]]") if target.axes else ("[/", "/]") if target.file else ("[", "]")
        lines.append(f'{ids[target.name]}{left}"{_escape(target.name)}"{right}:::{state}')
    lines += [f"{ids[x]} --> {ids[node.target.name]}" for node in nodes for x in node.upstream]
    lines += [
        f"classDef {state} fill:{fill},stroke:{outline},color:#000"
        for state, (fill, outline) in _COLOURS.items()
    ]
    return "\n    ".join(["flowchart LR", *lines])


def html(nodes: list[DiagramNode]) -> str:
    """A drawing, and below it each target's state in words. `nodes` come upstream first."""
    if not nodes:
        return notice("a pipeline with no targets")
    boxes = _layout(nodes)
    shapes = [_edge(boxes[x], boxes[node.target.name]) for node in nodes for x in node.upstream]
    shapes += [_shape(node, boxes[node.target.name]) for node in nodes]
    width = max(box.left + box.width for box in boxes.values()) + 6
    height = max(box.top for box in boxes.values()) + _HEIGHT + 6
    rows = [(node.target.name, node.state, node.reason) for node in nodes]
    cells = ("".join(f'<td style="text-align:left">{escape(x)}</td>' for x in row) for row in rows)
    return (
        f'<div style="overflow-x:auto"><svg width="{width}" height="{height}" role="img" '
        f'font-family="monospace" font-size="13">{"".join(shapes)}</svg></div>'
        f"<table>{''.join(f'<tr>{each}</tr>' for each in cells)}</table>"
    )


def notice(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def _layout(nodes: list[DiagramNode]) -> dict[str, _Box]:
    """Each target stands one column to the right of the furthest that it needs."""
    columns: dict[str, int] = {}
    for node in nodes:
        columns[node.target.name] = max((columns[x] + 1 for x in node.upstream), default=0)
    widths = [
        max(len(name) for name in columns if columns[name] == column) * _LETTER + 2 * _PADDING
        for column in range(max(columns.values()) + 1)
    ]
    boxes, filled = {}, Counter[int]()
    for name, column in columns.items():
        left = 1 + sum(widths[:column]) + column * _GAP
        boxes[name] = _Box(left, 1 + filled[column] * _ROW, widths[column])
        filled[column] += 1
    return boxes


def _edge(source: _Box, destination: _Box) -> str:
    x, y = source.left + source.width, source.top + _HEIGHT // 2
    to_x, to_y = destination.left, destination.top + _HEIGHT // 2
    curve = f"M{x},{y} C{x + _GAP // 2},{y} {to_x - _GAP // 2},{to_y} {to_x},{to_y}"
    return f'<path d="{curve} m-6,-4 l6,4 l-6,4" fill="none" stroke="#888"/>'


def _shape(node: DiagramNode, box: _Box) -> str:
    """A target with branches is a stack of two."""
    fill, outline = _COLOURS[node.state]
    sheets = "".join(
        f'<rect x="{box.left + shift}" y="{box.top + shift}" width="{box.width}" '
        f'height="{_HEIGHT}" rx="4" fill="{fill}" stroke="{outline}"/>'
        for shift in ((4, 0) if node.target.axes else (0,))
    )
    return (
        f"<g><title>{escape(node.reason or node.state)}</title>{sheets}"
        f'<text x="{box.left + _PADDING}" y="{box.top + 18}" fill="#000">'
        f"{escape(node.target.name)}</text></g>"
    )


def _is_an_id(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and name not in _KEYWORDS


def _escape(text: str) -> str:
    return re.sub(r"[^\w .-]", lambda match: f"#{ord(match[0])};", text)
