"""The state in objects: tensors, containers, buffers and attributes."""

import collections
import threading
from types import GetSetDescriptorType, SimpleNamespace
from typing import Any

import torch

from .. import _C
from .._C import _GuardKind as GuardKind
from . import objections
from .containers import COMPARED_TYPES, HEAP_TYPE, slots_of
from .kinds import buffer_bytes, is_users
from .path import Path
from .visit_code import judge_unseen_call
from .walk import Walk, Way, beginning_with

_MAX_BUFFER_BYTES = 1 << 16
_VERSION = vars(torch._C.TensorBase)["_version"]


def visit_tensor(walk: Walk, tensor: torch.Tensor, path: Path, wide: bool) -> None:
    walk.tensors.append(tensor)
    walk.watch_dict_of(tensor, path, wide)
    walk.reach(type(tensor), path)
    if "_version" in walk.names.users:
        walk.guard(GuardKind.SLOT, tensor, _VERSION, Path(path, "_version", path.module))
    # No operator is run to read a tensor in these ways.
    if tensor.is_cpu and tensor.layout == torch.strided and tensor.nbytes > _C._MAX_GUARDED_BYTES:
        walk.note_word(id(tensor), path)
        if not walk.names.users.isdisjoint({"numpy", "tolist"}):
            walk.object("uses a large array on the CPU", path)
    if walk.meets_hooks and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        walk.reach(tensor._backward_hooks, path)
        walk.reach(tensor._post_accumulate_grad_hooks, path)


def visit_contents(walk: Walk, value: Any, path: Path, wide: bool) -> bool:
    """Return whether it is a container or a buffer."""
    cls = type(value)
    if issubclass(cls, dict):
        _visit_dict(walk, value, path, wide)
    elif issubclass(cls, list | set | collections.deque | tuple | frozenset):
        if not issubclass(cls, tuple | frozenset):
            walk.guard(GuardKind.SEQUENCE, value, None, path)
        for index, item in enumerate(list(value)):
            if type(item) not in COMPARED_TYPES:
                walk.reach(item, Path(path, index, path.module), wide)
            elif type(item) is int:
                walk.note_word(item, path)
    elif (size := buffer_bytes(value)) is not None:
        _visit_buffer(walk, value, size, path)
    else:
        return False
    return True


def _visit_dict(walk: Walk, value: dict[Any, Any], path: Path, wide: bool) -> None:
    walk.watch_counters(value)
    walk.guard(GuardKind.DICT, value, None, path)
    if issubclass(type(value), collections.OrderedDict) and dict.__len__(value) > 1:
        walk.guard(GuardKind.SEQUENCE, value, None, path)  # Its order is not in the dict.
        walk.shared.add(id(value))
    elif isinstance(value, collections.defaultdict):
        _visit_slot(walk, value, collections.defaultdict, "default_factory", path)
        judge_unseen_call(walk, value.default_factory, path)
    children = path.key == "_modules"
    all_named = not children or walk.knowledge.follows_paths
    for key, item in list(dict.items(value)):
        label = key if type(key) in (str, int) else "..."
        module = f"{path.module}.{key}".lstrip(".") if children else path.module
        if type(key) is not int:  # Often an `id`, which is no handle.
            walk.reach(key, path)
        if type(key) is str and key in walk.unwatched.get(id(value), ()):
            continue
        named = all_named or key in walk.names.wide or str(key).isdigit()
        walk.reach(item, Path(path, label, module), wide and named)


def _visit_buffer(walk: Walk, value: Any, size: int, path: Path) -> None:
    if size > _MAX_BUFFER_BYTES:
        return walk.object("uses a large array on the CPU", path)
    walk.guard(GuardKind.BUFFER, value, None, path)
    if isinstance(vars(type(value)).get("shape"), GetSetDescriptorType):
        _visit_slot(walk, value, type(value), "shape", path)
    if getattr(value, "dtype", None) == "object":
        walk.reach_all(value.flat, path)
    else:
        walk.note_word(memoryview(value).tobytes(), path)
    return None


def _visit_slot(walk: Walk, holder: object, cls: type, name: str, path: Path) -> None:
    walk.guard(GuardKind.SLOT, holder, vars(cls)[name], path)
    walk.reach(getattr(holder, name), path)


def visit_instance(walk: Walk, value: Any, path: Path, wide: bool) -> None:
    cls, knowledge = type(value), walk.knowledge
    is_module = issubclass(cls, torch.nn.Module)
    wide = wide or cls in knowledge.wide_types or _is_read_natively(walk, cls, path)
    if issubclass(cls, torch.jit.ScriptModule) and hasattr(value, "_c"):
        walk.scripts.append(value._c)
        for name in walk.names.users.intersection(value._c._method_names()) - {"forward"}:
            walk.reach(value._c._get_method(name), Path(path, name, path.module))
    elif issubclass(cls, objections.TRAINERS):
        walk.trainers.append(value)
    if cls.__flags__ & HEAP_TYPE:
        walk.reach(cls, path)
    # Native code reads the fields that these list.
    if knowledge.matches_classes:
        walk.mentioned.update(getattr(cls, "__match_args__", ()))
    if "__pydantic_serializer__" in walk.names.users:
        walk.mentioned.update(getattr(cls, "__pydantic_fields__", ()))
    for name, slot in slots_of(cls).items():
        if wide or name in walk.names.every or name.startswith(walk.prefixes):
            walk.guard(GuardKind.SLOT, value, slot, Path(path, name, path.module))
            walk.reach_attributes({name: getattr(value, name, None)}, None, path, wide)
    per_thread = issubclass(cls, threading.local)
    try:
        attributes = vars(value) if per_thread else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return
    if cls is collections.OrderedDict or not isinstance(attributes, dict):
        return
    # Holding the dict of what is reached weakly would keep alive all that refers back to it.
    polled = per_thread or (walk.way == Way.WEAKLY and not is_module)
    # An argument's type is in the signature, and the argument must be free to die.
    if not per_thread and id(value) not in walk.arguments:
        walk.guard(GuardKind.OBJECT, value, None if is_module or polled else True, path)
    # Compiled code has inlined more than can be found, so a module and its config count whole.
    inlined = is_module and knowledge.compiled
    names = None if wide or inlined else _names_on(walk, cls, attributes)
    if names is None:
        walk.watch_counters(attributes)
    if issubclass(cls, torch.optim.Optimizer) and value in knowledge.stepped:
        names = _watch_stepped(walk, value, set(attributes) if names is None else names, path)
    kind, holder = (GuardKind.ATTRIBUTES, value) if polled else (GuardKind.DICT, attributes)
    walk.guard(kind, holder, None if names is None else (names, walk.prefixes), path)
    walk.reach_attributes(attributes, names, path, wide, all_wide=inlined)


def _watch_stepped(walk: Walk, optimizer: Any, names: set[str], path: Path) -> set[str]:
    """Return the names that are left. Its rates and state are for its step, which runs for real."""
    names = names - {"step", *({"state", "param_groups"} - walk.names.users)}
    if "param_groups" not in names:
        groups, path = optimizer.param_groups, Path(path, "param_groups", path.module)
        walk.guard(GuardKind.DICT, vars(optimizer), ({"param_groups"}, ()), path)
        walk.guard(GuardKind.SEQUENCE, groups, None, path)
        walk.shared.add(id(groups))
        for index, group in enumerate(groups):
            walk.watch_namespace(group, {"params"}, (), Path(path, index, path.module))
    return names


def _is_read_natively(walk: Walk, cls: type, path: Path) -> bool:
    """A namespace's `==` and `repr` read all of it, unless the code only ever looks inside it."""
    if not (issubclass(cls, SimpleNamespace) and walk.knowledge.uses_values_whole):
        return False
    return path.key in walk.names.undotted or path.key not in walk.names.dotted


def _names_on(walk: Walk, cls: type, attributes: dict[str, Any]) -> set[str]:
    """A trainer's `self.step` is not read by `optimizer.step()`, nor its `lr` by Adam."""
    known = walk.names
    names = known.modules if is_users(cls) else known.every
    called = {
        name
        for name in attributes.keys() & walk.only_called
        if type(attributes[name]) in COMPARED_TYPES and names is known.modules
    }
    computed = beginning_with(walk.prefixes, attributes)
    return names - called | computed if called or computed else names
