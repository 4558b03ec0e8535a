"""One row of the everyday benchmark: one form of one program, in a process of its own.

Libraries keep plans for each shape, so forms that shared a process would warm each other up.
"""

import random
from collections.abc import Sequence
from statistics import fmean, quantiles
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import torch_cudagraph_ext as cg
from benchmarks.everyday_programs import PROGRAMS
from benchmarks.footprint import describe, mebibytes
from benchmarks.processes import Row
from benchmarks.program import Program, Training
from benchmarks.results import Record
from benchmarks.timing import Arguments, Call, launches, time_calls
from benchmarks.workloads import configure_torch

_TURNS = 10
_CHECKED_CALLS = 40
_TOLERANCE = 2e-2
"""Padding changes the order of sums, which are in TF32."""


def _start(program: Program, options: Any, wrappers: list[Any]) -> Call:
    """Every start has the same weights and random numbers. Without `options` it is eager."""

    def wrap(target: Any) -> Any:
        if options is None:
            return target
        wrappers.append(cg.graphed(target, **options))
        return wrappers[-1]

    torch.manual_seed(0)
    return program.start(wrap)


def _phase(row: Row, call: Call, inputs: Sequence[Arguments], wrappers: list[Any]) -> Record:
    """Every call counts, captures included. The forms take turns of a tenth of the calls."""
    before = [cg.explain(wrapper) for wrapper in wrappers]
    times: list[float] = []
    for turn in range(_TURNS):
        part = inputs[len(inputs) * turn // _TURNS : len(inputs) * (turn + 1) // _TURNS]
        with row.alone():
            times += time_calls(call, part, len(part))
    reports = list(zip(before, map(cg.explain, wrappers), strict=True))
    replays = sum(new.replays - old.replays for old, new in reports)
    calls = sum(new.calls - old.calls for old, new in reports)
    return {
        "seconds": sum(times),
        "mean_ms": fmean(times) * 1e3,
        "p99_ms": quantiles(times, n=100, method="inclusive")[-1] * 1e3,
        "replayed": replays / calls if calls else None,
        "times_ms": [round(time * 1e3, 2) for time in times],
    }


def _outcome(call: Call, inputs: Sequence[Arguments], wrappers: list[Any]) -> list[torch.Tensor]:
    """The `wrappers` take their final form halfway."""
    results = [call(*arguments) for arguments in inputs[: len(inputs) // 2]]
    for wrapper in wrappers:
        cg.settle(wrapper)
    results += [call(*arguments) for arguments in inputs[len(inputs) // 2 :]]
    return tree_leaves([results, call.state() if isinstance(call, Training) else []])


def _agrees(program: Program, options: Any, call: Call, inputs: Sequence[Arguments]) -> bool:
    """Whether results, weights and optimizer state have eager's bits, or with pads are close."""
    torch.use_deterministic_algorithms(not program.exact)
    fresh: list[Any] = []
    if program.trains or program.stateful or not program.exact:  # It must begin again.
        call = _start(program, options, fresh)
        inputs = list(inputs[:8]) * (1 if program.steps else 5)
    found = _outcome(call, inputs, fresh)
    if any(cg.explain(wrapper).replays == 0 for wrapper in fresh):
        raise RuntimeError("nothing was replayed, so this would compare eager with eager")
    expected = _outcome(_start(program, None, []), inputs, [])
    return all(
        bool((a - b).norm() <= _TOLERANCE * b.norm()) if "pad" in options else torch.equal(a, b)
        for a, b in zip(found, expected, strict=True)
    )


def run(name: str, form: str, row: Row) -> None:
    """Time a program from its first call on."""
    program = PROGRAMS[name]
    options = program.forms.get(form)
    configure_torch(gradients=program.trains)
    torch.set_float32_matmul_precision("high")
    random.seed(0)
    cold, steady = ([program.inputs(shape) for shape in part] for part in program.traffic())
    time_calls(_start(program, None, []), [program.inputs(program.outsider)], 2)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    inputs_bytes = torch.cuda.memory_reserved()

    wrappers: list[Any] = []
    with row.step("time"):
        call = _start(program, options, wrappers)
        row.record(cold=_phase(row, call, cold, wrappers))
        row.record(steady=_phase(row, call, steady, wrappers))
        row.record(peak_mib=mebibytes(torch.cuda.max_memory_reserved() - inputs_bytes))
        if program.steps:
            row.record(launches=launches(call, steady[0]) / program.steps)
        if wrappers:
            row.record(wrapper=describe(wrappers[0]))
            row.record(agrees=_agrees(program, options, call, steady[:_CHECKED_CALLS]))
