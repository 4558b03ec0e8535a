"""Times calls. Contenders take turns, so that a drift in the machine's speed hits all alike."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from statistics import median
from time import perf_counter
from typing import Any

import torch

from benchmarks.results import Record

Call = Callable[..., Any]
Arguments = tuple[Any, ...]


def time_call(call: Call, arguments: Arguments) -> tuple[float, float]:
    """Seconds until one call returns, and until the GPU has finished it. The GPU must be idle."""
    began = perf_counter()
    call(*arguments)
    returned = perf_counter()
    torch.cuda.synchronize()
    return returned - began, perf_counter() - began


def time_calls(call: Call, inputs: Sequence[Arguments], count: int) -> list[float]:
    """Seconds that each of `count` synchronized calls takes."""
    torch.cuda.synchronize()
    return [time_call(call, inputs[index % len(inputs)])[1] for index in range(count)]


def time_in_turns(
    calls: Mapping[str, Call], inputs: Sequence[Arguments], seconds: float, rounds: int = 6
) -> dict[str, Record]:
    """Median synchronized time and host time of each call, given about `seconds` apiece."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    arguments = cycle(inputs)
    torch.cuda.synchronize()
    for _ in range(rounds):
        for name, call in calls.items():
            end = perf_counter() + seconds / rounds
            time_call(call, next(arguments))  # The caches hold the last contender's weights.
            samples[name].append(time_call(call, next(arguments)))
            while perf_counter() < end:
                samples[name].append(time_call(call, next(arguments)))
    return {
        name: {
            "us": round(median(total for _, total in times) * 1e6, 2),
            "host_us": round(median(host for host, _ in times) * 1e6, 2),
            "samples": len(times),
        }
        for name, times in samples.items()
    }
