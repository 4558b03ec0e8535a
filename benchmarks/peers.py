"""The ways to run a workload: ours, and those that we are measured against."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import torch_cudagraph_ext as cg
from benchmarks.timing import Arguments, Call, time_calls

# Enough for a wrapper to come to a new form of its graph, try both and keep one.
SETTLING_CALLS = 18
_WARM_UP_CALLS = 3


@dataclass(frozen=True)
class Peer:
    """A workload's whole call, the model that gets its gradients, and our wrapper if it has one."""

    call: Call
    model: nn.Module
    wrapper: Any = None


def settle(peer: Peer, inputs: Sequence[Arguments]) -> list[float]:
    """Bring a wrapper to its final form, and return the seconds of each call on the way."""
    seconds = time_calls(peer.call, inputs, SETTLING_CALLS)
    cg.settle(peer.wrapper)
    return seconds + time_calls(peer.call, inputs, SETTLING_CALLS)


def whole_call(model: nn.Module) -> Call:
    """The model itself, or in training mode a step: drop the gradients, forward, loss, backward."""
    if not model.training:
        return model
    parameters = list(model.parameters())

    def step(inputs: Tensor, labels: Tensor) -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        output = model(inputs)
        logits = output if isinstance(output, Tensor) else output.logits
        loss = nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())
        loss.backward()
        return loss.detach()

    return step


def free_cublas_workspaces() -> None:
    """Make the next matrix product allocate its workspace anew."""
    torch._C._cuda_clearCublasWorkspaces()


def warm_up(call: Call, arguments: Arguments) -> None:
    """A few calls on a side stream: a backward tied to the default stream cannot be captured."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(_WARM_UP_CALLS):
            call(*arguments)
    torch.cuda.synchronize()
    gc.collect()  # Or it might destroy an old graph in the middle of a capture.


def capture(call: Call, arguments: Arguments) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A `torch.cuda.CUDAGraph` of the call, and the result that each replay overwrites."""
    warm_up(call, arguments)
    graph = torch.cuda.CUDAGraph()
    # The workspace then lies in this graph's pool, where no other peer can free or share it.
    free_cublas_workspaces()
    with torch.cuda.graph(graph):
        result = call(*arguments)
    free_cublas_workspaces()
    return graph, result


def eager(model: nn.Module, sample: Arguments) -> Peer:
    return Peer(whole_call(model), model)


def by_hand(model: nn.Module, sample: Arguments) -> Peer:
    static = tuple(tensor.clone() for tensor in sample)
    graph, result = capture(whole_call(model), static)
    first, last, outputs = static[0], static[-1], tree_leaves(result)

    # No loop where a person would write none: it would show in the smallest workload's time.
    def infer(inputs: Tensor) -> Tensor:
        first.copy_(inputs)
        graph.replay()
        return result.clone()

    def infer_several(inputs: Tensor) -> list[Tensor]:
        first.copy_(inputs)
        graph.replay()
        return [output.clone() for output in outputs]

    def step(inputs: Tensor, labels: Tensor) -> Tensor:
        last.copy_(labels)
        return infer(inputs)

    if model.training:
        return Peer(step, model)
    return Peer(infer if isinstance(result, Tensor) else infer_several, model)


def graphed_callables(model: nn.Module, sample: Arguments) -> Peer:
    free_cublas_workspaces()
    torch.cuda.make_graphed_callables(model, (sample[0].clone(),))  # It replaces model.forward.
    free_cublas_workspaces()
    return Peer(whole_call(model), model)


def compiled(model: nn.Module, mode: str | None = None) -> nn.Module:
    """`torch.compile` of the model, which compiles at its first call."""
    result: Any = torch.compile(model, mode=mode)
    return result.train(model.training)


def reduce_overhead(model: nn.Module, sample: Arguments) -> Peer:
    call = whole_call(compiled(model, "reduce-overhead"))

    def marked(*arguments: Tensor) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return call(*arguments)

    # It warms up and records over its first calls, which must precede every other capture.
    for _ in range(2 * _WARM_UP_CALLS):
        marked(*sample)
    return Peer(marked, model)


def wrapped(model: nn.Module, sample: Arguments) -> Peer:
    wrapper = cg.graphed(whole_call(model))
    return Peer(wrapper, model, wrapper)


def wrapped_plain(model: nn.Module, sample: Arguments) -> Peer:
    wrapper = cg.graphed(whole_call(model), optimize=False)
    return Peer(wrapper, model, wrapper)


def wrapped_unfused(model: nn.Module, sample: Arguments) -> Peer:
    wrapper = cg.graphed(whole_call(model), fuse=False)
    return Peer(wrapper, model, wrapper)


def wrapped_module(model: nn.Module, sample: Arguments) -> Peer:
    wrapper = cg.graphed(model)
    return Peer(whole_call(wrapper), model, wrapper)


# In the order in which they must be made. The names with "compiled" take a compiled model.
MAKERS: dict[str, Callable[[nn.Module, Arguments], Peer]] = {
    "reduce_overhead": reduce_overhead,
    "eager": eager,
    "compiled_by_hand": by_hand,
    "by_hand": by_hand,
    "graphed_callables": graphed_callables,
    "wrapped": wrapped,
    "wrapped_plain": wrapped_plain,
    "wrapped_unfused": wrapped_unfused,
    "wrapped_module": wrapped_module,
    "wrapped_compiled": wrapped,
}
