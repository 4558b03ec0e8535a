"""Compares a peer's results and gradients with eager's, bit for bit."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import torch_cudagraph_ext as cg
from benchmarks.peers import Peer
from benchmarks.results import Record
from benchmarks.timing import Arguments

# A sum whose order varies may round another way in only a few of a hundred runs.
_RERUNS = 200


def tensors_in(value: object) -> Iterator[Tensor]:
    """Every tensor in a result, also inside objects such as a key-value cache."""
    if isinstance(value, Tensor):
        yield value.detach()
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from tensors_in(vars(value))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def difference(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest absolute difference: zero only for equal bits, infinite for other shapes."""
    if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
        return math.inf
    largest = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        if not torch.equal(_bytes(ours), _bytes(theirs)):
            gap = (ours.float() - theirs.float()).abs().nan_to_num(math.inf, math.inf).max()
            largest = max(largest, gap.item(), sys.float_info.min)
    return largest


def as_if_capturing() -> AbstractContextManager[Any]:
    """Make eager code take the path that it takes in a graph made by hand, to load its kernels."""
    return mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True)


def _gradients(model: nn.Module) -> list[Tensor]:
    if not model.training:
        return []
    found = [parameter.grad for parameter in model.parameters()]
    present = torch.tensor([gradient is not None for gradient in found])
    # One tensor, so that a comparison waits for the GPU once.
    return [present, torch.cat([gradient.flatten() for gradient in found if gradient is not None])]


@dataclass(frozen=True)
class Outcome:
    """One call's own result tensors, and a copy of the gradients that it left."""

    results: list[Tensor]
    gradients: list[Tensor]

    @staticmethod
    def of(peer: Peer, arguments: Arguments) -> "Outcome":
        return Outcome(list(tensors_in(peer.call(*arguments))), _gradients(peer.model))

    @property
    def tensors(self) -> list[Tensor]:
        return self.results + self.gradients

    def difference(self, other: "Outcome") -> float:
        return difference(self.tensors, other.tensors)


def _spreads(reference: Peer, arguments: Arguments) -> Iterator[float]:
    """After each rerun, the largest difference between any two of the runs so far."""
    lowest = highest = Outcome.of(reference, arguments).tensors
    spread = 0.0
    for _ in range(_RERUNS):
        found = Outcome.of(reference, arguments).tensors
        spread = max(spread, difference(found, lowest), difference(found, highest))
        yield spread
        # Unlike `minimum` and `maximum`, `where` leaves the bits of a NaN alone.
        lowest = [new.where(new < old, old) for new, old in zip(found, lowest, strict=True)]
        highest = [new.where(new > old, old) for new, old in zip(found, highest, strict=True)]


def verdict(gaps: Sequence[float], reference: Peer, inputs: Sequence[Arguments]) -> Record:
    """Judge the largest of the inputs' differences.

    Where the reference differs from itself on that same input, that much is allowed.
    """
    worst = max(gaps)
    if worst == 0:
        return {"verdict": "equal"}
    for spread in _spreads(reference, inputs[gaps.index(worst)]):
        if worst <= spread:
            return {"verdict": "within spread", "difference": worst, "spread": spread}
    return {"verdict": "different", "difference": worst, "spread": spread}


def replays(peer: Peer) -> int:
    """How many calls of the peer's wrapper have launched a graph."""
    return int(cg.explain(peer.wrapper).replays)


def compare(
    peers: Mapping[str, Peer], reference: Peer, inputs: Sequence[Arguments]
) -> dict[str, Record]:
    """A verdict on each peer. Results are compared last, so one that was overwritten shows."""
    before = {name: replays(peer) for name, peer in peers.items() if peer.wrapper is not None}
    gaps: dict[str, list[float]] = {name: [] for name in peers}
    kept: list[tuple[str, int, list[Tensor], list[Tensor]]] = []
    for index, arguments in enumerate(inputs):
        expected = Outcome.of(reference, arguments)
        for name, peer in peers.items():
            found = Outcome.of(peer, arguments)
            gaps[name].append(difference(found.gradients, expected.gradients))
            kept.append((name, index, found.results, expected.results))
    for name, index, results, expected_results in kept:
        gaps[name][index] = max(gaps[name][index], difference(results, expected_results))
    # Random weights can drown the input, and then a stale result would pass for a fresh one.
    common = {"calls": len(inputs), "inputs_matter": difference(kept[0][-1], kept[-1][-1]) > 0}
    checks = {name: verdict(gaps[name], reference, inputs) | common for name in peers}
    for name, count in before.items():
        checks[name]["replayed"] = replays(peers[name]) - count
    return checks


def compare_beside_rival(
    peer: Peer, reference: Peer, inputs: Sequence[Arguments], calls: int
) -> Record:
    """A verdict on many calls, each of which shares the GPU with another stream's products."""
    expected = [Outcome.of(reference, arguments) for arguments in inputs]
    matrix = torch.randn(4096, 4096, device=inputs[0][0].device, dtype=torch.bfloat16)
    rival = torch.cuda.Stream()
    torch.cuda.synchronize()
    before, gaps = replays(peer), [0.0] * len(inputs)
    for index in range(calls):
        with torch.cuda.stream(rival):
            # The rival's work ends at another point of each call.
            for _ in range(1 + index % 7):
                matrix @ matrix
        at = index % len(inputs)
        gaps[at] = max(gaps[at], Outcome.of(peer, inputs[at]).difference(expected[at]))
    torch.cuda.synchronize()
    return verdict(gaps, reference, inputs) | {"calls": calls, "replayed": replays(peer) - before}
