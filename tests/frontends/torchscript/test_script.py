"""cg.script: a TorchScript module that is saved with its options and captures itself."""

import copy
import gc
from typing import NamedTuple

import pytest
import torch
import torchscript
from programs import DEVICE, ON_GPU, WIDTH, assert_same_bits, batches, convnet, mlp, randn
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torchscript import reloaded, saved_options

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")

# Enough calls to settle the executor and capture.
SETTLE = 8


def untyped(value):
    """TorchScript makes a new class for each named tuple that it returns."""
    return list(map(untyped, value)) if isinstance(value, (list, tuple)) else value


def assert_agree(fast, plain, make_arguments=lambda: batches(1), *, replayed=True):
    """Calls both until they have settled, and then compares results that are all kept alive."""
    for _ in range(SETTLE):
        arguments = make_arguments()
        plain(*copy.deepcopy(arguments)), fast(*arguments)
    before = cg.explain(fast).replays
    inputs = [make_arguments() for _ in range(3)]
    twins = copy.deepcopy(inputs)
    assert_same_bits(untyped([fast(*a) for a in inputs]), untyped([plain(*a) for a in twins]))
    assert_same_bits(inputs, twins)
    report = cg.explain(fast)
    assert report.replays - before == (3 if replayed and ON_GPU else 0), report


def pair(model, **options):
    """The model through cg.script and a file, and a plain scripted copy of it."""
    model = model.to(DEVICE).eval()
    return reloaded(cg.script(model, **options)), reloaded(torchscript.script(model))


class Scores(NamedTuple):
    best: Tensor
    parts: int


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(
        self,
        xs: list[Tensor],
        named: dict[str, Tensor],
        mask: Tensor | None = None,
        scale: float = 2.0,
        mode: str = "sum",
    ) -> tuple[Scores, dict[str, list[Tensor]], Tensor | None]:
        y = self.net(xs[0] + xs[1] if mode == "sum" else xs[0] - xs[1]) * scale + named["bias"]
        return Scores(y.amax(1), len(xs)), {mode: [y, y.relu()]}, mask

    @torch.jit.export
    def width(self) -> int:
        return self.net[0].in_features


class Stateful(nn.Module):
    scales: list[float]
    offsets: dict[str, Tensor]

    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.scales = [1.0]
        self.offsets = {"out": randn(WIDTH)}
        self.counting = self.verbose = self.reading = False
        self.count = 0

    def forward(self, x: Tensor) -> Tensor:
        y = self.net(x)
        if self.counting:
            self.count += 1
        if self.verbose:
            print("called")
        if self.reading:
            y = y * float(y.sum())
        return y * self.scales[0] + self.offsets["out"] + self.count


class Appending(nn.Module):
    def forward(self, xs: list[Tensor]) -> Tensor:
        xs.append(xs[0].sin().cos())
        return xs[-1].exp()


class TwoStacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([mlp(), mlp()])
        self.up = nn.ModuleList([mlp(), mlp()])

    def forward(self, x):
        for block in self.down:
            x = block(x)
        for block in self.up:
            x = block(x)
        return x


class Parent(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x):
        return self.child(x).flip(0)


def double_output(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output * 2


@pytest.mark.parametrize("form", ["eager", "scripted", "traced", "frozen", "scripted by us"])
def test_every_form_of_a_model_gives_its_plain_results(form):
    model = convnet().eval()
    source = {
        "eager": lambda: model,
        "scripted": lambda: torchscript.script(model),
        "traced": lambda: torchscript.trace(model, randn(2, 3, 8, 8)),
        "frozen": lambda: torchscript.freeze(torchscript.script(model)),
        "scripted by us": lambda: cg.script(model, name="first"),
    }[form]()
    plain = torchscript.script(source if form in ("traced", "frozen") else model)
    for fast in (cg.script(source), reloaded(cg.script(source))):
        assert_agree(fast, plain, lambda: [randn(2, 3, 8, 8)])


def test_containers_defaults_and_keywords_pass_through():
    fast, plain = pair(Structured())
    after_self = [str(m.forward.schema).partition(" self, ")[2] for m in (fast, plain)]
    assert after_self[0] == after_self[1] != ""
    assert fast.width() == WIDTH

    for rest in [(), (randn(3), 0.5), (None, 2.0, "difference")]:
        assert_agree(fast, plain, lambda rest=rest: [batches(2), {"bias": randn(WIDTH)}, *rest])
    arguments = batches(2), {"bias": randn(WIDTH)}
    assert_same_bits(*(untyped(m(*arguments, mode="difference")) for m in (fast, plain)))
    assert fast(*arguments)[0].parts == 2


def test_weights_are_shared_stored_once_and_keep_their_keys():
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256))
    fast = cg.script(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert fast.state_dict()["0.weight"].data_ptr() == model[0].weight.data_ptr()
    assert len(fast.save_to_buffer()) < 1.2 * model[0].weight.nbytes


def test_the_original_and_others_of_its_class_stay_plain():
    original, sibling = torchscript.script(mlp()), torchscript.script(mlp())
    fast = cg.script(original)
    original(*batches(1)), sibling(*batches(1))
    assert cg.explain(fast).calls == 0
    assert "cudagraph_ext" not in original.code + sibling.code


def test_loading_weights_moving_and_switching_modes_are_seen():
    model = convnet().eval()
    fast = reloaded(cg.script(model), map_location="cpu").to(DEVICE)
    plain = reloaded(torchscript.script(model))
    other = convnet().state_dict()
    changes = [
        lambda m: m,
        lambda m: m.load_state_dict(other),
        lambda m: setattr(getattr(m, "0"), "weight", nn.Parameter(other["0.weight"] * 2)),
        lambda m: m.train(),
        lambda m: m.eval(),
        lambda m: m.double(),
    ]
    for change in changes:
        change(fast), change(plain)
        dtype = next(plain.parameters()).dtype
        assert_agree(fast, plain, lambda dtype=dtype: [randn(2, 3, 8, 8, dtype=dtype)])


def test_a_changed_attribute_is_never_stale():
    fast, plain = pair(Stateful())
    assert_agree(fast, plain)
    for name, value in [("count", 3), ("scales", [0.5]), ("offsets", {"out": randn(WIDTH)})]:
        x = randn(4, WIDTH)
        setattr(fast, name, value), setattr(plain, name, value)
        torch.testing.assert_close(fast(x), plain(x))
        assert_agree(fast, plain)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("counting", "self.count"), ("verbose", "prints"), ("reading", "reads a value from the GPU")],
)
def test_a_call_that_cannot_be_captured_runs_eagerly_with_a_reason(flag, cause, capfd):
    fast, plain = pair(Stateful())
    assert_agree(fast, plain)
    setattr(fast, flag, True), setattr(plain, flag, True)
    assert_agree(fast, plain, replayed=False)
    assert fast.count == plain.count
    assert capfd.readouterr().out.count("called") == (2 * (SETTLE + 3) if flag == "verbose" else 0)
    if ON_GPU:
        reasons = [reason for reason in cg.explain(fast).reasons if cause in reason.cause]
        assert reasons, cg.explain(fast)
        assert flag == "counting" or "test_script.py:" in reasons[0].location


def test_a_call_that_changes_a_list_among_its_arguments_runs_eagerly():
    class Caller(Parent):
        def forward(self, x):
            xs = [x]
            return self.child(xs), len(xs)

    caller = torchscript.script(Caller(cg.script(Appending())))
    assert [caller(x)[1] for x in batches(SETTLE)] == [2] * SETTLE
    assert cg.explain(caller.child).replays == 0


@pytest.mark.gpu
def test_strict_is_saved_and_raises_with_the_cause():
    fast, _ = pair(Stateful(), strict=True)
    fast.reading = True
    with pytest.raises(RuntimeError, match="reads a value from the GPU"):
        for x in batches(SETTLE):
            fast(x)


@pytest.mark.gpu
def test_nodes_have_their_modules_and_saved_attribute_rules():
    priority = cg.KernelNodeAttribute.priority(-1)
    fast, plain = pair(TwoStacks(), optimize=False, attributes=[({"module": "up.1"}, priority)])
    assert_agree(fast, plain)
    (graph,) = cg.graphs(fast)
    modules = {node.module for node in graph.nodes(op="aten::linear")}
    assert modules == {f"{s}.{b}.{i}" for s in ("down", "up") for b in (0, 1) for i in (0, 2)}
    for node in graph.nodes(kind="kernel"):
        raised = node.attribute(cg.AttributeKind.PRIORITY) == priority
        assert raised == node.module.startswith("up.1")


@pytest.mark.gpu
def test_freeze_and_reset_reach_the_wrapper():
    fast, plain = pair(mlp())
    assert_agree(fast, plain)
    cg.freeze(fast)
    assert_agree(fast, plain, lambda: batches(1, rows=5), replayed=False)
    cg.reset(fast)
    assert not cg.graphs(fast)
    assert_agree(fast, plain, lambda: batches(1, rows=5))


def test_gradients_equal_the_plain_modules():
    fast, plain = pair(mlp())
    with torch.enable_grad():
        for x in batches(2 * SETTLE):
            for module in (fast, plain):
                module.zero_grad()
                module(x).square().sum().backward()
            for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad)


def test_it_works_as_the_child_of_a_scripted_or_traced_module():
    model = mlp()
    x = randn(4, WIDTH)
    scripted = torchscript.script(Parent(cg.script(model)))
    traced = torchscript.trace(Parent(cg.script(model)), x)
    for parent in map(reloaded, (scripted, traced)):
        for x in batches(SETTLE):
            torch.testing.assert_close(parent(x), model(x).flip(0))
        assert cg.explain(parent.child).calls == SETTLE


def test_compiled_hooks_are_kept():
    model = mlp()
    model.register_forward_hook(double_output)
    x = randn(4, WIDTH)
    torch.testing.assert_close(reloaded(cg.script(model))(x), model(x))


def test_a_deep_copy_has_its_own_weights_and_wrapper():
    fast, plain = pair(mlp(), max_graphs=5)
    twin = copy.deepcopy(fast)
    next(fast.parameters()).zero_()
    assert_agree(twin, plain)
    assert saved_options(twin) == saved_options(fast)
    assert cg.explain(fast).calls == 0


def test_dropping_the_module_frees_its_weights():
    fast, plain = pair(mlp())
    assert_agree(fast, plain)
    weight = StorageWeakRef(next(fast.parameters()).untyped_storage())
    del fast
    gc.collect()
    assert weight.expired()


def test_freezing_afterwards_says_to_freeze_first():
    frozen = torchscript.freeze(cg.script(mlp().eval()))
    with pytest.raises(RuntimeError, match="Freeze it first"):
        frozen(*batches(1))


def test_bad_arguments_name_their_cause():
    priority = cg.KernelNodeAttribute.priority(-1)
    with pytest.raises(TypeError, match="takes an nn.Module"):
        cg.script(torch.relu)
    with pytest.raises(ValueError, match="warmup"):
        cg.script(mlp(), warmup=0)
    with pytest.raises(TypeError, match="modul"):
        cg.script(mlp(), attributes=[({"modul": "0"}, priority)])
    with pytest.raises(TypeError, match="KernelNodeAttribute"):
        cg.script(mlp(), attributes=[priority])
    with pytest.raises(ValueError, match="no compiled forward"):
        cg.script(nn.Module())
