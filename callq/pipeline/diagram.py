"""The graph of targets as a Mermaid flowchart."""

import re
from collections.abc import Mapping

from callq.pipeline.graph import Target

_STYLES = {
    "current": "fill:#c8e6c9,stroke:#2e7d32,color:#000",
    "outdated": "fill:#ffe9b3,stroke:#b26a00,color:#000",
    "failed": "fill:#ffcdd2,stroke:#c62828,color:#000",
}
_KEYWORDS = {
    *("accDescr", "accTitle", "call", "class", "classDef", "click", "default", "direction", "end"),
    *("flowchart", "graph", "href", "interpolate", "linkStyle", "style", "subgraph", "o", "v", "x"),
}


def mermaid(
    targets: Mapping[str, Target], order: Mapping[str, list[str]], states: Mapping[str, str]
) -> str:
    nodes = {name: name if _is_an_id(name) else f"_{index}" for index, name in enumerate(order)}
    lines = []
    for name, node in nodes.items():
        target = targets[name]
        left, right = ("[[", "]]") if target.axes else ("[/", "/]") if target.file else ("[", "]")
        lines.append(f'{node}{left}"{_escape(name)}"{right}:::{states[name]}')
    lines += [f"{nodes[source]} --> {nodes[name]}" for name in order for source in order[name]]
    lines += [f"classDef {state} {style}" for state, style in _STYLES.items()]
    return "\n    ".join(["flowchart LR", *lines])


def _is_an_id(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and name not in _KEYWORDS


def _escape(text: str) -> str:
    return re.sub(r"[^\w .-]", lambda match: f"#{ord(match[0])};", text)
