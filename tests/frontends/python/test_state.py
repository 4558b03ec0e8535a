"""Weights that move and Python values that change: the wrapper captures again."""

import contextvars
import dataclasses
import sys
import threading
import types

import numpy as np
import pytest
import torch
from programs import CALLS, DEVICE, SEGMENT_CALLS, WIDTH, TwoBlocks, batches, compare, mlp, randn
from torch import nn

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")

SCALE = 2.0


def compare_around(build, **options):
    """`build` returns a target and a change to it. Calls are replayed before it and after."""

    def program(wrap):
        target, change = build()
        fast, inputs = wrap(target), batches()
        with wrap.replaying():
            before = [fast(x) for x in inputs]
        change()
        with wrap.replaying():
            after = [fast(x) for x in inputs]
        assert not torch.equal(before[0], after[0]), "the change has no effect"
        return before, after

    return compare(program, **options)


class Configurable(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", randn(WIDTH))
        self.plain = randn(WIDTH)
        self.tables = {"rows": [randn(WIDTH)]}
        self.optional = None
        self.stack = nn.ModuleList([mlp()])
        self.norm = nn.BatchNorm1d(WIDTH, device=DEVICE)
        self.config = types.SimpleNamespace(scale=2.0, extras={"gain": [1.5]})
        self.activation = torch.tanh
        self.repeats = 1
        self.skipped = set()

    def between(self, hidden):
        hidden = self.norm(hidden) + self.shift + self.plain + self.tables["rows"][0]
        if self.optional is not None:
            hidden = hidden * self.optional
        for i, layer in enumerate(self.stack):
            hidden = hidden if i in self.skipped else layer(hidden)
        for _ in range(self.repeats):
            hidden = self.activation(hidden * self.config.scale)
        for gain in self.config.extras["gain"]:
            hidden = hidden * gain
        return hidden * self.config.extras.get("late", 1) + getattr(self, "added", 0)


MOVES = {
    "load_state_dict with assign": lambda m: m.load_state_dict(
        Configurable().state_dict(), assign=True
    ),
    "data assigned": lambda m: setattr(m.first[0].weight, "data", randn(32, WIDTH)),
    "data transposed at the same address": lambda m: setattr(
        m.first[0].weight, "data", m.first[0].weight.data.view(WIDTH, 32).t()
    ),
    "set_": lambda m: m.shift.set_(randn(WIDTH)),
    "parameter replaced": lambda m: setattr(m.first[0], "bias", nn.Parameter(randn(32))),
    "parameter removed": lambda m: setattr(m.first[0], "bias", None),
    "weights tied": lambda m: setattr(m.second[0], "weight", m.first[0].weight),
    "buffer replaced": lambda m: setattr(m, "shift", randn(WIDTH)),
    "child replaced": lambda m: setattr(m, "second", mlp()),
    "grandchild replaced": lambda m: m.first.__setitem__(1, nn.ReLU()),
    "child appended": lambda m: m.stack.append(mlp()),
    "plain tensor replaced": lambda m: setattr(m, "plain", randn(WIDTH)),
    "tensor in a container replaced": lambda m: m.tables["rows"].__setitem__(0, randn(WIDTH)),
    "None becomes a tensor": lambda m: setattr(m, "optional", randn(WIDTH)),
    "parametrized": lambda m: nn.utils.parametrize.register_parametrization(
        m.first[0], "weight", nn.Sigmoid()
    ),
}

CHANGES = {
    "attribute": lambda m: setattr(m, "repeats", 2),
    "attribute added": lambda m: setattr(m, "added", 1),
    "function attribute": lambda m: setattr(m, "activation", torch.sin),
    "config entry": lambda m: setattr(m.config, "scale", 3.0),
    "config replaced": lambda m: setattr(m, "config", types.SimpleNamespace(
        scale=3.0, extras=m.config.extras
    )),
    "nested item assigned": lambda m: m.config.extras["gain"].__setitem__(0, 2.5),
    "nested list appended to": lambda m: m.config.extras["gain"].append(2.5),
    "nested key added": lambda m: m.config.extras.update(late=2),
    "set added to": lambda m: m.skipped.add(0),
    "one child's eval": lambda m: m.norm.eval(),
    "a built-in module's attribute": lambda m: setattr(m.norm, "eps", 0.5),
    "a child's forward patched": lambda m: setattr(m.first[1], "forward", torch.sin),
    "a method shadowed": lambda m: setattr(m, "between", torch.cos),
    "a child's class swapped": lambda m: setattr(m.first[1], "__class__", nn.Sigmoid),
}  # fmt: skip


@pytest.mark.parametrize("change", [*MOVES, *CHANGES])
def test_a_changed_model_is_captured_again(change):
    def build():
        model = Configurable()
        return model, lambda: (MOVES | CHANGES)[change](model)

    compare_around(build)


def test_a_model_cast_to_half_and_back_is_captured_again():
    def program(wrap):
        fast, results = wrap(mlp()), []
        for dtype in (torch.float32, torch.float16, torch.float32):
            fast.half() if dtype is torch.float16 else fast.float()
            with wrap.replaying():
                results += [fast(x) for x in batches(dtype=dtype)]
        return results

    compare(program)


def test_a_model_sent_to_the_cpu_and_back_is_captured_again():
    def program(wrap):
        fast, results = wrap(mlp()), []
        for device in (DEVICE, "cpu", DEVICE):
            fast.to(device)[0].weight.mul_(2)
            results += [fast(x.to(device)) for x in batches()]
        return results

    compare(program, replayed="somehow", at_least=2 * (CALLS - 3))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict(Configurable().state_dict()),
        lambda m: m.first[0].weight.data.mul_(1.5),
        lambda m: m.plain.normal_(),
        lambda m: setattr(m.config, "scale", float("2.0")),
        lambda m: m.train(),
        lambda m: setattr(m, "never_read", object()),
    ],
    ids=["load_state_dict", "weight", "plain tensor", "equal value", "same mode", "unread value"],
)
def test_a_change_in_place_or_to_an_equal_value_needs_no_new_capture(change):
    def program(wrap):
        model = Configurable()
        fast = wrap(model)
        results = [fast(x) for x in batches()]
        with wrap.replaying(CALLS):
            for x in batches():
                change(model)
                results.append(fast(x))
        return results, dict(model.state_dict())

    compare(program)


def scaled_by_the_global(x):
    return x.sin() * SCALE


@pytest.mark.parametrize("reader", ["the target", "a function it calls", "a comprehension"])
def test_a_changed_global_is_seen(reader, monkeypatch):
    targets = {
        "the target": scaled_by_the_global,
        "a function it calls": lambda x: scaled_by_the_global(x + 1),
        "a comprehension": lambda x: torch.stack([row * SCALE for row in x]),
    }

    def build():
        monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)
        return targets[reader], lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0)

    compare_around(build)


def closure_cell():
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    return lambda x: x.sin() * scale, change


def class_attribute():
    class Base(TwoBlocks):
        scale = 2.0

    class Model(Base):
        def between(self, hidden):
            return hidden * self.scale

    return Model(), lambda: setattr(Base, "scale", 3.0)


def method_replaced_on_the_class():
    class Model(TwoBlocks):
        pass

    return Model(), lambda: setattr(Model, "between", lambda self, hidden: hidden.sin())


def behind_a_property():
    class Model(TwoBlocks):
        _level = 2

        @property
        def scale(self):
            return 1 / self._level

        def between(self, hidden):
            return hidden * self.scale

    model = Model()
    return model, lambda: setattr(model, "_level", 3)


def computed_name():
    class Model(TwoBlocks):
        def between(self, hidden):
            for i in range(2):
                hidden = hidden * getattr(self, f"scale_{i}")
            return hidden

    model = Model()
    model.scale_0 = model.scale_1 = 2.0
    return model, lambda: setattr(model, "scale_1", 3.0)


def slot():
    @dataclasses.dataclass(slots=True)
    class Config:
        scale: float = 2.0

    config = Config()
    return lambda x: x.sin() * config.scale, lambda: setattr(config, "scale", 3.0)


def dict_with_attribute_access():
    class Config(dict):
        __getattr__ = dict.__getitem__

    config = Config(scale=2.0)
    return lambda x: x.sin() * config.scale, lambda: config.update(scale=3.0)


def all_attributes_at_once():
    config = types.SimpleNamespace(min=-1.0, max=1.0)
    return lambda x: x.sin().clamp(**vars(config)), lambda: setattr(config, "max", 0.1)


def attribute_of_a_python_module():
    settings = types.ModuleType("settings")
    settings.scale = 2.0
    return lambda x: x.sin() * settings.scale, lambda: setattr(settings, "scale", 3.0)


def context_variable():
    scale = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x.sin() * scale.get(), lambda: scale.set(3.0)


def thread_local():
    local = threading.local()
    local.scale = 2.0
    return lambda x: x.sin() * local.scale, lambda: setattr(local, "scale", 3.0)


def default_argument():
    def scaled(x, scales=[2.0]):  # noqa: B006
        return x.sin() * scales[0]

    return scaled, lambda: scaled.__defaults__[0].insert(0, 3.0)


def tensor_in_a_closure():
    weights = [randn(WIDTH)]
    return lambda x: x.sin() * weights[0], lambda: weights.insert(0, randn(WIDTH))


def receiver_of_a_method():
    model = Configurable()
    return model.between, lambda: setattr(model, "repeats", 3)


@pytest.mark.parametrize(
    "build",
    [
        closure_cell,
        class_attribute,
        method_replaced_on_the_class,
        behind_a_property,
        computed_name,
        slot,
        dict_with_attribute_access,
        all_attributes_at_once,
        attribute_of_a_python_module,
        context_variable,
        thread_local,
        default_argument,
        tensor_in_a_closure,
        receiver_of_a_method,
    ],
)
def test_a_changed_value_is_seen_wherever_it_lives(build):
    compare_around(build)


def test_a_numpy_array_changed_in_place_is_seen():
    def build():
        model, scales = TwoBlocks(), np.array([2.0, 2.0])
        return lambda x: model(x) * float(scales[1]), lambda: scales.fill(3.0)

    compare_around(build, replayed="somehow")


def test_an_attribute_of_an_argument_is_seen():
    def program(wrap):
        fast, results = wrap(lambda x, config: x.sin() * config.scale), []
        config = types.SimpleNamespace()
        for config.scale in (2.0, 3.0):  # noqa: B020
            with wrap.replaying():
                results += [fast(x, config) for x in batches()]
        return results

    compare(program)


def test_a_value_that_alternates_is_never_stale():
    def program(wrap):
        model, results = Configurable(), []
        fast = wrap(model)
        for i, x in enumerate(batches(2 * SEGMENT_CALLS)):
            model.repeats = 1 + i % 2
            results.append(fast(x))
        return results

    compare(program, replayed="somehow")


def test_a_value_that_changes_before_every_call_leaves_segments():
    def program(wrap):
        model, results = Configurable(), []
        fast = wrap(model)
        for x in batches(SEGMENT_CALLS):
            model.config.scale *= 0.9
            results.append(fast(x))
        return results

    compare(program, replayed="segments")


def test_a_weight_that_is_gone_raises_eagers_error():
    model = mlp()
    fast = cg.graphed(model)
    for x in batches():
        fast(x)
    del model[0].weight
    with pytest.raises(AttributeError, match="weight"):
        fast(x)


def test_tensors_can_be_swapped_after_a_reset():
    def program(wrap):
        model = Configurable()
        fast = wrap(model)
        results = [fast(x) for x in batches()]
        if wrap.wraps:
            cg.reset(fast)  # Torch will not swap a tensor that a guard refers to.
        torch.utils.swap_tensors(model.plain, randn(WIDTH))
        return results + [fast(x) for x in batches()]

    compare(program)
