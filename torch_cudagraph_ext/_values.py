"""The enums and records of the public interface. The engine builds its results from them."""

import dataclasses
import enum
from datetime import datetime
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


def published(cls: _Class) -> _Class:
    """Give a class its public address, so that pickles do not depend on where it is defined."""
    cls.__module__ = "torch_cudagraph_ext"
    return cls


class _Choice(enum.IntEnum):
    """An enum that can also be looked up by name, in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> "_Choice":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        names = ", ".join(name.lower() for name in cls.__members__)
        raise ValueError(f"{cls.__name__} must be one of {names}; found {value!r}")

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


@published
class CaptureMode(_Choice):
    """Whose unsafe CUDA calls are errors during a capture: any thread's, its own, or nobody's."""

    GLOBAL = 0
    THREAD_LOCAL = 1
    RELAXED = 2


@published
class AttributeKind(_Choice):
    """The launch attributes of a kernel node, with CUDA's numbers."""

    COOPERATIVE = 2
    CLUSTER_DIMENSION = 4
    CLUSTER_SCHEDULING_POLICY = 5
    PRIORITY = 8


@published
class ClusterSchedulingPolicy(_Choice):
    """How the blocks of a cluster are placed on the GPU's multiprocessors."""

    DEFAULT = 0
    SPREAD = 1
    LOAD_BALANCING = 2


@published
class DeviceSelectionStrategy(_Choice):
    """How `select_device()` chooses. `DEFAULT` takes the preferred id."""

    DEFAULT = 0
    HIGHEST_COMPUTE_CAPABILITY = 1
    MOST_MEMORY = 2
    FASTEST_CLOCK = 3


@published
@dataclasses.dataclass(frozen=True)
class GraphStatistics:
    """A graph's counts and times at one moment.

    Dates are in UTC. `launched_node_count` is what fusion leaves of `node_count`, and `edge_count`
    is of the graph as it now runs. The two times are GPU time of the replays that have finished.
    `error_count` counts the captures, replays and changes that failed. `memory_bytes` is the size
    of its pool, which other graphs may share.
    """

    name: str
    capture_mode: CaptureMode
    cloned_from: str | None
    created_at: datetime
    last_executed_at: datetime | None
    node_count: int
    launched_node_count: int
    edge_count: int
    execution_count: int
    instantiation_count: int
    update_count: int
    optimization_count: int
    error_count: int
    total_execution_time_ms: float
    last_execution_time_ms: float
    memory_bytes: int

    def as_dict(self) -> dict[str, Any]:
        """Every field as plain data, which `json.dumps` takes. Dates are ISO 8601 text."""
        fields = dataclasses.asdict(self)
        return fields | {
            key: it.isoformat() for key, it in fields.items() if isinstance(it, datetime)
        }


@published
@dataclasses.dataclass(slots=True)
class DebugPrintOptions:
    """What `Graph.debug_dot_print` includes. In order, these are the driver's flags 0 to 15."""

    verbose: bool = False
    runtime_types: bool = False
    kernel_node_params: bool = False
    memcpy_node_params: bool = False
    memset_node_params: bool = False
    host_node_params: bool = False
    event_node_params: bool = False
    ext_semas_signal_node_params: bool = False
    ext_semas_wait_node_params: bool = False
    kernel_node_attributes: bool = False
    handles: bool = False
    mem_alloc_node_params: bool = False
    mem_free_node_params: bool = False
    batch_mem_op_node_params: bool = False
    extra_topo_info: bool = False
    conditional_node_params: bool = False

    @property
    def flags(self) -> int:
        """The driver's flags, as `torch.ops.cudagraph_ext.debug_dot_print` takes them."""
        return sum(1 << bit for bit, on in enumerate(dataclasses.astuple(self)) if on)
