"""A profile's nodes side by side in lanes: as a picture, and as a trace for Perfetto."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

from .._profile_table import one_line

_WIDTH, _MARGIN, _LANE, _TOP, _LETTER = 1000, 20, 26, 44, 6.5
_COLOURS = ("#8fb8de", "#f5b971", "#9ed29e", "#e79a9a", "#c3a6dd", "#e6d67a", "#8fd3d0", "#d9a9c6")
_OTHER = "#d0d0d0"


class Bar(NamedTuple):
    """A `ProfiledNode` at some time, in microseconds."""

    node: Any
    start: float
    duration: float

    @property
    def end(self) -> float:
        return self.start + self.duration

    @property
    def label(self) -> str:
        return one_line(self.node.op.replace("aten::", "") or self.node.kernel)


def _in_lanes(bars: Sequence[Bar]) -> list[tuple[int, Bar]]:
    """Each in the first lane that is free."""
    ends: list[float] = []
    placed = []
    for bar in sorted(bars, key=lambda bar: bar.start):
        lane = next((i for i, end in enumerate(ends) if end <= bar.start), len(ends))
        ends[lane : lane + 1] = [bar.end]
        placed.append((lane, bar))
    return placed


def trace(name: str, bars: Sequence[Bar]) -> dict[str, Any]:
    """In the Trace Event Format, where the slices of one thread may not overlap."""
    placed = _in_lanes(bars)
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "tid": 0, "args": {"name": name}},
        *(
            {
                "ph": "M",
                "name": "thread_name",
                "pid": 1,
                "tid": lane,
                "args": {"name": f"lane {lane}"},
            }
            for lane in sorted({lane + 1 for lane, _ in placed})
        ),
    ]
    for lane, bar in placed:
        fields = ("graph", "indices", "module", "region", "kernel", "on_longest_path")
        times = {"ts": bar.start, "dur": bar.duration, "pid": 1, "tid": lane + 1}
        details = {field: getattr(bar.node, field) for field in fields}
        events.append({"ph": "X", "cat": "node", "name": bar.label, **times, "args": details})
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _scopes(bars: Sequence[Bar]) -> list[str]:
    """Each bar's module, to the first level at which there are a few."""
    paths = [bar.node.module.split(".") for bar in bars]
    scopes: list[str] = []
    for depth in range(1, max(map(len, paths), default=0) + 1):
        scopes = [".".join(path[:depth]) for path in paths]
        if len(set(scopes) - {""}) > 2:
            break
    return scopes


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {more}>{escape(one_line(text))}</text>'


def _axis(end: float, scale: float, bottom: float) -> list[str]:
    power = 10 ** math.floor(math.log10(end / 5))
    step = next(power * it for it in (1, 2, 5, 10) if end / (power * it) <= 10)
    marks = []
    for time in itertools.takewhile(lambda it: it <= end, itertools.count(0, step)):
        x = _MARGIN + time * scale
        marks.append(f'<path d="M{x:.1f} {_TOP - 4}V{bottom}" stroke="#e4e4e4"/>')
        marks.append(_text(x, _TOP - 8, f"{time:g} µs", 'text-anchor="middle" fill="#555"'))
    return marks


def svg(name: str, bars: Sequence[Bar]) -> str:
    placed = _in_lanes(bars)
    scopes = _scopes([bar for _, bar in placed])
    times: Counter[str] = Counter()
    for scope, (_, bar) in zip(scopes, placed, strict=True):
        times[scope] += round(bar.duration * 1e3) if scope else 0
    slowest = [scope for scope, _ in times.most_common(len(_COLOURS)) if scope]
    colours = dict(zip(slowest, _COLOURS, strict=False))
    end = max((bar.end for bar in bars), default=0) or 1
    scale = (_WIDTH - 2 * _MARGIN) / end
    bottom = _TOP + _LANE * (1 + max((lane for lane, _ in placed), default=0))
    shapes = [_text(_MARGIN, 16, f"{name}: the longest path is underlined", 'font-weight="bold"')]
    shapes += _axis(end, scale, bottom)
    for scope, (lane, bar) in zip(scopes, placed, strict=True):
        x, y, width = _MARGIN + bar.start * scale, _TOP + lane * _LANE, bar.duration * scale
        hint = escape(one_line(f"{bar.node.module} {bar.label}: {bar.duration:.1f} µs"))
        shapes.append(
            f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{_LANE - 6}" '
            f'fill="{colours.get(scope, _OTHER)}"><title>{hint}</title></rect>'
        )
        if bar.node.on_longest_path:
            shapes.append(
                f'<path d="M{x:.2f} {y + _LANE - 5}h{width:.2f}" stroke="#222" stroke-width="2"/>'
            )
        if width > 4 * _LETTER:
            shapes.append(_text(x + 2, y + 14, bar.label[: int(width / _LETTER)]))
    for i, (scope, colour) in enumerate(colours.items()):
        x, y = _MARGIN + i % 4 * (_WIDTH // 4), bottom + 10 + i // 4 * 18
        shapes.append(f'<rect x="{x}" y="{y}" width="11" height="11" fill="{colour}"/>')
        shapes.append(_text(x + 16, y + 10, scope[-34:]))
    height = bottom + 14 + 18 * math.ceil(len(colours) / 4)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        f'font-family="Helvetica, sans-serif" font-size="11">\n'
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
