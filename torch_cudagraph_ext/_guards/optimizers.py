"""Makes a stock optimizer's `step` a call step, while a call is followed."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import _C


def is_stock(optimizer: Optimizer) -> bool:
    """Whether it counts its steps on the CPU, which no graph can."""
    return not all(group.get("capturable", True) for group in optimizer.param_groups) or any(
        isinstance(it, Tensor) and it.device != param.device
        for param, state in optimizer.state.items()
        if isinstance(param, Tensor)
        for it in state.values()
    )


def has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(it is not None for it in (*args, *kwargs.values()))


class _Interceptor:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.step = optimizer.step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.step, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if has_closure(args, kwargs):
            return self.step(*args, **kwargs)
        return _C._call_step((_step, (self.optimizer,), {}))


def _step(optimizer: Optimizer) -> Any:
    """The method is looked up in each call, since a scheduler puts another in its place."""
    step: Any = optimizer.step
    return (step.step if isinstance(step, _Interceptor) else step)()


@contextlib.contextmanager
def intercepted(optimizer: Optimizer) -> Iterator[None]:
    attributes = vars(optimizer)
    own = attributes.get("step")
    if isinstance(own, _Interceptor):
        yield
        return
    interceptor = attributes["step"] = _Interceptor(optimizer)
    try:
        yield
    finally:
        if attributes.get("step") is interceptor:
            del attributes["step"]
            attributes.update({} if own is None else {"step": own})
