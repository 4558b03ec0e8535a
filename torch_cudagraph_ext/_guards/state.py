"""Finds the Python state that a call can read. The engine then watches it for changes."""

import collections
import contextlib
import contextvars
import ctypes
import datetime
import functools
import gc
import logging
import operator
import re
import sys
import types
import weakref
from typing import Any

import torch

from .. import _C
from .._C import _GuardKind as GuardKind
from . import authors, objections, visit_code, visit_data
from .containers import HEAP_TYPE
from .kinds import LINKS, VIEWS, Proxy, is_inert, is_sink
from .knowledge import Knowledge, ReasonFields, is_numpy_generator
from .path import Path
from .stores import Stores
from .walk import Walk, Way
from .words import Words

_CACHE = type(functools.cache(len))
_CAPSULE = type(datetime.datetime_CAPI)
_PLAIN_CONTAINERS = frozenset({dict, collections.OrderedDict, list, set, tuple})
_CALLED_NATIVELY = {functools.partial: "func", property: "fget"}


class State:
    """The guards on a call's state, from its target, its arguments and its globals.

    An attribute counts if the code that ran names it; a container counts whole.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        target: object,
        arguments: list[object],
        kinds: list[object],
        prefix: str,
        stores: Stores,
    ):
        """`kinds` are the classes of the containers among the arguments, and their enums."""
        self._knowledge = knowledge
        roots = [(target, Path(None, "self", prefix))]
        roots += [(it, Path(None, type(it).__name__, prefix)) for it in (*arguments, *kinds)]
        given = {id(argument) for argument in arguments}
        while True:
            walk = _walk_from(roots, Walk(knowledge, given, stores.unwatched(knowledge)), prefix)
            # Compiled code has the user's functions inlined, so they never run and must be found.
            if not (
                knowledge.mention(walk.mentioned)
                or (knowledge.compiled and knowledge.add(walk.unrun))
                or knowledge.seek_functions(walk.functions)
            ):
                break
        self._version = knowledge.version
        knowledge.generators = walk.generators
        walk.way = Way.USERS
        if name := knowledge.lost_closure():
            walk.object("runs a closure that cannot be found", Path(None, name, prefix))
        if name := knowledge.lost_receiver:
            cause = "has an operator run a method of an object with no __weakref__"
            walk.object(cause, Path(None, name, prefix))
        self.guards = walk.guards()
        unwatched = None if knowledge.objected else walk.objection
        self.objection = (
            unwatched
            or objections.find(knowledge, walk.trainers)
            or objections.reads_encodings(knowledge)
        )
        self._paths = walk.paths
        self._words = walk.words
        self._scripted = bool(walk.scripts)

    def let_go(self) -> None:
        """Drop every reference to the user's objects, once the engine has its own."""
        self.guards.clear()

    def is_current(self) -> bool:
        """Whether it covers all the code that any call has run."""
        return self._version == self._knowledge.version

    def warming_up(self) -> bool:
        return objections.warming_up(self._knowledge, self._scripted)

    def words(self, constants: list[object]) -> list[tuple[int, str]]:
        """What may be an address, in the state or among these plain arguments."""
        given = Words()
        for constant in constants:
            given.add(constant, Path(None, "an argument"))
        return [*given, *self._words]

    def describe(self, guard: int, key: str | None) -> ReasonFields:
        """The module, the name and the user's line of a change."""
        path = self._paths[guard]
        keys = [k for k in (*path.keys(), key) if k is not None and k != ""]
        name = "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in keys).lstrip(".")
        words = [k for k in keys if isinstance(k, str) and k != "self"]
        return path.module, name, self._knowledge.locate(words), ""


def _walk_from(roots: list[tuple[object, Path]], walk: Walk, prefix: str) -> Walk:
    for value, path in roots:
        walk.reach(value, path)
    visit_code.visit_globals(walk, prefix)
    knowledge, held = walk.knowledge, Path(None, "a function that torch holds", prefix)
    if knowledge.hidden:
        walk.guard(GuardKind.DICT, knowledge.hidden, None, held)  # One that dies is taken out.
    for name, kernels in _python_kernels().items():
        walk.guard(GuardKind.DICT, kernels, None, Path(None, name, prefix))
    for value in (*knowledge.hidden_functions(), *knowledge.receivers.values()):
        walk.reach(value, Path(None, type(value).__name__, prefix), way=Way.WEAKLY)
    for visit in walk.visits():
        if visit.value is not sys.modules:
            _visit(walk, *visit)
    return walk


def _python_kernels() -> dict[str, object]:
    """Torch's tables of the operators that `torch.backends.python_native` can switch."""
    registry = getattr(sys.modules.get("torch._native.registry"), "__dict__", {})
    return {name: it for name, it in registry.items() if name.endswith("_override_libs")}


def _visit(walk: Walk, value: Any, path: Path, wide: bool) -> None:
    cls: type = type(value)
    if cls in _PLAIN_CONTAINERS:  # Most of a model's objects are its modules' empty dicts of hooks.
        visit_data.visit_contents(walk, value, path, wide)
    elif issubclass(cls, torch.Tensor):
        visit_data.visit_tensor(walk, value, path, wide)
    elif issubclass(cls, Proxy):
        walk.reach(value._cg_original, path, wide)
        # A wrapper that was compiled in is not called, and so cannot report its toggles.
        if walk.knowledge.compiled and (engine := getattr(value, "_cg_engine", None)):
            toggled = Path(path, "toggled", path.module)
            walk.guard(GuardKind.SLOT, engine, vars(_C.Wrapper)["toggled"], toggled)
    elif cls is types.FunctionType:
        visit_code.visit_function(walk, value, path, wide)
    elif issubclass(cls, type):
        visit_code.visit_class(walk, value, path, wide)
    elif issubclass(cls, types.ModuleType):
        visit_code.visit_python_module(walk, value, path, wide)
    elif cls is _CACHE:
        visit_code.visit_cache(walk, value, path)
    elif cls in (torch.jit.ScriptFunction, torch.ScriptMethod):
        visit_code.visit_script(walk, value, path)
    elif is_numpy_generator(value):
        walk.generators.append(value)
    elif not _visit_holder(walk, value, path, wide):
        _visit_object(walk, value, path, wide)


def _visit_holder(walk: Walk, value: Any, path: Path, wide: bool) -> bool:
    """Return whether it is a native object that is no more than a way to others."""
    cls = type(value)
    if native := next((base for base in cls.__mro__ if base in LINKS), None):
        links = (getattr(value, link) for link in LINKS[native])
        # A capsule that a function is bound to is its closure, and no handle.
        walk.reach_all((it for it in links if type(it) is not _CAPSULE), path)
        if native in _CALLED_NATIVELY:
            visit_code.judge_unseen_call(walk, getattr(value, _CALLED_NATIVELY[native]), path)
        if native is not cls and hasattr(value, "__dict__"):
            visit_data.visit_instance(walk, value, path, wide)
        elif cls is functools.partial and walk.way == Way.USERS:
            walk.watch_dict_of(value, path, wide)
    elif issubclass(cls, weakref.ref):
        _reach_weakly(walk, weakref.ref.__call__(value), path, wide)
        if cls is not weakref.ref:
            visit_data.visit_instance(walk, value, path, wide)
    elif cls in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            _reach_weakly(walk, value.__repr__.__self__, path, wide)
    elif issubclass(cls, VIEWS):
        walk.reach_all(gc.get_referents(value), path, wide)
    elif cls is _CAPSULE:
        walk.note_word(id(value), path)
    elif cls is types.CellType:
        walk.guard(GuardKind.CELL, value, None, path)
        walk.reach_all(gc.get_referents(value), path)
    elif cls is contextvars.ContextVar:
        walk.guard(GuardKind.CONTEXT_VAR, value, None, path)
        with contextlib.suppress(LookupError):  # With no argument, `get` gives its own default.
            walk.reach(value.get(), path)
    elif cls in (operator.attrgetter, operator.methodcaller):
        walk.mentioned.update(re.findall(r"\w+", " ".join(re.findall("'(.*?)'", repr(value)))))
    else:
        return False
    return True


def _reach_weakly(walk: Walk, value: object, path: Path, wide: bool) -> None:
    walk.reach(value, path, wide, Way.LIBRARYS if walk.way == Way.LIBRARYS else Way.WEAKLY)


def _visit_object(walk: Walk, value: Any, path: Path, wide: bool) -> None:
    cls: type = type(value)
    if is_sink(value):
        return
    if issubclass(cls, logging.StreamHandler) and "stream" not in walk.names.users:
        walk.way = Way.LIBRARYS  # It only writes to its stream, which may be one that can be read.
    if hasattr(cls, "__next__") and not cls.__flags__ & HEAP_TYPE or cls.__module__ == "itertools":
        return walk.object("uses an iterator, whose position cannot be watched", path)
    if not (visit_data.visit_contents(walk, value, path, wide) or is_inert(cls)):
        name = _C._native_class_name(cls)
        if not callable(value):
            walk.object(f"uses a {name}, whose state cannot be watched", path)
        elif not name.startswith(("numpy.", "cupy.")):
            walk.note_word(id(value), path)  # It is its own handle.
    if issubclass(cls, ctypes.CDLL):
        walk.words.harmless.add(value._handle)
    if callable(value) and not (_C._HAS_CALL_EVENTS or is_inert(cls)):
        visit_code.judge_unseen_call(walk, value, path)
    if issubclass(cls, torch.nn.Module) or not authors.is_compiler(cls.__module__):
        visit_data.visit_instance(walk, value, path, wide)
    return None
