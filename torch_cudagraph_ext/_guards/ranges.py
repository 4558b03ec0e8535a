"""With which other numbers a function would do the same as with the one that it has read.

`loss.item() > 10` does the same with all up to 10. The function's text is run on symbols, to find
each expression through which the number goes. All are monotone, so the numbers that leave every one
as it is form a range.
"""

import builtins
import dis
import inspect
import math
import operator
import struct
from collections.abc import Callable
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from . import bytecode

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NOT_IN_DIVISOR = (operator.truediv, operator.floordiv)
# Among finite numbers, the last three never change.
_FUNCTIONS = (min, max, int, float, math.ceil, math.floor, math.isnan, math.isinf, math.isfinite)
_WITHOUT_EFFECT = ("PUSH_NULL", "PRECALL", "NOP", "RESUME", "EXTENDED_ARG")
_SEES_LOCALS = frozenset({"locals", "vars", "eval", "exec", "f_locals"})
_PLAIN_LOOKUPS = [
    inspect.getattr_static(it, "__getattribute__") for it in (object, ModuleType, SimpleNamespace)
]
_LARGEST_WHOLE = 2**53 - 1
_UNKNOWN: Any = object()


class Use(NamedTuple):
    """An expression in the number."""

    of: Callable[[Any], Any]


_ITSELF = Use(lambda number: number)


def uses_of_call(frame: FrameType, may_assign: Callable[[str], bool]) -> list[Use] | None:
    """All that `frame` makes of the result of its present call. `None` if it needs that itself.

    An attribute or a global that other code `may_assign` is no constant.
    """
    code = frame.f_code
    text = bytecode.read(code)
    steps, at = text.steps, text.step_at(frame.f_lasti)
    variable = steps[at + 1].argval if steps[at + 1].opname == "STORE_FAST" else None
    if not steps[at].opname.startswith("CALL") or not _SEES_LOCALS.isdisjoint(code.co_names):
        return None
    run = _Run(frame, variable, may_assign)
    for index, step in enumerate(steps):
        run.step(step)
        if index == at and variable is None:
            run.stack[-1:] = [_ITSELF]
    return None if _ITSELF in run.uses else run.uses


class _Run:
    """Follows the stack along straight stretches of code. What it cannot follow is a use."""

    def __init__(
        self, frame: FrameType, variable: str | None, may_assign: Callable[[str], bool]
    ) -> None:
        self.frame, self.variable, self.may_assign = frame, variable, may_assign
        self.stack: list[Any] = []
        self.uses: list[Use] = []
        self.assigned = {
            name
            for step in bytecode.read(frame.f_code).steps
            if step.opname.startswith(("STORE_", "DELETE_"))
            for name in _names_in(step)
        }

    def step(self, step: dis.Instruction) -> None:
        name, count = step.opname, step.arg or 0
        if step.is_jump_target:
            self.forget()
        if name.startswith("LOAD_FAST") and "CLEAR" not in name:
            self.stack += map(self.local, _names_in(step))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self.stack.append(step.argval)
        elif name == "LOAD_GLOBAL":
            found = self.frame.f_globals.get(step.argval, vars(builtins).get(step.argval))
            self.stack.append(self.constant(step.argval, found))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self.stack.append(self.attribute(self.pop(1)[0], step.argval))
        elif name in ("BINARY_OP", "COMPARE_OP", "BINARY_SUBSCR"):
            symbol = step.argrepr.removeprefix("bool(").removesuffix(")")
            self.apply(_OPERATORS.get(symbol), self.pop(2))
        elif name in ("CALL", "CALL_FUNCTION", "CALL_METHOD"):
            function, *arguments = self.pop(count + 1)
            self.use([function])
            self.apply(next((it for it in _FUNCTIONS if it is function), None), arguments)
        elif name not in _WITHOUT_EFFECT:
            self.forget()
            if name != "STORE_FAST" and "FAST" in name and self.variable in _names_in(step):
                self.uses.append(_ITSELF)

    def local(self, name: str) -> Any:
        if name == self.variable:
            return _ITSELF
        return _UNKNOWN if name in self.assigned else self.frame.f_locals.get(name, _UNKNOWN)

    def attribute(self, owner: Any, name: str) -> Any:
        """Only one that is found with no code run."""
        self.use([owner])
        if owner is _UNKNOWN or isinstance(owner, Use):
            return _UNKNOWN
        if inspect.getattr_static(type(owner), "__getattribute__") not in _PLAIN_LOOKUPS:
            return _UNKNOWN
        found = inspect.getattr_static(owner, name, _UNKNOWN)
        return _UNKNOWN if hasattr(type(found), "__get__") else self.constant(name, found)

    def constant(self, name: str, value: Any) -> Any:
        is_fixed = type(value) is ModuleType or any(value is it for it in _FUNCTIONS)
        may_change = name in self.assigned or (not is_fixed and self.may_assign(name))
        return _UNKNOWN if may_change else value

    def apply(self, function: Any, arguments: list[Any]) -> None:
        places = [i for i, it in enumerate(arguments) if type(it) not in (int, float)]
        inner = arguments[places[0]] if len(places) == 1 else None
        divides = function in _NOT_IN_DIVISOR and places == [1]
        if function is None or divides or not isinstance(inner, Use):
            self.use(arguments)
            self.stack.append(_UNKNOWN)
            return
        before, after = arguments[: places[0]], arguments[places[0] + 1 :]
        if function in _FUNCTIONS[-3:] and inner is not _ITSELF:
            self.uses.append(inner)  # It may overflow at both ends.
        self.stack.append(Use(lambda number: function(*before, inner.of(number), *after)))

    def pop(self, count: int) -> list[Any]:
        taken = [_UNKNOWN] * max(0, count - len(self.stack)) + self.stack[-count:]
        del self.stack[-count:]
        return taken

    def use(self, values: list[Any]) -> None:
        self.uses += [it for it in values if isinstance(it, Use)]

    def forget(self) -> None:
        self.use(self.stack)
        self.stack = []


def _names_in(step: dis.Instruction) -> tuple[Any, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def range_around(uses: list[Use], number: float, whole: bool) -> tuple[float, float] | None:
    """The least and the greatest number that leave all `uses` as this one does, if they differ."""
    if not math.isfinite(number) or (whole and abs(number) > _LARGEST_WHOLE):
        return None
    number_at: Callable[[int], float] = int if whole else _float_at

    def outcome(rank: int) -> str | None:
        try:
            return repr([use.of(number_at(rank)) for use in uses])
        except (ArithmeticError, ValueError, TypeError):
            return None

    def farthest(good: int, bad: int) -> float:
        while abs(bad - good) > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if outcome(middle) == wanted else (good, middle)
        return number_at(good)

    start = int(number) if whole else _rank_of(number)
    beyond = _LARGEST_WHOLE + 1 if whole else _rank_of(math.inf)
    wanted = outcome(start)
    least, greatest = farthest(start, -beyond if whole else ~beyond), farthest(start, beyond)
    # A range cannot hold one zero and not the other.
    has_zero = not whole and least <= 0 <= greatest
    if wanted is None or least == greatest or (has_zero and outcome(0) != outcome(-1)):
        return None
    return least, greatest


def _rank_of(number: float) -> int:
    """Floats are numbered in order, with -1 and 0 for the two zeros."""
    bits: int = struct.unpack("q", struct.pack("d", abs(number)))[0]
    return bits if math.copysign(1, number) > 0 else ~bits


def _float_at(rank: int) -> float:
    number: float = struct.unpack("d", struct.pack("q", max(rank, ~rank)))[0]
    return number if rank >= 0 else -number
