"""Jobs that measure what one more shape costs, in time and in memory."""

import random
from collections import Counter
from functools import partial
from statistics import median

import torch
from torch import nn

import torch_cudagraph_ext as cg
from benchmarks.everyday_programs import minilm, sentences
from benchmarks.footprint import held_bytes, mebibytes
from benchmarks.processes import Row
from benchmarks.timing import time_call, time_calls, time_in_turns
from benchmarks.workloads import DEVICE, WORKLOADS

_MEMBERS = 5_000


def member(row: Row) -> None:
    """The whole call that captures one more length of a six-layer encoder, beside an eager one."""
    torch.set_float32_matmul_precision("high")
    model = minilm()
    fast = cg.graphed(model)
    time_calls(fast, [sentences([100, 90])], 4)
    eager, capturing = [], []
    lengths = random.Random(0).sample(range(10, 100), 30)
    with row.alone():
        for length in lengths:
            arguments = sentences([length, 8])
            time_call(fast, arguments)
            eager.append(median(time_calls(model, [arguments], 3)))
            capturing.append(max(time_calls(fast, [arguments], 2)))  # The second or the third.
    row.record(
        figures={
            "ms eager": median(eager) * 1e3,
            "ms capturing": median(capturing) * 1e3,
            "capturing / eager": median(a / b for a, b in zip(capturing, eager, strict=True)),
        },
        checks={"each captured": len(cg.graphs(fast)) == 1 + len(lengths)},
    )


def moving(row: Row) -> None:
    """The same encoder, whose traffic twice moves on to a hundred new shapes."""
    torch.set_float32_matmul_precision("high")
    fast, figures = cg.graphed(minilm()), {}
    with row.alone():
        for batch in (1, 2, 3):
            eager_calls = Counter[int]()
            for length in random.Random(0).sample([*range(10, 110)] * 12, 1200):
                before = cg.explain(fast).replays
                time_call(fast, sentences([length] * batch))
                eager_calls[length] += cg.explain(fast).replays == before
            figures[f"most eager calls of a shape, period {batch}"] = max(eager_calls.values())
    row.record(figures=figures)


def members(row: Row) -> None:
    """The host time of one signature's replay, alone in its cache and among five thousand."""
    model, rows = WORKLOADS["mlp"].model(), torch.randn(_MEMBERS, 64, device=DEVICE)
    few, many = (cg.graphed(model, max_graphs=_MEMBERS) for _ in range(2))
    for size in range(1, _MEMBERS + 1):
        time_calls(many, [(rows[:size],)], 3)
    calls = {"few": partial(few, rows[:16]), "many": partial(many, rows[:16])}
    for call in calls.values():
        time_calls(call, [()], 50)
    cg.settle(many)
    with row.alone():
        times = time_in_turns(calls, [()], 0.3, rounds=30)
    one, crowd = (times[name]["host_us"] for name in calls)
    row.record(
        figures={"host µs with one": one, f"with {_MEMBERS:,}": crowd, "ratio": crowd / one},
        checks={"all have graphs": len(cg.graphs(many)) == _MEMBERS},
    )


def _held_in_training(lengths: list[int]) -> tuple[float, bool]:
    """MiB of graph memory, and whether the last round was replayed."""
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True, device=DEVICE)
    baseline = held_bytes(layer)
    fast = cg.graphed(layer)
    for _ in range(6):
        before = cg.explain(fast).replays
        for length in lengths:
            layer.zero_grad()
            fast(torch.randn(16, length, 512, device=DEVICE)).square().mean().backward()
    replayed = cg.explain(fast).replays - before == len(lengths)
    return mebibytes(held_bytes(layer) - baseline), replayed


def lengths(row: Row) -> None:
    """The memory that one transformer layer holds in training, for thirty lengths."""
    ascending = list(range(24, 264, 8))
    orders = {
        "the longest alone": ascending[-1:],
        "thirty in random order": random.Random(0).sample(ascending, len(ascending)),
        "thirty in ascending order": ascending,
    }
    with torch.enable_grad():
        held = {name: _held_in_training(order) for name, order in orders.items()}
    row.record(
        figures={f"MiB for {name}": size for name, (size, _) in held.items()},
        checks={"all replayed": all(replayed for _, replayed in held.values())},
    )
