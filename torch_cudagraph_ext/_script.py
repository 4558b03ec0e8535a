"""TorchScript modules that capture themselves wherever they are loaded."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch.jit._recursive import wrap_cpp_module
from torch.jit._script import script as compile_module  # Torch 2.16 has no torch.jit.script.

from . import _C
from ._pad import Pad
from ._wrapper import Options, Rule


def script(
    model: torch.nn.Module,
    *,
    name: str | None = None,
    warmup: int = 2,
    strict: bool = False,
    max_graphs: int | None = None,
    max_memory: int | None = None,
    optimize: bool = True,
    fuse: bool = True,
    attributes: Iterable[Rule] = (),
    pad: Pad | Iterable[Pad] = (),
) -> torch.jit.ScriptModule:
    """Return a ``ScriptModule`` whose ``forward`` runs as CUDA graphs, in Python or in C++.

    ``model`` is a scriptable module, or a scripted, traced or frozen one. The result shares its
    weights and has the same ``state_dict()`` keys, attributes, methods and ``forward`` signature.
    Its ``save()`` stores the options, which are those of ``graphed``, and no graph: the model
    captures again where it is loaded, which needs this package or its C++ library.

    Warm-up lasts until TorchScript's executor has settled, four calls by default, even if
    ``warmup`` is less. A call is captured whole or runs eagerly.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"cg.script takes an nn.Module, but got {type(model).__name__}. "
            "Call a function from a module's forward, and script that module."
        )
    scripted: Any = compile_module(model)
    options = Options.of(
        name=name,
        warmup=warmup,
        strict=strict,
        max_graphs=max_graphs,
        max_memory=max_memory,
        optimize=optimize,
        fuse=fuse,
        attributes=attributes,
        pad=pad,
    )
    result = _C._with_saved_wrapper(scripted._c, options.for_engine())
    return cast(torch.jit.ScriptModule, wrap_cpp_module(result))


def engine_of(module: object) -> _C.Wrapper | None:
    """The wrapper inside a module from ``script``, or ``None`` for anything else."""
    if not isinstance(module, torch.jit.ScriptModule):
        return None
    return _C._saved_wrapper_of(module._c)
