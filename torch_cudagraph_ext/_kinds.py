"""What an object's class says about the state that it holds, and about who reads that."""

import dataclasses
import functools
import io
import types
from typing import Any

import torch

from . import _code
from ._containers import is_plain

COMPILER_PACKAGES = ("torch._dynamo", "torch._inductor", "torch._functorch", "triton")
INERT = (io.IOBase, types.CodeType, types.FrameType, torch.Generator)
LINKS = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}


class Passage:
    """Marks our own objects, which stand for what `_cg_original` is."""

    __slots__ = ()
    _cg_original: Any


@functools.lru_cache(maxsize=1024)
def is_users(cls: type) -> bool:
    """Whether no library's code looks at its instances, but for `torch.nn`'s at a module."""
    return all(
        not _code.is_library(base.__module__)
        or base.__module__.startswith("torch.nn.modules.")
        or base.__module__ in ("builtins", "types", "argparse", "abc", "typing")
        for base in cls.__mro__
    )


@functools.lru_cache(maxsize=1024)
def is_record(cls: type) -> bool:
    """Whether its instances only hold settings, as a dataclass or a namespace does."""
    if not (is_users(cls) and is_plain(cls)) or issubclass(cls, torch.nn.Module):
        return False
    return dataclasses.is_dataclass(cls) or not any(
        isinstance(member, types.FunctionType) and not name.startswith("_")
        for base in cls.__mro__
        for name, member in vars(base).items()
    )


def buffer_bytes(value: Any) -> int | None:
    """The size of the memory that an array, a ctypes value or the like exposes, if it does."""
    try:
        with memoryview(value) as view:
            return view.nbytes
    except (TypeError, ValueError, BufferError):
        return None
