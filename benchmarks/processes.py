"""Runs each job in a process of its own: side by side to prepare, one at a time to measure.

A job that raises, crashes or hangs costs only its own row.
"""

import faulthandler
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkContext, SpawnContext
from multiprocessing.process import BaseProcess
from pathlib import Path

from tqdm import tqdm

from benchmarks.results import Record, merge_into, save

_LOG_TAIL_CHARACTERS = 4000


class _State(Enum):
    WORKING = auto()
    QUEUED = auto()
    ALONE = auto()
    SERVED = auto()
    FINISHED = auto()


class Row:
    """A job's link to its row of the results, and to its turn on the machine."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def record(self, **figures: object) -> None:
        """Add figures to the row. They reach the JSON file even if the job dies later."""
        self._connection.send(figures)

    @contextmanager
    def step(self, label: str) -> Iterator[None]:
        """Show `label` as progress. An exception is recorded, and the job goes on after it."""
        self.record(step=label)
        began = time.perf_counter()
        try:
            yield
        except Exception as error:
            message = " ".join(f"{type(error).__name__}: {error}".split())
            self.record(errors={label: {"message": message, "traceback": traceback.format_exc()}})
        self.record(step_seconds={label: round(time.perf_counter() - began, 2)})

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Run the block while every other job is idle, and stay idle for their turns."""
        self._wait_as(_State.QUEUED)
        try:
            yield
        finally:
            self._wait_as(_State.SERVED)

    def _wait_as(self, state: _State) -> None:
        self._connection.send(state)
        self._connection.recv()


Job = Callable[[Row], None]


@dataclass(frozen=True)
class Limits:
    """How many processes may work and exist at once, and for how many seconds without a pause."""

    working: int
    alive: int
    timeout: float
    turn_timeout: float


def _work(job: Job, connection: Connection, log: Path) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGTERM, 2, chain=True)
    row = Row(connection)
    with row.step("job"):
        job(row)
    sys.stdout.flush()
    connection.send(_State.FINISHED)
    # An orderly exit from CUDA and the compiler's workers takes seconds and adds nothing.
    os._exit(0)


@dataclass
class _Worker:
    name: str
    process: BaseProcess
    connection: Connection
    log: Path
    row: Record
    deadline: float
    state: _State = _State.WORKING

    def resume(self, state: _State, seconds: float) -> None:
        self.state, self.deadline = state, time.monotonic() + seconds
        with suppress(BrokenPipeError):  # The next poll reports the death.
            self.connection.send(None)

    def poll(self) -> bool:
        """Take in the job's messages, and return whether its process is over."""
        exited = not self.process.is_alive()
        with suppress(EOFError, ConnectionResetError):
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, _State):
                    self.state = message
                else:
                    merge_into(self.row, message)
        if self.state is _State.FINISHED:
            self._end(None)
        elif exited:
            self._end(f"the process died with exit code {self.process.exitcode}")
        elif self.state in (_State.WORKING, _State.ALONE) and time.monotonic() > self.deadline:
            self.process.terminate()  # It logs where each of its threads was.
            self.process.join(1)
            self._end("timed out")
        else:
            return False
        return True

    def _end(self, failure: str | None) -> None:
        self.process.kill()
        self.connection.close()
        step = self.row.pop("step", "start")
        output = self.log.read_text(errors="replace") if self.log.exists() else ""
        if output:
            self.row["output"] = output[-_LOG_TAIL_CHARACTERS:]
        if failure:
            stacks = output[max(output.rfind("Fatal Python error"), 0) :][-20_000:]
            merge_into(self.row, {"errors": {step: {"message": failure, "traceback": stacks}}})


def _hand_out_turns(workers: list[_Worker], limits: Limits) -> None:
    if any(worker.state in (_State.WORKING, _State.ALONE) for worker in workers):
        return
    queued = [worker for worker in workers if worker.state is _State.QUEUED]
    if queued:
        queued[0].resume(_State.ALONE, limits.turn_timeout)
    else:
        for worker in workers:
            worker.resume(_State.WORKING, limits.timeout)


def _has_room(workers: list[_Worker], limits: Limits) -> bool:
    states = [worker.state for worker in workers]
    return (
        _State.ALONE not in states
        and _State.SERVED not in states
        and states.count(_State.WORKING) < limits.working
        and len(states) < limits.alive
    )


def run_jobs(
    jobs: Mapping[str, Job],
    context: ForkContext | SpawnContext,
    limits: Limits,
    run: Record,
    path: Path,
) -> None:
    """Run the jobs, filling `run["rows"]` and saving `run` to `path` as figures come in."""
    pending = list(jobs)
    workers: list[_Worker] = []
    began = saved = time.monotonic()
    tqdm.monitor_interval = 0  # A process that forks should have no other thread.

    def start(name: str, log: Path) -> _Worker:
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(jobs[name], theirs, log))
        process.start()
        theirs.close()
        row = run["rows"].setdefault(name, {})
        return _Worker(name, process, ours, log, row, time.monotonic() + limits.timeout)

    with tempfile.TemporaryDirectory() as logs, tqdm(total=len(jobs), disable=None) as progress:
        try:
            while pending or workers:
                while pending and _has_room(workers, limits):
                    workers.append(start(pending.pop(0), Path(logs, f"{len(pending)}.log")))
                _hand_out_turns(workers, limits)
                wait([worker.connection for worker in workers], timeout=0.5)
                for worker in [worker for worker in workers if worker.poll()]:
                    workers.remove(worker)
                    verdict = "FAILED" if "errors" in worker.row else "done"
                    progress.write(f"{time.monotonic() - began:4.0f} s {worker.name} {verdict}")
                    progress.update()
                active = [w for w in workers if w.state in (_State.WORKING, _State.ALONE)]
                if active:
                    progress.set_description(f"{active[0].name}: {active[0].row.get('step', '')}")
                if time.monotonic() - saved > 1:
                    save(run, path)
                    saved = time.monotonic()
        finally:
            for worker in workers:
                worker.process.kill()
            run["seconds"] = round(time.monotonic() - began, 1)
            save(run, path)
