"""TorchScript's functions, from where they are defined: torch 2.16 does not export them."""

import io

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load
from torch.jit._trace import trace

__all__ = ["freeze", "load", "reloaded", "script", "trace"]


def reloaded(scripted, **options):
    """A module or function after it has been saved and loaded."""
    return load(io.BytesIO(scripted.save_to_buffer()), **options)
