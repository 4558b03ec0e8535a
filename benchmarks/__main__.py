"""Times eight workloads wrapped, eager and in other kinds of graph, and checks their results.

Writes benchmark.json, benchmark.md and benchmark.png.
"""

import argparse
import sys
from functools import partial

from benchmarks import command, report, results
from benchmarks.processes import Job, Limits


def _parse() -> argparse.Namespace:
    flags = command.parser("benchmarks", __doc__)
    flags.add_argument("--workloads", nargs="+", default=["*"], metavar="GLOB")
    flags.add_argument(
        "--peers",
        nargs="+",
        default=[peer for peer in report.PEERS if peer not in report.COMPILING_PEERS],
        metavar="GLOB",
        help=f"of {', '.join(report.PEERS)} (default: those that compile nothing); "
        "eager and by_hand are the yardsticks and always run",
    )
    flags.add_argument("--compile", action="store_true", help="add the peers that compile")
    flags.add_argument(
        "--milliseconds", type=command.positive, default=200, help="of timing for each peer"
    )
    flags.add_argument("--no-memory", action="store_true", help="skip the memory figures")
    flags.add_argument("--no-checks", action="store_true", help="skip the comparison with eager")
    flags.add_argument(
        "--stress",
        type=command.positive,
        nargs="?",
        const=1000,
        default=0,
        metavar="CALLS",
        help="also check the most reordered order, and CALLS replays (1,000 if left out) "
        "beside a competing stream",
    )
    return flags.parse_args()


def _measure(flags: argparse.Namespace) -> results.Record:
    peers = command.choose([*flags.peers, "eager", "by_hand"], report.PEERS, "peer")
    if flags.compile:
        peers += report.COMPILING_PEERS

    # These take seconds to import, and a report on saved runs needs none of them.
    from benchmarks import contest
    from benchmarks.workloads import WORKLOADS

    names = command.choose(flags.workloads, WORKLOADS, "workload")
    plan = contest.Plan(
        peers, flags.milliseconds / 1000, not flags.no_memory, not flags.no_checks, flags.stress
    )
    jobs: dict[str, Job] = {name: partial(contest.run, name, plan) for name in names}
    compiling = set(peers) & set(report.COMPILING_PEERS)
    if "reduce_overhead" in compiling and len(compiling) > 1 and flags.jobs > len(names):
        jobs |= {f"compile {n}": partial(contest.fill_compiler_cache, n, plan) for n in names}
    timeout = flags.timeout or (400 if compiling else 150 if flags.stress else 75)
    limits = Limits(flags.jobs, flags.jobs, timeout, turn_timeout=30 + 15 * plan.seconds)
    typed = command.as_typed("benchmarks", sys.argv[1:])
    return command.measure(jobs, limits, typed, flags.out / "benchmark.json")


def main() -> int:
    flags = _parse()
    runs = [results.load(path) for path in flags.saved] if flags.saved else [_measure(flags)]
    text = report.markdown(runs)
    print(text, flush=True)
    flags.out.mkdir(parents=True, exist_ok=True)
    (flags.out / "benchmark.md").write_text(text, encoding="utf-8")

    from benchmarks.chart import chart

    chart(runs).savefig(flags.out / "benchmark.png")
    return int(any(report.faults(run) for run in runs))


if __name__ == "__main__":
    sys.exit(main())
