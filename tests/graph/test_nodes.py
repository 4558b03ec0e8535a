"""Finding nodes by name, and what they say about themselves."""

import pytest
import torch
from graph_samples import Counters, Net, capture, captured_net, cluster_probe, zeros
from programs import batches

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.gpu
LEAVES = {"encoder.0", "encoder.1", "encoder.2", "head", "side"}


def modules(nodes):
    return {node.module for node in nodes}


def test_nodes_carry_their_operator_and_module_in_the_order_of_capture():
    nodes = captured_net().graph.nodes()
    assert list(dict.fromkeys((node.op, node.module) for node in nodes)) == [
        ("aten::linear", "encoder.0"),
        ("aten::tanh", "encoder.1"),
        ("aten::linear", "encoder.2"),
        ("aten::linear", "head"),
        ("aten::sigmoid", "side"),
    ]
    assert [node.index for node in nodes] == list(range(len(nodes)))
    assert [node.dependencies for node in nodes] == [[], *([i] for i in range(len(nodes) - 1))]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, LEAVES),
        ({"module": "encoder"}, {"encoder.0", "encoder.1", "encoder.2"}),
        ({"module": "encoder.[12]"}, {"encoder.1", "encoder.2"}),
        ({"module": "enc"}, set()),
        ({"module": "????"}, {"head", "side"}),
        ({"op": "aten::linear"}, {"encoder.0", "encoder.2", "head"}),
        ({"op": "tanh"}, {"encoder.1"}),
        ({"op": "aten::lin*", "module": "encoder"}, {"encoder.0", "encoder.2"}),
        ({"kernel": "*sigmoid*"}, {"side"}),
        ({"kind": "Kernel"}, LEAVES),
        ({"kind": "host"}, set()),
        ({"index": 0}, {"encoder.0"}),
    ],
)
def test_filters_choose_nodes(filters, expected):
    assert modules(captured_net().graph.nodes(**filters)) == expected


def test_a_selection_is_a_sequence():
    nodes = Counters().graph.nodes()
    assert (len(nodes), nodes[0].region, nodes[-1].region) == (2, "a", "b")
    assert list(nodes) == [nodes[0], nodes[1]]
    assert list(nodes[1:]) == [nodes[1]]
    with pytest.raises(IndexError):
        nodes[2]


@pytest.mark.parametrize("filters", [{"modul": "head"}, {"module": 3}, {"index": "0"}], ids=str)
def test_a_filter_of_the_wrong_name_or_type_is_refused(filters):
    with pytest.raises(TypeError):
        Counters().graph.nodes(**filters)


def test_a_users_kernel_shows_its_name_and_launch_shape():
    (node,) = cluster_probe().graph.nodes()
    assert (node.kind, node.kernel, node.op) == ("kernel", "cluster_shape", "")
    assert (node.grid, node.block, node.shared_memory) == ((8, 4, 2), (32, 1, 1), 64)


def test_kernel_names_are_demangled():
    assert "at::native::" in Counters().graph.nodes()[0].kernel


def test_a_copy_has_no_launch_shape():
    a, b = zeros(8), zeros(8)
    (node,) = capture(lambda: b.copy_(a)).nodes()
    assert (node.kind, node.op) == ("memcpy", "aten::copy_")
    assert (node.kernel, node.grid, node.block, node.shared_memory) == (None,) * 4


def test_regions_nest():
    x, graph = zeros(), cg.Graph()
    with graph.capture():
        with cg.region("outer"):
            x.add_(1)
            with cg.region("inner"):
                x.add_(1)
        x.add_(1)
    assert [node.region for node in graph.nodes()] == ["outer", "outer.inner", ""]
    assert [node.index for node in graph.nodes(region="outer")] == [0, 1]


def test_a_region_ends_when_its_block_raises():
    x = zeros()
    with pytest.raises(KeyError), cg.region("left"):
        raise KeyError
    assert capture(lambda: x.add_(1)).nodes()[0].region == ""


def test_backward_nodes_carry_their_forwards_module():
    model, x = Net().cuda(), torch.randn(4, 16, device="cuda")

    def step():
        loss = sum(output.sum() for output in model(x))
        with cg.region("backward"):
            loss.backward()

    step()
    graph = capture(step)
    assert modules(graph.nodes(op="aten::tanh_backward")) == {"encoder.1"}
    assert modules(graph.nodes(op="aten::sigmoid_backward")) == {"side"}
    assert modules(graph.nodes(op="aten::mm", region="backward")) == {
        "encoder.0",
        "encoder.2",
        "head",
    }


def test_a_wrappers_graph_has_the_same_names(no_grad):
    fast = cg.graphed(Net().cuda())
    for x in batches():
        fast(x)
    (graph,) = cg.graphs(fast)
    assert modules(graph.nodes()) == LEAVES
    with pytest.raises(cg.GraphError, match="wrapper"):
        graph.replay()


def test_a_training_wrappers_backward_graph_has_the_forwards_modules():
    fast = cg.graphed(Net().cuda())
    for x in batches():
        sum(output.sum() for output in fast(x)).backward()
    found = [node for graph in cg.graphs(fast) for node in graph.nodes(op="aten::tanh_backward")]
    assert modules(found) == {"encoder.1"}


def test_a_node_keeps_its_graph_alive():
    counters = Counters()
    node = counters.graph.nodes()[1]
    del counters.graph
    assert (node.region, node.enabled) == ("b", True)
