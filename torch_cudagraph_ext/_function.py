"""A wrapped function or method."""

import copy
import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn import Module

from . import _C
from ._pad import check_arguments
from ._report import users_line
from ._wrapper import Options, Wrapper, callee_for, for_compiler, recipe, wrap


class GraphedFunction(Wrapper):
    """Has the target's name, docstring and signature."""

    def __init__(self, target: Callable[..., Any], options: Options) -> None:
        check_arguments(options.pad, target)
        functools.update_wrapper(self, target, updated=())
        owner = getattr(target, "__self__", None)
        self._cg_original = target
        self._cg_options = options
        name = getattr(target, "__name__", type(target).__name__)
        self._cg_engine = _C.Wrapper(options.for_engine(name), users_line())
        module = owner if isinstance(owner, Module) else None
        self._cg_call = callee_for(self._cg_engine, target, module, hooks=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return for_compiler(self, self._cg_original, self._cg_call)(*args, **kwargs)
        return self._cg_call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a decorated method, it gets the instance as an argument."""
        binds = instance is not None and isinstance(self._cg_original, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`torch.fx` traces only functions, and also wants their globals."""
        return type(self._cg_original if is_fx_symbolic_tracing() else self)

    @property
    def __globals__(self) -> Any:
        if not is_fx_symbolic_tracing():
            raise AttributeError("__globals__")
        return self._cg_original.__globals__

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function has taken its original's name, so it is pickled by that."""
        name = getattr(self, "__qualname__", "")
        try:
            named = pkgutil.resolve_name(f"{self.__module__}:{name}")
        except (ImportError, AttributeError, ValueError):
            named = None
        return name if named is self else recipe(self, self._cg_original)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphedFunction":
        return GraphedFunction(copy.deepcopy(self._cg_original, memo), self._cg_options)


wrap.register(Callable, GraphedFunction)  # type: ignore[call-overload]
