"""State that a call reads without naming it in its code."""

import builtins
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import importlib
import operator
import sys
import types

import numpy as np
import pydantic
import pytest
import torch
from programs import (
    CALLS,
    DEVICE,
    SEGMENT_CALLS,
    WIDTH,
    TwoBlocks,
    Watched,
    batches,
    compare,
    mlp,
    randn,
)

Bag = types.SimpleNamespace


class Scaled(TwoBlocks):
    """Multiplies by `read(self)` between its blocks."""

    def __init__(self, read, **attributes):
        super().__init__()
        self.read = read
        vars(self).update(attributes)

    def between(self, hidden):
        return hidden * self.read(self)


def dotted_path(patch):
    model = Scaled(lambda m: functools.reduce(getattr, m.path.split("."), m))
    model.settings, model.path = Bag(loss=Bag(gain=2.0)), "settings.loss.gain"
    return model, lambda: setattr(model.settings.loss, "gain", 3.0)


def attrgetter(patch):
    model = Scaled(lambda m: m.pick(m.bag), bag=Bag(gain=2.0), pick=operator.attrgetter("gain"))
    return model, lambda: setattr(model.bag, "gain", 3.0)


def class_pattern(patch):
    Rule = dataclasses.make_dataclass("Rule", ["gain"])

    def read(model):
        match model.rule:
            case Rule(factor):
                return factor

    model = Scaled(read, rule=Rule(2.0))
    return model, lambda: setattr(model.rule, "gain", 3.0)


def format_string(patch):
    model = Scaled(lambda m: float("{0.gain}".format(m.bag)), bag=Bag(gain=2.0))  # noqa: UP030, UP032
    return model, lambda: setattr(model.bag, "gain", 3.0)


def pydantic_dump(patch):
    settings = pydantic.create_model("Settings", gain=(float, 2.0))()
    model = Scaled(lambda m: sum(settings.model_dump().values()))
    return model, lambda: setattr(settings, "gain", 3.0)


def order_of_a_dict(patch):
    gains = collections.OrderedDict(a=2.0, b=3.0)
    return Scaled(lambda m: next(iter(gains.values()))), lambda: gains.move_to_end("a")


def default_factory(patch):
    gains = collections.defaultdict(lambda: 2.0)
    model = Scaled(lambda m: gains.copy()["missing"])
    return model, lambda: setattr(gains, "default_factory", lambda: 3.0)


def keyword_default(patch):
    def read(model, *, gain=2.0):
        return gain

    return Scaled(read), lambda: setattr(read, "__kwdefaults__", {"gain": 3.0})


def metaclass(patch):
    meta = type("Meta", (type,), {"gain": 2.0})
    settings = meta("Settings", (), {})
    return Scaled(lambda m: settings.gain), lambda: setattr(meta, "gain", 3.0)


def builtin(patch):
    patch.setattr(builtins, "GAIN", 2.0, raising=False)
    return Scaled(lambda m: GAIN), lambda: setattr(builtins, "GAIN", 3.0)  # noqa: F821


def new_module(patch, name, text="gain = 2.0"):
    module = types.ModuleType(name)
    exec(text, vars(module))
    patch.setitem(sys.modules, name, module)
    return module


def module_by_name(patch):
    flags = new_module(patch, "flags")
    return Scaled(lambda m: sys.modules["flags"].gain), lambda: setattr(flags, "gain", 3.0)


def module_by_dotted_name(patch):
    flags = new_module(patch, "my.flags")
    return Scaled(lambda m: sys.modules["my.flags"].gain), lambda: setattr(flags, "gain", 3.0)


def module_that_is_replaced(patch):
    new_module(patch, "flags")

    def read(model):
        import flags

        return flags.gain

    return Scaled(read), lambda: new_module(patch, "flags", "gain = 3.0")


def module_from_get(patch):
    model = Scaled(lambda m: sys.modules.get("flags", None).gain * len(list(m.modules())))
    flags = new_module(patch, "flags")
    return model, lambda: setattr(flags, "gain", 3.0)


def module_that_appears(patch):
    patch.delitem(sys.modules, "flags", raising=False)
    return Scaled(lambda m: 2.0 + ("flags" in sys.modules)), lambda: new_module(patch, "flags")


def own_module(patch):
    text = "import sys; gain = 2.0; read = lambda m: getattr(sys.modules[__name__], m.key)"
    flags = new_module(patch, "flags", text)
    return Scaled(flags.read, key="gain"), lambda: setattr(flags, "gain", 3.0)


def package_of_an_import(patch):
    package = new_module(patch, "my")
    package.flags = new_module(patch, "my.flags")

    def read(model):
        import my.flags

        return my.gain

    return Scaled(read), lambda: setattr(package, "gain", 3.0)


def module_named_like_a_compiler(patch):
    settings = new_module(patch, "triton_ops", "class Settings: gain = 2.0").Settings()
    return Scaled(lambda m: settings.gain), lambda: setattr(settings, "gain", 3.0)


def function_that_is_not_called(patch):
    def helper():
        return 3.0

    helper.enabled = False
    model = Scaled(lambda m: helper() if helper.enabled else 2.0)
    return model, lambda: setattr(helper, "enabled", True)


def attribute_of_a_partial(patch):
    double = functools.partial(operator.mul, 2)
    double.gain = 2.0
    return Scaled(lambda m: double(double.gain)), lambda: setattr(double, "gain", 3.0)


def default_of_a_context_variable(patch):
    gains = contextvars.ContextVar("gains", default=[2.0])  # noqa: B039
    return Scaled(lambda m: gains.get()[0]), lambda: gains.get().insert(0, 3.0)


def lookup_method(patch):
    def read(model):
        settings = model.settings
        return settings.__getattribute__(model.key)

    settings = type("Settings", (), {})()
    settings.gain = 2.0
    return Scaled(read, settings=settings, key="gain"), lambda: setattr(settings, "gain", 3.0)


def tensor_class(patch):
    patch.setattr(torch.Tensor, "gain", 2.0, raising=False)
    return Scaled(lambda m: m.first[0].bias.gain), lambda: setattr(torch.Tensor, "gain", 3.0)


def tensor_version(patch):
    def read(model):
        if model.stamp != model.raw._version:
            model.stamp, model.cached = model.raw._version, model.raw.softmax(0)
        return model.cached

    model = Scaled(read, raw=randn(WIDTH), stamp=None)
    return model, lambda: model.raw.mul_(2)


def structured_array(patch):
    rows = np.array([(2.0, 1)], dtype=[("gain", "f4"), ("label", "i4")])
    return Scaled(lambda m: float(rows["gain"][0])), lambda: rows["gain"].fill(3.0)


def array_of_objects(patch):
    bags = np.array([Bag(gain=2.0)])
    return Scaled(lambda m: bags[0].gain), lambda: setattr(bags[0], "gain", 3.0)


def shape_of_an_array(patch):
    table = np.zeros((2, 3))
    return Scaled(lambda m: len(table)), lambda: table.resize((3, 2), refcheck=False)


def ctypes_value(patch):
    shared = ctypes.c_double(2.0)
    return Scaled(lambda m: shared.value), lambda: setattr(shared, "value", 3.0)


CASES = pytest.mark.parametrize(
    "case",
    [
        dotted_path,
        attrgetter,
        class_pattern,
        format_string,
        pydantic_dump,
        order_of_a_dict,
        default_factory,
        keyword_default,
        metaclass,
        builtin,
        module_by_name,
        module_by_dotted_name,
        module_that_is_replaced,
        module_from_get,
        module_that_appears,
        own_module,
        package_of_an_import,
        module_named_like_a_compiler,
        function_that_is_not_called,
        attribute_of_a_partial,
        default_of_a_context_variable,
        lookup_method,
        tensor_class,
        tensor_version,
        structured_array,
        array_of_objects,
        shape_of_an_array,
        ctypes_value,
    ],
)


@CASES
def test_the_watch_sees_the_change(case, monkeypatch, no_grad):
    model, change = case(monkeypatch)
    watched = Watched(model, randn(4, WIDTH))
    assert (watched.objection, watched.change) == ("", None)
    change()
    assert watched.change is not None


@pytest.mark.gpu
@CASES
def test_replays_follow_the_change(case, monkeypatch, no_grad):
    def program(wrap):
        model, change = case(monkeypatch)
        fast = wrap(model)
        before = [fast(x) for x in batches()]
        change()
        with wrap.replaying():
            return before, [fast(x) for x in batches()]

    compare(program)


@pytest.mark.parametrize(
    "find",
    [
        lambda name: sys.modules[name],
        lambda name: sys.modules.get(name),
        lambda name: sys.modules["" + name],
        lambda name: importlib.import_module(f"{name}"),
    ],
    ids=["index", "get", "sum", "import_module"],
)
def test_a_module_that_is_found_by_a_computed_name_is_objected_to(find, monkeypatch):
    new_module(monkeypatch, "flags")
    assert "by a computed name" in Watched(lambda name: find(name).gain, "flags").objection


def test_the_import_of_another_module_is_no_change(monkeypatch, no_grad):
    model, _ = module_that_is_replaced(monkeypatch)
    watched = Watched(model, randn(4, WIDTH))
    new_module(monkeypatch, "unrelated")
    assert watched.change is None


def test_a_large_cpu_tensor_that_is_read_through_numpy_is_objected_to():
    table = torch.zeros(4096)
    assert "large array" in Watched(lambda: table.numpy()[0]).objection


def test_a_bare_bit_generator_draws_on_every_call(no_grad):
    def program(wrap):
        bits = np.random.PCG64(1)
        fast = wrap(Scaled(lambda m: 1.0 + (np.random.Generator(bits).random() < 0.1)))
        return [fast(x) for x in batches(2 * SEGMENT_CALLS)]

    compare(program, replayed="segments")


def test_the_classes_of_arguments_are_watched(no_grad):
    def program(wrap):
        Batch = dataclasses.make_dataclass("Batch", ["x"], namespace={"gain": 2.0})
        task, model, results = enum.Enum("Task", ["ONE"]).ONE, mlp(), []
        task.shift = 1.0
        fast = wrap(lambda batch, task: model(batch.x) * batch.gain + task.shift)
        for holder, name in ((Batch, "gain"), (task, "shift"), (task, "shift")):
            results += [fast(Batch(x), task) for x in batches()]
            setattr(holder, name, 5.0)
        return results

    compare(program, at_least=CALLS)


def test_floats_that_print_alike_have_different_signatures(no_grad):
    class Rate(float):
        def __repr__(self):
            return f"{self:.1f}"

    def program(wrap):
        fast = wrap(lambda x, rate: x * float(rate))
        return [fast(x, Rate(rate)) for rate in (0.51, 0.52) for x in batches()]

    compare(program)


def test_an_input_may_be_compared_by_identity_with_a_held_tensor(no_grad):
    def program(wrap):
        model, null = TwoBlocks(), randn(4, WIDTH)
        fast = wrap(lambda x: model(x) * (0.5 if x is null else 2.0))
        return [fast(x) for x in [*batches(), *[null] * SEGMENT_CALLS, *batches()]]

    compare(program, replayed="somehow")


def test_a_flag_that_the_call_leaves_switched_is_switched_every_time(no_grad):
    def program(wrap):
        fast = wrap(Scaled(lambda m: torch.set_float32_matmul_precision("high") or 2.0))
        results = []
        for x in batches(SEGMENT_CALLS):
            torch.set_float32_matmul_precision("highest")
            results.append((fast(x), torch.get_float32_matmul_precision()))
        return results

    compare(program, replayed="segments")


def test_a_model_that_had_nothing_to_replay_is_captured_once_it_can_be(no_grad):
    def program(wrap):
        settings, weight = Bag(reads=True), torch.ones(WIDTH, device=DEVICE)
        fast = wrap(lambda x: x * weight + (x.sum().item() if settings.reads else 0))
        results = [fast(x) for x in batches(100)]
        settings.reads = False
        with wrap.replaying():
            return results, [fast(x) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="somehow")
