"""Jobs that measure priorities, toggles and statistics on graphs made by hand."""

from statistics import median
from time import perf_counter

import torch
from torch import Tensor

import torch_cudagraph_ext as cg
from benchmarks.processes import Row
from benchmarks.workloads import DEVICE

_SMALL_KERNELS = 50
_RIVAL_ELEMENTS = 2**30
_RIVAL_KERNELS = 80
_TOGGLES = 2000
_TIMED_REPLAYS = 200


def _chain(counter: Tensor, kernels: int) -> cg.Graph:
    counter.add_(1)  # Loads the kernel.
    graph = cg.Graph()
    with graph.capture():
        for _ in range(kernels):
            counter.add_(1)
    graph.replay()
    return graph


def priority(row: Row) -> None:
    """A small graph beside a stream that saturates the GPU, with and without top priority."""
    counter = torch.zeros(1024, device=DEVICE)
    plain, urgent = _chain(counter, _SMALL_KERNELS), _chain(counter, _SMALL_KERNELS)
    _, highest = cg.priority_range()
    urgent.nodes(kind="kernel").set_attribute(cg.KernelNodeAttribute.priority(highest))
    urgent.replay()
    bulk = torch.zeros(_RIVAL_ELEMENTS, device=DEVICE).sin_()
    ours, rival = torch.cuda.Stream(), torch.cuda.Stream()
    outlasted = []

    def milliseconds(graph: cg.Graph) -> float:
        torch.cuda.synchronize()
        with torch.cuda.stream(rival):
            for _ in range(_RIVAL_KERNELS):
                bulk.sin_()
        with torch.cuda.stream(ours):
            began = perf_counter()
            graph.replay()
            ours.synchronize()
            seconds = perf_counter() - began
        outlasted.append(not rival.query())
        return seconds * 1e3

    with row.alone():
        pairs = [(milliseconds(plain), milliseconds(urgent)) for _ in range(5)]
        torch.cuda.synchronize()
    without, with_priority = (median(times) for times in zip(*pairs, strict=True))
    row.record(
        figures={
            "ms without priority": without,
            "ms with top priority": with_priority,
            "times sooner": without / with_priority,
        },
        checks={"the rival outlasted every replay": all(outlasted)},
    )


def toggle(row: Row) -> None:
    """Switching one node of 500 off and on from Python."""
    kernels = 500
    counter = torch.zeros(1, device=DEVICE)
    graph = _chain(counter, kernels)
    node = graph.nodes(kind="kernel")[kernels // 2]
    selection = graph.nodes(index=node.index)
    instantiations = graph.statistics().instantiation_count
    states = [False, True] * (_TOGGLES // 2)
    by_node, by_selection = [], []
    with row.alone():
        for _ in range(5):
            began = perf_counter()
            for state in states:
                node.enabled = state
            middle = perf_counter()
            for state in states:
                selection.set_enabled(state)
            by_selection.append(perf_counter() - middle)
            by_node.append(middle - began)
    node.enabled = False
    counter.zero_()
    graph.replay()
    row.record(
        figures={
            "µs for node.enabled = ...": median(by_node) / _TOGGLES * 1e6,
            "µs for selection.set_enabled(...)": median(by_selection) / _TOGGLES * 1e6,
            "instantiations added": graph.statistics().instantiation_count - instantiations,
        },
        checks={"the replay skips the node": counter.item() == kernels - 1},
    )


def statistics(row: Row) -> None:
    """`total_execution_time_ms` against a pair of CUDA events around each replay."""
    matrix = torch.randn(4096, 4096, device=DEVICE, dtype=torch.bfloat16)
    product = matrix @ matrix
    graph = cg.Graph()
    with graph.capture():
        for _ in range(8):
            torch.mm(matrix, matrix, out=product)
    graph.replay()
    events = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
        for _ in range(_TIMED_REPLAYS)
    ]
    torch.cuda.synchronize()
    before = graph.statistics()
    with row.alone():
        for start, end in events:
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
    after = graph.statistics()
    ours = after.total_execution_time_ms - before.total_execution_time_ms
    theirs = sum(start.elapsed_time(end) for start, end in events)
    counted = after.execution_count - before.execution_count
    row.record(
        figures={
            f"ms by statistics, {_TIMED_REPLAYS} replays": ours,
            "ms by CUDA events": theirs,
            "statistics / events": ours / theirs,
        },
        checks={"every replay is counted": counted == _TIMED_REPLAYS},
    )
