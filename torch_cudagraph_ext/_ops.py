"""Makes `torch.compile` break its graph at the operators of `torch.ops.cudagraph_ext`.

A replay reads and writes tensors that are not among its arguments, so only a graph break keeps it
in order with the code around it. Importing this module is what takes effect.
"""

import functools
from typing import NoReturn

import torch
from torch._subclasses.fake_tensor import UnsupportedOperatorException

from . import _C  # noqa: F401  (registers the operators)

_OPERATORS = (
    "capture_begin",
    "capture_end",
    "region_begin",
    "region_end",
    "replay",
    "run",
    "set_enabled",
    "enabled",
    "set_priority",
    "set_cluster_dimension",
    "set_cluster_scheduling_policy",
    "set_cooperative",
    "optimize",
    "clone",
    "statistics",
    "debug_dot_print",
    "release",
)


def _refuse_to_trace(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    # Dynamo answers this with a graph break. Telling it directly would mean importing it, which
    # takes a second or more.
    raise UnsupportedOperatorException(getattr(torch.ops.cudagraph_ext, name).default)


for _name in _OPERATORS:
    torch.library.register_fake(
        f"cudagraph_ext::{_name}", functools.partial(_refuse_to_trace, _name)
    )
