"""Run PyTorch models as CUDA graphs: one line, eager's bits, and control over every node.

fast = torch_cudagraph_ext.graphed(model)
"""

# ruff: noqa: E402

from ._build import check_torch as _check_torch

_check_torch()

from . import _capture_status, _ops, _other_threads  # noqa: F401
from ._build import cmake_prefix_path
from ._C import (
    CaptureError,
    ExecNodeState,
    Graph,
    GraphError,
    KernelNodeAttribute,
    Node,
    NodeSelection,
    priority_range,
    select_device,
)
from ._capturable import capturable
from ._controls import explain, freeze, graphs, reset, settle, unwrap
from ._eager import eager
from ._graphed import graphed
from ._options import BackendOptions, configure, options
from ._pad import Pad
from ._profile import Profile, ProfiledNode, profile
from ._regions import region
from ._report import FallbackWarning, Reason, Report, Segment
from ._script import script
from ._trust import trust_extension
from ._values import (
    AttributeKind,
    CaptureMode,
    ClusterSchedulingPolicy,
    DebugPrintOptions,
    DeviceSelectionStrategy,
    GraphStatistics,
)
from ._version import __version__ as __version__

__all__ = [
    "AttributeKind",
    "BackendOptions",
    "CaptureError",
    "CaptureMode",
    "ClusterSchedulingPolicy",
    "DebugPrintOptions",
    "DeviceSelectionStrategy",
    "ExecNodeState",
    "FallbackWarning",
    "Graph",
    "GraphError",
    "GraphStatistics",
    "KernelNodeAttribute",
    "Node",
    "NodeSelection",
    "Pad",
    "Profile",
    "ProfiledNode",
    "Reason",
    "Report",
    "Segment",
    "capturable",
    "cmake_prefix_path",
    "configure",
    "eager",
    "explain",
    "freeze",
    "graphed",
    "graphs",
    "options",
    "priority_range",
    "profile",
    "region",
    "reset",
    "script",
    "select_device",
    "settle",
    "trust_extension",
    "unwrap",
]
