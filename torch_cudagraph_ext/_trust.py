"""Vouching for an extension whose state no guard can see."""

import ctypes
import os
from types import ModuleType

from . import _C


def trust_extension(extension: ModuleType | ctypes.CDLL | str | os.PathLike[str]) -> None:
    """Have wrappers replay an extension even if it keeps state on the heap, or is given a handle.

    That is right if what it launches follows from its arguments and its variables alone. After
    changing anything else that it depends on, call `reset`.

    Args:
        extension: A native module, a package, a library of ctypes, or the path of a loaded library
            or of a folder with some. The trust lasts as long as the process.
    """
    paths: list[object] = [extension]
    if isinstance(extension, ModuleType):
        paths = [*getattr(extension, "__path__", [getattr(extension, "__file__", None)])]
    elif isinstance(extension, ctypes.CDLL):
        paths = [extension._name]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"trust_extension takes a native module, a library or a path; found {extension!r}"
            )
        _C._trust_extension(os.fsencode(os.path.expanduser(path)))
