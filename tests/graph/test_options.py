"""The backend options: how they are set, and the effect of each."""

import contextlib
import ctypes
import dataclasses
import gc
import inspect
import os
import subprocess
import sys

import pytest
import torch
from graph_samples import (
    USE_NODE_PRIORITY,
    Counters,
    capture,
    captured_net,
    driver,
    executable_flags,
    kernel,
    paused,
    priorities,
    zeros,
)
from programs import (
    CALLS,
    SEGMENT_CALLS,
    TwoBlocks,
    assert_same_bits,
    batches,
    mlp,
    run_in_fresh_process,
)

import torch_cudagraph_ext as cg
from torch_cudagraph_ext import DeviceSelectionStrategy as Strategy

gpu = pytest.mark.gpu
# For each option: its default, another value, and that value as a user may spell it in a shell.
OPTIONS = {
    "enable_cuda_graphs": (True, False, "0"),
    "enable_stream_capture": (True, False, "false"),
    "enable_memory_pooling": (True, False, "False"),
    "enable_error_checking": (True, False, "OFF"),
    "enable_synchronous_execution": (False, True, "1"),
    "log_kernel_launches": (False, True, "true"),
    "default_stream_priority": (0, -1, "-1"),
    "enable_unified_memory": (False, True, "TRUE"),
    "enable_multi_device": (False, True, "yes"),
    "device_selection_strategy": (Strategy.DEFAULT, Strategy.MOST_MEMORY, "most_memory"),
    "preferred_device_id": (0, 1, "1"),
}
DEFAULTS = {field: values[0] for field, values in OPTIONS.items()}
CHANGED = {field: values[1] for field, values in OPTIONS.items()}


def current():
    return {field: getattr(cg.options(), field) for field in OPTIONS}


def replays_of(fast, inputs):
    before = cg.explain(fast).replays
    for x in inputs:
        assert_same_bits(fast(x), cg.unwrap(fast)(x))
    return cg.explain(fast).replays - before


@pytest.mark.parametrize("field", OPTIONS)
def test_configure_changes_one_option_and_a_block_restores_it(field):
    if field == "preferred_device_id" and torch.cuda.device_count() == 1:
        pytest.skip("there is no other GPU to prefer")
    assert current() == DEFAULTS
    with pytest.raises(KeyError), cg.configure(**{field: CHANGED[field]}):
        assert current() == {**DEFAULTS, field: CHANGED[field]}
        raise KeyError
    assert current() == DEFAULTS


def test_configure_without_a_block_lasts_and_leaves_earlier_snapshots_alone():
    before = cg.options()
    cg.configure(log_kernel_launches=True)
    assert (before.log_kernel_launches, cg.options().log_kernel_launches) == (False, True)
    with pytest.raises(AttributeError):
        before.log_kernel_launches = True


def test_a_strategy_may_be_given_by_name():
    cg.configure(device_selection_strategy="Fastest_Clock")
    assert cg.options().device_selection_strategy == Strategy.FASTEST_CLOCK


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"enable_graphs": False}, "enable_cuda_graphs"),
        ({"enable_cuda_graphs": "maybe"}, "enable_cuda_graphs"),
        ({"device_selection_strategy": "best"}, "(?i)most_memory"),
        ({"preferred_device_id": -1}, "preferred_device_id"),
        ({"default_stream_priority": "high"}, "default_stream_priority"),
        pytest.param({"default_stream_priority": -99}, "default_stream_priority", marks=gpu),
    ],
    ids=str,
)
def test_a_bad_option_is_explained_and_changes_nothing(fields, told):
    with pytest.raises((TypeError, ValueError), match=told):
        cg.configure(log_kernel_launches=True, **fields)
    assert current() == DEFAULTS


def check_that_every_option_has_changed():
    assert current() == CHANGED


def test_every_option_has_an_environment_variable():
    env = {f"CUDAGRAPH_EXT_{field.upper()}": values[2] for field, values in OPTIONS.items()}
    env["CUDA_VISIBLE_DEVICES"] = ""  # With no GPU in sight, any device id passes.
    run_in_fresh_process(check_that_every_option_has_changed, env=env)


def test_a_bad_environment_variable_is_named_with_the_good_values():
    variable = "CUDAGRAPH_EXT_DEVICE_SELECTION_STRATEGY"
    done = subprocess.run(
        [sys.executable, "-c", "import torch_cudagraph_ext as cg; cg.options()"],
        env={**os.environ, variable: "best"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    message = done.stderr.strip().splitlines()[-1]
    assert message.startswith("ValueError") and variable in message
    assert "most_memory" in message.lower()


@gpu
def test_without_cuda_graphs_wrappers_run_eagerly_and_a_capture_is_an_error(no_grad):
    fast = cg.graphed(mlp())
    assert replays_of(fast, batches()) > 0
    with cg.configure(enable_cuda_graphs=False):
        assert replays_of(fast, batches()) == 0
        with pytest.raises(cg.GraphError, match="enable_cuda_graphs"):
            Counters()
    assert replays_of(fast, batches()) == CALLS


@gpu
def test_without_stream_capture_old_graphs_replay_and_no_new_one_is_made(no_grad):
    fast, counters = cg.graphed(mlp()), Counters()
    replays_of(fast, batches())
    with cg.configure(enable_stream_capture=False):
        assert replays_of(fast, batches()) == CALLS
        assert replays_of(fast, batches(rows=8)) == 0
        with pytest.raises(cg.GraphError, match="enable_stream_capture"):
            counters.capture()
        assert counters.replay() == (1, 1)
    assert replays_of(fast, batches(rows=8)) > 0


@gpu
@pytest.mark.parametrize(("pooling", "pools"), [(True, 1), (False, 2)])
def test_memory_pooling_decides_whether_a_wrappers_graphs_share_a_pool(pooling, pools, no_grad):
    cg.configure(enable_memory_pooling=pooling)
    fast = cg.graphed(mlp())
    replays_of(fast, batches(rows=4) + batches(rows=8))
    first, second = cg.graphs(fast)
    assert len({first.pool(), second.pool()}) == pools


@gpu
def test_error_checking_finds_a_tensor_that_is_gone():
    # `neighbour` keeps the segment mapped, so that the unchecked replay reads harmless memory.
    source, neighbour = torch.ones(3, 5, device="cuda"), zeros()
    graph = cg.Graph("orphaned")
    with graph.capture():
        neighbour.copy_(source.sum())
    graph.replay()
    del source
    gc.collect()
    with pytest.raises(cg.GraphError, match=r"'orphaned'.*\[3, 5\]"):
        graph.replay()
    with cg.configure(enable_error_checking=False):
        graph.replay()
    torch.cuda.synchronize()
    assert (graph.statistics().execution_count, graph.statistics().error_count) == (2, 1)


@gpu
def test_a_wrappers_guards_stay_on_without_error_checking(no_grad):
    cg.configure(enable_error_checking=False)
    model = mlp()
    fast = cg.graphed(model)
    replays_of(fast, batches())
    model[0].weight.data = model[0].weight * 2
    assert replays_of(fast, batches()) > 0


@gpu
def test_synchronous_execution_makes_a_replay_wait():
    graph, stream = paused(300), torch.cuda.current_stream()
    graph.replay()
    assert not stream.query()
    cg.configure(enable_synchronous_execution=True)
    graph.replay()
    assert stream.query()


@gpu
def test_synchronous_execution_makes_a_wrapped_call_wait(no_grad):
    fast, x = cg.graphed(mlp()), batches(1)[0]
    replays_of(fast, batches())
    cg.configure(enable_synchronous_execution=True)
    kernel("pause")(args=[100_000])
    fast(x)
    assert torch.cuda.current_stream().query()


def fault_in_a_replay():
    counters, faulty = Counters("later"), capture(kernel("fault"), "faulty")
    with cg.configure(enable_synchronous_execution=True):
        with pytest.raises(cg.GraphError, match="'faulty'"):
            faulty.replay()
    with pytest.raises(cg.GraphError, match="'later'"):
        counters.graph.replay()
    assert faulty.statistics().error_count == 1
    os._exit(0)  # The context is lost, and torch cannot free its tensors any more.


@gpu
def test_a_fault_is_raised_by_the_synchronous_replay_that_caused_it():
    run_in_fresh_process(fault_in_a_replay)


@gpu
def test_the_log_lists_the_enabled_kernels_of_each_replay(capfd):
    net = captured_net("logged")
    net.graph.nodes(module="side").set_enabled(False)
    net.graph.replay()
    assert "logged" not in capfd.readouterr().err
    cg.configure(log_kernel_launches=True)
    net.graph.replay()
    log = capfd.readouterr().err
    (line,) = [line for line in log.splitlines() if "aten::tanh" in line]
    (node,) = net.graph.nodes(op="aten::tanh")
    assert all(str(part) in line for part in ("encoder.1", node.grid, node.block))
    assert "logged" in log and "sigmoid" not in log


@gpu
def test_the_default_stream_priority_reaches_every_kernel_and_the_executable():
    with cg.configure(default_stream_priority=-2):
        counters = Counters()
    assert priorities(counters.graph.nodes()) == [-2, -2]
    assert executable_flags(counters.graph) == USE_NODE_PRIORITY
    counters.capture()
    assert (priorities(counters.graph.nodes()), executable_flags(counters.graph)) == ([0, 0], 0)


@gpu
@pytest.mark.parametrize("unified", [False, True])
def test_unified_memory_makes_graph_memory_managed(unified):
    x, managed, is_managed = zeros(16), ctypes.c_uint(), ctypes.c_int(8)
    cg.configure(enable_unified_memory=unified)
    graph = cg.Graph()
    with graph.capture():
        y = x + 2
    graph.replay()
    driver("cuPointerGetAttribute", ctypes.byref(managed), is_managed, y.data_ptr())
    assert (bool(managed.value), y.sum().item()) == (unified, 32)


class Spread(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp().to("cuda:0"), mlp().to("cuda:1")

    def forward(self, x):
        return self.second(self.first(x).to("cuda:1"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning")
@pytest.mark.parametrize("multi_device", [False, True])
def test_multi_device_decides_whether_a_spread_model_gets_segments(multi_device, no_grad):
    cg.configure(enable_multi_device=multi_device)
    fast = cg.graphed(Spread())
    replays_of(fast, batches(SEGMENT_CALLS))
    assert {graph.device.index for graph in cg.graphs(fast)} == ({0, 1} if multi_device else set())
    assert multi_device or "enable_multi_device" in str(cg.explain(fast))


class Straddling(TwoBlocks):
    """Views a tensor that is labelled as the next GPU's. A view needs no such GPU to exist."""

    def __init__(self):
        super().__init__()
        self.memory = torch.zeros(4, device="cuda")
        device = torch.device("cuda", 1)
        storage = torch._C._construct_storage_from_data_pointer(self.memory.data_ptr(), device, 16)
        layout = {"size": (4,), "stride": (1,), "storage_offset": 0, "dtype": torch.float32}
        self.remote = torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)

    def between(self, hidden):
        return hidden * len(self.remote.view(2, 2))


@gpu
@pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning")
@pytest.mark.parametrize("multi_device", [False, True])
def test_multi_device_decides_whether_a_call_that_meets_two_devices_is_split(multi_device, no_grad):
    cg.configure(enable_multi_device=multi_device)
    fast = cg.graphed(Straddling())
    assert (replays_of(fast, batches(SEGMENT_CALLS)) > 0) == multi_device
    report = cg.explain(fast)
    assert [it.module for it in report.segments] == (["first", "second"] if multi_device else [])
    assert [reason.cause for reason in report.reasons] == ["uses more than one GPU"]


@gpu
def test_the_default_strategy_chooses_the_preferred_device():
    count = torch.cuda.device_count()
    cg.configure(preferred_device_id=count - 1)
    assert cg.select_device() == count - 1
    with pytest.raises(ValueError, match="preferred_device_id"):
        cg.configure(preferred_device_id=count)


@gpu
@pytest.mark.parametrize(
    ("strategy", "score"),
    [
        (Strategy.HIGHEST_COMPUTE_CAPABILITY, lambda device: (device.major, device.minor)),
        (Strategy.MOST_MEMORY, lambda device: device.total_memory),
        (Strategy.FASTEST_CLOCK, lambda device: device.clock_rate),
    ],
    ids=["capability", "memory", "clock"],
)
def test_another_strategy_chooses_the_best_device_whatever_is_preferred(strategy, score):
    count = torch.cuda.device_count()
    scores = [score(torch.cuda.get_device_properties(i)) for i in range(count)]
    cg.configure(device_selection_strategy=strategy, preferred_device_id=count - 1)
    assert scores[cg.select_device()] == max(scores)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_a_capture_and_a_choice_of_device_say_so():
    for attempt in (cg.select_device, cg.priority_range, lambda: capture(contextlib.nullcontext)):
        with pytest.raises(cg.GraphError, match="GPU|CUDA device"):
            attempt()


def test_an_editor_can_complete_every_option():
    names = [field.name for field in dataclasses.fields(cg.BackendOptions)]
    assert list(inspect.signature(cg.configure).parameters) == [*names, "unknown"]
