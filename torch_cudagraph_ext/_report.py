"""What a wrapper tells its user."""

import dataclasses
import functools
import sys
import warnings
from types import FrameType
from typing import Any

from ._guards.authors import OWN_FOLDER, TORCH_FOLDER
from ._values import published


@published
class FallbackWarning(UserWarning):
    """A wrapper runs a call, or a part of it, eagerly. The result is still right."""


@published
@dataclasses.dataclass(frozen=True)
class Reason:
    """Why a call, or a part of it, is not replayed."""

    module: str
    """The module's name; empty for the wrapped target itself."""
    cause: str
    """Continues "the call ...", as in "reads a value from the GPU"."""
    location: str
    """The user's ``file:line``. Where no one line is the cause, that which made the wrapper."""
    remedy: str
    seconds: float = 0
    """The time of the eager code that it has led to."""


@published
@dataclasses.dataclass(frozen=True)
class Segment:
    """A part of a target that is replayed. A target that is captured whole is the one named ""."""

    module: str
    graphs: int
    replays: int


@published
@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What a wrapper has done, and why it has not done more. It prints as a table."""

    name: str
    calls: int
    replays: int
    """The calls that launched a graph."""
    segments: list[Segment]
    reasons: list[Reason]
    """The dearest first."""
    notes: list[str]
    """Such as that it stepped aside, was never called, or has a full cache."""
    time_in_graphs: float
    """The share of the calls' time that was spent in replays, from 0 to 1."""
    memory_bytes: int
    """Of its graphs' pools and executables."""
    node_count: int
    launched_node_count: int
    """What fusion leaves of `node_count`."""
    _table: str

    def as_dict(self) -> dict[str, Any]:
        """As plain data, which `json.dumps` takes."""
        return {name: it for name, it in dataclasses.asdict(self).items() if name != "_table"}

    def __repr__(self) -> str:
        return self._table


def _users_frame() -> tuple[FrameType, int]:
    """The innermost that is neither ours nor torch's, and how far it is from our caller's."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(
        (OWN_FOLDER, TORCH_FOLDER, functools.__file__)
    ):
        frame, level = frame.f_back, level + 1
    return frame, level


def users_line() -> str:
    frame, _ = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Raise a `FallbackWarning` at the line that called the wrapper."""
    warnings.warn(message, FallbackWarning, stacklevel=_users_frame()[1])
