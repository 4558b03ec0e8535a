"""A wrapper stands in for its target wherever the target was used."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from programs import (
    CALLS,
    DEVICE,
    ON_GPU,
    WIDTH,
    TwoBlocks,
    assert_same_bits,
    batches,
    compare,
    convnet,
    mlp,
    randn,
)
from torch import nn

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")


class Model(TwoBlocks):
    """A model with more than a forward."""

    kind = "two blocks"

    def __init__(self, scale=2.0):
        super().__init__()
        self.scale = scale
        self.register_buffer("shift", randn(WIDTH))

    @property
    def doubled(self):
        return 2 * self.scale

    def forward(self, x: torch.Tensor, *, offset: float = 0.0) -> torch.Tensor:
        return super().forward(x) * self.scale + self.shift + offset

    def roll_out(self, x, steps):
        for _ in range(steps):
            x = self(x)
        return x


@cg.graphed
def decorated(x, power=2):
    """Raises a sine to a power."""
    return x.sin() ** power


def assert_replays(fast, reference):
    for x in batches():
        assert_same_bits(fast(x), reference(x))
    assert cg.explain(fast).replays > 0 or not ON_GPU, str(cg.explain(fast))


def test_a_wrapped_module_passes_for_its_class():
    model = Model()
    fast = cg.graphed(model)
    assert isinstance(fast, Model) and fast is not model
    for name in ("__name__", "__qualname__", "__module__"):
        assert getattr(type(fast), name) == getattr(Model, name)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert repr(fast.first) in repr(fast).replace("\n  ", "\n")
    assert set(dir(model)) <= set(dir(fast))


def test_parameters_buffers_and_children_are_the_originals():
    model = Model()
    fast = cg.graphed(model)
    for members in ("named_parameters", "named_buffers", "named_children"):
        found, wanted = ([(k, id(v)) for k, v in getattr(m, members)()] for m in (fast, model))
        assert found == wanted


def test_checkpoints_pass_between_wrapped_and_unwrapped_models():
    parent, plain = nn.Sequential(cg.graphed(Model())), nn.Sequential(Model())
    assert list(parent.state_dict()) == list(plain.state_dict())
    parent.load_state_dict(plain.state_dict())
    assert_replays(parent[0], plain)
    Model().load_state_dict(parent[0].state_dict())


def test_attributes_are_read_written_and_deleted_on_both():
    model = Model()
    fast = cg.graphed(model)
    fast.scale, model.note, fast.head = 3.0, "shared", mlp()
    assert (model.scale, fast.doubled, fast.note, fast.kind) == (3.0, 6.0, "shared", "two blocks")
    assert model.head is fast.head
    del fast.note
    assert not hasattr(model, "note")
    with pytest.raises(AttributeError, match="missing"):
        _ = fast.missing


def test_train_eval_and_to_act_on_both_and_return_the_wrapper():
    model = Model()
    fast = cg.graphed(model)
    assert fast.eval() is fast and not model.training and not model.first.training
    model.train()
    assert fast.training
    assert fast.to(torch.float64) is fast and model.shift.dtype == torch.float64
    assert fast.requires_grad_(False) is fast and not model.first[0].weight.requires_grad


def test_batch_norm_advances_as_in_eager_through_train_and_eval():
    def program(wrap):
        fast, results = wrap(convnet()), []
        for training in (True, False, True):
            with wrap.replaying():
                results += [fast.train(training)(randn(4, 3, 8, 8)) for _ in range(CALLS)]
        return results, dict(fast.state_dict())

    compare(program)


def test_a_wrapped_sequential_is_indexed_sliced_and_iterated():
    model, (x,) = mlp(), batches(1)
    fast = cg.graphed(model)
    assert len(fast) == 3 and fast[0] is model[0] and list(fast) == list(model)
    assert_same_bits(fast[:2](x), model[:2](x))


@pytest.mark.parametrize("registered_on", ["the wrapper", "the original"])
def test_a_hook_runs_once_a_call_on_both(registered_on):
    model, seen = Model(), []
    fast = cg.graphed(model)
    owner = fast if registered_on == "the wrapper" else model
    with owner.register_forward_hook(lambda *_: seen.append(1)):
        fast(randn(4, WIDTH))
        model(randn(4, WIDTH))
    fast(randn(4, WIDTH))
    assert len(seen) == 2


def test_a_method_that_calls_self_goes_through_the_wrapper():
    def program(wrap):
        return wrap(Model()).roll_out(randn(4, WIDTH), CALLS)

    assert compare(program).report.calls == CALLS


def test_forward_called_directly_skips_hooks_as_in_eager():
    def program(wrap):
        fast = wrap(Model())
        fast.register_forward_hook(lambda _, x, y: y * 2)
        return [fast.forward(x, offset=1.0) for x in batches()]

    compare(program, replayed="somehow")


def test_the_original_stays_eager_and_unchanged():
    model = Model()
    attributes, pickled = set(vars(model)), pickle.dumps(model)
    fast = cg.graphed(model)
    assert_replays(fast, model)
    assert cg.explain(fast).calls == CALLS
    assert type(model) is Model and set(vars(model)) == attributes
    assert b"cudagraph_ext" not in pickled + pickle.dumps(model)


@pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning")
def test_segments_leave_no_mark_on_the_original():
    model = Model()
    model.register_forward_hook(lambda _, x, y: y * y.max().item())
    before = [(type(m), set(vars(m)), len(m._forward_hooks)) for m in model.modules()]
    fast = cg.graphed(model)
    for x in batches(4 * CALLS):
        y = fast(x)
    replays = [segment.replays for segment in cg.explain(fast).segments]
    assert_same_bits(y, model(x))
    assert [segment.replays for segment in cg.explain(fast).segments] == replays
    assert [(type(m), set(vars(m)), len(m._forward_hooks)) for m in model.modules()] == before


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": through_torch_save,
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_a_wrapper_of_its_own_weights_and_captures_afresh(how):
    model = Model()
    fast = cg.graphed(model, name="copied")
    assert_replays(fast, model)
    copied = COPIES[how](fast)
    assert isinstance(copied, Model) and type(cg.unwrap(copied)) is Model
    assert cg.explain(copied).calls == 0 and "copied" in str(cg.explain(copied))
    assert_replays(copied, model)
    copied.shift.add_(1)
    assert not torch.equal(copied.shift, model.shift)
    assert_replays(copied, cg.unwrap(copied))
    assert_replays(fast, model)


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_a_parent_keeps_its_child_wrapped_and_shared(how):
    model = Model()
    copied = COPIES[how](nn.ModuleDict({"fast": cg.graphed(model), "plain": model}))
    assert cg.unwrap(copied.fast) is copied.plain
    assert_replays(copied.fast, model)


def test_a_shallow_copy_shares_the_weights():
    fast = cg.graphed(Model())
    copied = copy.copy(fast)
    assert copied.shift is fast.shift
    assert_replays(copied, cg.unwrap(fast))


def test_a_lazy_module_is_initialized_by_its_first_call():
    def program(wrap):
        fast = wrap(nn.Sequential(nn.LazyLinear(8, device=DEVICE), nn.Tanh()))
        return [fast(x) for x in batches()], dict(fast.state_dict())

    compare(program)


def test_a_decorated_function_keeps_its_name_docstring_and_signature():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Raises a sine to a power.")
    assert list(inspect.signature(decorated).parameters) == ["x", "power"]
    assert_replays(decorated, lambda x: x.sin() ** 2)


@pytest.mark.parametrize("how", COPIES)
def test_a_decorated_function_can_be_copied(how):
    assert_replays(COPIES[how](decorated), lambda x: x.sin() ** 2)


def test_the_decorator_takes_options():
    @cg.graphed(name="squared sine", warmup=1)
    def square(x):
        return x.sin() ** 2

    assert_replays(square, lambda x: x.sin() ** 2)
    assert "squared sine" in str(cg.explain(square))


@pytest.mark.parametrize("method", ["forward", "encode"])
def test_a_decorated_method_serves_each_instance_with_its_own_state(method):
    def program(wrap):
        class Decorated(Model):
            pass

        setattr(Decorated, method, wrap(lambda self, x: self.first(x) * self.scale))
        models = [Decorated(2.0), Decorated(3.0)]
        calls = models if method == "forward" else [model.encode for model in models]
        results = [call(x) for x in batches() for call in calls]
        models[0].scale = 4.0
        return results + [call(x) for x in batches() for call in calls]

    compare(program, at_least=3 * (CALLS - 3))


def test_a_forward_replaced_by_its_own_wrapper_is_replayed():
    def program(wrap):
        model = Model()
        model.forward = wrap(model.forward)
        return [model(x) for x in batches()]

    compare(program)


def test_a_repr_shows_what_is_wrapped():
    model = mlp()
    assert repr(cg.graphed(model)) == f"graphed({model!r})"
    assert "(0): graphed(Sequential(" in repr(nn.Sequential(cg.graphed(model)))


@pytest.mark.parametrize(
    "make",
    [
        lambda wrap: wrap(TwoBlocks()),
        lambda wrap: wrap(mlp()),
        lambda wrap: nn.Sequential(wrap(TwoBlocks()), nn.ReLU()),
        lambda wrap: wrap(lambda x: x.sin() + 1),
    ],
)
def test_fx_traces_a_wrapper_as_it_does_the_original(make):
    traced, plain = (torch.fx.symbolic_trace(make(wrap)) for wrap in (cg.graphed, lambda it: it))
    assert traced.code == plain.code
