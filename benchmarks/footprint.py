"""What a peer holds on the GPU, and what a wrapper says about its graphs."""

import copy
import dataclasses
import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

import torch_cudagraph_ext as cg
from benchmarks.peers import Peer, free_cublas_workspaces, settle
from benchmarks.results import Record
from benchmarks.timing import Arguments, time_calls


def mebibytes(count: int) -> float:
    return round(count / 2**20, 1)


def held_bytes(model: nn.Module) -> int:
    """GPU memory that stays reserved once gradients and all that is merely cached are gone."""
    torch.cuda.synchronize()
    model.zero_grad()
    gc.collect()
    free_cublas_workspaces()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def measure_memory(
    make: Callable[[nn.Module, Arguments], Peer],
    model: nn.Module,
    inputs: Sequence[Arguments],
) -> Record:
    """Make a peer of a copy of the model, run it and drop it. No other peer may be at work.

    The figures are of reserved memory, as the blocks that a graph replays over count as free.
    Peaks include the weights.
    """
    weights = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
    held_bytes(model)  # The copy must not settle in blocks that the last peer left in the cache.
    model = copy.deepcopy(model)
    baseline = held_bytes(model)
    torch.cuda.reset_peak_memory_stats()
    peer = make(model, inputs[0])
    if peer.wrapper is None:
        time_calls(peer.call, inputs, 1)
    else:
        settle(peer, inputs)
    setup_peak = torch.cuda.max_memory_reserved()
    graphs = held_bytes(model)
    torch.cuda.reset_peak_memory_stats()
    time_calls(peer.call, inputs, 3)
    peak = torch.cuda.max_memory_reserved()
    del peer
    return {
        "graph_mib": mebibytes(graphs - baseline),
        "peak_mib": mebibytes(peak - baseline + weights),
        "setup_peak_mib": mebibytes(setup_peak - baseline + weights),
        "left_mib": mebibytes(held_bytes(model) - baseline),
    }


def describe(wrapper: Any) -> Record:
    """A wrapper's graphs in figures, and its reasons for whatever it runs eagerly."""
    report = cg.explain(wrapper)
    graphs = [graph.statistics() for graph in cg.graphs(wrapper)]
    return {
        "calls": report.calls,
        "replays": report.replays,
        "segments": len(report.segments),
        "graphs": len(graphs),
        "nodes": sum(graph.node_count for graph in graphs),
        "launched": sum(graph.launched_node_count for graph in graphs),
        "edges": sum(graph.edge_count for graph in graphs),
        "overlap": any(graph.optimization_count > 0 for graph in graphs),
        "reported_mib": mebibytes(sum(graph.memory_bytes for graph in graphs)),
        "reasons": [dataclasses.asdict(reason) for reason in report.reasons[:5]],
        "notes": list(report.notes[:5]),
    }
