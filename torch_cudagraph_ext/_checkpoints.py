"""Torch's activation checkpoints, in a tape that serves many backward passes."""

import weakref
from typing import Any


def forget_pass(frames: list[weakref.ref[Any]]) -> None:
    """Drop what these have recomputed and counted, which torch keeps for as long as the tape."""
    for frame in filter(None, (reference() for reference in frames)):
        for by_pass in (frame.recomputed, frame.recomp_counter, frame.is_recomputed):
            by_pass.clear()
        for holder in filter(None, (reference() for reference in frame.weak_holders)):
            holder.handles.clear()
