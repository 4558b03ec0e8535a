"""Times calls. Contenders take turns, so that a drift in the machine's speed hits all alike."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, cycle, islice
from statistics import median
from time import perf_counter
from typing import Any

import torch

from benchmarks.results import Record

Call = Callable[..., Any]
Arguments = tuple[Any, ...]
Turn = list[tuple[float, float]]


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
    """What `summarize` gives for each call, in about `seconds` apiece."""
    turns: dict[str, list[Turn]] = {name: [] for name in calls}
    torch.cuda.synchronize()
    for first in range(rounds):
        for name, call in calls.items():
            # A call's time may depend on its input, so a round's turns all start from the same.
            arguments = islice(cycle(inputs), first, None)
            end = perf_counter() + seconds / rounds
            time_call(call, next(arguments))  # The caches hold the last contender's weights.
            turn = [time_call(call, next(arguments))]
            while perf_counter() < end:
                turn.append(time_call(call, next(arguments)))
            turns[name].append(turn)
    return {name: summarize(taken) for name, taken in turns.items()}


def summarize(turns: list[Turn]) -> Record:
    """The median synchronized time and host time, and the former for each turn."""

    def median_us(seconds: Iterable[float]) -> float:
        return round(median(seconds) * 1e6, 2)

    times = list(chain(*turns))
    return {
        "us": median_us(total for _, total in times),
        "host_us": median_us(host for host, _ in times),
        "turns_us": [median_us(total for _, total in turn) for turn in turns],
        "samples": len(times),
    }


def speed_up(times: Record, over: Record) -> float:
    """The median ratio of neighbouring turns, for two results of one `time_in_turns`.

    A host may flip between two speeds, and each contender's own median may then fall on either.
    """
    return float(median(b / a for a, b in zip(times["turns_us"], over["turns_us"], strict=True)))


def launches(call: Call, arguments: Arguments) -> int:
    """How many kernels a call launches one by one, which is outside any graph."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call(*arguments)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    return sum(name.startswith(("cudaLaunch", "cuLaunch")) and "Kernel" in name for name in names)
