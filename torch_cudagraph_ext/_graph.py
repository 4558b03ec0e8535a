"""Graphs made by hand, and their nodes. The classes themselves are the engine's."""

import contextlib
from collections.abc import Iterator

from . import _C
from ._C import (
    CaptureError,
    ExecNodeState,
    Graph,
    GraphError,
    KernelNodeAttribute,
    Node,
    NodeSelection,
)

__all__ = [
    "CaptureError",
    "ExecNodeState",
    "Graph",
    "GraphError",
    "KernelNodeAttribute",
    "Node",
    "NodeSelection",
    "region",
]


@contextlib.contextmanager
def region(name: str) -> Iterator[None]:
    """Name the nodes that a block adds to a capture, for `Graph.nodes(region=name)`.

    Nested regions are joined with dots. Outside a capture this does nothing.
    """
    if not isinstance(name, str):
        raise TypeError(f"a region's name must be a str; found {name!r}")
    _C._begin_region(name)
    try:
        yield
    finally:
        _C._end_region()
