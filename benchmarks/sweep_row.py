"""One row of the sweep: wrap an architecture, compare it with eager, time it, count launches."""

import copy
import random
from dataclasses import replace
from statistics import median
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import torch_cudagraph_ext as cg
from benchmarks import equality
from benchmarks.architectures import ARCHITECTURES
from benchmarks.footprint import describe
from benchmarks.peers import SETTLING_CALLS, Peer, settle
from benchmarks.processes import Row
from benchmarks.results import Record
from benchmarks.timing import Arguments, Call, launches, speed_up, time_calls, time_in_turns
from benchmarks.workloads import DEVICE, configure_torch

# Segments are found one level of modules at a time, with a few calls for each.
_SEGMENT_CALLS = 16
_INPUTS = 4


def _whole_call(model: nn.Module) -> Call:
    parameters = list(model.parameters())

    def infer(arguments: Arguments, keywords: dict[str, Any]) -> Any:
        return model(*arguments, **keywords)

    def train(arguments: Arguments, keywords: dict[str, Any]) -> Any:
        for parameter in parameters:
            parameter.grad = None
        output = model(*arguments, **keywords)
        first = next(t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad)
        first.square().mean().backward()
        return output

    return train if model.training else infer


def _seeded(peer: Peer) -> Peer:
    """The peer with a seed as its first argument, so that both sides drop out alike."""

    def call(seed: int, *arguments: Any) -> Any:
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        return peer.call(*arguments)

    return replace(peer, call=call)


def _compare(wrapped: Peer, eager: Peer, inputs: list[Arguments]) -> Record:
    seeded = [(seed, *arguments) for seed, arguments in enumerate(inputs)]
    ours = {"wrapped": _seeded(wrapped)}
    return equality.compare(ours, _seeded(eager), seeded)["wrapped"]


def _time(calls: dict[str, Call], inputs: list[Arguments], closely: bool) -> dict[str, Record]:
    """A call that stays partly eager may differ from eager by less than the host's speed varies.

    So it is timed `closely`: for longer, and in as many turns of two calls as fit.
    """
    seconds, rounds = 0.12, 3
    if closely:
        seconds = 3
        rounds = max(60, round(seconds / 2 / median(time_calls(calls["eager"], inputs, 5))))
    return time_in_turns(calls, inputs, seconds, rounds)


def _wrap(original: nn.Module, inputs: list[Arguments], *, fuse: bool) -> Peer:
    """A wrapped copy, in its final form."""
    model = copy.deepcopy(original).to(DEVICE)
    wrapper = cg.graphed(model, fuse=fuse)
    peer = Peer(_whole_call(wrapper), model, wrapper)
    time_calls(peer.call, inputs, SETTLING_CALLS)
    if cg.explain(wrapper).reasons:
        time_calls(peer.call, inputs, _SEGMENT_CALLS)
    settle(peer, inputs)
    return peer


def run(name: str, trains: bool, row: Row) -> None:
    """Measure one architecture, for inference or as a wrapped module in training."""
    configure_torch(gradients=trains)
    architecture = ARCHITECTURES[name]
    # All sides are copies, since a small model's copy can run 2% faster than its original.
    original = architecture.build().train(trains)
    model = copy.deepcopy(original).to(DEVICE)
    eager = Peer(_whole_call(model), model)
    inputs: list[Arguments] = [architecture.inputs() for _ in range(_INPUTS)]

    row.record(step="warm up eager")
    time_calls(eager.call, inputs, 2)
    row.record(step="warm up wrapped")
    wrapped, unfused = (_wrap(original, inputs, fuse=fuse) for fuse in (True, False))
    with row.alone(), row.step("time"):
        calls = {"eager": eager.call, "wrapped": wrapped.call, "unfused": unfused.call}
        times = _time(calls, inputs, closely=bool(cg.explain(wrapped.wrapper).reasons))
        row.record(fusion_speed_up=speed_up(times["wrapped"], over=times["unfused"]))
        row.record(times=times, speed_up=speed_up(times["wrapped"], over=times["eager"]))
    with row.step("describe"):
        row.record(wrapper=describe(wrapped.wrapper))
    with row.step("compare"):
        row.record(check=_compare(wrapped, eager, inputs))
    # Last, as the profiler slows every launch for the rest of the process.
    with row.step("count launches"):
        total, outside = launches(eager.call, inputs[0]), launches(wrapped.call, inputs[0])
        row.record(launches={"eager": total, "wrapped": outside})
        row.record(in_graphs=max(1 - outside / total, 0))
