"""Switching nodes off and on in the executable."""

import ctypes

import pytest
import torch
from graph_samples import (
    USE_NODE_PRIORITY,
    Counters,
    capture,
    captured_net,
    driver_nodes,
    executable_flags,
    libcuda,
    zeros,
)
from programs import assert_same_bits, batches, mlp

import torch_cudagraph_ext as cg

gpu = pytest.mark.gpu


def test_a_state_made_by_hand_holds_its_fields_and_cannot_change():
    state = cg.ExecNodeState(False, 8, index=3)
    assert (state.enabled, state.flags, state.index) == (False, 8, 3)
    assert (state.node, state.has_node, state.node_text) == (None, False, "")
    assert "\n" not in str(state)
    assert str(state) != str(cg.ExecNodeState(True, 8, index=3))
    with pytest.raises(AttributeError):
        state.enabled = True


@gpu
def test_a_disabled_node_is_skipped_with_no_new_executable():
    counters = Counters()
    nodes = counters.graph.nodes(region="a")
    for enabled in (True, False, False, True):
        nodes.set_enabled(enabled)
        assert counters.replay() == (int(enabled), 1)
    assert counters.graph.statistics().instantiation_count == 1


@gpu
def test_one_node_is_toggled_through_its_property():
    counters = Counters()
    counters.graph.nodes()[1].enabled = False
    assert [node.enabled for node in counters.graph.nodes()] == [True, False]
    assert counters.replay() == (1, 0)


@gpu
def test_a_copy_can_be_disabled():
    a, b = torch.ones(8, device="cuda"), zeros(8)
    graph = capture(lambda: b.copy_(a))
    graph.nodes(kind="memcpy").set_enabled(False)
    graph.replay()
    assert b.sum().item() == 0


@gpu
def test_a_toggle_does_not_reach_replays_that_are_launched_already():
    counters = Counters()
    nodes = counters.graph.nodes(region="a")
    for step in range(100):
        nodes.set_enabled(step % 4 == 3)
        counters.graph.replay()
    assert (counters.a.item(), counters.b.item()) == (25, 100)


@gpu
def test_states_are_snapshots_numbered_within_the_selection():
    graph = Counters().graph
    nodes = graph.nodes(region="b")
    (before,) = nodes.states()
    nodes.set_enabled(False)
    nodes.set_attribute(cg.KernelNodeAttribute.priority(-1))
    (after,) = nodes.states()
    assert (before.enabled, after.enabled, nodes[0].state().enabled) == (True, False, False)
    assert (before.flags, after.flags) == (0, USE_NODE_PRIORITY)
    assert after.flags == executable_flags(graph)
    assert (after.index, after.node.index, after.has_node) == (0, 1, True)
    assert "aten::add_" in after.node_text
    assert [state.index for state in graph.nodes().states()] == [0, 1]


@gpu
def test_states_come_from_the_driver():
    graph = Counters().graph
    executable = ctypes.c_void_p(graph.raw_cuda_graph_exec())
    for handle in driver_nodes(graph):
        libcuda().cuGraphNodeSetEnabled(executable, ctypes.c_void_p(handle), 0)
    assert [state.enabled for state in graph.nodes().states()] == [False, False]


@gpu
def test_a_toggle_that_starves_a_reader_names_it_and_changes_nothing(no_grad):
    net = captured_net("starved")
    with pytest.raises(cg.GraphError, match=r"'starved'.*aten::linear in encoder\.2"):
        net.graph.nodes(module="encoder.[01]").set_enabled(False)
    assert all(node.enabled for node in net.graph.nodes())
    net.graph.replay()
    assert_same_bits(net.outputs, net.model(net.x))


@gpu
def test_an_update_in_place_does_not_hide_a_missing_writer():
    x, out = zeros(8), zeros(8)
    graph = capture(lambda: out.copy_(x.cos().relu_()))
    with pytest.raises(cg.GraphError, match="aten::relu_"):
        graph.nodes(op="aten::cos").set_enabled(False)
    assert len(graph.nodes(op="aten::cos").with_dependents()) == 3
    graph.nodes(op="aten::relu_").set_enabled(False)


@gpu
def test_force_overrides_the_refusal():
    nodes = captured_net().graph.nodes(module="encoder.1")
    nodes.set_enabled(False, force=True)
    assert not nodes[0].enabled


@gpu
def test_with_dependents_adds_exactly_the_readers():
    graph = captured_net().graph
    assert {node.module for node in graph.nodes(module="head").with_dependents()} == {"head"}
    graph.nodes(module="encoder.2").with_dependents().set_enabled(False)
    assert {node.module for node in graph.nodes() if node.enabled} == {"encoder.0", "encoder.1"}


@gpu
def test_a_reader_cannot_be_enabled_before_its_writer():
    graph = captured_net().graph
    graph.nodes(module="encoder.2").with_dependents().set_enabled(False)
    with pytest.raises(cg.GraphError, match="aten::sigmoid in side"):
        graph.nodes(module="side").set_enabled(True)


@gpu
def test_changing_an_empty_selection_lists_near_matches():
    with pytest.raises(cg.GraphError, match=r"encodr.*encoder"):
        captured_net().graph.nodes(module="encodr").set_enabled(False)


@gpu
def test_a_clone_inherits_toggles_and_then_has_its_own():
    counters = Counters()
    counters.graph.nodes(region="a").set_enabled(False)
    clone = counters.graph.clone()
    assert counters.replay(clone) == (0, 1)
    clone.nodes().set_enabled(True)
    clone.nodes(region="b").set_enabled(False)
    assert (counters.replay(clone), counters.replay()) == ((1, 0), (0, 1))


@gpu
@pytest.mark.parametrize("extra", [False, True], ids=["updated", "instantiated"])
def test_a_toggle_and_its_selection_survive_a_new_capture(extra):
    counters = Counters()
    nodes = counters.graph.nodes(region="a")
    nodes.set_enabled(False)
    counters.replay()
    counters.capture(step=2, extra=extra)
    assert counters.replay() == (0, 2)
    nodes.set_enabled(True)
    assert counters.replay() == (2, 2)


@gpu
def test_a_toggle_follows_its_region_when_an_update_moves_it():
    counters = Counters()
    counters.graph.nodes(region="a").set_enabled(False)
    counters.replay()
    with counters.graph.capture():
        counters.b.add_(1)
        with cg.region("a"):
            counters.a.add_(1)
    assert counters.replay() == (0, 1)


@gpu
def test_the_latest_of_overlapping_toggles_wins_in_a_new_capture():
    counters = Counters()
    counters.graph.nodes(region="b").set_enabled(True)
    counters.graph.nodes().set_enabled(False)
    counters.graph.nodes(region="b").set_enabled(True)
    counters.capture(extra=True)
    assert counters.replay() == (0, 1)


@gpu
def test_a_toggle_survives_optimize_and_a_new_attribute():
    counters = Counters()
    counters.graph.nodes(region="a").set_enabled(False)
    counters.graph.optimize()
    assert counters.replay() == (0, 1)
    counters.graph.nodes().set_attribute(cg.KernelNodeAttribute.priority(-1))
    assert counters.replay() == (0, 1)


@gpu
def test_a_capture_that_a_rule_no_longer_matches_is_refused():
    counters = Counters()
    counters.graph.nodes(region="a").set_enabled(False)
    with pytest.raises(cg.GraphError, match="region='a'"), counters.graph.capture():
        counters.b.add_(5)
    assert counters.replay() == (0, 1)


@gpu
def test_a_toggle_acts_on_a_wrappers_replays(no_grad):
    model, seen = mlp(), zeros()

    @cg.graphed
    def fast(x):
        with cg.region("count"):
            seen.add_(1)
        return model(x)

    for x in batches():
        fast(x)
    (graph,) = cg.graphs(fast)
    graph.nodes(region="count").set_enabled(False)
    seen.zero_()
    # Long enough for the wrapper to try both its plain and its overlapped form.
    for x in batches(40):
        assert_same_bits(fast(x), model(x))
    assert seen.item() == 0
    with pytest.raises(cg.GraphError, match="the call's result"):
        graph.nodes(module="2").set_enabled(False)
