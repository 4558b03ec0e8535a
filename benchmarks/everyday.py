"""Times programs as people write them, with and without the one line. Writes everyday.json."""

import argparse
import sys
from functools import partial

from benchmarks import command, results
from benchmarks.processes import Job, Limits
from benchmarks.results import Record, cell

_HEADER = [
    "program",
    "as",
    "cold, s",
    "speed-up",
    "steady, ms",
    "speed-up",
    "p99 cold, ms",
    "p99 steady, ms",
    "replayed cold",
    "replayed steady",
    "graphs",
    "peak MiB",
    "launches a step",
]


def _measure(flags: argparse.Namespace) -> Record:
    # These take seconds to import, and a report on saved runs needs none of them.
    from benchmarks import everyday_row
    from benchmarks.everyday_programs import PROGRAMS

    jobs: dict[str, Job] = {
        f"{name}/{form}": partial(everyday_row.run, name, form)
        for name in command.choose(flags.programs, PROGRAMS, "program")
        for form in ("eager", *PROGRAMS[name].forms)
    }
    # All are alive at once, so that each takes turns with its eager form.
    limits = Limits(flags.jobs, len(jobs), flags.timeout or 90, turn_timeout=flags.timeout or 30)
    typed = command.as_typed("benchmarks.everyday", sys.argv[1:])
    return command.measure(jobs, limits, typed, flags.out / "everyday.json")


def faults(run: Record) -> list[str]:
    """One line for each step that failed, and each program that differs from eager."""
    return results.failures(run) + [
        f"FAILED {name}: differs from eager"
        for name, row in run["rows"].items()
        if row.get("agrees") is False
    ]


def _line(name: str, rows: Record) -> list[str]:
    program, form = name.split("/")
    row, eager = rows[name], rows.get(f"{program}/eager", {})
    cold, steady = row.get("cold", {}), row.get("steady", {})

    def speed_up(phase: str) -> float | None:
        known = form != "eager" and phase in row and phase in eager
        return eager[phase]["seconds"] / row[phase]["seconds"] if known else None

    return [
        program,
        form,
        cell(cold.get("seconds"), ".2f"),
        cell(speed_up("cold"), ".2f"),
        cell(steady.get("mean_ms"), ".2f"),
        cell(speed_up("steady"), ".2f"),
        *(cell(phase.get("p99_ms"), ".1f") for phase in (cold, steady)),
        *(cell(phase.get("replayed"), ".0%") for phase in (cold, steady)),
        cell(row.get("wrapper", {}).get("graphs")),
        cell(row.get("peak_mib"), ",.0f"),
        cell(row.get("launches"), ",.0f"),
    ]


def markdown(run: Record) -> str:
    """The run as a table with a line for each form of each program, and the wrappers' reasons."""
    rows = run["rows"]
    reasons = [
        f"{name}: {reason['cause']}. {reason['remedy']}"
        for name, row in rows.items()
        for reason in row.get("wrapper", {}).get("reasons", [])
    ]
    body = results.table(_HEADER, [_line(name, rows) for name in rows])
    return "\n\n".join([results.provenance(run), body, *reasons, *faults(run)])


def main() -> int:
    parser = command.parser("benchmarks.everyday", __doc__)
    parser.add_argument("--programs", nargs="+", default=["*"], metavar="GLOB")
    return command.report(parser.parse_args(), _measure, markdown, faults)


if __name__ == "__main__":
    sys.exit(main())
