"""Looking into a wrapper, and steering it."""

import types
from typing import Any, TypeVar, cast

from . import _C
from ._report import Reason, Report, Segment
from ._script import engine_of
from ._wrapper import Wrapper

_Target = TypeVar("_Target")
_EVERY: Any = object()


def _engine(wrapper: object, action: str) -> _C.Wrapper:
    if isinstance(wrapper, types.MethodType):
        wrapper = wrapper.__func__
    engine = wrapper._cg_engine if isinstance(wrapper, Wrapper) else engine_of(wrapper)
    if engine is None:
        raise TypeError(
            f"{action} takes what cg.graphed or cg.script returned; found {type(wrapper).__name__}"
        )
    return engine


def graphs(wrapper: object = _EVERY) -> list[_C.Graph]:
    """A wrapper's graphs, oldest first. With no argument, every graph that is alive."""
    return _C._live_graphs() if wrapper is _EVERY else _engine(wrapper, "graphs").graphs()


def explain(wrapper: object) -> Report:
    """What a wrapper has replayed, and why it has not replayed more."""
    name, calls, replays, segments, reasons, notes, table = _engine(wrapper, "explain").explain()
    return Report(
        name,
        calls,
        replays,
        [Segment(*fields) for fields in segments],
        [Reason(*fields) for fields in reasons],
        notes,
        table,
    )


def freeze(wrapper: object) -> None:
    """Let a wrapper keep replaying but capture nothing new, until `reset`."""
    _engine(wrapper, "freeze").freeze()


def settle(wrapper: object) -> None:
    """Wait for a wrapper's work on other threads, so that its graphs take their final form.

    A graph's next replay checks its fused kernels, and those after that run them.
    """
    _engine(wrapper, "settle").settle()


def reset(wrapper: object) -> None:
    """Drop a wrapper's graphs and their memory. It captures again as it is called."""
    _engine(wrapper, "reset").reset()


def unwrap(wrapper: _Target) -> _Target:
    """The original that `graphed` was given. Anything else is returned as it is."""
    return cast(_Target, wrapper._cg_original) if isinstance(wrapper, Wrapper) else wrapper
