"""The one line."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from . import _function, _module  # noqa: F401  (they register with `wrap`)
from ._pad import Pad
from ._wrapper import Options, Rule, wrap

_Target = TypeVar("_Target", bound=Callable[..., Any])
_DECORATOR: Any = object()


@overload
def graphed(
    target: _Target,
    *,
    name: str | None = None,
    warmup: int = 2,
    strict: bool = False,
    max_graphs: int | None = None,
    max_memory: int | None = None,
    optimize: bool = True,
    fuse: bool = True,
    attributes: Iterable[Rule] = (),
    pad: Pad | Iterable[Pad] = (),
) -> _Target: ...


@overload
def graphed(
    *,
    name: str | None = None,
    warmup: int = 2,
    strict: bool = False,
    max_graphs: int | None = None,
    max_memory: int | None = None,
    optimize: bool = True,
    fuse: bool = True,
    attributes: Iterable[Rule] = (),
    pad: Pad | Iterable[Pad] = (),
) -> Callable[[_Target], _Target]: ...


def graphed(
    target: Any = _DECORATOR,
    *,
    name: str | None = None,
    warmup: int = 2,
    strict: bool = False,
    max_graphs: int | None = None,
    max_memory: int | None = None,
    optimize: bool = True,
    fuse: bool = True,
    attributes: Iterable[Rule] = (),
    pad: Pad | Iterable[Pad] = (),
) -> Any:
    """Return `target` running as CUDA graphs, with the same results, gradients and side effects.

    `target` is a module, a function or a method; without one, this is a decorator. A wrapped
    module shares everything with the original, which stays eager. What cannot be captured whole
    runs eagerly around the largest modules that can be, and `explain` says why.

    Args:
        name: Names its graphs and its messages. By default the target's own.
        warmup: How many calls of each signature run eagerly before one is captured; at least 1.
            With the default, a further shape may need only one.
        strict: Raise `CaptureError` where a call cannot be captured whole.
        max_graphs: How many signatures it keeps. Beyond that, one gets in only by being used
            clearly more than another. By default only memory bounds them.
        max_memory: The bytes of graph memory that it may hold. By default a quarter of the GPU's.
        optimize: Let independent kernels overlap, where that proves faster. Without it, a graph
            runs as it was captured.
        fuse: Also run small kernels as one, with the same bits. Other threads compile those.
        attributes: Pairs of node filters and a `KernelNodeAttribute`, for every graph that it
            captures: ``[({"module": "encoder.*"}, KernelNodeAttribute.priority(-5))]``.
        pad: `Pad`s, for inputs that come in more shapes than they repeat.
    """
    options = Options.of(
        name=name,
        warmup=warmup,
        strict=strict,
        max_graphs=max_graphs,
        max_memory=max_memory,
        optimize=optimize,
        fuse=fuse,
        attributes=attributes,
        pad=pad,
    )

    return (
        functools.partial(wrap, options=options) if target is _DECORATOR else wrap(target, options)
    )
