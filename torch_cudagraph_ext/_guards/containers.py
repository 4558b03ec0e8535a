"""How arguments and results of other types than tuple, list and dict come apart and together."""

import collections
import dataclasses
import datetime
import decimal
import fractions
import functools
import numbers
import pathlib
import types
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch

VALUE, CONTAINER, OBJECT, SINGLETON = range(4)

COMPARED_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.device, torch.dtype}
)
"""Immutable types whose equal values are interchangeable, and are compared without Python code."""

REPLACEABLE_TYPES = frozenset(
    {list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict}
)
"""Containers that are nothing but their contents."""

_VALUES = (
    *COMPARED_TYPES,
    numbers.Number,
    Enum,
    decimal.Decimal,
    fractions.Fraction,
    pathlib.PurePath,
    datetime.date,
    types.EllipsisType,
    torch.layout,
    torch.memory_format,
)
_BUILT_IN = (tuple, list, collections.deque, dict)
HEAP_TYPE = 1 << 9
"""In `__flags__`: the class was made at run time, as those written in Python are."""

Parts = tuple[list[Any], dict[str, Any]]


@functools.lru_cache(maxsize=1024)
def classify(cls: type) -> int:
    """Whether an argument of this type counts by its `repr`, by its contents or by its identity."""
    if issubclass(cls, _VALUES) or (cls.__module__ == "numpy" and cls.__name__.startswith("bool")):
        return VALUE
    if issubclass(cls, (*_BUILT_IN, slice)) or (
        is_plain(cls)
        and not issubclass(cls, torch.nn.Module)
        and (dataclasses.is_dataclass(cls) or issubclass(cls, (Mapping, Sequence)))
    ):
        return CONTAINER
    return SINGLETON if issubclass(cls, (type, types.ModuleType)) else OBJECT


def is_plain(cls: type) -> bool:
    """Whether its instances are nothing but their attributes."""
    return all(
        base in (object, types.SimpleNamespace)
        or (base.__flags__ & HEAP_TYPE and not _has_native_constructor(base))
        for base in cls.__mro__
    )


def _has_native_constructor(cls: type) -> bool:
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def slots_of(cls: type) -> dict[str, Any]:
    """The descriptors of the `__slots__` of a class and its bases, by name."""
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def take_apart(value: Any, is_result: bool = False) -> Parts | None:
    """An object's items and attributes, or `None` if they are not all that it is."""
    cls = type(value)
    items: list[Any] = []
    if isinstance(value, slice):
        items = [value.start, value.stop, value.step]
    elif isinstance(value, dict):
        base = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        items = [part for item in base.items(value) for part in item]
    elif isinstance(value, _BUILT_IN):
        native: Any = next(base for base in _BUILT_IN if isinstance(value, base))
        items = list(native.__iter__(value))
    elif not is_plain(cls) or hasattr(cls, "__del__"):
        return None
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in slots_of(cls).items():
        if hasattr(value, name):
            attributes[name] = slot.__get__(value)
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    elif isinstance(value, collections.deque):
        items.append(value.maxlen)
    elif isinstance(value, collections.UserDict) and not is_result and attributes.get("_encodings"):
        # A tokenizer's output carries native objects, new with each text, beside its tensors.
        # What stands for them in a copy is not None either, and fails any use.
        attributes["_encodings"] = ...
    return items, attributes


def put_together(cls: Any, parts: Parts) -> Any:
    """The inverse of `take_apart`. No code of the class runs, as it did when the call made one."""
    items, attributes = parts
    value: Any
    if cls is slice:
        return slice(*items)
    if cls is _Read:
        return attributes["tensor"].item()
    if issubclass(cls, tuple):
        native = next(base for base in cls.__mro__ if _has_native_constructor(base))
        value = native.__new__(cls, items)
    elif issubclass(cls, dict):
        value = dict.__new__(cls)
        base = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(value, key, item)
    elif issubclass(cls, list):
        value = list.__new__(cls)
        list.extend(value, items)
    elif issubclass(cls, collections.deque):
        value = collections.deque.__new__(cls)
        collections.deque.__init__(value, items[:-1], items[-1])
    else:
        value = (
            types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
        ).__new__(cls)
    set_attributes(value, attributes)
    return value


class _Read:
    """Stands in a captured result for a number, which is read when that is put together."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def with_read(result: Any, place: list[tuple[int, int]], tensor: torch.Tensor) -> Any:
    """`result`, with the number at `place` to be read from `tensor`. `None` if there is none.

    `place` tells for each level which of how many items.
    """
    if not place:
        return _Read(tensor) if type(result) in (bool, int, float, complex) else None
    index, count = place[0]
    if type(result) not in (tuple, list, dict) or len(result) != count:
        return None
    items = list(result.values() if isinstance(result, dict) else result)
    items[index] = with_read(items[index], place[1:], tensor)
    if items[index] is None:
        return None
    return type(result)(zip(result, items, strict=True) if isinstance(result, dict) else items)


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """No code of the class runs."""
    cls = type(value)
    for name, attribute in attributes.items():
        if isinstance(getattr(cls, name, None), types.MemberDescriptorType):
            getattr(cls, name).__set__(value, attribute)
        else:
            vars(value)[name] = attribute
