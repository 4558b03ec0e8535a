"""Names for the parts of a capture."""

import contextlib
from collections.abc import Iterator

from . import _C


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
