"""Statistics, and the clones and updates that they count."""

import gc
import json
import time
from datetime import datetime, timedelta, timezone

import pytest
import torch
from graph_samples import Counters, capture, kernel, paused, zeros
from programs import CALLS, batches, mlp

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.gpu
COUNTS = ["execution", "instantiation", "update", "optimization", "error"]


def counts(graph):
    """The counts that are not zero."""
    statistics = graph.statistics()
    return {name: n for name in COUNTS if (n := getattr(statistics, f"{name}_count"))}


def test_a_new_graph_has_its_name_its_size_and_no_history():
    statistics = Counters("fresh").graph.statistics()
    assert (statistics.name, statistics.cloned_from) == ("fresh", None)
    assert statistics.capture_mode == cg.CaptureMode.THREAD_LOCAL
    assert (statistics.node_count, statistics.edge_count) == (2, 1)
    assert (statistics.execution_count, statistics.last_executed_at) == (0, None)
    assert statistics.total_execution_time_ms == statistics.last_execution_time_ms == 0


def test_statistics_are_an_immutable_snapshot():
    counters = Counters()
    before = counters.graph.statistics()
    counters.replay()
    assert (before.execution_count, counters.graph.statistics().execution_count) == (0, 1)
    with pytest.raises(AttributeError):
        before.execution_count = 5


def test_as_dict_has_every_field():
    statistics = Counters().graph.statistics()
    fields = ["name", "capture_mode", "cloned_from", "created_at", "last_executed_at"]
    fields += [
        "node_count",
        "launched_node_count",
        "edge_count",
        *(f"{name}_count" for name in COUNTS),
    ]
    fields += ["total_execution_time_ms", "last_execution_time_ms", "memory_bytes"]
    expected = {field: getattr(statistics, field) for field in fields}
    expected["created_at"] = statistics.created_at.isoformat()
    assert json.loads(json.dumps(statistics.as_dict())) == expected


def test_the_dates_are_in_utc_and_follow_the_events():
    def now():
        time.sleep(0.02)  # Longer than a tick of the system's coarse clock.
        moment = datetime.now(timezone.utc)
        time.sleep(0.02)
        return moment

    start = now()
    counters = Counters()
    counters.replay()
    middle = now()
    counters.replay()
    statistics = counters.graph.statistics()
    assert start < statistics.created_at < middle < statistics.last_executed_at < now()
    assert statistics.created_at.utcoffset() == timedelta(0)


def test_the_gpu_time_of_every_replay_is_added_up():
    graph = paused(2)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(10):
        graph.replay()
    end.record()
    end.synchronize()
    statistics = graph.statistics()
    assert statistics.execution_count == 10
    assert 19.9 <= statistics.total_execution_time_ms <= start.elapsed_time(end) * 1.01
    assert 1.99 <= statistics.last_execution_time_ms <= statistics.total_execution_time_ms - 17.9


def test_reading_statistics_does_not_wait_for_a_replay():
    counters = Counters()
    counters.replay()
    finished = counters.graph.statistics().total_execution_time_ms
    kernel("pause")(args=[500_000])
    counters.graph.replay()
    statistics = counters.graph.statistics()
    assert not torch.cuda.current_stream().query()
    assert (statistics.execution_count, statistics.total_execution_time_ms) == (2, finished)
    torch.cuda.synchronize()


def test_memory_bytes_follows_what_the_graph_allocates():
    graph = capture(lambda: torch.ones(2**23, device="cuda"))
    assert 2**25 <= graph.statistics().memory_bytes < 2**26
    graph.reset()
    assert graph.statistics().memory_bytes == 0


def test_a_capture_of_the_same_shape_updates_the_executable_in_place():
    counters = Counters()
    assert counters.replay() == (1, 1)
    executable = counters.graph.raw_cuda_graph_exec()
    for step in (2, 3):
        counters.capture(step)
        assert counters.replay() == (step, step)
    assert counts(counters.graph) == {"execution": 3, "instantiation": 1, "update": 2}
    assert counters.graph.raw_cuda_graph_exec() == executable


def test_a_capture_of_another_shape_instantiates_anew():
    counters = Counters()
    counters.replay()
    counters.capture(step=2, extra=True)
    assert counters.replay() == (2, 2)
    assert counts(counters.graph) == {"execution": 2, "instantiation": 2}
    assert counters.graph.statistics().node_count == 3


def test_a_failed_change_is_counted():
    graph = Counters().graph
    with pytest.raises(cg.GraphError):
        graph.nodes(region="absent").set_enabled(False)
    assert graph.statistics().error_count == 1


def test_a_clone_works_on_the_same_memory_with_its_own_executable_and_statistics():
    counters = Counters("original")
    counters.replay(), counters.replay()
    clone = counters.graph.clone("copy")
    assert (clone.name, clone.statistics().cloned_from) == ("copy", "original")
    assert counters.replay(clone) == (1, 1)
    assert counts(clone) == {"execution": 1, "instantiation": 1}
    assert counts(counters.graph)["execution"] == 2
    assert clone.raw_cuda_graph_exec() != counters.graph.raw_cuda_graph_exec()
    assert clone.pool() == counters.graph.pool()


def test_a_clone_outlives_the_original_and_its_next_capture():
    x, out = zeros(2**20), zeros(2**20)
    graph = capture(lambda: out.copy_((x + 1) * 2))
    clone = graph.clone()
    with graph.capture():
        out.copy_((x + 5) * 2)
    del graph
    gc.collect()
    torch.cuda.empty_cache()
    clone.replay()
    assert out.unique().tolist() == [2]


def test_a_wrappers_graph_counts_its_replays_and_hides_its_copies(no_grad):
    fast = cg.graphed(mlp())
    for x in batches():
        fast(x)
    torch.cuda.synchronize()
    (graph,) = cg.graphs(fast)
    statistics = graph.statistics()
    assert statistics.execution_count == cg.explain(fast).replays == CALLS - 2
    assert statistics.total_execution_time_ms > 0
    assert statistics.node_count == len(graph.nodes())
    assert {node.module for node in graph.nodes()} == {"0", "1", "2"}


def test_the_time_of_replays_stays_counted_when_their_fused_form_is_replaced():
    total, graph, times = torch.ones(4, device="cuda"), cg.Graph(), [0.0]
    for _ in range(5):
        with graph.capture():
            total.add_(1).sin_()
        graph.optimize(fuse=True)
        assert graph.statistics().total_execution_time_ms == pytest.approx(times[-1])
        for _ in range(3):
            graph.replay()
            torch.cuda.synchronize()
        times.append(graph.statistics().total_execution_time_ms)
        assert times[-1] > times[-2]
