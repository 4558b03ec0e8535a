"""Whose code a file, a namespace or a class is."""

import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from .. import _C

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep

_triton = importlib.util.find_spec("triton")
TRITON_FOLDER = os.path.dirname(_triton.origin) + os.sep if _triton and _triton.origin else None

_OWN_PACKAGE = __name__.partition(".")[0]
_PACKAGES = frozenset({"torch", "triton", _OWN_PACKAGE})
_COMPILERS = ("torch._dynamo.", "torch._inductor.", "torch._functorch.", "triton.")
# Inductor's output has the model's constant tensors among its globals.
_GENERATED = "torch._inductor.runtime.compile_tasks."
# Their globals are caches of what does not change, or are watched in another way.
_STATELESS = frozenset(
    {_OWN_PACKAGE, "abc", "enum", "importlib", "inspect", "linecache", "re", "typing", "warnings"}
)


def is_library(scope: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module of torch's, Triton's, ours or Python's own."""
    name, file = str(scope.get("__name__")), scope.get("__file__")
    if (
        name.partition(".")[0] in _PACKAGES
    ):  # Code that they generate has a file elsewhere, or none.
        return True
    return _C._is_library_file(file) if isinstance(file, str) else name in sys.builtin_module_names


@functools.lru_cache(maxsize=1024)
def is_library_class(cls: type) -> bool:
    module = sys.modules.get(str(cls.__module__))
    return is_library(getattr(module, "__dict__", {"__name__": cls.__module__}))


def is_compiler(module_name: object) -> bool:
    return f"{module_name}.".startswith(_COMPILERS)


def keeps_state(scope: Mapping[str, Any]) -> bool:
    """Whether a call can depend on what a module's globals hold."""
    name = str(scope.get("__name__"))
    if name.startswith(_GENERATED) or not is_library(scope):
        return True
    return not (is_compiler(name) or name.partition(".")[0] in _STATELESS)
