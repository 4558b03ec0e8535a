"""Functions that a replay calls for real, between two graphs."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from . import _C

P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Have a wrapper's replays call `function` for real, between two graphs. Also a decorator.

    Its tensor arguments hold that call's values. It may return new tensors of unchanging shapes, or
    `None`. The rest of the wrapped call must not read what it changes, except through tensors on
    the GPU. Outside a wrapper it is the function.
    """
    if not callable(function):
        raise TypeError(f"eager takes a function; found {type(function).__name__}")

    def call_step(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        return _C._call_step((function, args, kwargs))

    return functools.update_wrapper(call_step, function, updated=())
