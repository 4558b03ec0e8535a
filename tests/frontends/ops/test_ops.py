"""torch.ops.cudagraph_ext, from Python, from TorchScript and under torch.compile."""

from datetime import datetime

import pytest
import torch
import torchscript
from graph_samples import Counters, cluster_probe, priorities, require_clusters, zeros
from programs import assert_same_bits, batches, mlp

import torch_cudagraph_ext as cg

gpu = pytest.mark.gpu
ops = torch.ops.cudagraph_ext
# Which of the two a C++ operator's error becomes is up to torch.
BAD_ARGUMENT = (ValueError, RuntimeError)
FILTERS = "*, str? op=None, str? module=None, str? region=None, str? kernel=None"
SCHEMAS = [
    'capture_begin(str name, str mode="thread_local") -> ()',
    "capture_end(str name, Tensor[]? inputs=None, Tensor[]? outputs=None) -> ()",
    "region_begin(str region) -> ()",
    "region_end() -> ()",
    "replay(str name) -> ()",
    "run(str name, Tensor[] inputs) -> Tensor[]",
    f"set_enabled(str name, bool enabled, {FILTERS}) -> int",
    f"enabled(str name, {FILTERS}) -> bool[]",
    f"set_priority(str name, int priority, {FILTERS}) -> int",
    f"set_cluster_dimension(str name, int[3] dimension, {FILTERS}) -> int",
    f"set_cluster_scheduling_policy(str name, str policy, {FILTERS}) -> int",
    f"set_cooperative(str name, bool enabled, {FILTERS}) -> int",
    "optimize(str name, bool fuse=False) -> bool",
    "clone(str name, str new_name) -> ()",
    "statistics(str name) -> Dict(str, float)",
    "debug_dot_print(str name, str path, int flags=0) -> ()",
    "release(str name) -> ()",
]


@pytest.fixture
def name(request):
    """A name for this test's graph, which is released afterwards."""
    name = request.node.name
    yield name
    if name in [graph.name for graph in cg.graphs()]:
        ops.release(name)


def capture_mlp(name):
    model, x = mlp().requires_grad_(False), batches(1)[0]
    model(x)
    ops.capture_begin(name)
    ops.capture_end(name, [x], [model(x)])
    return model


def accumulate(name: str, a: torch.Tensor, b: torch.Tensor) -> list[bool]:
    torch.ops.cudagraph_ext.capture_begin(name)
    a.add_(1)
    torch.ops.cudagraph_ext.region_begin("update")
    b.add_(a)
    torch.ops.cudagraph_ext.region_end()
    torch.ops.cudagraph_ext.capture_end(name)
    for step in range(6):
        torch.ops.cudagraph_ext.set_enabled(name, step % 3 == 1, region="update")
        torch.ops.cudagraph_ext.replay(name)
    return torch.ops.cudagraph_ext.enabled(name)


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.split("(")[0])
def test_the_schema_is_the_published_one(schema):
    assert str(getattr(ops, schema.split("(")[0]).default._schema) == f"cudagraph_ext::{schema}"


@pytest.mark.parametrize("op", ["replay", "enabled", "optimize", "statistics", "capture_end"])
def test_an_unknown_name_is_an_error_that_gives_it(op):
    with pytest.raises(RuntimeError, match="no such step"):
        getattr(ops, op)("no such step")


def test_ending_a_region_that_was_not_begun_is_an_error():
    with pytest.raises(RuntimeError, match="region"):
        ops.region_end()


def test_an_unknown_mode_is_an_error_that_lists_the_modes():
    with pytest.raises(BAD_ARGUMENT, match="relaxed"):
        ops.capture_begin("unmade", "loose")


def test_torchscript_keeps_operators_that_return_nothing():
    graph = torchscript.script(accumulate).graph.copy()
    torch._C._jit_pass_dce(graph)
    for op in ("capture_begin", "region_begin", "region_end", "set_enabled", "replay"):
        assert f"cudagraph_ext::{op}(" in str(graph)


def test_compiled_code_breaks_its_graph_at_an_operator():
    pieces = []

    def backend(piece, _):
        pieces.append(piece.code)
        return piece.forward

    def function(x):
        x = x + 1
        ops.region_begin("between")
        x = x * 2
        torch.ops.cudagraph_ext.region_end.default()
        return x - 3

    assert torch.compile(function, backend=backend)(torch.ones(())).item() == 1
    assert len(pieces) == 3
    assert not any("cudagraph_ext" in code for code in pieces)


@gpu
@pytest.mark.parametrize("form", ["python", "script", "saved"])
def test_a_graph_is_captured_toggled_and_replayed(form, name):
    function = accumulate if form == "python" else torchscript.script(accumulate)
    if form == "saved":
        function = torchscript.reloaded(function)
    a, b = zeros(), zeros()
    assert function(name, a, b) == [True, False]
    assert (a.item(), b.item()) == (6, 2 + 5)
    assert ops.statistics(name)["instantiation_count"] == 1


@gpu
def test_compiled_code_keeps_replays_in_order_with_tensor_writes():
    counters = Counters("compiled")

    @torch.compile(backend="aot_eager")
    def function(a):
        a.fill_(2)
        ops.replay("compiled")
        seen = a * 10
        ops.set_enabled("compiled", False, region="a")
        ops.replay("compiled")
        ops.set_enabled("compiled", True, region="a")
        a.mul_(5)
        ops.replay("compiled")
        return seen + a

    assert [function(counters.a).item() for _ in range(2)] == [30 + 16] * 2


@gpu
@pytest.mark.parametrize("mode", ["global", "thread_local", "RELAXED"])
def test_a_graph_made_by_the_operators_is_a_graph_in_python(mode, name):
    x = zeros()
    ops.capture_begin(name, mode)
    x.add_(1)
    ops.capture_end(name)
    (graph,) = [graph for graph in cg.graphs() if graph.name == name]
    graph.replay()
    assert x.item() == 1
    assert graph.statistics().capture_mode == getattr(cg.CaptureMode, mode.upper())


@gpu
def test_run_copies_in_and_returns_fresh_outputs(name):
    model, inputs = capture_mlp(name), batches()
    assert_same_bits([ops.run(name, [x]) for x in inputs], [[model(x)] for x in inputs])


@gpu
@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda x: [], "1 input"),
        (lambda x: [x[:1]], r"\[4, 16\]"),
        (lambda x: [x.double()], "(?i)double|float64"),
        (lambda x: [x.cpu()], "cpu"),
    ],
    ids=["count", "shape", "dtype", "device"],
)
def test_run_refuses_inputs_unlike_the_captured_ones(spoil, told, name):
    model, x = capture_mlp(name), batches(1)[0]
    with pytest.raises(BAD_ARGUMENT, match=told):
        ops.run(name, spoil(x))
    assert ops.statistics(name)["execution_count"] == 0
    assert_same_bits(ops.run(name, [x]), [model(x)])


@gpu
def test_run_needs_the_tensors_from_capture_end():
    counters = Counters("bare")
    with pytest.raises(RuntimeError, match="input"):
        ops.run("bare", [counters.a])


@gpu
def test_each_filter_chooses_nodes(name):
    _model = capture_mlp(name)
    assert ops.set_priority(name, -1, module="1") == 1
    assert ops.set_priority(name, -1, op="aten::tanh") == 1
    assert ops.set_priority(name, -1, kernel="*tanh*") == 1
    assert ops.enabled(name, op="aten::tanh", module="0") == []
    with pytest.raises(RuntimeError, match="aten::linear in 2"):
        ops.set_enabled(name, False, module="1")


@gpu
def test_the_operators_reach_a_graph_made_in_python(tmp_path):
    counters = Counters("shared")
    assert ops.set_enabled("shared", False, region="a") == 1
    assert ops.set_priority("shared", -1) == 2
    ops.replay("shared")
    assert (counters.a.item(), counters.b.item()) == (0, 1)
    assert priorities(counters.graph.nodes()) == [-1, -1]
    assert ops.optimize("shared") is (counters.graph.statistics().optimization_count == 1)

    ops.debug_dot_print("shared", str(tmp_path / "ops.dot"), 1)
    counters.graph.debug_dot_print(tmp_path / "python.dot", cg.DebugPrintOptions(verbose=True))
    assert (tmp_path / "ops.dot").read_text() == (tmp_path / "python.dot").read_text()
    with pytest.raises(BAD_ARGUMENT, match="flags"):
        ops.debug_dot_print("shared", str(tmp_path / "ops.dot"), 1 << 16)


@gpu
def test_cluster_and_cooperative_attributes_are_set():
    require_clusters()
    clustered, cooperative = cluster_probe(name="clustered"), cluster_probe(name="cooperative")
    assert ops.set_cluster_dimension("clustered", [4, 2, 1]) == 1
    assert ops.set_cluster_scheduling_policy("clustered", "Spread") == 1
    assert ops.set_cooperative("cooperative", True) == 1
    ops.replay("clustered")
    assert clustered.shape.tolist() == [4, 2, 1]
    policy = clustered.graph.nodes()[0].attribute(cg.AttributeKind.CLUSTER_SCHEDULING_POLICY)
    assert policy.cluster_scheduling_policy_preference == cg.ClusterSchedulingPolicy.SPREAD
    assert cooperative.graph.nodes()[0].attribute(cg.AttributeKind.COOPERATIVE).cooperative_enabled
    with pytest.raises(BAD_ARGUMENT, match="load_balancing"):
        ops.set_cluster_scheduling_policy("clustered", "tight")


@gpu
def test_statistics_give_every_number():
    counters = Counters("counted")
    counters.replay()
    numbers, fields = ops.statistics("counted"), counters.graph.statistics().as_dict()
    plain = {field: value for field, value in fields.items() if type(value) in (int, float)}
    assert len(plain) == 11
    assert {field: numbers[field] for field in plain} == plain
    for date in ("created_at", "last_executed_at"):
        assert numbers[date] == pytest.approx(
            datetime.fromisoformat(fields[date]).timestamp(), abs=1e-3
        )


@gpu
def test_a_clone_runs_after_the_original_is_released(name):
    model, x = capture_mlp("released"), batches(1)[0]
    ops.clone("released", name)
    ops.release("released")
    assert "released" not in [graph.name for graph in cg.graphs()]
    with pytest.raises(RuntimeError, match="released"):
        ops.replay("released")
    assert_same_bits(ops.run(name, [x]), [model(x)])


@gpu
def test_capturing_a_name_again_updates_it(name):
    _first = capture_mlp(name)
    model, x = capture_mlp(name), batches(1)[0]
    assert_same_bits(ops.run(name, [x]), [model(x)])
    assert ops.statistics(name)["update_count"] == 1


@gpu
def test_release_abandons_a_capture_that_was_left_open():
    x = zeros()
    ops.capture_begin("left open")
    x.add_(1)
    ops.release("left open")
    assert not torch.cuda.is_current_stream_capturing()
    assert x.item() == 0
