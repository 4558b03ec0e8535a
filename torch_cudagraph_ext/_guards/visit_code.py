"""The state that hangs on code: globals, closures, classes, Python modules and caches."""

import builtins
import gc
import os
import sys
import warnings
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .. import _C
from .._C import _GuardKind as GuardKind
from . import authors, bytecode
from .containers import HEAP_TYPE
from .kinds import is_inert
from .knowledge import SPECIAL_METHODS
from .path import Path
from .walk import Walk, Way

# With these as they were, a warning that was not shown is not shown the next time either.
_SHOW_WARNINGS = frozenset({"filters", "defaultaction", "showwarning", "_showwarnmsg_impl"})


def visit_globals(walk: Walk, prefix: str) -> None:
    """Those of the code that has run, and what else any code can reach without being given it."""
    root, names = Path(None, "", prefix), walk.names
    for scope, used in walk.knowledge.globals.values():
        library = authors.is_library(scope)
        walk.way = Way.LIBRARYS if library else Way.USERS
        prefixes = ("",) if "globals" in used and not library else ()
        walk.guard(GuardKind.DICT, scope, (used, prefixes), root)
        walk.reach_computed(scope, used, prefixes, root)
        for name in used & scope.keys():
            wide = name in names.wide and not library
            walk.reach(walk.watched_item(scope, name), Path(None, name, prefix), wide)
    walk.way = Way.LIBRARYS
    walk.reach(torch.nn.Parameter, root)  # And so `Tensor`, whose methods any result has.
    walk.watch_namespace(vars(builtins), names.every, (), Path(None, "builtins", prefix))
    if walk.knowledge.warns:
        walk.watch_namespace(vars(warnings), _SHOW_WARNINGS, (), Path(None, "warnings", prefix))
    walk.way = Way.USERS
    if not names.users.isdisjoint({"environ", "getenv"}):
        walk.reach(vars(os.environ)["_data"], Path(None, "environ", prefix))
    _judge_passed_functions(walk, prefix)
    _reach_imports(walk, prefix)


def _reach_imports(walk: Walk, prefix: str) -> None:
    """The Python modules that the code finds by their names, and not among its globals."""
    names = walk.names
    # `import a.b` binds `a`.
    wide = dict.fromkeys(names.imports | {it.partition(".")[0] for it in names.imports}, False)
    sought: set[str] = set()  # Also those that are not there yet.
    if not names.users.isdisjoint(bytecode.FIND_MODULES):
        wide |= dict.fromkeys(names.users, False)
        for code, scope in walk.knowledge.code.values():
            if authors.is_library(scope) or not (text := bytecode.read(code)).finds_modules:
                continue
            if lookup := text.computed_module_lookup:
                walk.object("finds a Python module by a computed name", Path(None, lookup, prefix))
            own = [scope.get("__name__")] if "__name__" in code.co_names else []
            computes = "" in text.computed_prefixes
            for name in (it for it in (*code.co_consts, *own) if isinstance(it, str)):
                wide[name] = computes or wide.get(name, False)
                sought.add(name)
    loaded = wide.keys() & sys.modules.keys()
    if keys := loaded | sought:
        walk.guard(GuardKind.DICT, sys.modules, (keys, ()), Path(None, "sys.modules", prefix))
    for name in loaded:
        walk.reach(sys.modules.get(name), Path(None, name, prefix), wide[name])


def _judge_passed_functions(walk: Walk, prefix: str) -> None:
    """No event tells of a built-in that native code calls, as `sorted` calls its key."""
    for code, scope in walk.knowledge.code.values():
        for first, *rest in () if authors.is_library(scope) else bytecode.read(code).passed_on:
            value, path = scope.get(first, vars(builtins).get(first)), Path(None, first, prefix)
            for name in rest:
                value = vars(value).get(name) if isinstance(value, ModuleType) else None
                path = Path(path, name, prefix)
            if isinstance(value, BuiltinFunctionType):
                judge_unseen_call(walk, value, path)


def visit_function(walk: Walk, function: FunctionType, path: Path, wide: bool) -> None:
    code, scope = function.__code__, function.__globals__
    library = authors.is_library(scope)
    own = not library and "-packages" not in code.co_filename
    if id(code) not in walk.knowledge.code:
        if not library:
            walk.watch_dict_of(function, path, wide)
        if own or (function.__name__ == "forward" and not library):
            walk.unrun.append((code, scope))
        elif walk.knowledge.compiled:
            walk.reach(vars(function).get("__wrapped__"), path)
        return
    walk.functions.add(id(code))
    if walk.way == Way.LIBRARYS and not library:
        walk.way = Way.USERS
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        contents = gc.get_referents(cell)
        if authors.is_compiler(scope.get("__name__")):
            # Of a compiler's own state, only the way to what it compiled matters.
            walk.reach_all(contents if name == "fn" else (), path)
        elif name != "__class__":
            walk.guard(GuardKind.CELL, cell, None, Path(None, name, path.module))
            on_a_path = not library and bytecode.read(code).follows_paths
            walk.reach_all(contents, Path(None, name, path.module), on_a_path)
    if not library:
        walk.reach_all((function.__defaults__, function.__kwdefaults__), path)
        walk.watch_dict_of(function, path, wide)
    if own and walk.way != Way.WEAKLY:  # A notebook reloads these.
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            walk.guard(GuardKind.SLOT, function, vars(FunctionType)[name], path)


def visit_class(walk: Walk, cls: type, path: Path, wide: bool) -> None:
    library = authors.is_library_class(cls)
    native = _C._native_class_name(cls).endswith(f".{cls.__name__}")
    if native and not (library or _C._HAS_CALL_EVENTS or is_inert(cls)):
        judge_unseen_call(walk, cls, path)
    if not cls.__flags__ & HEAP_TYPE:
        return
    path = Path(None, cls.__name__, path.module)
    attributes = gc.get_referents(vars(cls))[0]  # The dict behind the read-only proxy.
    prefixes: tuple[str, ...] = ()
    if library:
        walk.way = Way.LIBRARYS
    else:
        inherited = any(cls in other.__mro__ for other in walk.knowledge.wide_types)
        prefixes = walk.prefixes_on(cls, wide or inherited)
        for name in () if native else attributes.keys() & SPECIAL_METHODS:
            judge_unseen_call(walk, attributes[name], Path(path, name, path.module))
    # A hook's handle takes its number from a counter in its class.
    names = walk.names.every - {"next_id"} if cls is RemovableHandle else walk.names.every
    walk.watch_namespace(attributes, names, prefixes, path)
    for base in cls.__bases__:
        walk.reach(base, path, wide and not library)
    walk.reach(type(cls), path)


def visit_python_module(walk: Walk, module: ModuleType, path: Path, wide: bool) -> None:
    attributes = vars(module)
    walk.reach(type(module), path)
    if not authors.is_library(attributes):
        return walk.watch_dict_of(module, path, wide)
    if not authors.keeps_state(attributes):
        return walk.guard(GuardKind.DICT, attributes, (walk.names.users, ()), path)
    walk.guard(GuardKind.DICT, attributes, (walk.names.every, ("",) if wide else ()), path)
    walk.reach_attributes(attributes, walk.names.users, path, False)
    walk.way = Way.LIBRARYS
    return walk.reach_attributes(attributes, walk.names.every, path, False)


def visit_script(walk: Walk, function: Any, path: Path) -> None:
    """A TorchScript function or method, inside which no Python runs."""
    if isinstance(function, torch.ScriptMethod):
        walk.scripts.append(function.owner)
    if cause := _C._script_side_effect(function):
        walk.object(cause, path)


def visit_cache(walk: Walk, cache: Any, path: Path) -> None:
    """A function behind `functools.lru_cache` does not run, so its results stand in for it."""
    function = vars(cache).get("__wrapped__")
    walk.reach(function, path)
    if authors.is_library(getattr(function, "__globals__", {})):
        return
    # A cache with a limit shows the collector a key and a result for each entry, and then its dict.
    shown = [it for it in gc.get_referents(cache) if not _is_caches_own_class(it)]
    entries = [it for it in shown if type(it) is dict and it is not vars(cache)][-1]
    limited = cache.cache_info().maxsize is not None
    walk.guard(GuardKind.CACHE, cache, entries, path)
    walk.reach_all(shown[1 : 2 * len(entries) : 2] if limited else list(entries.values()), path)


def judge_unseen_call(walk: Walk, function: object, path: Path) -> None:
    """For a function that native code may call, of which no event tells."""
    if cause := _C._objection_to_unseen_call(function):
        walk.object(cause, path)


def _is_caches_own_class(value: object) -> bool:
    return isinstance(value, type) and value.__name__.startswith("_lru_")
