"""Measures controls, fallbacks, captures, families and fusion. Writes controls.json."""

import argparse
import sys
from functools import partial

from benchmarks import command, results
from benchmarks.processes import Job, Limits, Row
from benchmarks.results import Record, cell


def _for_inference(job: Job, row: Row) -> None:
    from benchmarks.workloads import configure_torch

    configure_torch(gradients=False)
    job(row)


def _measure(flags: argparse.Namespace) -> Record:
    # These take seconds to import, and a report on saved runs needs none of them.
    from benchmarks import capture_time, fallbacks, families, fusion, node_controls, profiling

    jobs: dict[str, Job] = {
        "priority": node_controls.priority,
        "toggle": node_controls.toggle,
        "statistics": node_controls.statistics,
        "item": fallbacks.item,
        "generate_static": partial(fallbacks.generate, static=True),
        "generate_default": partial(fallbacks.generate, static=False),
        "shapes": fallbacks.shapes,
        "floats": fallbacks.floats,
        "guards": fallbacks.guards,
        "capture": capture_time.capture,
        "member": families.member,
        "moving": families.moving,
        "members": families.members,
        "lengths": families.lengths,
        "profile": profiling.profile,
        "final_form": fusion.final_form,
        "fused_toggle": fusion.toggle,
        "large_model": fusion.large_model,
    }
    names = command.choose(flags.rows, jobs, "row")
    return command.measure(
        {name: partial(_for_inference, jobs[name]) for name in names},
        Limits(flags.jobs, flags.jobs, flags.timeout or 60, turn_timeout=flags.timeout or 25),
        command.as_typed("benchmarks.controls", sys.argv[1:]),
        flags.out / "controls.json",
    )


def faults(run: Record) -> list[str]:
    """One line for each step and each check that failed."""
    return results.failures(run) + [
        f"FAILED {name}: {check}"
        for name, row in run["rows"].items()
        for check, passed in row.get("checks", {}).items()
        if not passed
    ]


def markdown(run: Record) -> str:
    """The run as a table with a line for each figure."""
    rows = [
        [name, label, cell(value, ",.3f" if isinstance(value, float) else "")]
        for name, row in run["rows"].items()
        for label, value in (row.get("figures", {}) | row.get("checks", {})).items()
    ]
    body = results.table(["row", "figure", "value"], rows)
    return "\n\n".join([results.provenance(run), body, *faults(run)])


def main() -> int:
    parser = command.parser("benchmarks.controls", __doc__)
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="GLOB")
    return command.report(parser.parse_args(), _measure, markdown, faults)


if __name__ == "__main__":
    sys.exit(main())
