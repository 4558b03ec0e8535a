"""The job that measures how the time of a capture grows with its operators."""

import torch
from torch import Tensor

import torch_cudagraph_ext as cg
from benchmarks.processes import Row
from benchmarks.timing import time_call
from benchmarks.workloads import DEVICE

_SHORT, _LONG = 5_000, 50_000


def _chain(x: Tensor, operators: int) -> Tensor:
    for _ in range(operators):
        x = x.sin()
    return x


def _capturing_call(operators: int) -> tuple[float, bool]:
    """Its seconds, and whether it replayed a graph and gave eager's bits."""
    fast, x = cg.graphed(_chain), torch.randn(16, device=DEVICE)
    fast(x, operators)
    expected = fast(x, operators)
    results = []
    seconds = time_call(lambda: results.append(fast(x, operators)), ())[1]
    return seconds, cg.explain(fast).replays == 1 and torch.equal(results[0], expected)


def capture(row: Row) -> None:
    """A chain of small operators: the whole call that captures, instantiates and launches it."""
    _capturing_call(10)  # The first capture in a process has costs of its own.
    with row.alone():
        (short, short_right), (long, long_right) = map(_capturing_call, (_SHORT, _LONG))
    row.record(
        figures={
            f"s for {_SHORT:,} operators": short,
            f"s for {_LONG:,} operators": long,
            "growth for ten times the operators": long / short,
        },
        checks={"replayed, and equal to eager": short_right and long_right},
    )
