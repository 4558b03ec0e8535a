"""A profile's times as a table, whose names may form a tree."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_LONGEST_NAME = 70


class Row(NamedTuple):
    """A node's time in a replay, or a share of it."""

    path: tuple[str, ...]
    node: int
    microseconds: float
    on_longest_path: bool


def _time(rows: Sequence[Row]) -> float:
    return sum(row.microseconds for row in rows)


def _lines(
    rows: Sequence[Row], level: int, depth: int | None, top: int | None
) -> Iterator[tuple[str, Sequence[Row]]]:
    named: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if len(row.path) > level:
            named[row.path[level]].append(row)
    names = sorted(named, key=lambda name: -_time(named[name]))
    for name in names[:top]:
        yield "  " * level + (name or "(none)"), named[name]
        if depth is None or level + 1 < depth:
            yield from _lines(named[name], level + 1, depth, top)
    if rest := names[len(names[:top]) :]:
        yield "  " * level + f"({len(rest)} more)", [row for name in rest for row in named[name]]


def one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def table_text(
    title: str, key: str, rows: Sequence[Row], depth: int | None, top: int | None
) -> str:
    total = _time(rows) or 1
    cells = [(key, "µs", "share", "kernels", "µs on the longest path")]
    for name, own in _lines(rows, 0, depth, top):
        on_path = _time([row for row in own if row.on_longest_path])
        cells.append(
            (
                one_line(name[:_LONGEST_NAME]),
                f"{_time(own):,.1f}",
                f"{_time(own) / total:.0%}",
                str(len({row.node for row in own})),
                f"{on_path:,.1f}" if on_path else "",
            )
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]).rstrip()
        for name, *figures in cells
    ]
    return "\n".join([one_line(title), "", *lines])
