"""What the frames of a call in progress will do next, going by their text."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType

from .. import _C

Place = list[tuple[int, int]]
"""The way into a result: at each level, which of how many items."""

_PUSHES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL")
_COMPUTES = (
    "LOAD_ATTR",
    "LOAD_METHOD",
    "CALL",
    "PRECALL",
    "KW_NAMES",
    "BINARY_",
    "UNARY_",
    "COMPARE",
)


def _between(frame: FrameType | None, base: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame is not base:
        yield frame
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    return not _C._is_library_file(frame.f_code.co_filename)


def catches_errors(frame: FrameType, base: FrameType | None) -> bool:
    """Whether the user's code above `base` has a `try`, which a replay would not run."""
    return any(_is_users(it) and _has_try(it.f_code) for it in _between(frame, base))


@functools.lru_cache(maxsize=1024)
def _has_try(code: CodeType) -> bool:
    names = (step.opname for step in dis.get_instructions(code))
    return any(
        name == "SETUP_FINALLY" or (name == "PUSH_EXC_INFO" and after != "WITH_EXCEPT_START")
        for name, after in itertools.pairwise(names)
    )


def place_in_result(frame: FrameType, base: FrameType | None) -> Place | None:
    """Where the value of the call that `frame` is making ends up, if it is only returned to `base`.

    Native code between two frames could look at it, so all outer ones must be torch's or ours.
    """
    outer = _between(frame.f_back, base)
    if not all(not _is_users(it) and _returned_at(it.f_code, it.f_lasti) == [] for it in outer):
        return None
    return _returned_at(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _returned_at(code: CodeType, offset: int) -> Place | None:
    steps = list(dis.get_instructions(code))
    call = max(i for i, step in enumerate(steps) if step.offset <= offset)
    if not steps[call].opname.startswith("CALL"):
        return None
    place: Place = []
    above = 0  # How many values lie on top of it.
    for step in steps[call + 1 :]:
        name, count = step.opname, step.arg or 0
        if name == "RETURN_VALUE":
            return place if above == 0 else None
        if name in ("BUILD_TUPLE", "BUILD_LIST") and above < count:
            place, above = [(count - 1 - above, count), *place], 0
        elif name == "BUILD_CONST_KEY_MAP" and 0 < above <= count:
            place, above = [(count - above, count), *place], 0
        elif name == "BUILD_MAP" and above < 2 * count and above % 2 == 0:
            place, above = [(count - 1 - above // 2, count), *place], 0
        elif (name, count, above) in (("SWAP", 2, 0), ("SWAP", 3, 0), ("ROT_TWO", 0, 0)):
            above = max(count - 1, 1)  # The exit of a `with` block comes on top.
        elif name == "POP_TOP" and above > 0:
            above -= 1
        elif name.startswith(_PUSHES) or (above > 0 and name.startswith((*_COMPUTES, "BUILD_"))):
            above += dis.stack_effect(step.opcode, step.arg)
            if above < 1:
                return None
        elif name not in ("NOP", "POP_BLOCK", "EXTENDED_ARG"):
            return None
    return None
