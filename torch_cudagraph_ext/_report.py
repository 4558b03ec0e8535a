"""What a wrapper tells its user."""

import dataclasses
import sys
import warnings
from types import FrameType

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
    """The user's ``file:line``; empty where no one line is the cause."""
    remedy: str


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
    notes: list[str]
    """Such as that it stepped aside, was never called, or has a full cache."""
    _table: str

    def __repr__(self) -> str:
        return self._table


def warn(message: str) -> None:
    """Raise a `FallbackWarning` at the line that called the wrapper."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith((OWN_FOLDER, TORCH_FOLDER)):
        frame = frame.f_back
        level += 1
    warnings.warn(message, FallbackWarning, stacklevel=level)
