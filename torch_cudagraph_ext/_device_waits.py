"""Makes a thread that waits for the whole GPU wait first for a wrapper's capture to end.

CUDA fails such a wait while any stream is capturing, and the capture with it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import _C

_WAITS = (
    "_cuda_synchronize",
    "_cuda_emptyCache",
    "_accelerator_synchronizeDevice",
    "_accelerator_emptyCache",
)


def _between_captures(wait: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(wait)
    def patient(*args: Any) -> None:
        with _C._BetweenCaptures():
            wait(*args)

    return patient


for _name in _WAITS:
    setattr(torch._C, _name, _between_captures(getattr(torch._C, _name)))
