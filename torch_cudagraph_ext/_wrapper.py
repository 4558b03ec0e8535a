"""What a wrapped module and a wrapped function have in common."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch.compiler import disable
from torch.nn import Module

from . import _C, _pad
from ._guards.kinds import Proxy
from ._segments import TargetInfo

FORMAT_VERSION = 3
"""Of a pickled wrapper. Format 2 has no `fuse`, and format 1 no `pad` either."""

_EXPECTED = "graphed takes a module, a function or a method"

Rule = tuple[Mapping[str, str | int | None], _C.KernelNodeAttribute]


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `graphed`, checked."""

    name: str | None
    warmup: int
    strict: bool
    max_graphs: int | None
    max_memory: int | None
    optimize: bool
    fuse: bool
    attributes: tuple[Rule, ...]
    pad: tuple[_pad.Pad, ...]

    @classmethod
    def of(cls, **given: Any) -> "Options":
        def require(option: str, holds: bool, expected: str) -> None:
            if not holds:
                raise TypeError(f"{option} must be {expected}; found {given[option]!r}")

        require("name", isinstance(given["name"], str | None), "a str or None")
        for option in ("strict", "optimize", "fuse"):
            require(option, given[option] in (True, False), "True or False")
            given[option] = bool(given[option])
        for option in ("warmup", "max_graphs", "max_memory"):
            value = given[option]
            if value is not None or option == "warmup":
                whole = isinstance(value, numbers.Real) and float(value).is_integer()
                require(option, whole and not isinstance(value, bool), "a whole number")
                given[option] = int(value)
        rules = tuple(given["attributes"]) if hasattr(given["attributes"], "__iter__") else (None,)
        require("attributes", all(map(_is_rule, rules)), "a list of (filters, KernelNodeAttribute)")
        given["attributes"] = tuple((dict(filters), value) for filters, value in rules)
        pads = tuple(given["pad"]) if hasattr(given["pad"], "__iter__") else (given["pad"],)
        require("pad", all(isinstance(it, _pad.Pad) for it in pads), "a Pad or a list of them")
        given["pad"] = pads
        return cls(**given)

    def for_engine(self, default_name: str | None = None) -> _C.GraphedOptions:
        name = default_name if self.name is None else self.name
        return _C.GraphedOptions(
            name,
            self.warmup,
            self.strict,
            self.max_graphs,
            self.max_memory,
            self.optimize,
            self.fuse,
            list(self.attributes),
            [_pad.for_engine(pad) for pad in self.pad],
        )


def _is_rule(rule: object) -> bool:
    match rule:
        case (Mapping(), _C.KernelNodeAttribute()):
            return True
    return False


class Wrapper(Proxy):
    """The base of what `graphed` returns."""

    __slots__ = ()
    _cg_engine: _C.Wrapper
    _cg_options: Options

    def __repr__(self) -> str:
        return f"graphed({self._cg_original!r})"


@functools.singledispatch
def wrap(target: object, options: Options) -> Any:
    """Each kind of wrapper registers the targets that it takes."""
    raise TypeError(f"{_EXPECTED}; found {type(target).__name__}")


@wrap.register(type)
def _refuse_class(target: type, options: Options) -> Any:
    raise TypeError(f"{_EXPECTED}; found the class {target.__name__}")


def callee_for(
    engine: _C.Wrapper, target: Callable[..., Any], module: Module | None, hooks: bool
) -> Callable[..., Any]:
    """A callable like `target` that goes through `engine`. Names are relative to `module`."""
    return engine.callee(target, TargetInfo(engine, target, module, "", hooks), None)


def for_compiler(wrapper: Wrapper, target: Callable[..., Any], callee: Callable[..., Any]) -> Any:
    """What `torch.compile` is to trace. It guards on the choice, since toggles need the engine."""
    return disable(callee) if wrapper._cg_engine.toggled else target


def recipe(wrapper: Wrapper, target: object) -> tuple[Any, ...]:
    """How pickle and `copy` make a wrapper like this one around `target`."""
    options = wrapper._cg_options
    pads = tuple(vars(pad) for pad in options.pad)
    return restore, (FORMAT_VERSION, target, {**vars(options), "pad": pads})


def restore(version: int, target: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Pickles name this function, so its place and its arguments never change."""

    if version > FORMAT_VERSION:
        raise ValueError(
            f"this wrapper was saved in format {version}, and this torch_cudagraph_ext reads up to "
            f"format {FORMAT_VERSION}. Upgrade the package."
        )
    pads = [_pad.from_fields(fields) for fields in options.get("pad", ())]
    return wrap(target, Options.of(**{"fuse": True, **options, "pad": pads}))
