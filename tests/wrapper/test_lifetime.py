"""Deleting wrappers, exiting and forking: memory returns, and nothing crashes or hangs."""

import gc
import os
import weakref

import pytest
import torch
from programs import (
    DEVICE,
    WIDTH,
    Reads,
    TwoBlocks,
    assert_same_bits,
    batches,
    mlp,
    reserved,
    run_in_fresh_process,
)

import torch_cudagraph_ext as cg

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning"),
]

# Large enough that a graph's memory is whole segments of the allocator.
ROWS = 50_000


class Owner(TwoBlocks):
    """Holds a wrapper of its own method, which is a reference cycle."""

    def __init__(self):
        super().__init__()
        self.fast = cg.graphed(self.forward)

    def __call__(self, x):
        return self.fast(x)


def warmed(fast, rows=4, calls=14):
    for x in batches(calls, rows=rows):
        fast(x)
    return fast


@pytest.mark.gpu
@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("how", ["deleted", "deleted with segments", "reset", "in a cycle"])
def test_a_wrappers_memory_returns(how):
    model = Reads() if how == "deleted with segments" else TwoBlocks()
    warmed(cg.graphed(model), ROWS)  # What a process sets up once is not the wrapper's.
    gc.collect()
    before, graphs = reserved(), len(cg.graphs())
    fast = warmed(Owner() if how == "in a cycle" else cg.graphed(model), ROWS)
    assert reserved() > before + ROWS * WIDTH * 4
    if how == "reset":
        cg.reset(fast)
    else:
        del fast
    if how == "in a cycle":
        gc.collect()
    assert len(cg.graphs()) == graphs
    assert reserved() <= before


@pytest.mark.parametrize("kind", [TwoBlocks, Reads])
def test_a_deleted_wrapper_lets_go_of_its_model(kind):
    model = kind()
    fast, alive = warmed(cg.graphed(model)), weakref.ref(model)
    del model, fast
    gc.collect()
    assert alive() is None


def test_a_wrapper_keeps_no_input_no_result_and_no_replaced_weight():
    model = mlp()
    fast, references = cg.graphed(model), []
    for x in batches():
        references += [weakref.ref(x.untyped_storage()), weakref.ref(fast(x).untyped_storage())]
    references.append(weakref.ref(model[0].weight.untyped_storage()))
    model[0].weight = torch.nn.Parameter(model[0].weight * 2)
    fast(x.clone())
    del x
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_a_wrapper_outlives_another_of_the_same_model():
    model = mlp()
    one, other = warmed(cg.graphed(model)), warmed(cg.graphed(model))
    del one
    warmed(cg.graphed(mlp()))
    for x in batches():
        assert_same_bits(other(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["deleted", "reset"])
def test_a_wrapper_may_go_while_its_launch_is_in_flight(how):
    model, (x,) = mlp(), batches(1, rows=ROWS)
    fast, expected = warmed(cg.graphed(model), ROWS), model(x)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        y = fast(x)
    if how == "reset":
        cg.reset(fast)
    else:
        del fast
    warmed(cg.graphed(mlp()), ROWS)
    torch.cuda.synchronize()
    assert_same_bits(y, expected)


@pytest.mark.gpu
def test_a_graph_outlives_its_wrapper():
    fast = warmed(cg.graphed(mlp()))
    (graph,) = cg.graphs(fast)
    name = graph.name
    del fast
    assert graph.statistics().name == name


LEFT_AT_EXIT = []


@torch.no_grad()
def fork_and_then_exit_with_live_wrappers():
    model, (x,) = mlp(), batches(1)
    LEFT_AT_EXIT.extend([warmed(cg.graphed(model)), warmed(cg.graphed(Reads())), warmed(Owner())])

    child = os.fork()
    if child == 0:
        LEFT_AT_EXIT.clear()
        gc.collect()
        triple = cg.graphed(lambda x: x * 3)
        os._exit(0 if all(triple(torch.tensor(i)) == 3 * i for i in range(5)) else 1)
    assert os.waitpid(child, 0)[1] == 0

    assert_same_bits(LEFT_AT_EXIT[0](x), model(x))
    if DEVICE == "cuda":
        assert cg.explain(LEFT_AT_EXIT[0]).replays > 0
        torch.cuda._sleep(500_000_000)
    LEFT_AT_EXIT[0](x)
    print("done")


def test_a_forked_child_drops_wrappers_and_the_parent_exits_with_a_launch_in_flight():
    assert run_in_fresh_process(fork_and_then_exit_with_live_wrappers).strip() == "done"
