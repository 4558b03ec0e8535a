"""Replays the methods of a wrapped module that do not go through its `forward`, such as `infer`."""

import functools
import inspect
import threading
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from ._wrapper import callee_for

Routes = dict[object, Callable[..., Any] | None]
"""For each method: its way through the engine, or `None` if it may call the wrapper itself."""

_LAZY = (Iterator, AsyncIterator, Awaitable)


class _Inside(threading.local):
    depth = 0


_inside = _Inside()


def routed_methods(cls: type) -> dict[str, Callable[..., Any]]:
    """Overrides for the public methods that a class adds to those of `Module`."""
    found = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    return {
        name: _route(cls, name, method)
        for name, method in found.items()
        if type(method) is types.FunctionType
        and not (name.startswith("_") or hasattr(Module, name))
    }


def _route(cls: type, name: str, first: Callable[..., Any]) -> Callable[..., Any]:
    """Only a call from outside with a tensor on a GPU counts. The first decides for the rest."""

    @functools.wraps(first)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(cls, name)
        if is_dynamo_compiling() or _inside.depth > 0 or self._is_redirected():
            return function(self, *args, **kwargs)
        counts = any(isinstance(it, Tensor) and it.is_cuda for it in (*args, *kwargs.values()))
        if counts and (callee := self._cg_methods.get(function)):
            return callee(*args, **kwargs)
        engine, module, calls = self._cg_engine, self._cg_original, self._cg_engine.calls
        _inside.depth += 1
        try:
            result = function(self, *args, **kwargs)
        finally:
            _inside.depth -= 1
        if counts and function not in self._cg_methods:
            callee = callee_for(engine, types.MethodType(function, module), module, hooks=False)
            may_call = engine.calls != calls or callable(result) or isinstance(result, _LAZY)
            self._cg_methods[function] = None if may_call else callee
        return result

    return method
