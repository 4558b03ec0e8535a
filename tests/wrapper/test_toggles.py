"""Toggles and attributes are rules of a wrapper: they hold in every call, with a graph or none."""

import copy
import threading

import pytest
import torch
from programs import (
    CALLS,
    DEVICE,
    ON_GPU,
    WIDTH,
    Reads,
    Watched,
    assert_same_bits,
    batches,
    mlp,
    randn,
)
from torch import nn
from training_programs import loss_of

import torch_cudagraph_ext as cg

ops = torch.ops.cudagraph_ext
pytestmark = pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning")

OPTIMIZERS = {
    "plain SGD": lambda params: torch.optim.SGD(params, lr=0.1),
    "SGD with momentum": lambda params: cg.capturable(torch.optim.SGD(params, 0.1, momentum=0.9)),
    "AdamW": lambda params: cg.capturable(torch.optim.AdamW(params, lr=0.01)),
    "stock Adam": lambda params: torch.optim.Adam(params, lr=0.01),
}


def epochs():
    """Each ends in a short batch, which comes at another point of the cycle every time."""
    return [x for _ in range(4) for x in (*batches(14), randn(3, WIDTH))]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_accumulating_through_a_toggle_makes_exactly_the_steps_that_were_meant(kind):
    inputs, model = epochs(), mlp()
    twin = copy.deepcopy(model)
    optimizer, reference = (OPTIMIZERS[kind](it.parameters()) for it in (model, twin))

    def train_step(x):
        loss = loss_of(model(x))
        loss.backward()
        with cg.region("update"):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return loss.detach()

    step = cg.graphed(train_step, name="accumulating")
    for index, x in enumerate(inputs):
        ops.set_enabled("accumulating", index % 4 == 3, region="update")
        expected = loss_of(twin(x))
        expected.backward()
        if index % 4 == 3:
            reference.step()
            reference.zero_grad(set_to_none=False)
        assert_same_bits(step(x), expected.detach(), f"loss {index}")
    assert_same_bits(model.state_dict(), twin.state_dict())
    if ON_GPU and kind != "stock Adam":
        assert cg.explain(step).replays > 40, cg.explain(step)


class Negates(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x).neg_()


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("body", [mlp, Reads])
def test_a_toggle_holds_from_the_first_call_and_for_every_shape_and_state(body):
    model = Negates(body())
    fast = cg.graphed(model, name="negates")
    ops.set_enabled("negates", False, op="aten::neg_")
    for rows in (4, 5, 4):
        for x in batches(2 * CALLS, rows=rows):
            assert_same_bits(fast(x), model.body(x))
        layer = next(it for it in model.modules() if isinstance(it, nn.Linear))
        layer.weight = nn.Parameter(layer.weight * 2)
    ops.set_enabled("negates", True, op="aten::neg_")
    assert_same_bits(fast(x), model(x))
    assert cg.explain(fast).replays > 0 or not ON_GPU


@pytest.mark.usefixtures("no_grad")
def test_a_toggle_outlasts_a_reset_and_leaves_the_bare_model_alone():
    model = Negates(mlp())
    fast = cg.graphed(model, name="negates")
    ops.set_enabled("negates", False, op="aten::neg_")
    for x in batches(2 * CALLS):
        assert_same_bits(fast(x), -model(x))
        cg.reset(fast)


@pytest.mark.usefixtures("no_grad")
def test_a_toggle_by_module_reaches_into_segments():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(WIDTH, device=DEVICE))

        def forward(self, x):
            self.total.add_(x[0])
            return x.sin().cos().exp()

    model = Reads()
    model.first.append(Counts())
    fast = cg.graphed(model, name="counts")
    ops.set_enabled("counts", False, op="aten::add_", module="first.3")
    for x in batches(24):
        fast(x)
    assert not model.first[3].total.any()
    ops.set_enabled("counts", True, op="aten::add_", module="first.3")
    fast(x)
    assert model.first[3].total.all()


@pytest.mark.usefixtures("no_grad")
def test_a_toggle_that_starves_a_reader_is_an_error_that_changes_nothing():
    total = torch.zeros(4, WIDTH, device=DEVICE)

    def call(x):
        total.add_(1)
        return x.sin().cos()

    fast = cg.graphed(call, name="starved")
    ops.set_enabled("starved", False, op="aten::sin")
    with pytest.raises(cg.GraphError, match="aten::cos needs the result of aten::sin"):
        fast(randn(4, WIDTH))
    assert not total.any()


@pytest.mark.usefixtures("no_grad")
def test_a_toggle_on_a_kernels_name_is_an_error_in_a_call_without_a_graph():
    total = torch.zeros(4, WIDTH, device=DEVICE)
    fast = cg.graphed(lambda x: total.add_(x), name="by kernel")
    ops.set_enabled("by kernel", False, kernel="*elementwise*")
    with pytest.raises(cg.GraphError, match="only a graph can follow"):
        fast(randn(4, WIDTH))
    assert not total.any()


@pytest.mark.usefixtures("no_grad")
def test_a_toggle_that_matches_nothing_warns():
    fast = cg.graphed(mlp(), name="misspelt")
    ops.set_enabled("misspelt", False, region="updaet")
    with pytest.warns(Warning, match="updaet"):
        fast(randn(4, WIDTH))


@pytest.mark.usefixtures("no_grad")
def test_a_toggle_does_not_reach_other_threads():
    results = []

    def call(x):
        thread = threading.Thread(target=lambda: results.append(x.clone().neg_()))
        thread.start()
        thread.join()
        return x.clone().neg_()

    fast, x = cg.graphed(call, name="threaded"), randn(4, WIDTH)
    ops.set_enabled("threaded", False, op="aten::neg_")
    assert_same_bits([fast(x), results[0]], [x, -x])


@pytest.mark.usefixtures("no_grad")
def test_a_toggled_wrapper_keeps_its_rule_inside_another_wrapper():
    model = Negates(mlp())
    inner = cg.graphed(model, name="inner")
    outer = cg.graphed(lambda x: inner(x).sin())
    for enabled in (True, False, True, False):
        ops.set_enabled("inner", enabled, op="aten::neg_")
        for x in batches():
            assert_same_bits(outer(x), (model if enabled else model.body)(x).sin())


@pytest.mark.gpu
@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("select", ["filter", "one node"])
def test_what_is_set_on_one_graph_holds_for_the_others(select):
    model = Negates(mlp())
    fast = cg.graphed(model)
    for x in batches() + batches(rows=5):
        fast(x)
    nodes = cg.graphs(fast)[0].nodes(op="aten::neg_")
    (nodes if select == "filter" else nodes[0]).set_enabled(False)
    urgent = cg.KernelNodeAttribute.priority(min(cg.priority_range()))
    cg.graphs(fast)[1].nodes(op="aten::tanh").set_attribute(urgent)
    for x in batches() + batches(rows=5) + batches(rows=6):
        assert_same_bits(fast(x), model.body(x))
    assert len(cg.graphs(fast)) == 3
    for graph in cg.graphs(fast):
        assert not graph.nodes(op="aten::neg_")[0].enabled
        assert graph.nodes(op="aten::tanh")[0].attribute("priority") == urgent


class NegatedSine(nn.Module):
    def forward(self, x):
        return x.sin().neg_()


@pytest.mark.parametrize("target", [NegatedSine(), NegatedSine().forward], ids=["module", "method"])
@pytest.mark.parametrize("way", ["directly", "called", "forward"])
def test_a_toggle_is_followed_after_torch_compile_has_inlined_the_wrapper(target, way, no_grad):
    torch.compiler.reset()
    fast, x = cg.graphed(target, name="inlined"), randn(4, WIDTH)
    outer = {
        "directly": fast,
        "called": lambda x: fast(x) * 1,
        "forward": lambda x: getattr(fast, "forward", fast)(x) * 1,
    }
    compiled = torch.compile(outer[way], backend="aot_eager")
    for enabled in (True, False, False, True, False):
        ops.set_enabled("inlined", enabled, op="neg_")
        assert_same_bits(compiled(x), -x.sin() if enabled else x.sin())


def test_an_outer_wrapper_sees_a_toggle_of_one_that_was_compiled_in(no_grad):
    torch.compiler.reset()
    inner, x = cg.graphed(NegatedSine(), name="inlined"), randn(4, WIDTH)
    compiled = torch.compile(lambda x: inner(x) * 1, backend="aot_eager")
    compiled(x)
    watched = Watched(compiled, x)
    assert watched.change is None
    ops.set_enabled("inlined", False, op="neg_")
    assert watched.change.endswith("toggled")
