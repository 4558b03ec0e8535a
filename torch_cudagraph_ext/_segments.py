"""Replays the modules that a call makes, where the call itself cannot be captured."""

import enum
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_module

from . import _C
from ._guards.kinds import Proxy
from ._guards.knowledge import Following, Knowledge, Monitored, ReasonFields
from ._guards.state import State
from ._guards.stores import Stores
from ._pad import positional_names

# `Module.__call__` prefers the first of these to its own code, and that looks up the second.
_CALL, _FORWARD = "_compiled_call_impl", "forward"

_interceptors_lock = threading.RLock()


class Interceptor(Proxy):
    """Stands in a module's dict while its parent runs, and leads that thread to a segment.

    Nothing stays behind, so the model is as its user wrote it whenever no wrapper is running it.
    """

    __slots__ = ("_cg_original", "callees", "ever_called")

    def __init__(self, original: Callable[..., Any]) -> None:
        self._cg_original = original
        self.callees: dict[int, Callable[..., Any]] = {}
        self.ever_called = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.ever_called = True
        return self.callees.get(threading.get_ident(), self._cg_original)(*args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self._cg_original


class Segment(NamedTuple):
    """A piece of a target: where its interceptor goes, and what that leads to."""

    attributes: dict[str, Any]
    key: str
    interceptor: Interceptor
    callee: Callable[..., Any]


Interceptions = list[tuple[dict[str, Any], str, Interceptor]]


class TargetInfo:
    """The Python side of one callable that a wrapper replays: the target, or a segment."""

    def __init__(
        self, engine: _C.Wrapper, target: object, module: Module | None, prefix: str, hooks: bool
    ) -> None:
        self.module = module
        self.prefix = prefix
        self.knowledge = Knowledge()
        self._engine = engine
        self._target = target
        self._runs_hooks = hooks
        self._called: list[tuple[weakref.ref[Module], str]] = []
        self._called_names: set[str] = set()
        self._segments: dict[tuple[int, str], Segment] = {}
        self._promising: list[Segment] = []
        self._outdated = True

    def state(
        self, arguments: list[object], constants: list[object], stores: Stores | None
    ) -> State:
        kinds: list[object] = [it for it in constants if isinstance(it, type | enum.Enum)]
        return State(
            self.knowledge, self._target, arguments, kinds, self.prefix, stores or Stores()
        )

    def parameter_names(self) -> list[str]:
        """Of the arguments that may be given by position."""
        target: Any = self._target
        is_forward = self._runs_hooks or isinstance(target, functools.partial)
        return positional_names(
            self.module.forward if is_forward and self.module is not None else target
        )

    def learn(
        self,
        token: Following,
        call: Monitored,
        children: dict[int, tuple[Module, str]],
    ) -> tuple[bool, ReasonFields | None]:
        """Take in a followed call. Return whether it ran new code, and any objection to it."""
        new = self.knowledge.learn(call)
        self._called_names.update(name for _, name in children.values())
        if children:
            self._called = [(weakref.ref(child), name) for child, name in children.values()]
        self._outdated = True
        return new, self.knowledge.end(token)

    def intercept(self, list_anew: bool) -> Interceptions:
        """Send this thread's calls of the pieces to their segments, until `stop_intercepting`."""
        thread = threading.get_ident()
        placed = []
        with _interceptors_lock:
            if list_anew or self._outdated:
                self._list_segments()
            for attributes, key, own, callee in self._promising:
                present = attributes.get(key)
                if present is not None and (
                    type(present) is not Interceptor or thread in present.callees
                ):
                    continue
                if _C._is_worth_intercepting(callee):
                    interceptor = attributes[key] = present or own
                    interceptor.callees[thread] = callee
                    placed.append((attributes, key, interceptor))
        return placed

    def stop_intercepting(self, placed: Interceptions) -> bool:
        """Return whether any has ever caught a call, as that of an unused child has not."""
        thread = threading.get_ident()
        worthwhile = False
        with _interceptors_lock:
            for attributes, key, interceptor in placed:
                worthwhile |= interceptor.ever_called
                del interceptor.callees[thread]
                if not interceptor.callees and attributes.get(key) is interceptor:
                    del attributes[key]
        return worthwhile

    def _list_segments(self) -> None:
        self._segments = {
            (id(module), key): self._segments.get((id(module), key))
            or self._segment(module, name, key)
            for module, name, key in self._pieces()
        }
        segments = self._segments.values()
        self._promising = [it for it in segments if _C._is_worth_intercepting(it.callee)]
        self._outdated = False

    def _segment(self, module: Module, name: str, key: str) -> Segment:
        target = module._call_impl if key == _CALL else functools.partial(_class_forward, module)
        info = TargetInfo(self._engine, target, module, name, hooks=key == _CALL)
        label = name or ("" if module is self.module else type(module).__name__)
        callee = self._engine.callee(target, info, label)
        return Segment(vars(module), key, Interceptor(target), callee)

    def _pieces(self) -> Iterator[tuple[Module, str, str]]:
        module = self.module
        if module is None:
            for reference, name in self._called:
                if (child := reference()) is not None and _may_gain(child):
                    yield child, name, _CALL
        elif _is_sealed(module):
            return
        elif self._runs_hooks and _has_hooks(module) and _has_bare_forward(module):
            yield module, self.prefix, _FORWARD
        else:
            yield from self._children(module, self.prefix)

    def _children(self, module: Module, prefix: str) -> Iterator[tuple[Module, str, str]]:
        for key, child in module._modules.items():
            if child is None or not _may_gain(child):
                continue
            name = f"{prefix}.{key}" if prefix else key
            if type(child).forward is not Module.forward:
                yield child, name, _CALL
            # A list of modules is never called, and neither is one that is used by its methods.
            if name not in self._called_names and not _is_sealed(child):
                yield from self._children(child, name)


def _class_forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Looks the method up in each call, since the class may be given another."""
    return type(module).forward.__get__(module)(*args, **kwargs)


def _may_gain(module: Module) -> bool:
    """A wrapper looks after itself, and torch's own leaves are one operator each, but for RNNs."""
    if isinstance(module, Proxy):
        return False
    own = not type(module).__module__.startswith("torch.nn.modules.")
    return own or bool(module._modules) or isinstance(module, torch.nn.RNNBase)


def _is_sealed(module: Module) -> bool:
    """Whether its children are called by a compiler's code and not by its own."""
    return "_orig_mod" in module._modules or isinstance(module, torch.jit.ScriptModule)


def _has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._has_any_global_hook()
    )


def _has_bare_forward(module: Module) -> bool:
    return type(vars(module).get(_FORWARD, Interceptor)) in (Interceptor, type)
