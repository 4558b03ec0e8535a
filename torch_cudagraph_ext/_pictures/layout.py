"""Decides what a picture of a graph shows, on plain data: boxes, frames, arrows and columns.

Only nodes that were captured one after another share a box or a frame, so a picture reads in the
order of the program, and a module's forward and backward passes are framed apart.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

MAX_BOXES = 90
# A longer list of siblings is cut into runs, so that it can be opened a part at a time.
_MAX_SIBLINGS = 40
_MAX_SINGLE_COLUMN = 16
# A box and its arrow are about this many times as wide as high.
_BOX_ASPECT = 2.6


@dataclass(frozen=True)
class NodeFacts:
    """What a picture knows about a node. `work` is its operator, or else its kernel or kind."""

    index: int
    work: str
    module: str = ""
    region: str = ""
    dependencies: tuple[int, ...] = ()
    enabled: bool = True
    priority: int = 0


@dataclass(eq=False)
class Span:
    """Consecutive nodes: an operator (no parts), a module, a region, or a nameless run."""

    nodes: list[NodeFacts]
    name: str = ""
    is_region: bool = False
    parts: list[Span] = field(default_factory=list)


@dataclass(frozen=True)
class Box:
    """A span that is drawn closed, inside the named open spans `frames`, outermost first."""

    span: Span
    frames: tuple[Span, ...]


@dataclass(frozen=True)
class Layout:
    """`arrows` are pairs of positions in `boxes`; `columns[i]` is the column of box i."""

    boxes: list[Box]
    arrows: list[tuple[int, int]]
    columns: list[int]


def lay_out(nodes: Sequence[NodeFacts], max_boxes: int = MAX_BOXES) -> Layout:
    """Arranges `nodes`, given in the order of capture, into at most `max_boxes` boxes."""
    if not nodes:
        return Layout([], [], [])
    root = Span(list(nodes), parts=_parts(nodes, depth=0))
    boxes = _boxes(root, _open_spans(root, max_boxes), frames=())
    arrows = _arrows(boxes)
    return Layout(boxes, arrows, _columns(len(boxes), arrows))


def _scope(node: NodeFacts, depth: int) -> tuple[str, bool] | None:
    """The name around a node at this depth of nesting, and whether it is a region's."""
    scopes = [(node.region, True)] if node.region else []
    scopes += [(name, False) for name in node.module.split(".") if name]
    return scopes[depth] if depth < len(scopes) else None


def _parts(nodes: Sequence[NodeFacts], depth: int) -> list[Span]:
    parts: list[Span] = []
    for scope, group in itertools.groupby(nodes, lambda node: _scope(node, depth)):
        run = list(group)
        parts += _operators(run) if scope is None else [_named(run, *scope, depth)]
    while len(parts) > _MAX_SIBLINGS:
        size = min(math.ceil(math.sqrt(len(parts))), _MAX_SIBLINGS)
        parts = [_run(parts[start : start + size]) for start in range(0, len(parts), size)]
    return parts


def _named(nodes: list[NodeFacts], name: str, is_region: bool, depth: int) -> Span:
    parts = _parts(nodes, depth + 1)
    if is_region or len(parts) > 1:
        return Span(nodes, name, is_region, parts)
    # A module with one thing in it needs no frame of its own.
    only = parts[0]
    return Span(nodes, f"{name}.{only.name}" if only.name else name, parts=only.parts)


def _run(parts: list[Span]) -> Span:
    if len(parts) == 1:
        return parts[0]
    return Span([node for part in parts for node in part.nodes], parts=parts)


def _operators(nodes: list[NodeFacts]) -> list[Span]:
    spans: list[Span] = []
    for node in nodes:
        if spans and _continues(spans[-1].nodes[-1], node):
            spans[-1].nodes.append(node)
        else:
            spans.append(Span([node]))
    return spans


def _continues(last: NodeFacts, node: NodeFacts) -> bool:
    alike = (last.work, last.enabled, last.priority) == (node.work, node.enabled, node.priority)
    return alike and last.index in node.dependencies


def _open_spans(root: Span, max_boxes: int) -> set[Span]:
    """Opens spans while there is room: first those that hide a toggle, then the outer before the
    inner. Of repeated layers only the first is opened, unless there is room for everything."""
    everything = _descendants(root)
    if sum(not span.parts for span in everything) <= max_boxes:
        return {span for span in everything if span.parts}

    opened: set[Span] = set()
    shapes: set[tuple[tuple[str, bool], ...]] = set()
    count = 1
    queue = [(False, 0, 0, root)] if root.parts else []
    while queue:
        _, depth, _, span = heapq.heappop(queue)
        shape = tuple((node.work, node.enabled) for node in span.nodes)
        repeated = bool(span.name) and shape in shapes
        if repeated or count + len(span.parts) - 1 > max_boxes:
            continue
        count += len(span.parts) - 1
        opened.add(span)
        if span.name and not span.is_region:
            shapes.add(shape)
        for part in span.parts:
            if part.parts:
                uniform = len({node.enabled for node in part.nodes}) == 1
                heapq.heappush(queue, (uniform, depth + 1, part.nodes[0].index, part))
    return opened


def _descendants(span: Span) -> list[Span]:
    return [span, *(inner for part in span.parts for inner in _descendants(part))]


def _boxes(span: Span, opened: set[Span], frames: tuple[Span, ...]) -> list[Box]:
    if span not in opened:
        return [Box(span, frames)]
    inside = (*frames, span) if span.name else frames
    return [box for part in span.parts for box in _boxes(part, opened, inside)]


def _arrows(boxes: Sequence[Box]) -> list[tuple[int, int]]:
    """The dependencies between boxes, less those that a longer path implies."""
    box_of = {node.index: i for i, box in enumerate(boxes) for node in box.span.nodes}
    ancestors: list[set[int]] = [set() for _ in boxes]
    arrows = []
    for target, box in enumerate(boxes):
        sources = {box_of[index] for node in box.span.nodes for index in node.dependencies}
        for source in sorted(sources - {target}, reverse=True):
            if source not in ancestors[target]:
                arrows.append((source, target))
                ancestors[target] |= ancestors[source] | {source}
    return arrows


def _columns(count: int, arrows: Sequence[tuple[int, int]]) -> list[int]:
    """Wraps a long graph like text on a page, so that the picture is about as wide as high."""
    sources: list[list[int]] = [[] for _ in range(count)]
    for source, target in arrows:
        sources[target].append(source)

    def wrap(height: int) -> tuple[list[int], int]:
        columns: list[int] = []
        rows: dict[int, int] = {}
        column = 0
        for box in range(count):
            row = 1 + _highest(rows.get(source, 0) for source in sources[box])
            if row > height:
                column, row, rows = column + 1, 1, {}
            rows[box] = row
            columns.append(column)
        return columns, _highest(rows.values())

    columns, length = wrap(count)
    if length <= _MAX_SINGLE_COLUMN:
        return columns
    wanted = math.ceil(math.sqrt(length / _BOX_ASPECT))
    return wrap(math.ceil(length / wanted))[0]


def _highest(rows: Iterable[int]) -> int:
    return max(rows, default=0)
