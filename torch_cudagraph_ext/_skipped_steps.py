"""An optimizer's step in an eager call whose kernels are toggled off."""

from collections.abc import Callable
from typing import Any

import torch


def hide_gradients(args: tuple[Any, ...]) -> Callable[[], None] | None:
    """Keep the optimizer in `args[0]` from making state or counting the step on the CPU.

    Return what puts the gradients back, or `None` if its kernels are all that the step does.
    """
    optimizer = args[0]
    hidden = [
        (param, param.grad)
        for group in optimizer.param_groups
        for param in group["params"]
        if param.grad is not None and not _steps_on_device(optimizer, group, param)
    ]
    for param, _ in hidden:
        param.grad = None

    def restore() -> None:
        for param, gradient in hidden:
            param.grad = gradient

    return restore if hidden else None


def _steps_on_device(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], param: torch.Tensor
) -> bool:
    if state := optimizer.state.get(param):
        return all(
            isinstance(it, torch.Tensor) and it.device == param.device for it in state.values()
        )
    return isinstance(optimizer, torch.optim.SGD) and not group["momentum"]
