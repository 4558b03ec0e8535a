"""The backend options of the process."""

import dataclasses
import numbers
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from . import _C
from ._values import DeviceSelectionStrategy, published

_KEPT: Any = ...


@published
@dataclasses.dataclass(frozen=True)
class BackendOptions:
    """The options of the whole process, at one moment.

    Each starts from an environment variable: `CUDAGRAPH_EXT_` and its name in capitals.

    Attributes:
        enable_cuda_graphs: If false, wrappers run eagerly and a capture by hand is an error.
        enable_stream_capture: If false, existing graphs replay and nothing new is captured.
        enable_memory_pooling: Whether a wrapper's graphs share memory.
        enable_error_checking: Whether `Graph.replay()` first checks that its tensors are still
            there, and reports a pending CUDA error. A wrapper's guards stay on either way.
        enable_synchronous_execution: Whether each replay waits, so that a fault is raised by the
            call that caused it.
        log_kernel_launches: Whether each replay lists its enabled kernels on standard error.
        default_stream_priority: The capture stream's priority, and so each kernel node's.
        enable_unified_memory: Whether graph memory is CUDA managed memory.
        enable_multi_device: Whether a model spread over GPUs is captured as segments; otherwise it
            runs eagerly.
        device_selection_strategy: How `select_device()` chooses.
        preferred_device_id: The choice of the default strategy, and the winner of ties.
    """

    enable_cuda_graphs: bool = True
    enable_stream_capture: bool = True
    enable_memory_pooling: bool = True
    enable_error_checking: bool = True
    enable_synchronous_execution: bool = False
    log_kernel_launches: bool = False
    default_stream_priority: int = 0
    enable_unified_memory: bool = False
    enable_multi_device: bool = False
    device_selection_strategy: DeviceSelectionStrategy = DeviceSelectionStrategy.DEFAULT
    preferred_device_id: int = 0


def options() -> BackendOptions:
    """The current options. Raises `ValueError` if an environment variable holds a bad value."""
    fields: dict[str, Any] = {name: _checked(name, now) for name, now in _C._get_options().items()}
    return BackendOptions(**fields)


def configure(
    *,
    enable_cuda_graphs: bool = _KEPT,
    enable_stream_capture: bool = _KEPT,
    enable_memory_pooling: bool = _KEPT,
    enable_error_checking: bool = _KEPT,
    enable_synchronous_execution: bool = _KEPT,
    log_kernel_launches: bool = _KEPT,
    default_stream_priority: int = _KEPT,
    enable_unified_memory: bool = _KEPT,
    enable_multi_device: bool = _KEPT,
    device_selection_strategy: DeviceSelectionStrategy | str = _KEPT,
    preferred_device_id: int = _KEPT,
    **unknown: NoReturn,
) -> AbstractContextManager[BackendOptions]:
    """Change fields of `BackendOptions` for the process, at once and all or none.

    Used in a `with` statement, it also gives those fields their earlier values when the block ends.
    """
    given = {**locals(), **unknown}
    fields = {name: it for name, it in given.items() if it is not _KEPT and it is not unknown}
    return _Restoring(_change({name: _checked(name, value) for name, value in fields.items()}))


class _Restoring(AbstractContextManager[BackendOptions]):
    def __init__(self, earlier: dict[str, int]) -> None:
        self._earlier = earlier

    def __enter__(self) -> BackendOptions:
        return options()

    def __exit__(self, *exception: object) -> None:
        _change(self._earlier)


def _change(fields: dict[str, int]) -> dict[str, int]:
    """Set these fields, and return the values that they had."""
    current = _C._get_options()
    _C._set_options(current | fields)
    return {name: current[name] for name in fields}


def _checked(name: str, value: Any) -> int:
    kinds = BackendOptions.__annotations__
    if name not in kinds:
        raise TypeError(f"there is no option {name!r}; the options are {', '.join(kinds)}")
    if kinds[name] is DeviceSelectionStrategy:
        return DeviceSelectionStrategy(value)
    if kinds[name] is bool:
        if value not in (True, False):
            raise TypeError(f"{name} must be True or False; found {value!r}")
        return bool(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int; found {value!r}")
    if abs(int(value)) >= 2**31:
        raise ValueError(f"{name} is out of range; found {value}")
    return int(value)
