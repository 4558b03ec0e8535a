"""What the frames of a call in progress will do next, going by their text."""

import dis
import functools
import itertools
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from .. import _C
from . import bytecode
from .containers import with_read

Place = list[tuple[int, int]]
"""The way into a result: at each level, which of how many items."""


class Argument(NamedTuple):
    """Of the call at this offset of a frame."""

    frame: int
    call: int
    key: int | str
    """A keyword, or a position that counts from the end."""
    place: Place


_CALLS_OF_STEPS: weakref.WeakKeyDictionary[CodeType, set[int]] = weakref.WeakKeyDictionary()
_PUSHES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL")
_COMPUTES = (
    "LOAD_ATTR",
    "LOAD_METHOD",
    "CALL",
    "PRECALL",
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
    names = (step.opname for step in bytecode.read(code).steps)
    return any(
        name == "SETUP_FINALLY" or (name == "PUSH_EXC_INFO" and after != "WITH_EXCEPT_START")
        for name, after in itertools.pairwise(names)
    )


def place_in_result(frame: FrameType, base: FrameType | None) -> Place | None:
    """Where the value of the call that `frame` is making ends up, if it is only returned to `base`.

    Native code between two frames could look at it, so all outer ones must be torch's or ours.
    """
    outer = _between(frame.f_back, base)
    if not all(not _is_users(it) and _follow(it.f_code, it.f_lasti) == [] for it in outer):
        return None
    place = _follow(frame.f_code, frame.f_lasti)
    return place if isinstance(place, list) else None


def argument_of_step(frame: FrameType) -> Argument | None:
    """The same, if it goes straight into a call that has been seen to be a call step."""
    found = _follow(frame.f_code, frame.f_lasti)
    if isinstance(found, Argument) and found.call in _CALLS_OF_STEPS.get(frame.f_code, ()):
        return found._replace(frame=id(frame))
    return None


def with_reads(frame: FrameType, values: Any, reads: list[tuple[Argument, Tensor]]) -> Any:
    """A call step's function, arguments and keywords, with tensors for the numbers among `reads`.

    `frame` is that of `cg.eager`'s own function. The reads that are used leave the list.
    """
    caller = frame.f_back or frame
    call = _steps_from(caller.f_code, caller.f_lasti)[0].offset
    _CALLS_OF_STEPS.setdefault(caller.f_code, set()).add(call)
    function, positional, keywords = values[0], list(values[1]), dict(values[2])
    for index, ((*site, key, place), tensor) in reversed(list(enumerate(reads))):
        holder: Any = keywords if isinstance(key, str) else positional
        if site == [id(caller), call] and (read := with_read(holder[key], place, tensor)):
            holder[key] = read
            del reads[index]
    return function, tuple(positional), keywords


def _steps_from(code: CodeType, offset: int) -> list[dis.Instruction]:
    text = bytecode.read(code)
    return text.steps[text.step_at(offset) :]


@functools.lru_cache(maxsize=1024)
def _follow(code: CodeType, offset: int) -> Place | Argument | None:
    """Where the value of the call at `offset` goes, if nothing looks at it on the way."""
    steps = _steps_from(code, offset)
    if not steps[0].opname.startswith("CALL"):
        return None
    place: Place = []
    above = 0  # How many values lie on top of it.
    for before, step in itertools.pairwise(steps):
        name, count = step.opname, step.arg or 0
        if name == "RETURN_VALUE":
            return place if above == 0 else None
        if name in ("CALL", "CALL_KW") and (later := above - (name == "CALL_KW")) < count:
            named = name == "CALL_KW" or before.opname == "KW_NAMES"
            keys = [*range(-count, 0), *(code.co_consts[before.arg or 0] if named else ())]
            return Argument(0, step.offset, keys[~later], place)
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
        elif name not in ("KW_NAMES", "NOP", "POP_BLOCK", "EXTENDED_ARG"):
            return None
    return None
