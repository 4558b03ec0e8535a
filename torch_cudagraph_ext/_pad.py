"""Padding, by which many shapes share one graph."""

import dataclasses
import difflib
import inspect
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from . import _C
from ._values import published

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_SLIP = 0.85
"""How like a parameter a name must be to pass for a slip of the pen."""


@published
@dataclasses.dataclass(frozen=True, init=False)
class Pad:
    """One dimension in which some arguments are padded alike, so that many shapes share a graph.

    Results come back in their unpadded shapes, and may differ from eager's in their last bits.

    Args:
        arguments: The tensor arguments, by name or by number. One that a call omits is skipped.
        dim: Their dimension. A negative one counts from the end.
        sizes: The sizes to pad to, in ascending order; a larger size is not padded. By default a
            ladder that wastes at most a quarter.
        value: What to pad with, or a mapping from arguments to that: ``{"labels": -100}``. An
            argument that the mapping omits is padded with 0.
    """

    arguments: tuple[str | int, ...]
    dim: int
    sizes: tuple[int, ...] | None
    value: float | Mapping[str | int, float]

    def __init__(
        self,
        *arguments: str | int,
        dim: int,
        sizes: Iterable[int] | None = None,
        value: float | Mapping[str | int, float] = 0,
    ) -> None:
        keys = tuple(it if isinstance(it, str) else _whole("argument", it) for it in arguments)
        if sizes is not None and not isinstance(sizes, Iterable):
            raise TypeError(f"a Pad's sizes must be a list of whole numbers; found {sizes!r}")
        fields = {
            "arguments": keys,
            "dim": _whole("dim", dim),
            "sizes": None if sizes is None else tuple(_whole("size", it) for it in sizes),
            "value": _values(value, keys) if isinstance(value, Mapping) else _number(value),
        }
        vars(self).update(fields)
        if self.sizes == ():
            raise ValueError("a Pad's sizes cannot be empty; None stands for the default ladder")
        for_engine(self)


def _whole(what: str, given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        expected = "a name or a whole number" if what == "argument" else "a whole number"
        raise TypeError(f"a Pad's {what} must be {expected}; found {given!r}")
    return operator.index(given)


def _number(given: object) -> float:
    if not isinstance(given, numbers.Real):
        raise TypeError(f"a Pad's value must be a number; found {given!r}")
    return int(given) if isinstance(given, numbers.Integral) else float(given)


def _values(given: Mapping[Any, object], arguments: Sequence[str | int]) -> dict[Any, float]:
    for key in given:
        if key not in arguments:
            raise ValueError(f"a Pad has a value for {key!r}, but its arguments are {arguments}")
    return {key: _number(value) for key, value in given.items()}


def for_engine(pad: Pad) -> _C._Pad:
    value = pad.value
    values = value if isinstance(value, Mapping) else dict.fromkeys(pad.arguments, value)
    return _C._Pad([(it, values.get(it, 0)) for it in pad.arguments], pad.dim, pad.sizes or ())


def from_fields(fields: Mapping[str, Any]) -> Pad:
    """The inverse of `vars`."""
    options = {name: fields[name] for name in ("dim", "sizes", "value")}
    return Pad(*fields["arguments"], **options)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # A built-in function may have no signature.
        return None


def positional_names(function: Callable[..., Any]) -> list[str]:
    return [it.name for it in _parameters(function) or () if it.kind in _POSITIONAL]


def check_arguments(pads: Sequence[Pad], function: Callable[..., Any]) -> None:
    """Raise `ValueError` for an argument that `function` does not take."""
    parameters = _parameters(function) if pads else None
    if parameters is None:
        return
    kinds = {it.kind for it in parameters}
    names = [it.name for it in parameters if it.kind in (*_POSITIONAL, it.KEYWORD_ONLY)]
    for argument in (it for pad in pads for it in pad.arguments):
        if isinstance(argument, int):
            known = argument < len(positional_names(function))
            known |= inspect.Parameter.VAR_POSITIONAL in kinds
        else:
            # A target with **kwargs takes any name, so only a near miss can be told.
            slip = difflib.get_close_matches(argument.lower(), names, 1, _SLIP)
            known = argument in names or (inspect.Parameter.VAR_KEYWORD in kinds and not slip)
        if not known:
            listed = ", ".join(names) or "no named arguments"
            raise ValueError(f"cannot pad the argument {argument!r}: the target takes {listed}")
