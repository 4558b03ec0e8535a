"""The benchmark's tables.

Several runs may be reported together. Host speed differs between machines, so a ratio is always
taken within one run: the first that has both of its peers.
"""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from benchmarks.results import Record, cell, failures, provenance, table

PEERS = {
    "eager": "eager",
    "graphed_callables": "graphed callables",
    "by_hand": "by hand",
    "wrapped_plain": "wrapped, as captured",
    "wrapped_unfused": "wrapped, unfused",
    "wrapped_module": "wrapped module",
    "wrapped": "wrapped",
    "reduce_overhead": "reduce-overhead",
    "compiled_by_hand": "compiled by hand",
    "wrapped_compiled": "wrapped compiled",
}
COMPILING_PEERS = ("reduce_overhead", "compiled_by_hand", "wrapped_compiled")
_WRAPPERS = [peer for peer in PEERS if peer.startswith("wrapped")]

_RATIOS = [
    ("eager", "wrapped", "us"),
    ("wrapped", "by_hand", "us"),
    ("wrapped_plain", "by_hand", "us"),
    ("wrapped_unfused", "by_hand", "us"),
    ("wrapped", "by_hand", "host_us"),
    ("wrapped_module", "graphed_callables", "us"),
    ("wrapped_compiled", "compiled_by_hand", "us"),
    ("reduce_overhead", "wrapped", "us"),
    ("reduce_overhead", "wrapped_compiled", "us"),
]


def workloads(runs: Sequence[Record]) -> list[str]:
    """The workloads of which any run has figures."""
    names = (name for run in runs for name, row in run["rows"].items() if "peers" in row)
    return list(dict.fromkeys(names))


def figure(runs: Sequence[Record], workload: str, peer: str, key: str) -> Any:
    """A figure from the first run that has it, or None."""
    for run in runs:
        figures = run["rows"].get(workload, {}).get("peers", {}).get(peer, {})
        if key in figures:
            return figures[key]
    return None


def ratio(
    runs: Sequence[Record], workload: str, peer: str, over: str, key: str = "us"
) -> float | None:
    """One peer's figure over another's, from the first run that has both."""
    for run in runs:
        top, bottom = figure([run], workload, peer, key), figure([run], workload, over, key)
        if top is not None and bottom is not None:
            return float(top / bottom)
    return None


def mean_ratio(runs: Sequence[Record], peer: str, over: str, key: str = "us") -> float | None:
    """The geometric mean of a ratio over the workloads that have it."""
    ratios = [ratio(runs, workload, peer, over, key) for workload in workloads(runs)]
    known = [value for value in ratios if value is not None]
    return geometric_mean(known) if known else None


def _grid(runs: Sequence[Record], key: str, form: str) -> str:
    rows = [
        [name, *(cell(figure(runs, name, peer, key), form) for peer in PEERS)]
        for name in workloads(runs)
    ]
    return table(["workload", *PEERS.values()], [row for row in rows if any(row[1:])])


def _ratios(runs: Sequence[Record]) -> str:
    header = [
        f"{PEERS[peer]} / {PEERS[over]}" + (" (host)" if key == "host_us" else "")
        for peer, over, key in _RATIOS
    ]
    rows = [
        [name, *(cell(ratio(runs, name, *column), ".3f") for column in _RATIOS)]
        for name in workloads(runs)
    ]
    rows.append(["geometric mean", *(cell(mean_ratio(runs, *column), ".3f") for column in _RATIOS)])
    return table(["workload", *header], rows)


def _ran_eagerly(check: Record) -> bool:
    return "replayed" in check and check["replayed"] < check["calls"]


def _check_text(check: Record) -> str:
    text = str(check["verdict"])
    if text != "equal":
        text += f" ({check['difference']:.2g}; eager from itself {check['spread']:.2g})"
    if _ran_eagerly(check):
        text += f", only {check['replayed']} of {check['calls']} replayed"
    if not check.get("inputs_matter", True):
        text += ", but the inputs do not reach the result"
    return text


def _wrappers(runs: Sequence[Record]) -> str:
    columns = {
        "nodes": ("nodes", ","),
        "launched": ("launched", ","),
        "edges": ("edges", ","),
        "overlap": ("overlap kept", ""),
        "setup_s": ("set-up, s", ".2f"),
        "left_mib": ("MiB left once deleted", ".0f"),
    }
    kinds = ["fresh inputs", "reordered", "beside a rival"]
    rows = []
    for name in workloads(runs):
        for peer in _WRAPPERS:
            cells = [cell(figure(runs, name, peer, key), columns[key][1]) for key in columns]
            checks: Record = {}
            for run in reversed(runs):
                checks |= figure([run], name, peer, "checks") or {}
            cells += [_check_text(checks[kind]) if kind in checks else "" for kind in kinds]
            reasons = figure(runs, name, peer, "reasons")
            cells.append(cell(reasons[0]["cause"][:100]) if reasons else "")
            if any(cells):
                rows.append([name, PEERS[peer], *cells])
    titles = [title for title, _ in columns.values()]
    return table(["workload", "peer", *titles, *kinds, "first reason"], rows)


def faults(run: Record) -> list[str]:
    """One line for each step that failed, and each check that a peer did not pass."""
    return failures(run) + [
        f"FAILED {name}, {peer}, {kind}: {_check_text(check)}"
        for name, row in run["rows"].items()
        for peer, figures in row.get("peers", {}).items()
        for kind, check in figures.get("checks", {}).items()
        if check["verdict"] == "different" or _ran_eagerly(check)
    ]


def markdown(runs: Sequence[Record]) -> str:
    """Every table that the runs have figures for."""
    parts = ["\n".join(f"- {provenance(run)}" for run in runs)]
    if len(runs) > 1:
        parts.append("A figure is from the first of these runs that has it. No ratio spans two.")
    tables = {
        "Median µs for one synchronized call": _grid(runs, "us", ",.0f"),
        "Ratios of those times": _ratios(runs),
        "Median µs until the call returns (host time)": _grid(runs, "host_us", ",.1f"),
        "Graph memory, MiB": _grid(runs, "graph_mib", ",.0f"),
        "Peak memory of a call after set-up, with the weights, MiB": _grid(
            runs, "peak_mib", ",.0f"
        ),
        "The wrappers' graphs, and their results against eager": _wrappers(runs),
    }
    parts += [f"### {title}\n\n{body}" for title, body in tables.items() if body]
    other_path = [n for run in runs for n, row in run["rows"].items() if row.get("other_path")]
    if other_path:
        names = ", ".join(dict.fromkeys(other_path))
        parts.append(f"By hand, these take another path and do not have eager's bits: {names}.")
    parts.append("\n".join(f"- {line}" for run in runs for line in faults(run)))
    return "\n\n".join(parts).rstrip() + "\n"
