"""Wraps public architectures, each in a process of its own. Writes sweep.json."""

import argparse
import sys
from functools import partial
from statistics import geometric_mean

from benchmarks import command, results
from benchmarks.processes import Job, Limits
from benchmarks.results import Record, cell


def _measure(flags: argparse.Namespace) -> Record:
    # These take seconds to import, and a report on saved runs needs none of them.
    from benchmarks import sweep_row
    from benchmarks.architectures import ARCHITECTURES

    jobs: dict[str, Job] = {name: partial(sweep_row.run, name, False) for name in ARCHITECTURES}
    for name, architecture in ARCHITECTURES.items():
        if architecture.trains:
            jobs[f"train_{name}"] = partial(sweep_row.run, name, True)
    return command.measure(
        {name: jobs[name] for name in command.choose(flags.models, jobs, "model")},
        # Prepared processes wait for their turn, so that one slow model leaves no core idle.
        Limits(flags.jobs, 2 * flags.jobs + 2, flags.timeout or 60, turn_timeout=30),
        command.as_typed("benchmarks.sweep", sys.argv[1:]),
        flags.out / "sweep.json",
    )


def _equal_text(row: Record) -> str:
    if "check" not in row:
        return "failed"
    check = row["check"]
    if check["verdict"] == "equal":
        text = "yes"
    else:
        word = "NO" if check["verdict"] == "different" else "as eager"
        text = f"{word}: {check['difference']:.1g}, eager from itself {check['spread']:.1g}"
    return text if check["inputs_matter"] else f"{text} (constant result)"


def _line(name: str, row: Record, reason_width: int) -> list[str]:
    wrapper = row.get("wrapper", {})
    reasons = wrapper.get("reasons")
    return [
        name,
        _equal_text(row),
        cell(row.get("in_graphs"), ".0%"),
        cell(wrapper.get("segments")),
        cell(row.get("speed_up"), ".2f"),
        cell(row.get("fusion_speed_up"), ".2f"),
        cell(reasons[0]["cause"][:reason_width]) if reasons else "",
    ]


def faults(run: Record) -> list[str]:
    """One line for each step that failed, and each model that differs from eager."""
    return results.failures(run) + [
        f"FAILED {name}: differs from eager"
        for name, row in run["rows"].items()
        if row.get("check", {}).get("verdict") == "different"
    ]


def markdown(run: Record, reason_width: int) -> str:
    """The run as a table with a line for each model, and its totals."""
    rows = run["rows"]
    header = [
        "model",
        "equal to eager",
        "kernels in graphs",
        "segments",
        "speed-up",
        "of that from fusion",
        "first reason",
    ]
    body = results.table(header, [_line(name, row, reason_width) for name, row in rows.items()])
    right = sum(
        row.get("check", {}).get("verdict", "different") != "different" for row in rows.values()
    )
    mostly = sum(row.get("in_graphs", 0) > 0.5 for row in rows.values())
    totals = (
        f"Of {len(rows)} rows, {right} agree with eager and {mostly} run most kernels in graphs."
    )
    for key, subject in (("speed_up", "The speed-up"), ("fusion_speed_up", "That from fusion")):
        speed_ups = {name: row[key] for name, row in rows.items() if key in row}
        if not speed_ups:
            continue
        slowest = min(speed_ups, key=speed_ups.__getitem__)
        totals += (
            f" {subject} is {geometric_mean(speed_ups.values()):.2f} in the geometric mean,"
            f" and {speed_ups[slowest]:.2f} at the least ({slowest})."
        )
    return "\n\n".join([results.provenance(run), body, totals, *faults(run)])


def main() -> int:
    parser = command.parser("benchmarks.sweep", __doc__)
    parser.add_argument(
        "--models", nargs="+", default=["*"], metavar="GLOB", help="such as bert or 'train_*'"
    )
    parser.add_argument(
        "--reason-width", type=command.positive, default=70, help="characters of a reason to show"
    )
    flags = parser.parse_args()
    return command.report(flags, _measure, lambda run: markdown(run, flags.reason_width), faults)


if __name__ == "__main__":
    sys.exit(main())
