"""What an object's class says about the state that it holds, and about who reads that."""

import dataclasses
import fnmatch
import functools
import io
import types
from typing import Any

import torch

from .. import _C
from . import authors
from .containers import is_plain

LINKS = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    super: ("__self__",),
}
"""Native objects that never change, and the attributes that lead on from them."""

VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
"""They show the collector the dict that they stand for."""

# Native classes that tell a call nothing that changes, but through functions, which are judged.
_INERT = """
    builtins.object builtins.ellipsis builtins.NotImplementedType builtins.code
    builtins.*Error builtins.*Warning builtins.*Exception builtins.*_descriptor
    builtins.instancemethod builtins.int builtins.float builtins.complex builtins.str builtins.bytes
    types.* typing.* _typing.* _abc.* _thread.* _random.* _queue.* _struct.* re.* *operator.*
    *collections._tuplegetter datetime.* decimal.Decimal _contextvars.Token
    pybind11_builtins.pybind11_detail* numpy.dtype* pydantic_core.* cupy.cuda.stream.* torch.*
""".split()
_NOT_INERT = ("torch.ScriptObject", "torch._C.ScriptObject", "torch._C.StorageBase")


class Proxy:
    """Marks our own objects, which stand for what `_cg_original` is."""

    __slots__ = ()
    _cg_original: Any


@functools.lru_cache(maxsize=1024)
def is_users(cls: type) -> bool:
    """Whether no library's code looks at its instances, but for `torch.nn`'s at a module."""
    return all(
        not authors.is_library_class(base)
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


@functools.lru_cache(maxsize=1024)
def is_inert(cls: type) -> bool:
    """Whether a call can depend on nothing in an instance but its Python attributes."""
    name = _C._native_class_name(cls)
    return name not in _NOT_INERT and any(fnmatch.fnmatchcase(name, it) for it in _INERT)


def is_sink(value: object) -> bool:
    """Whether it is a file that cannot be read. Reading one by iteration calls no function."""
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())


def buffer_bytes(value: Any) -> int | None:
    """The size of the memory that an array, a ctypes value or the like exposes, if it does."""
    try:
        with memoryview(value) as view:
            return view.nbytes
    except (TypeError, ValueError, BufferError):
        return None
