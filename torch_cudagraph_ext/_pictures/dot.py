"""Pictures of a graph for people: DOT text, image files and notebook output."""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._C import GraphError
from .._values import AttributeKind
from .layout import Layout, NodeFacts, Span, lay_out

if TYPE_CHECKING:
    from .._C import Graph, Node

_MAX_LINE = 44
_PLAIN = "#e3eefa"
_DISABLED = "#d9d9d9"
# By urgency, from priority -1; CUDA's priorities get more urgent as they fall.
_URGENT = ("#fff3c4", "#ffe29a", "#ffcb7d", "#ffb066", "#ff9257")
_STYLE = (
    'graph [fontname="Helvetica", bgcolor="white", labelloc=t, nodesep=0.25, ranksep=0.25];',
    'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", color="#55677a",'
    ' height=0.3, margin="0.1,0.05"];',
    'edge [color="#55677a", arrowsize=0.6];',
)


def to_dot(graph: Graph) -> str:
    """The picture of `graph` in Graphviz's DOT language."""
    return dot_text(graph.name, [_facts(node) for node in graph.nodes()])


def draw(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes the picture of `graph` to `path`, in the format that its suffix names."""
    file = Path(path).expanduser()
    suffix = file.suffix[1:].lower()
    if not suffix:
        raise ValueError(
            f"cannot tell the format of {str(file)!r}: end its name with .svg, .png, .pdf or .dot"
        )
    text = to_dot(graph)
    file.write_bytes(text.encode() if suffix in ("dot", "gv") else _render(text, suffix))


def mimebundle(graph: Graph) -> dict[str, str]:
    """What a notebook shows for `graph`: its picture, or why there is none."""
    try:
        return {"image/svg+xml": _render(to_dot(graph), "svg").decode(), "text/plain": repr(graph)}
    except GraphError as error:
        return {"text/plain": f"{graph!r}\n{error}"}


def dot_text(name: str, nodes: Sequence[NodeFacts]) -> str:
    """The picture of `nodes` under the title `name`."""
    layout = lay_out(nodes)
    lines = [*_STYLE, f"label={_label(name, _count(len(nodes)))};"]
    for column, members in itertools.groupby(range(len(layout.boxes)), layout.columns.__getitem__):
        lines += [f"subgraph cluster_{column} {{", 'label=""; peripheries=0;']
        lines += _framed(layout, list(members), depth=0)
        lines += [*_arrows(layout, column), "}"]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _facts(node: Node) -> NodeFacts:
    is_kernel = node.kind == "kernel"
    return NodeFacts(
        index=node.index,
        work=node.op or (node.kernel if is_kernel else None) or node.kind,
        module=node.module,
        region=node.region,
        dependencies=tuple(node.dependencies),
        enabled=node.enabled,
        priority=node.attribute(AttributeKind.PRIORITY).int_value if is_kernel else 0,
    )


def _render(text: str, image_format: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise GraphError(
            f"cannot draw a .{image_format} picture: Graphviz's `dot` program is not on PATH. "
            "Install Graphviz (`apt install graphviz` or `conda install graphviz`), or draw to a "
            ".dot file, which needs no program."
        )
    done = subprocess.run(
        [program, f"-T{image_format}"], input=text.encode(), capture_output=True, check=False
    )
    if done.returncode != 0:
        cause = done.stderr.decode(errors="replace").strip()
        raise GraphError(f"Graphviz cannot draw a .{image_format} picture: {cause}")
    return done.stdout


def _framed(layout: Layout, members: list[int], depth: int) -> list[str]:
    def frame_of(member: int, level: int) -> Span | None:
        frames = layout.boxes[member].frames
        return frames[level] if level < len(frames) else None

    lines = []
    for frame, group in itertools.groupby(members, lambda member: frame_of(member, depth)):
        run = list(group)
        if frame is None:
            lines += [_box(member, layout.boxes[member].span) for member in run]
            continue
        # Nested modules that hold the same boxes of this column share one frame.
        titles = [_title(frame)]
        while not frame.is_region:
            inner = frame_of(run[0], depth + len(titles))
            if inner is None or inner is not frame_of(run[-1], depth + len(titles)):
                break
            titles.append(inner.name)
        style = "rounded,dashed" if frame.is_region else "rounded"
        lines += [
            f"subgraph cluster_{run[0]}_{depth} {{",
            f'label={_label(".".join(titles))}; style="{style}"; peripheries=1; color="#9aa7b4";',
            "fontsize=11; labeljust=l;",
            *_framed(layout, run, depth + len(titles)),
            "}",
        ]
    return lines


def _box(position: int, span: Span) -> str:
    disabled = sum(not node.enabled for node in span.nodes)
    priority = min(node.priority for node in span.nodes)
    lines = [_title(span), _contents(span)]
    look = f'fillcolor="{_PLAIN}"'
    if priority < 0:
        everywhere = all(node.priority == priority for node in span.nodes)
        lines.append(f"priority {priority}" + ("" if everywhere else " in part"))
        look = f'fillcolor="{_URGENT[min(-priority, len(_URGENT)) - 1]}"'
    if disabled == len(span.nodes):
        lines.append("disabled")
        look = f'fillcolor="{_DISABLED}", fontcolor="#6e6e6e", color="#a6a6a6"'
    elif disabled:
        lines.append(f"{disabled} disabled")
    if span.parts:
        look += ", shape=box3d, style=filled"
    return f"n{position} [label={_label(*lines)}, {look}];"


def _title(span: Span) -> str:
    if span.is_region:
        return f"region {span.name}"
    if span.name or not span.parts:
        return span.name
    first, last = span.parts[0].name, span.parts[-1].name
    if first and last:
        return f"{first} \N{HORIZONTAL ELLIPSIS} {last}"
    commonest = Counter(node.work for node in span.nodes).most_common(2)
    return ", ".join(work for work, _ in commonest) + " \N{HORIZONTAL ELLIPSIS}"


def _contents(span: Span) -> str:
    if span.parts:
        return _count(len(span.nodes))
    work = span.nodes[0].work
    return work if len(span.nodes) == 1 else f"{work} ({_count(len(span.nodes))})"


def _count(nodes: int) -> str:
    return "1 node" if nodes == 1 else f"{nodes:,} nodes"


def _arrows(layout: Layout, column: int) -> list[str]:
    """An arrow between columns is drawn as two short ones, to and from circles with one number."""
    crossing = sorted({a for a, b in layout.arrows if layout.columns[a] != layout.columns[b]})
    circle = 'shape=circle, fixedsize=true, width=0.26, fontsize=9, fillcolor="white"'
    lines = []
    for source, target in layout.arrows:
        leaves, arrives = layout.columns[source] == column, layout.columns[target] == column
        if leaves and arrives:
            lines.append(f"n{source} -> n{target};")
        elif leaves or arrives:
            joint = f"joint{source}_{column}"
            lines.append(f'{joint} [label="{crossing.index(source) + 1}", {circle}];')
            lines.append(f"n{source} -> {joint};" if leaves else f"{joint} -> n{target};")
    return list(dict.fromkeys(lines))


def _label(*lines: str) -> str:
    return '"' + "\\n".join(_escape(_shorten(line)) for line in lines if line) + '"'


def _shorten(text: str) -> str:
    if len(text) <= _MAX_LINE:
        return text
    half = _MAX_LINE // 2
    return f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"


def _escape(text: str) -> str:
    """Graphviz reads backslash sequences and HTML entities even in a quoted label."""
    visible = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return visible.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
