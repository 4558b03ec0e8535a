"""Jobs that measure what fusion costs: the wait for it, toggles, and a model that is too large."""

import json
import os
import subprocess
import sys
import tempfile
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

import torch_cudagraph_ext as cg
from benchmarks import equality, peers
from benchmarks.footprint import describe
from benchmarks.processes import Row
from benchmarks.timing import time_call, time_in_turns
from benchmarks.workloads import (
    LLAMA_VOCABULARY,
    WORKLOADS,
    configure_torch,
    floats,
    integers,
    llama,
)

_PATIENCE = 20
_REGION_STEPS = 100


def _wait_for_the_fused_form(name: str) -> dict[str, float]:
    """Calls a wrapper and does nothing else. Seconds count from its first replay."""
    workload = WORKLOADS[name]
    configure_torch(gradients=workload.trains)
    (arguments,) = workload.inputs(1)
    peer = peers.wrapped(workload.model(), arguments)
    while not cg.graphs(peer.wrapper):
        time_call(peer.call, arguments)
    began, (graph,) = perf_counter(), cg.graphs(peer.wrapper)
    nodes, times = len(graph.nodes()), []
    while graph.statistics().launched_node_count == nodes:
        if perf_counter() > began + _PATIENCE:
            raise TimeoutError(f"{name} was not fused within {_PATIENCE} s")
        times.append(time_call(peer.call, arguments)[1])
    return {"s": perf_counter() - began, "slowest call / median": max(times) / median(times)}


def final_form(row: Row) -> None:
    """A process keeps the kernels that it has loaded, so each cache gets a new one."""
    with tempfile.TemporaryDirectory() as folder:
        waiting = [
            subprocess.Popen(
                [sys.executable, "-m", __name__],
                env={**os.environ, "CUDAGRAPH_EXT_CACHE": folder},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for _ in range(2)
        ]
        for process in waiting:
            assert process.stdout is not None
            process.stdout.readline()
        with row.alone():
            for cache, process in zip(("an empty", "a full"), waiting, strict=True):
                found = json.loads(process.communicate("inception train_llama")[0])
                row.record(figures={f"{key}, {cache} cache": it for key, it in found.items()})


def _with_a_region(x: Tensor, total: Tensor) -> Tensor:
    with cg.region("update"):
        for _ in range(_REGION_STEPS):
            total.mul_(0.5).add_(x).cumsum_(0)
    return x.sin().exp()


def toggle(row: Row) -> None:
    """A region of many small groups, switched off and on."""
    fast, arguments = cg.graphed(_with_a_region), (floats(8, 8), floats(8, 8))
    for _ in range(3):
        time_call(fast, arguments)
    for _ in range(2):
        cg.settle(fast)
        time_call(fast, arguments)
    (graph,) = cg.graphs(fast)
    region, before = graph.nodes(region="update"), graph.statistics()
    with row.alone():
        times = [time_call(region.set_enabled, (turn % 2 == 1,))[0] for turn in range(200)]
    after = graph.statistics()
    row.record(
        figures={"µs a node": median(times) * 1e6 / len(region)},
        checks={
            "fused": after.launched_node_count <= after.node_count - _REGION_STEPS,
            "no instantiation": after.instantiation_count == before.instantiation_count,
        },
    )


def large_model(row: Row) -> None:
    """Four layers of a Llama of 7B, on 4,096 tokens."""
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 4}
    model = llama(**sizes, num_attention_heads=32, num_key_value_heads=8)
    inputs = [(integers(LLAMA_VOCABULARY, 4, 1024),) for _ in range(2)]
    eager, fused, unfused = (
        make(model, inputs[0]) for make in (peers.eager, peers.wrapped, peers.wrapped_unfused)
    )
    with row.alone():
        peers.settle(fused, inputs)
        peers.settle(unfused, inputs)
        calls = {"eager": eager.call, "unfused": unfused.call, "fused": fused.call}
        times = time_in_turns(calls, inputs, 0.3)
    check = equality.compare({"fused": fused}, eager, inputs)["fused"]
    row.record(
        figures={f"µs {name}": it["us"] for name, it in times.items()}
        | {key: describe(fused.wrapper)[key] for key in ("nodes", "launched")},
        checks={"equal to eager": check["verdict"] == "equal"},
    )


if __name__ == "__main__":
    torch.cuda.init()
    print("ready", flush=True)
    waits = {name: _wait_for_the_fused_form(name) for name in input().split()}
    print(json.dumps({f"{name}: {k}": v for name, it in waits.items() for k, v in it.items()}))
