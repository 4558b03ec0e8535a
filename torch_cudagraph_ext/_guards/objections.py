"""What training tools and tokenizers keep in native code, where no guard can see it."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .. import _C
from .knowledge import Knowledge, ReasonFields
from .optimizers import is_stock

TRAINERS = (torch.optim.Optimizer, DistributedDataParallel)

_DDP_TIMED_STEPS = 10
# A tokenizer's output names its encodings in these too, on the way to its tensors.
_PASS_ENCODINGS_BY = frozenset({"__init__", "__getitem__", "__getattr__", "is_fast"})


def find(knowledge: Knowledge, trainers: list[Any]) -> ReasonFields | None:
    """Why a call that uses these optimizers and DDP models cannot be captured, if it cannot."""
    for trainer in trainers:
        if isinstance(trainer, torch.optim.Optimizer):
            if (
                is_stock(trainer)
                and knowledge.ran("optim/", "step")
                and trainer not in knowledge.stepped
            ):
                cause = f"steps an optimizer that is not capturable ({type(trainer).__name__})"
                remedy = "Pass the optimizer through cg.capturable."
                return "", cause, knowledge.locate(["step"]), remedy
        elif knowledge.ran("nn/parallel/distributed.py", "_pre_forward"):
            if not knowledge.ran("autograd/graph.py", "_engine_run_backward"):
                cause = "runs DistributedDataParallel's forward pass without its backward pass"
                return "", cause, "", "Wrap the module inside it, or the whole step around it."
            knowledge.distributed.add(trainer)
    return None


def reads_encodings(knowledge: Knowledge) -> ReasonFields | None:
    """A tokenizer's output counts by its tensors, so a call must not look at the rest of it."""
    for code, _ in knowledge.code.values():
        if "_encodings" in code.co_names and code.co_name not in _PASS_ENCODINGS_BY:
            cause = f"looks into a tokenizer's encodings ({code.co_name})"
            remedy = "Pass what the call needs of them as tensors."
            return "", cause, knowledge.locate([code.co_name]), remedy
    return None


def is_only_rank() -> bool:
    """Whether no other process takes part in this one's collectives."""
    distributed = torch.distributed
    ready = distributed.is_available() and distributed.is_initialized()
    return ready and distributed.get_world_size() == 1


def warming_up(knowledge: Knowledge, scripted: bool) -> bool:
    """Whether TorchScript is still optimizing, or DDP is still timing its first steps."""
    return (scripted and knowledge.follows <= _C._script_settling_calls()) or any(
        model._get_ddp_logging_data().get("iteration", 0) < _DDP_TIMED_STEPS
        for model in knowledge.distributed
    )
