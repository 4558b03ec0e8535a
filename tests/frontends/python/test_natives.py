"""State that native code and libraries keep is watched."""

import collections
import functools
import gc
import inspect
import io
import logging
import operator
import string
import sys
import types
import weakref

import pytest
import torch
from programs import DEVICE, WIDTH, Watched, batches, compare, mlp, randn
from torch import nn

pytestmark = pytest.mark.usefixtures("no_grad")

# Each of these returns a call, and a function that changes what the call returns.


def a_function_that_a_stock_module_calls(patch):
    return mlp(), lambda: patch.setattr(torch, "tanh", torch.sin)


def a_method_of_a_stock_module(patch):
    return mlp(), lambda: patch.setattr(nn.Tanh, "forward", lambda self, x: x.cos())


def a_method_of_all_tensors(patch):
    return lambda x: x.exp().sin(), lambda: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos)


def a_reflected_special_method(patch):
    return lambda x: 2 * x.exp(), lambda: patch.setattr(torch.Tensor, "__rmul__", torch.Tensor.add)


def a_special_method_that_a_class_gains(patch):
    cls = type("Options", (), {})
    options = cls()

    def change():
        cls.__bool__ = lambda self: False

    return lambda x: x.sin() if options else x.cos(), change


def a_constant_of_the_standard_library(patch):
    return lambda x: x.sin() * len(string.digits), lambda: patch.setattr(string, "digits", "01")


def the_command_line(patch):
    patch.setattr(sys, "argv", ["train"])
    return lambda x: x.sin() * len(sys.argv), lambda: sys.argv.append("--fast")


def the_level_of_a_loggers_parent(patch):
    parent = logging.getLogger("natives")
    parent.setLevel(logging.INFO)

    def call(x):
        return x.sin() * logging.getLogger("natives.child").getEffectiveLevel()

    return call, lambda: parent.setLevel(logging.ERROR)


def a_module_with_a_standard_name(patch):
    module = types.ModuleType("profile")
    module.__file__, module.gains = "/project/profile.py", [2.0]
    exec("def call(x): return x.sin() * gains[0]", vars(module))
    return module.call, lambda: module.gains.insert(0, 3.0)


def the_items_of_an_ordered_dict(patch):
    gains = collections.OrderedDict(a=2.0)
    items = gains.items()
    return lambda x: x.sin() * sum(v for _, v in items), lambda: gains.update(b=1.0)


def the_keys_of_a_dict(patch):
    flags = {}
    keys = flags.keys()
    return lambda x: x.sin() if "sine" in keys else x.cos(), lambda: flags.update(sine=True)


def a_bare_cell(patch):
    cell = types.CellType(2.0)
    return lambda x: x.sin() * cell.cell_contents, lambda: setattr(cell, "cell_contents", 3.0)


def a_subclass_of_partial(patch):
    gains = [2.0]
    total = type("Total", (functools.partial,), {})(sum, gains)
    return lambda x: x.sin() * total(), lambda: gains.append(1.0)


def with_a_deep_gain():
    model = nn.ModuleDict({"outer": nn.ModuleDict({"inner": nn.Identity()})})
    model.outer.inner.gain = 2.0
    return model, "outer.inner." + "niag"[::-1], lambda: setattr(model.outer.inner, "gain", 3.0)


def a_path_given_to_attrgetter(patch):
    model, path, change = with_a_deep_gain()
    return lambda x: x.sin() * operator.attrgetter(path)(model), change


def a_path_followed_in_a_loop(patch):
    model, path, change = with_a_deep_gain()

    def call(x):
        value = model
        for name in path.split("."):
            value = getattr(value, name)
        return x.sin() * value

    return call, change


def a_path_followed_by_reduce(patch):
    model, path, change = with_a_deep_gain()
    return lambda x: x.sin() * functools.reduce(getattr, path.split("."), model), change


def a_namespace_that_is_compared(patch):
    now, usual = types.SimpleNamespace(size=1), types.SimpleNamespace(size=1)
    return lambda x: x.sin() if now == usual else x.cos(), lambda: setattr(now, "size", 2)


def a_result_in_a_limited_cache(patch):
    settings = functools.lru_cache(maxsize=4)(lambda key: {"gain": 2.0})
    settings(0)
    return lambda x: x.sin() * settings(1)["gain"], lambda: settings(1).update(gain=3.0)


def a_cache_that_is_cleared(patch):
    gains = [2.0]
    table = functools.cache(lambda: torch.full((WIDTH,), gains[0], device=DEVICE))

    def change():
        gains[0] = 3.0
        table.cache_clear()

    return lambda x: x.sin() * table(), change


LIBRARIES = []


@pytest.fixture(autouse=True)
def destroyed_libraries():
    """One that is merely collected leaves its operators in `torch.ops`, and breaks Inductor."""
    yield
    while LIBRARIES:
        LIBRARIES.pop()._destroy()


class Amplifier:
    def __init__(self):
        self.gain = 2.0
        self.library = torch.library.Library(f"natives_{len(LIBRARIES)}", "FRAGMENT")
        self.library.define("amplify(Tensor x) -> Tensor")
        self.operator = getattr(torch.ops, self.library.ns).amplify
        LIBRARIES.append(self.library)

    def register(self, function):
        self.library.impl("amplify", function, "CompositeExplicitAutograd")

    def amplify(self, x):
        return x * self.gain


def a_list_that_only_an_operator_holds(patch):
    amplifier, gains = Amplifier(), [2.0]
    amplifier.register(lambda x: x * gains[0])
    amplify = amplifier.operator
    return lambda x: amplify(x).sin(), lambda keep=amplifier: gains.insert(0, 3.0)


def an_object_that_only_an_operator_holds(patch):
    amplifier = Amplifier()
    amplifier.register(amplifier.amplify)
    amplify = amplifier.operator
    return lambda x: amplify(x).sin(), lambda: setattr(amplifier, "gain", 3.0)


def the_target_of_a_weak_reference(patch):
    owners = [Amplifier()]
    owners[0].itself = owners[0]
    reference = weakref.ref(owners[0])
    return lambda x: x.sin() * getattr(reference(), "gain", 5.0), lambda: (
        owners.clear(),
        gc.collect(),
    )


def a_value_of_a_weak_dict(patch):
    owners = [Amplifier()]
    registry = weakref.WeakValueDictionary(owner=owners[0])
    return lambda x: x.sin() if registry.get("owner") else x.cos(), owners.clear


WATCHED = [
    value
    for value in list(globals().values())
    if inspect.isfunction(value) and list(inspect.signature(value).parameters) == ["patch"]
]


@pytest.mark.parametrize("case", WATCHED)
def test_the_watch_sees_the_change(case, monkeypatch):
    call, change = case(monkeypatch)
    x = randn(4, WIDTH)
    before = call(x)
    watched = Watched(call, x)
    assert (watched.objection, watched.change) == ("", None)
    change()
    assert watched.change is not None
    assert not torch.equal(call(x), before)


@pytest.mark.gpu
@pytest.mark.parametrize("case", WATCHED)
def test_replays_follow_the_change(case):
    def program(wrap):
        with pytest.MonkeyPatch.context() as patch:
            call, change = case(patch)
            fast = wrap(call)
            with wrap.replaying():
                results = [fast(x) for x in batches()]
            change()
            with wrap.replaying():
                return results + [fast(x) for x in batches()]

    compare(program, replayed="somehow")


def test_an_operators_object_that_cannot_be_held_weakly_is_an_objection():
    class Slotted:
        __slots__ = ()

        def amplify(self, x):
            return x * 2

    amplifier = Amplifier()
    amplifier.register(Slotted().amplify)
    amplify = amplifier.operator
    assert "__weakref__" in Watched(lambda x: amplify(x), randn(2)).objection


def test_an_object_is_not_kept_alive_by_a_call_of_its_native_slot():
    class Record(collections.OrderedDict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value)

    def call(x):
        record = Record(x=x)
        reference = weakref.ref(record)
        del record
        return reference() is None

    assert Watched(call, randn(2)).result is True


def test_a_log_handlers_stream_is_an_objection_only_if_the_call_itself_goes_to_it():
    handler = logging.StreamHandler(io.StringIO())
    assert Watched(lambda x: x * len(repr(handler)), randn(2)).objection == ""
    assert "handler.stream" in Watched(lambda x: [x for _ in handler.stream], randn(2)).objection
