"""Keeps a wrapper's capture apart from what other threads do meanwhile."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import _C

# CUDA fails these while any stream is capturing, and the capture with them.
_DEVICE_WAITS = (
    "_cuda_synchronize",
    "_cuda_emptyCache",
    "_accelerator_synchronizeDevice",
    "_accelerator_emptyCache",
)


def _between_captures(function: Callable[..., Any], *, backward: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def patient(*args: Any, **kwargs: Any) -> Any:
        with _C._BetweenCaptures(backward):
            return function(*args, **kwargs)

    return patient


def _off_shared_streams(method: Callable[..., None]) -> Callable[..., None]:
    """A stream that joined the capture would bring every other thread's work on it along."""

    @functools.wraps(method)
    def redirected(event: torch.cuda.Event, stream: Any = None) -> None:
        method(event, _C._stream_for_event(stream))

    return redirected


for _name in _DEVICE_WAITS:
    setattr(torch._C, _name, _between_captures(getattr(torch._C, _name), backward=False))
for _name in ("record", "wait"):
    setattr(torch.cuda.Event, _name, _off_shared_streams(getattr(torch.cuda.Event, _name)))
# During a capture, the gradient nodes of the leaves that it uses are on its stream.
vars(torch.autograd)["_engine_run_backward"] = _between_captures(
    torch.autograd.graph._engine_run_backward, backward=True
)
