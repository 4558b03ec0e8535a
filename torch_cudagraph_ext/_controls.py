"""Looking into a wrapper, and steering it."""

import types
from collections.abc import Iterator
from typing import Any, TypeVar, cast

from torch.nn import Module

from . import _C
from ._report import Reason, Report, Segment
from ._script import engine_of
from ._wrapper import Wrapper

_Target = TypeVar("_Target")
_EVERY: Any = object()


def _engine_if_any(wrapper: object) -> _C.Wrapper | None:
    if isinstance(wrapper, types.MethodType):
        wrapper = wrapper.__func__
    return wrapper._cg_engine if isinstance(wrapper, Wrapper) else engine_of(wrapper)


def _engines_in(model: Module, prefix: str = "") -> Iterator[tuple[str, _C.Wrapper]]:
    for name, child in model._modules.items():
        if engine := _engine_if_any(child):
            yield prefix + name, engine
        elif child is not None:
            yield from _engines_in(child, f"{prefix}{name}.")


def engine_for(wrapper: object, action: str) -> _C.Wrapper:
    engine = _engine_if_any(wrapper)
    if engine is None:
        raise TypeError(
            f"{action} takes what cg.graphed or cg.script returned; found {type(wrapper).__name__}"
        )
    return engine


def graphs(wrapper: object = _EVERY) -> list[_C.Graph]:
    """A wrapper's graphs, oldest first. With no argument, every graph that is alive."""
    return _C._live_graphs() if wrapper is _EVERY else engine_for(wrapper, "graphs").graphs()


def explain(wrapper: object) -> Report:
    """What a wrapper has replayed, and why it has not replayed more.

    For a model that contains wrappers, it is one report on all of them.
    """
    paths: dict[_C.Wrapper, str] = {}
    if isinstance(wrapper, Module) and _engine_if_any(wrapper) is None:
        for path, engine in _engines_in(wrapper):
            paths.setdefault(engine, path)
    name, calls, replays, segments, reasons, *rest = (
        _C._explain_parts(type(wrapper).__name__, [(path, it) for it, path in paths.items()])
        if paths
        else engine_for(wrapper, "explain").explain()
    )
    segments, reasons = [Segment(*it) for it in segments], [Reason(*it) for it in reasons]
    return Report(name, calls, replays, segments, reasons, *rest)


def freeze(wrapper: object) -> None:
    """Let a wrapper keep replaying but capture nothing new, until `reset`."""
    engine_for(wrapper, "freeze").freeze()


def settle(wrapper: object) -> None:
    """Wait for a wrapper's work on other threads, so that its graphs take their final form.

    A graph's next replay checks its fused kernels, and those after that run them.
    """
    engine_for(wrapper, "settle").settle()


def reset(wrapper: object) -> None:
    """Drop a wrapper's graphs and their memory. It captures again as it is called."""
    engine_for(wrapper, "reset").reset()


def unwrap(wrapper: _Target) -> _Target:
    """The original that `graphed` was given. Anything else is returned as it is."""
    return cast(_Target, wrapper._cg_original) if isinstance(wrapper, Wrapper) else wrapper
