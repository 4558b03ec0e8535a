"""Finds the Python state that a call can read. The engine then watches it for changes."""

import builtins
import collections
import contextlib
import contextvars
import gc
import logging
import operator
import os
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Set
from typing import Any

import torch

from . import _C, _code, _objections
from ._containers import COMPARED_TYPES, HEAP_TYPE, slots_of
from ._kinds import COMPILER_PACKAGES, INERT, LINKS, Passage, buffer_bytes, is_record, is_users
from ._knowledge import Knowledge, ReasonFields, is_numpy_generator
from ._places import BUFFER, CELL, CONTEXT_VAR, DICT, OBJECT, SEQUENCE, SLOT, THREAD_DICT, Path

_MAX_BUFFER_BYTES = 1 << 16
_MAX_OBJECTS = 500_000
_VERSION = vars(torch._C.TensorBase)["_version"]


def _beginning_with(prefixes: tuple[str, ...], names: Iterable[str]) -> set[str]:
    return {name for name in list(names) if str(name).startswith(prefixes)} if prefixes else set()


class State:
    """The places that hold a call's state, from its target, its arguments and its globals.

    An attribute counts if the code that ran names it; a container counts whole.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        target: object,
        arguments: list[object],
        kinds: list[object],
        prefix: str,
    ):
        """`kinds` are the classes of the containers among the arguments, and their enums."""
        self._knowledge = knowledge
        self._arguments = {id(argument) for argument in arguments}
        self.objection: ReasonFields | None = None
        self.reads_gradients = "grad" in knowledge.names.every
        self.compares_objects = knowledge.compares_objects
        self._meets_hooks = knowledge.ran("autograd/graph.py", "_engine_run_backward") or (
            knowledge.ran("_tensor.py", "register_hook")
        )
        roots = [(target, Path(None, "self", prefix))]
        roots += [(it, Path(None, type(it).__name__, prefix)) for it in (*arguments, *kinds)]
        self._walk(roots, prefix)
        # Compiled code has the user's functions inlined, so they never run and must be found.
        while knowledge.mention(self._mentioned) or (
            knowledge.compiled and knowledge.add(self._unrun)
        ):
            self._walk(roots, prefix)
        knowledge.generators = self._generators
        self.objection = self.objection or _objections.find(knowledge, self._trainers)

    def let_go(self) -> None:
        """Drop every reference to the user's objects, once the engine has its own."""
        for found in (self.places, self.tensors, self._unrun, self._trainers, self.scripts):
            found.clear()
        self._seen.clear()

    def warming_up(self) -> bool:
        return _objections.warming_up(self._knowledge, self._scripted)

    def describe(self, place: int, key: str | None) -> ReasonFields:
        """The module, the name and the user's line of a change."""
        path = self._paths[place]
        keys = [k for k in (*path.keys(), key) if k is not None and k != ""]
        name = "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in keys).lstrip(".")
        words = [k for k in keys if isinstance(k, str) and k != "self"]
        return path.module, name, self._knowledge.locate(words), ""

    def _walk(self, roots: list[tuple[object, Path]], prefix: str) -> None:
        self._names = self._knowledge.names
        self._only_called = self._names.modules - self._names.data
        self._prefixes = tuple(self._names.prefixes)
        self.places: list[tuple[int, object, object, bool]] = []
        self.tensors: list[torch.Tensor] = []
        self.scripts: list[object] = []
        self._paths: list[Path] = []
        self._seen: dict[tuple[int, bool], object] = {}
        self._shared: set[int] = set()
        self._unrun: list[tuple[types.CodeType, dict[str, Any]]] = []
        self._mentioned: set[str] = set()
        self._generators: list[object] = []
        self._trainers: list[object] = []
        self._open = collections.deque((value, path, False) for value, path in roots)
        self._reach_globals(prefix)
        while self._open:
            value, path, wide = self._open.popleft()
            if (id(value), wide) in self._seen or (id(value), True) in self._seen:
                self._shared.add(id(value))
            elif len(self._seen) < _MAX_OBJECTS:
                if (id(value), False) in self._seen:
                    self._shared.add(id(value))
                self._seen[id(value), wide] = value
                self._visit(value, path, wide)
            else:
                self._object(f"can reach over {_MAX_OBJECTS} Python objects", path)
                break
        self._scripted = bool(self.scripts)
        self.places = [(k, it, detail, id(it) in self._shared) for k, it, detail, _ in self.places]

    def _reach_globals(self, prefix: str) -> None:
        for scope, names in self._knowledge.globals.values():
            inert = _code.is_library(scope.get("__name__"))
            prefixes = ("",) if "globals" in names and not inert else ()
            self._place(DICT, scope, (names, prefixes), Path(None, "", prefix))
            self._reach_computed(scope, names, prefixes, Path(None, "", prefix))
            for name in names & scope.keys():
                if not (inert and isinstance(scope[name], types.ModuleType | type)):
                    self._reach(scope[name], Path(None, name, prefix), name in self._names.wide)
        if not self._names.users.isdisjoint({"environ", "getenv"}):
            self._reach(vars(os.environ)["_data"], Path(None, "environ", prefix))
        self._visit_namespace(vars(builtins), self._names.users, (), Path(None, "builtins", prefix))
        by_name = not self._names.users.isdisjoint({"modules", "import_module"})
        for name in self._names.imports | (self._names.users if by_name else set()):
            self._reach(sys.modules.get(name), Path(None, name, prefix))

    def _reach(self, value: object, path: Path, wide: bool = False) -> None:
        if type(value) not in COMPARED_TYPES:
            self._open.append((value, path, wide))

    def _place(self, kind: int, holder: object, detail: object, path: Path) -> None:
        self.places.append((kind, holder, detail, False))
        self._paths.append(path)

    def _object(self, cause: str, path: Path) -> None:
        words = path.words()
        self.objection = self.objection or (
            path.module,
            f"{cause} ({'.'.join(words)})",
            self._knowledge.locate(words),
            "Pass what the call needs of it as an argument.",
        )

    def _visit(self, value: Any, path: Path, wide: bool) -> None:
        cls = type(value)
        if issubclass(cls, torch.Tensor):
            self._visit_tensor(value, path, wide)
        elif issubclass(cls, Passage):
            self._reach(value._cg_original, path, wide)
        elif cls in LINKS:
            for link in LINKS[cls]:
                self._reach(getattr(value, link), path)
        elif cls is types.FunctionType:
            self._visit_function(value, path, wide)
        elif issubclass(cls, type):
            self._visit_class(value, path, wide)
        elif issubclass(cls, types.ModuleType):
            self._visit_python_module(value, path, wide)
        elif cls is weakref.ref:
            self._reach(value(), path, wide)
        elif cls in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):
                self._reach(value.__repr__.__self__, path, wide)
        elif cls is types.MappingProxyType:
            self._reach_all(gc.get_referents(value), path)
        elif issubclass(cls, logging.Logger):
            self._reach(vars(value).get("_cache"), path)  # A change of level empties it.
        elif cls is contextvars.ContextVar:
            self._place(CONTEXT_VAR, value, None, path)
            self._reach(value.get(None), path)
        elif cls in (operator.attrgetter, operator.methodcaller):
            self._mentioned.update(re.findall(r"\w+", " ".join(re.findall("'(.*?)'", repr(value)))))
        elif is_numpy_generator(value):
            self._generators.append(value)
        elif issubclass(cls, INERT):
            pass
        elif (
            hasattr(cls, "__next__")
            and not cls.__flags__ & HEAP_TYPE
            or cls.__module__ == "itertools"
        ):
            self._object("uses an iterator, whose position cannot be watched", path)
        else:
            self._visit_contents(value, path, wide)
            if issubclass(cls, torch.nn.Module) or not str(cls.__module__).startswith(
                COMPILER_PACKAGES
            ):
                self._visit_instance(value, path, wide)

    def _visit_tensor(self, tensor: torch.Tensor, path: Path, wide: bool) -> None:
        self.tensors.append(tensor)
        self._visit_dict_of(tensor, path, wide)
        self._reach(type(tensor), path)
        if "_version" in self._names.users:
            self._place(SLOT, tensor, _VERSION, Path(path, "_version", path.module))
        # No operator is run to read a tensor in these ways.
        if tensor.is_cpu and not self._names.users.isdisjoint({"numpy", "tolist"}):
            if tensor.layout == torch.strided and tensor.nbytes > _C._MAX_GUARDED_BYTES:
                self._object("uses a large array on the CPU", path)
        if self._meets_hooks and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            self._reach(tensor._backward_hooks, path)
            self._reach(tensor._post_accumulate_grad_hooks, path)

    def _visit_contents(self, value: Any, path: Path, wide: bool) -> None:
        cls = type(value)
        if issubclass(cls, dict):
            self._place(DICT, value, None, path)
            if issubclass(cls, collections.OrderedDict) and dict.__len__(value) > 1:
                self._place(SEQUENCE, value, None, path)  # Its order is not in the dict.
                self._shared.add(id(value))
            elif issubclass(cls, collections.defaultdict):
                self._visit_slot(value, collections.defaultdict, "default_factory", path)
            children = path.key == "_modules"
            for key, item in list(dict.items(value)):
                label = key if type(key) in (str, int) else "..."
                module = f"{path.module}.{key}".lstrip(".") if children else path.module
                self._reach(key, path)
                named = not children or key in self._names.wide or str(key).isdigit()
                self._reach(item, Path(path, label, module), wide and named)
        elif issubclass(cls, list | set | collections.deque | tuple | frozenset):
            if not issubclass(cls, tuple | frozenset):
                self._place(SEQUENCE, value, None, path)
            for index, item in enumerate(list(value)):
                if type(item) not in COMPARED_TYPES:
                    self._reach(item, Path(path, index, path.module), wide)
        elif (size := buffer_bytes(value)) is not None:
            self._visit_buffer(value, size, path)

    def _visit_buffer(self, value: Any, size: int, path: Path) -> None:
        if size > _MAX_BUFFER_BYTES:
            return self._object("uses a large array on the CPU", path)
        self._place(BUFFER, value, None, path)
        if isinstance(vars(type(value)).get("shape"), types.GetSetDescriptorType):
            self._visit_slot(value, type(value), "shape", path)
        if getattr(value, "dtype", None) == "object":
            self._reach_all(value.flat, path)
        return None

    def _visit_slot(self, holder: object, cls: type, name: str, path: Path) -> None:
        self._place(SLOT, holder, vars(cls)[name], path)
        self._reach(getattr(holder, name), path)

    def _visit_instance(self, value: Any, path: Path, wide: bool) -> None:
        cls = type(value)
        is_module = issubclass(cls, torch.nn.Module)
        wide = wide or cls in self._knowledge.wide_types
        if issubclass(cls, torch.jit.ScriptModule) and hasattr(value, "_c"):
            self.scripts.append(value._c)
        elif issubclass(cls, _objections.TRAINERS):
            self._trainers.append(value)
        if cls.__flags__ & HEAP_TYPE:
            self._reach(cls, path)
        # Native code reads the fields that these list.
        if self._knowledge.matches_classes:
            self._mentioned.update(getattr(cls, "__match_args__", ()))
        if "__pydantic_serializer__" in self._names.users:
            self._mentioned.update(getattr(cls, "__pydantic_fields__", ()))
        for name, slot in slots_of(cls).items():
            if wide or name in self._names.every or name.startswith(self._prefixes):
                self._place(SLOT, value, slot, Path(path, name, path.module))
                self._reach_attributes({name: getattr(value, name, None)}, None, path, wide)
        per_thread = issubclass(cls, threading.local)
        try:
            attributes = vars(value) if per_thread else object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        if cls is collections.OrderedDict or not isinstance(attributes, dict):
            return
        # An argument's type is in the signature, and the argument must be free to die.
        if not per_thread and id(value) not in self._arguments:
            self._place(OBJECT, value, None if is_module else True, path)
        # Compiled code has inlined more than can be found, so a module and its config count whole.
        inlined = is_module and self._knowledge.compiled
        names = None if wide or inlined else self._names_on(cls, attributes)
        kind, holder = (THREAD_DICT, value) if per_thread else (DICT, attributes)
        self._place(kind, holder, None if names is None else (names, self._prefixes), path)
        self._reach_attributes(attributes, names, path, wide, all_wide=inlined)

    def _names_on(self, cls: type, attributes: dict[str, Any]) -> set[str]:
        """A trainer's `self.step` is not read by `optimizer.step()`, nor its `lr` by Adam."""
        known = self._names
        names = known.modules if is_users(cls) else known.every
        called = {
            name
            for name in attributes.keys() & self._only_called
            if type(attributes[name]) in COMPARED_TYPES and names is known.modules
        }
        computed = _beginning_with(self._prefixes, attributes)
        return names - called | computed if called or computed else names

    def _reach_attributes(
        self,
        attributes: dict[str, Any],
        names: Set[str] | None,
        path: Path,
        wide: bool,
        all_wide: bool = False,
    ) -> None:
        for name in list(attributes) if names is None else attributes.keys() & names:
            value = attributes.get(name)
            cls: type = type(value)
            if cls not in COMPARED_TYPES:
                leads_on = all_wide or (
                    wide and (name in self._names.wide or name == "_modules" or is_record(cls))
                )
                self._open.append((value, Path(path, name, path.module), leads_on))

    def _visit_function(self, function: types.FunctionType, path: Path, wide: bool) -> None:
        code = function.__code__
        module = function.__globals__.get("__name__")
        own = not _code.is_library(module) and "-packages" not in code.co_filename
        if id(code) not in self._knowledge.code:
            if own or (function.__name__ == "forward" and not _code.is_library(module)):
                self._unrun.append((code, function.__globals__))
            elif self._knowledge.compiled:
                self._reach(vars(function).get("__wrapped__"), path)
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            contents = gc.get_referents(cell)
            if str(module).startswith(COMPILER_PACKAGES):
                # Of a compiler's own state, only the way to what it compiled matters.
                self._reach_all(contents if name == "fn" else (), path)
            elif name != "__class__":
                self._place(CELL, cell, None, Path(None, name, path.module))
                self._reach_all(contents, Path(None, name, path.module))
        if not _code.is_library(module):
            self._reach_all((function.__defaults__, function.__kwdefaults__), path)
            self._visit_dict_of(function, path, wide)
        if own:  # A notebook reloads these.
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._place(SLOT, function, vars(types.FunctionType)[name], path)

    def _visit_dict_of(self, holder: object, path: Path, wide: bool) -> None:
        self._visit_namespace(
            vars(holder), self._names.users, self._prefixes_on(holder, wide), path
        )

    def _prefixes_on(self, holder: object, wide: bool) -> tuple[str, ...]:
        return ("",) if wide or type(holder) in self._knowledge.wide_types else self._prefixes

    def _visit_namespace(
        self, attributes: dict[str, Any], names: Set[str], prefixes: tuple[str, ...], path: Path
    ) -> None:
        self._place(DICT, attributes, (names, prefixes), path)
        self._reach_attributes(attributes, names, path, False)
        self._reach_computed(attributes, names, prefixes, path)

    def _reach_computed(
        self, attributes: dict[str, Any], names: Set[str], prefixes: tuple[str, ...], path: Path
    ) -> None:
        for name in _beginning_with(prefixes, attributes) - names:
            value = attributes.get(name)
            # Python's own entries and the imported modules lead to the whole interpreter.
            if not (str(name).startswith("__") or issubclass(type(value), types.ModuleType)):
                self._reach(value, Path(path, name, path.module))

    def _reach_all(self, values: Iterable[object], path: Path) -> None:
        for value in values:
            self._reach(value, path)

    def _visit_class(self, cls: type, path: Path, wide: bool) -> None:
        if not cls.__flags__ & HEAP_TYPE:
            return
        path = Path(None, cls.__name__, path.module)
        attributes = gc.get_referents(vars(cls))[0]  # The dict behind the read-only proxy.
        inert = _code.is_library(cls.__module__)
        prefixes: tuple[str, ...] = ()
        if not inert:
            inherited = any(cls in other.__mro__ for other in self._knowledge.wide_types)
            prefixes = self._prefixes_on(cls, wide or inherited)
        self._visit_namespace(attributes, self._names.every, prefixes, path)
        for base in cls.__bases__:
            self._reach(base, path, wide and not inert)
        self._reach(type(cls), path)

    def _visit_python_module(self, module: types.ModuleType, path: Path, wide: bool) -> None:
        attributes = vars(module)
        if not _code.is_library(attributes.get("__name__")):
            return self._visit_dict_of(module, path, wide)
        self._place(DICT, attributes, (self._names.users, ()), path)
        for name in attributes.keys() & self._names.users:
            if isinstance(attributes[name], types.ModuleType):
                self._reach(attributes[name], Path(path, name, path.module))
        return None
