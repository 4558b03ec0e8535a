"""What overlap does to a graph's edges and counts, and what it leaves as the user set it."""

import pytest
import torch
from graph_samples import capture, priorities, scrambled, zeros

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.gpu

LENGTH = 4


class Chains:
    """Independent chains of kernels. Each has a counter to add to, and a region, "0", "1", ..."""

    def __init__(self, count=2):
        self.counters = [zeros() for _ in range(count)]

    def __call__(self):
        for i, counter in enumerate(self.counters):
            with cg.region(str(i)):
                for _ in range(LENGTH):
                    counter.add_(1)

    def added_by(self, graph):
        for counter in self.counters:
            counter.zero_()
        graph.replay()
        return [counter.item() for counter in self.counters]


def roots(graph):
    return [node.index for node in graph.nodes() if not node.dependencies]


def counts(graph):
    statistics = graph.statistics()
    return statistics.node_count, statistics.edge_count, statistics.optimization_count


def test_independent_chains_are_cut_apart_and_the_counts_show_it():
    chains = Chains()
    graph = capture(chains)
    assert counts(graph) == (8, 7, 0)
    assert graph.optimize()
    assert counts(graph) == (8, 6, 1)
    assert roots(graph) == [0, LENGTH]
    assert chains.added_by(graph) == [LENGTH, LENGTH]
    assert not graph.optimize()
    assert counts(graph) == (8, 6, 1)


def test_one_chain_is_left_alone():
    chains = Chains(1)
    graph = capture(chains)
    assert not graph.optimize()
    assert counts(graph) == (4, 3, 0)


def test_there_are_at_most_four_lanes():
    chains = Chains(9)
    graph = capture(chains)
    assert graph.optimize()
    assert len(roots(graph)) == 4
    assert chains.added_by(graph) == [LENGTH] * 9


def test_the_operator_optimizes_a_graph_by_name():
    chains = Chains()
    graph = capture(chains, "overlap by name")
    assert torch.ops.cudagraph_ext.optimize("overlap by name")
    assert roots(graph) == [0, LENGTH]


def test_scrambling_runs_the_last_chain_first():
    chains = Chains()
    graph = capture(chains)
    with scrambled():
        assert graph.optimize()
    assert roots(graph) == [LENGTH]
    assert counts(graph) == (8, 7, 1)


def test_a_copy_to_the_host_is_a_barrier():
    first, second, pinned = Chains(1), Chains(1), torch.zeros(1, pin_memory=True)

    def block():
        first()
        pinned.copy_(first.counters[0], non_blocking=True)
        second()

    assert not capture(block).optimize()


def test_the_longest_path_gets_a_higher_priority():
    chains = Chains()

    def block():
        chains()
        for _ in range(LENGTH):
            chains.counters[1].add_(1)

    graph = capture(block)
    assert graph.optimize()
    assert max(priorities(graph.nodes(region="1"))) < min(priorities(graph.nodes(region="0")))


def test_a_toggle_survives_and_can_still_be_changed():
    chains = Chains()
    graph = capture(chains)
    graph.nodes(region="0").set_enabled(False)
    assert graph.optimize()
    assert chains.added_by(graph) == [0, LENGTH]
    graph.nodes(region="0").set_enabled(True)
    graph.nodes(region="1").set_enabled(False)
    assert chains.added_by(graph) == [LENGTH, 0]


def test_a_users_priority_beats_the_automatic_one():
    lowest, highest = cg.priority_range()
    chains = Chains()
    graph = capture(chains)
    graph.nodes(region="0").set_attribute(cg.KernelNodeAttribute.priority(lowest))
    graph.nodes(region="1").set_attribute(cg.KernelNodeAttribute.priority(highest))
    assert graph.optimize()
    assert priorities(graph.nodes()) == [lowest] * LENGTH + [highest] * LENGTH


def test_optimizing_a_clone_leaves_the_original_a_chain():
    chains = Chains()
    graph = capture(chains)
    clone = graph.clone()
    assert clone.optimize()
    assert (roots(graph), roots(clone)) == ([0], [0, LENGTH])
    assert chains.added_by(graph) == chains.added_by(clone) == [LENGTH, LENGTH]


def wrapped_chains(**options):
    chains = Chains()

    def call(x):
        chains()
        return x + 1

    fast = cg.graphed(call, strict=True, **options)
    for _ in range(40):
        fast(zeros())
    assert [counter.item() for counter in chains.counters] == [40 * LENGTH] * 2
    return fast


def test_a_wrapper_optimizes_by_default_and_keeps_its_attributes():
    highest = cg.priority_range()[1]
    rule = ({"region": "0"}, cg.KernelNodeAttribute.priority(highest))
    # Otherwise the wrapper keeps whichever form it has timed as the faster.
    with scrambled():
        fast = wrapped_chains(attributes=[rule])
    (graph,) = cg.graphs(fast)
    assert graph.statistics().optimization_count == 1
    assert roots(graph) == [2 * LENGTH]
    assert priorities(graph.nodes(region="0")) == [highest] * LENGTH


def test_a_wrapper_with_optimize_off_keeps_the_captured_order():
    with scrambled():
        fast = wrapped_chains(optimize=False)
    (graph,) = cg.graphs(fast)
    assert counts(graph) == (9, 8, 0)
    assert roots(graph) == [0]
