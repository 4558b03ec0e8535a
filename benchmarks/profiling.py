"""The job that holds `cg.profile` against torch's profiler, and measures what it leaves behind."""

from statistics import median

import torch

import torch_cudagraph_ext as cg
from benchmarks import peers
from benchmarks.processes import Row
from benchmarks.timing import time_call, time_calls
from benchmarks.workloads import WORKLOADS

_CALLS = 20


def profile(row: Row) -> None:
    """ResNet-50 as it was captured, so that both profilers see one kernel at a time."""
    workload = WORKLOADS["resnet50"]
    inputs = workload.inputs(4)
    fast = peers.wrapped_plain(workload.model(), inputs[0]).wrapper

    def microseconds() -> list[float]:
        times = [time_call(fast, inputs[0]) for _ in range(10 * _CALLS)]
        return [median(column) * 1e6 for column in zip(*times, strict=True)]

    with row.alone():
        before = microseconds()
        with cg.profile(fast) as ours:
            time_calls(fast, inputs, _CALLS)
        after = microseconds()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
            time_calls(fast, inputs, _CALLS)
    own = sum(node.duration_us * node.runs for node in ours.nodes)
    row.record(
        figures={
            "nodes' times / torch.profiler's": own
            / sum(
                it.device_time
                for it in theirs.events()
                if it.device_type != torch.autograd.DeviceType.CPU
            ),
            "host µs before a profile": before[0],
            "host µs after it": after[0],
            "µs before a profile": before[1],
            "µs after it": after[1],
        }
    )
