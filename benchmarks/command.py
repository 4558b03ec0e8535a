"""What the commands share: their flags, and starting a run."""

import argparse
import gc
import multiprocessing
import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from multiprocessing.context import ForkContext, SpawnContext
from pathlib import Path

from benchmarks.processes import Job, Limits, run_jobs
from benchmarks.results import Record, load, save

# Jobs fork from this process to share its imports, which only works while it has not started
# CUDA. Libraries ask for a GPU as they are imported; this makes torch answer without starting it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def parser(program: str, description: str | None) -> argparse.ArgumentParser:
    """A parser with the flags that every command takes."""
    flags = argparse.ArgumentParser(prog=f"python -m {program}", description=description)
    flags.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    flags.add_argument(
        "--from",
        dest="saved",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="report on earlier runs instead of measuring; needs no GPU",
    )
    flags.add_argument(
        "--jobs",
        type=positive,
        default=len(os.sched_getaffinity(0)),
        help="processes that prepare at once (default: one for each core)",
    )
    flags.add_argument(
        "--timeout", type=positive, metavar="SECONDS", help="limit for each phase of a process"
    )
    return flags


def positive(text: str) -> int:
    """An argparse type for counts."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, found {text}")
    return int(text)


def choose(patterns: Sequence[str], names: Iterable[str], what: str) -> list[str]:
    """The names that match any of the globs, which may also be joined by commas."""
    known = list(names)
    globs = [glob for text in patterns for glob in text.lower().replace("-", "_").split(",")]
    for glob in globs:
        if not any(fnmatch(name, glob) for name in known):
            raise SystemExit(f"no {what} matches {glob!r}; choose from {', '.join(known)}")
    return [name for name in known if any(fnmatch(name, glob) for glob in globs)]


def _describe_machine() -> Record:
    import torch

    return {
        "gpu": torch.cuda.get_device_name(),
        "cores": f"{len(os.sched_getaffinity(0))} cores",
        "torch": f"torch {torch.__version__}",
    }


def _probe(context: ForkContext | SpawnContext) -> Record:
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_describe_machine).result()


def measure(jobs: Mapping[str, Job], limits: Limits, command: Sequence[str], path: Path) -> Record:
    """Run the jobs and return their results, which are also in the file at `path`."""
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("this command measures on a GPU, and torch finds none")
    gc.freeze()  # Collections in the jobs then skip the libraries' objects.
    context: ForkContext | SpawnContext = multiprocessing.get_context("fork")
    try:
        machine = _probe(context)
    except RuntimeError as error:
        print(f"A forked process cannot use CUDA, so each job imports afresh: {error}", flush=True)
        context = multiprocessing.get_context("spawn")
        machine = _probe(context)
    run = {"command": shlex.join(command), "machine": machine, "rows": {}}
    path.parent.mkdir(parents=True, exist_ok=True)
    save(run, path)
    run_jobs(jobs, context, limits, run, path)
    return run


def report(
    flags: argparse.Namespace,
    measure: Callable[[argparse.Namespace], Record],
    markdown: Callable[[Record], str],
    faults: Callable[[Record], list[str]],
) -> int:
    """Print the saved runs, or else a new one, and return the command's exit status."""
    runs = [load(path) for path in flags.saved] if flags.saved else [measure(flags)]
    for run in runs:
        print(markdown(run))
    return int(any(faults(run) for run in runs))


def as_typed(program: str, arguments: Sequence[str]) -> list[str]:
    """The command line that reproduces a run, without the folder that it wrote to."""
    destination = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    destination.add_argument("--out")
    return ["python", "-m", program, *destination.parse_known_args(arguments)[1]]
