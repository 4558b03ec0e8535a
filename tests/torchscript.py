"""TorchScript's functions, from where they are defined: torch 2.16 does not export them."""

import io

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load
from torch.jit._trace import trace

__all__ = ["freeze", "load", "reloaded", "saved_options", "script", "trace"]


def reloaded(scripted, **options):
    """A module or function after it has been saved and loaded."""
    return load(io.BytesIO(scripted.save_to_buffer()), **options)


def saved_options(module):
    """The format version and the fields that a module from `cg.script` saves."""
    return module._cudagraph_ext.__getstate__()[0]
