"""Kernel attributes: the values, and what the driver holds after they are set."""

import pytest
import torch
from graph_samples import (
    USE_NODE_PRIORITY,
    Counters,
    Net,
    capture,
    cluster_probe,
    driver_attributes,
    executable_flags,
    kernel,
    priorities,
    require_clusters,
    zeros,
)
from programs import assert_same_bits, batches

import torch_cudagraph_ext as cg
from torch_cudagraph_ext import AttributeKind as Kind
from torch_cudagraph_ext import ClusterSchedulingPolicy as Policy
from torch_cudagraph_ext import KernelNodeAttribute as Attribute

gpu = pytest.mark.gpu
# Each with the words in which the driver holds it.
VALUES = [
    (Attribute.priority(-1), (-1,)),
    (Attribute.cooperative(True), (1,)),
    (Attribute.cluster_dimension(2, 2, 2), (2, 2, 2)),
    (Attribute.cluster_scheduling_policy(Policy.SPREAD), (1,)),
    (Attribute.cluster_scheduling_policy(Policy.LOAD_BALANCING), (2,)),
]


def test_the_enumerations_have_cudas_numbers():
    kinds = [
        Kind.COOPERATIVE,
        Kind.CLUSTER_DIMENSION,
        Kind.CLUSTER_SCHEDULING_POLICY,
        Kind.PRIORITY,
    ]
    assert [kind.value for kind in kinds] == [2, 4, 5, 8]
    assert [p.value for p in (Policy.DEFAULT, Policy.SPREAD, Policy.LOAD_BALANCING)] == [0, 1, 2]


def test_each_attribute_holds_its_kind_and_value():
    priority, cooperative = Attribute.priority(-3), Attribute.cooperative(True)
    cluster, policy = Attribute.cluster_dimension(4, 2), VALUES[3][0]
    assert (priority.attribute, priority.int_value) == (Kind.PRIORITY, -3)
    assert (cooperative.attribute, cooperative.cooperative_enabled) == (Kind.COOPERATIVE, True)
    assert not Attribute.cooperative(False).cooperative_enabled
    assert (cluster.attribute, cluster.x, cluster.y, cluster.z) == (Kind.CLUSTER_DIMENSION, 4, 2, 1)
    assert policy.attribute == Kind.CLUSTER_SCHEDULING_POLICY
    assert policy.cluster_scheduling_policy_preference == Policy.SPREAD


def test_attributes_are_immutable_values():
    assert Attribute.priority(-1) == Attribute.priority(-1) != Attribute.priority(-2)
    assert Attribute.priority(1) != Attribute.cooperative(True)
    assert len({Attribute.priority(-1), Attribute.priority(-1)}) == 1
    assert "priority(-1)" in str(Attribute.priority(-1))
    assert len({str(value) for value, _ in VALUES}) == len(VALUES)
    with pytest.raises(AttributeError):
        Attribute.priority(-1).int_value = 0


@pytest.mark.parametrize("size", [(0,), (2, -1), (1, 1, 0), (2**40,)], ids=str)
def test_a_cluster_size_out_of_range_is_refused(size):
    with pytest.raises(ValueError, match="cluster"):
        Attribute.cluster_dimension(*size)


@pytest.mark.parametrize("priority", ["high", -1.5, None])
def test_a_priority_that_is_no_integer_is_refused(priority):
    with pytest.raises(TypeError):
        Attribute.priority(priority)


@gpu
def test_the_priority_range_is_the_devices():
    lowest, highest = cg.priority_range()
    assert lowest == 0 and highest <= torch.cuda.Stream.priority_range()[1] < 0


@gpu
@pytest.mark.parametrize(("value", "words"), VALUES, ids=str)
def test_an_attribute_reaches_the_driver_and_survives_a_clone_and_a_capture(value, words):
    def holders(graph):
        held = driver_attributes(graph, value.attribute)
        return sum(found[: len(words)] == words for found in held)

    if "cluster" in str(value):
        require_clusters()
    probe = cluster_probe()
    if holders(probe.graph):  # The driver gives a kernel with no cluster this policy.
        probe.graph.nodes().set_attribute(Attribute.cluster_scheduling_policy("load_balancing"))
    assert holders(probe.graph) == 0
    assert probe.graph.nodes().set_attribute(value) == 1
    clone = probe.graph.clone()
    with probe.graph.capture():
        probe.block()
    for graph in (probe.graph, clone):
        graph.replay()
        assert graph.nodes()[0].attribute(value.attribute) == value
        assert holders(graph) >= 1
    torch.cuda.synchronize()


@gpu
def test_the_executable_honours_priorities_only_while_a_node_has_one():
    counters = Counters()
    graph = counters.graph
    assert executable_flags(graph) == 0
    graph.nodes()[1].set_attribute(Attribute.priority(-1))
    assert counters.replay() == (1, 1)
    assert (priorities(graph.nodes()), executable_flags(graph)) == ([0, -1], USE_NODE_PRIORITY)
    graph.nodes().set_attribute(Attribute.priority(0))
    assert executable_flags(graph) == 0


@gpu
def test_a_clones_attributes_are_its_own():
    graph = Counters().graph
    clone = graph.clone()
    clone.nodes().set_attribute(Attribute.priority(-1))
    assert (priorities(graph.nodes()), priorities(clone.nodes())) == ([0, 0], [-1, -1])


@gpu
@pytest.mark.parametrize("priority", [0, -1])
def test_a_users_priority_beats_optimizes(priority):
    a, b = zeros(2**20), zeros()
    graph = capture(lambda: [a.sin_(), b.add_(1), a.cos_(), a.tan_()])
    graph.nodes(op="aten::cos_").set_attribute(Attribute.priority(priority))
    assert graph.optimize()
    assert priorities(graph.nodes(op="aten::cos_")) == [priority]


@gpu
@pytest.mark.parametrize("priority", [-99, 1])
def test_a_priority_out_of_range_gives_the_range_and_changes_nothing(priority):
    nodes = Counters().graph.nodes()
    with pytest.raises(ValueError, match=str(cg.priority_range()[1])):
        nodes.set_attribute(Attribute.priority(priority))
    assert priorities(nodes) == [0, 0]


@gpu
def test_the_kernel_runs_in_the_cluster_that_was_set_last():
    require_clusters()
    probe = cluster_probe()
    for size in [(4, 1, 1), (2, 2, 2), (1, 4, 1)]:
        probe.graph.nodes().set_attribute(Attribute.cluster_dimension(*size))
        probe.graph.replay()
        assert tuple(probe.shape.tolist()) == size
    with probe.graph.capture():
        probe.block()
    probe.shape.zero_()
    probe.graph.replay()
    assert probe.shape.tolist() == [1, 4, 1]


@gpu
def test_a_cluster_that_does_not_divide_one_grid_changes_no_node_unless_skipped():
    require_clusters()
    probe, shapes = kernel("cluster_shape"), torch.zeros(2, 3, dtype=torch.int32, device="cuda")
    even, odd = shapes
    graph = capture(lambda: [probe((8, 1, 1), args=[even]), probe((7, 1, 1), args=[odd])])
    with pytest.raises(cg.GraphError, match=r"node 1.*\(7, 1, 1\).*skip_unsupported"):
        graph.nodes().set_attribute(Attribute.cluster_dimension(2))
    graph.replay()
    assert shapes[:, 0].tolist() == [1, 1]
    assert graph.nodes().set_attribute(Attribute.cluster_dimension(2), skip_unsupported=True) == 1
    graph.replay()
    assert shapes[:, 0].tolist() == [2, 1]


@gpu
def test_a_cluster_too_large_for_the_gpu_changes_nothing():
    probe = cluster_probe(grid=(64, 1, 1))
    with pytest.raises(cg.GraphError, match="cluster"):
        probe.graph.nodes().set_attribute(Attribute.cluster_dimension(64))
    probe.graph.replay()
    assert max(probe.shape.tolist()) <= 1


@gpu
def test_a_grid_too_large_for_cooperative_launch_changes_nothing():
    probe = cluster_probe(grid=(100_000, 1, 1))
    with pytest.raises(cg.GraphError, match="cooperative"):
        probe.graph.nodes().set_attribute(Attribute.cooperative(True))
    probe.graph.replay()
    torch.cuda.synchronize()
    assert not probe.graph.nodes()[0].attribute(Kind.COOPERATIVE).cooperative_enabled


@gpu
def test_only_kernels_have_attributes():
    a, b = zeros(8), zeros(8)
    graph = capture(lambda: b.copy_(a).add_(1))
    assert graph.nodes().set_attribute(Attribute.priority(-1)) == 1
    with pytest.raises(cg.GraphError, match="memcpy"):
        graph.nodes()[0].attribute(Kind.PRIORITY)
    with pytest.raises(cg.GraphError, match="kernel"):
        graph.nodes()[0].set_attribute(Attribute.priority(-1))


@gpu
def test_a_wrapper_gives_its_attributes_to_every_graph_that_it_captures(no_grad):
    model = Net().cuda()
    rules = [({"module": "encoder.*"}, Attribute.priority(-2))]
    fast = cg.graphed(model, attributes=rules, optimize=False)
    for x in batches(rows=4) + batches(rows=8):
        assert_same_bits(fast(x), model(x))
    assert len(cg.graphs(fast)) == 2
    for graph in cg.graphs(fast):
        assert set(priorities(graph.nodes(module="encoder"))) == {-2}
        assert set(priorities(graph.nodes(module="head"))) == {0}
        assert executable_flags(graph) == USE_NODE_PRIORITY


@gpu
def test_a_wrapper_stays_right_after_an_attribute_is_set_on_its_graph(no_grad):
    model = Net().cuda()
    fast = cg.graphed(model)
    for x in batches():
        fast(x)
    (graph,) = cg.graphs(fast)
    graph.nodes(module="side").set_attribute(Attribute.priority(-2))
    for x in batches(40):
        assert_same_bits(fast(x), model(x))
    assert priorities(graph.nodes(module="side")) == [-2]


@pytest.mark.parametrize(
    "rule",
    [({"modul": "head"}, Attribute.priority(-1)), ({}, -1), Attribute.priority(-1)],
    ids=["filter", "value", "pair"],
)
def test_a_malformed_rule_is_refused_when_the_wrapper_is_made(rule):
    with pytest.raises((TypeError, ValueError)):
        cg.graphed(Net(), attributes=[rule])
