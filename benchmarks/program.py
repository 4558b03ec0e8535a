"""What the everyday benchmark needs to know of a program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.timing import Arguments, Call

Wrap = Callable[[Any], Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Training:
    """A call that trains, with a way to the optimizer that it has stepped."""

    call: Call
    optimizer: Callable[[], torch.optim.Optimizer]

    def __call__(self, *arguments: Any) -> Any:
        return self.call(*arguments)

    def state(self) -> list[torch.Tensor]:
        """The weights, and all that the optimizer keeps for each."""
        optimizer = self.optimizer()
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        kept = [it for weight in weights for it in optimizer.state.get(weight, {}).values()]
        return [it.detach() for it in (*weights, *kept)]


@dataclass(frozen=True)
class Program:
    """`start` builds it afresh, with its one line, and returns what is called on each input."""

    start: Callable[[Wrap], Call]
    inputs: Callable[[Shape], Arguments]
    traffic: Callable[[], tuple[list[Shape], list[Shape]]]
    """The shapes from the cold start on, and those of the steady state after it."""
    outsider: Shape
    """One on which libraries load their kernels. The traffic lacks it, unless it has one shape."""
    trains: bool = False
    stateful: bool = False
    steps: int | None = None
    """In each call, if their launches are to be counted."""
    exact: bool = True
    """Whether eager gives the same bits in each run, which kernels that add with atomics do
    only with deterministic algorithms."""
    forms: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {"wrapped": {}})
    """The options of each wrapped form."""
