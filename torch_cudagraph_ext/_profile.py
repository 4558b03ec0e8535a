"""Where the GPU's time goes inside replays."""

import contextlib
import dataclasses
import graphlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from . import _C
from ._controls import engine_for, explain
from ._pictures import timeline
from ._profile_table import Row, table_text
from ._values import published

_KEYS = ("module", "op", "kernel", "region")
_HIDDEN = "(the engine's own)"


class _Origin(NamedTuple):
    node: int
    module: str
    op: str
    region: str


class _Launched(NamedTuple):
    kernel: str
    origins: list[tuple[int, str, str, str]]
    dependencies: list[int]
    runs: list[tuple[int, int, int]]
    """The launch, and its start and end in nanoseconds."""


@published
@dataclasses.dataclass(frozen=True)
class ProfiledNode:
    """A kernel, a copy or a fill as it was launched. Its times are means over its runs."""

    graph: str
    indices: tuple[int, ...]
    """Of the captured nodes whose work it does: several if it is fused, none if it is hidden."""
    module: str
    """For a fused kernel, this and `region` are the innermost that has all of it."""
    op: str
    kernel: str
    region: str
    runs: int
    start_us: float
    """From the start of its launch."""
    duration_us: float
    on_longest_path: bool


def _common_scope(names: Sequence[str]) -> str:
    return ".".join(os.path.commonprefix([name.split(".") for name in names]))


def _longest_path(nodes: Sequence[_Launched], durations: Sequence[float]) -> set[int]:
    waits = {place: node.dependencies for place, node in enumerate(nodes)}
    ends: dict[int, float] = {}
    for place in graphlib.TopologicalSorter(waits).static_order():
        ends[place] = durations[place] + max(map(ends.__getitem__, waits[place]), default=0)
    path: set[int] = set()
    candidates = list(ends)
    while candidates:
        last = max(candidates, key=ends.__getitem__)
        path.add(last)
        candidates = waits[last]
    return path


@published
class Profile:
    """The GPU's time in the replays of a block. It prints as a tree of modules."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._launched: list[_Launched] = []
        """What each of `nodes` was made from."""
        self._parts: list[range] = []
        self.nodes: list[ProfiledNode] = []
        """Those of each graph, by their start. A graph that changed its form has those of both."""
        self.replays = 0
        self.total_ms = 0.0
        """From the start to the end of each launch, added up."""

    def _add(self, graph: str, nodes: Sequence[_Launched]) -> None:
        times: dict[int, list[int]] = defaultdict(list)
        for node in nodes:
            for launch, *ends in node.runs:
                times[launch] += ends
        starts = {launch: min(it) for launch, it in times.items()}
        self.total_ms += sum(max(it) - min(it) for it in times.values()) / 1e6
        durations = [fmean([b - a for _, a, b in node.runs] or [0]) / 1e3 for node in nodes]
        path = _longest_path(nodes, durations)
        begins = {
            place: fmean(start - starts[launch] for launch, start, _ in node.runs) / 1e3
            for place, node in enumerate(nodes)
            if node.runs
        }
        self._parts.append(range(len(self.nodes), len(self.nodes) + len(begins)))
        for place in sorted(begins, key=begins.__getitem__):
            node = nodes[place]
            origins = [_Origin(*it) for it in node.origins]
            self._launched.append(node)
            self.nodes.append(
                ProfiledNode(
                    graph,
                    tuple(it.node for it in origins),
                    _common_scope([it.module for it in origins]),
                    ", ".join(dict.fromkeys(it.op for it in origins)),
                    node.kernel,
                    _common_scope([it.region for it in origins]),
                    len(node.runs),
                    begins[place],
                    durations[place],
                    place in path,
                )
            )

    def _rows(self, by: str) -> Iterator[Row]:
        """A fused kernel's time is shared equally among the nodes that it stands for."""
        for number, (node, launched) in enumerate(zip(self.nodes, self._launched, strict=True)):
            origins = map(_Origin._make, launched.origins)
            names = [getattr(it, by) for it in ([node] if by == "kernel" else origins)] or [_HIDDEN]
            each = node.duration_us * node.runs / max(self.replays, 1) / len(names)
            for name in names:
                path = tuple(name.split(".")) if by in ("module", "region") else (name,)
                yield Row(path, number, each, node.on_longest_path)

    def table(self, by: str = "module", depth: int | None = None, top: int | None = None) -> str:
        """Time in a replay by `module`, `op`, `kernel` or `region`, the slowest first.

        Modules and regions form a tree, of at most `depth` levels. `top` keeps that many rows at
        each level.
        """
        if str(by).lower() not in _KEYS:
            raise ValueError(f"by must be one of {', '.join(_KEYS)}; found {by!r}")
        for option, value in (("depth", depth), ("top", top)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise ValueError(
                    f"{option} must be a whole number above 0, or None; found {value!r}"
                )
        if not self.nodes:
            return f"{self._name}: no replay was timed. cg.explain says why a call is not replayed."
        each = self.total_ms * 1e3 / max(self.replays, 1)
        title = f"{self._name}: {self.replays} replays, {each:,.1f} µs each on the GPU"
        return table_text(title, by.lower(), list(self._rows(by.lower())), depth, top)

    def __repr__(self) -> str:
        return self.table(depth=3, top=8)

    def as_dict(self) -> dict[str, Any]:
        """As plain data, which `json.dumps` takes."""
        nodes = [dataclasses.asdict(node) for node in self.nodes]
        return {
            "name": self._name,
            "replays": self.replays,
            "total_ms": self.total_ms,
            "nodes": nodes,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes every run of every node, in the JSON format that Perfetto and Chrome open."""
        first = min((start for it in self._launched for _, start, _ in it.runs), default=0)
        bars = [
            timeline.Bar(node, (start - first) / 1e3, (end - start) / 1e3)
            for node, launched in zip(self.nodes, self._launched, strict=True)
            for _, start, end in launched.runs
        ]
        text = json.dumps(timeline.trace(self._name, bars))
        Path(path).expanduser().write_text(text, encoding="utf-8")

    def _repr_svg_(self) -> str:
        """The parts that ran at least half as often as any, one after the other."""
        parts = [self.nodes[part.start : part.stop] for part in self._parts if part]
        most = max((node.runs for node in self.nodes), default=0)
        bars: list[timeline.Bar] = []
        for nodes in parts:
            if 2 * max(node.runs for node in nodes) >= most:
                begin = max((bar.end for bar in bars), default=0)
                bars += [timeline.Bar(it, begin + it.start_us, it.duration_us) for it in nodes]
        return timeline.svg(self._name, bars)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline of a mean replay's lanes, as an `.svg` file."""
        file = Path(path).expanduser()
        if file.suffix.lower() != ".svg":
            raise ValueError(f"a timeline is drawn as SVG, so {str(file)!r} must end with .svg")
        file.write_text(self._repr_svg_(), encoding="utf-8")


def _name_and_replays(target: object) -> tuple[str, int]:
    if isinstance(target, _C.Graph):
        return target.name, target.statistics().execution_count
    report = explain(target)
    return report.name, report.replays


@contextlib.contextmanager
def profile(target: object) -> Iterator[Profile]:
    """Time each node in the block's replays of a wrapper or a `Graph`. It makes no call of its own.

    The `Profile` is filled when the block ends, which waits for the GPU.
    """
    subject = target if isinstance(target, _C.Graph) else engine_for(target, "profile")
    if torch._C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
        raise _C.GraphError(
            "cannot profile inside torch.profiler: both need CUPTI, which serves one at a time"
        )
    name, before = _name_and_replays(target)
    result = Profile(name)
    if not torch.cuda.is_available():
        yield result
        return
    _C._start_profiler(subject)
    try:
        yield result
    finally:
        try:
            torch.cuda.synchronize(target.device if isinstance(target, _C.Graph) else None)
        finally:
            parts = _C._stop_profiler()
        for graph, nodes in parts:
            result._add(graph, [_Launched(*node) for node in nodes])
        result.replays = _name_and_replays(target)[1] - before
    if result.replays > 0 and not result.nodes:
        raise _C.GraphError("CUPTI has timed no node. Has another profiler started in the block?")
