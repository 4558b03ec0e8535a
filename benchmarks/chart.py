"""The benchmark's chart: each peer's speed, with the graph written by hand as 1."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.report import PEERS, ratio, workloads
from benchmarks.results import Record

# Ours are the strong colours: blue for eager's kernels, orange for compiled ones.
_COLOURS = {
    "eager": "#d9d9d9",
    "graphed_callables": "#ababab",
    "by_hand": "#707070",
    "wrapped_plain": "#cfe3f3",
    "wrapped_unfused": "#a6cbe8",
    "wrapped_module": "#5b9fd4",
    "wrapped": "#0b5cab",
    "reduce_overhead": "#e3d5bd",
    "compiled_by_hand": "#b39b72",
    "wrapped_compiled": "#e06c00",
}


def chart(runs: Sequence[Record]) -> Figure:
    """A group of bars for each workload. A longer bar is faster."""
    names = workloads(runs)
    speeds = {
        name: {peer: speed for peer in PEERS if (speed := ratio(runs, name, "by_hand", peer))}
        for name in names
    }
    bars: dict[str, dict[float, float]] = {peer: {} for peer in PEERS}
    centres, position = [], 0.0
    for name in names:
        centres.append(position + (len(speeds[name]) - 1) / 2)
        for peer, speed in speeds[name].items():
            bars[peer][position] = speed
            position += 1
        position += 1.5

    figure = Figure(figsize=(max(8, 0.16 * position), 4.5), dpi=150, layout="constrained")
    axes = figure.add_subplot()
    for peer, heights in bars.items():
        if heights:
            drawn = axes.bar(
                list(heights), list(heights.values()), 0.92, color=_COLOURS[peer], label=PEERS[peer]
            )
            axes.bar_label(drawn, fmt="%.2f", fontsize=7, rotation=90, padding=2)
    axes.axhline(1, color="#707070", linewidth=0.6, zorder=0)
    axes.set_xticks(centres, names)
    axes.margins(x=0.01, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_ylabel("speed over a CUDA graph written by hand")
    gpus = dict.fromkeys(run["machine"]["gpu"] for run in runs)
    axes.set_title(f"One synchronized call on {', '.join(gpus)}; higher is faster")
    if any(bars.values()):
        figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure
