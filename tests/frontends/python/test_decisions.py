"""Signatures, the watch on Python state and rebuilt results, which need no GPU."""

import collections
import contextvars
import dataclasses
import enum
import itertools
import logging
import queue
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import Watched, assert_same_bits, tiny_llama
from torch import nn

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._C import _dry_run as dry_run

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(slots=True)
class Pair:
    left: object
    right: object


def same(*values):
    return values


SAME = cg.graphed(same)._cg_call


shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 2),
    st.sampled_from([0.0, -0.0, 1.0, 2**70, "", "a", "ā", b"a", 1j, torch.float16]),
    st.tuples(st.just("tensor"), shapes).map(lambda it: torch.zeros(it[1])),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2).map(tuple),
        st.dictionaries(st.sampled_from("ab"), inner),
        st.dictionaries(st.sampled_from("ab"), inner).map(collections.OrderedDict),
        st.builds(Point, inner, inner),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=4,
)


def described(value):
    """All that a signature must tell apart."""
    if isinstance(value, torch.Tensor):
        return "tensor", tuple(value.shape)
    if isinstance(value, Pair):
        return Pair, described(value.left), described(value.right)
    if isinstance(value, dict):
        return type(value), [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return type(value), repr(value)


@quick
@given(values, values)
def test_two_arguments_have_one_signature_exactly_if_they_are_alike(one, other):
    equal = dry_run.signature(SAME, (one,)) == dry_run.signature(SAME, (other,))
    assert equal == (described(one) == described(other))


@quick
@given(values)
def test_arguments_and_results_survive_being_taken_apart(value):
    _, objection, (rebuilt,) = dry_run.trace(SAME, (value,))
    assert objection == ""
    assert described(rebuilt) == described(value)
    assert dry_run.signature(SAME, (rebuilt,)) == dry_run.signature(SAME, (value,))


def test_layout_aliasing_and_modes_are_in_the_signature():
    x, y = torch.zeros(4, 4), torch.zeros(4, 4)
    arguments = [(x, y), (x, x), (x, x[:]), (x, y.t()), (x, y.double()), (x, nn.Parameter(y))]
    found = [dry_run.signature(SAME, pair) for pair in arguments]
    for mode in (torch.no_grad(), torch.inference_mode(), torch.device("meta")):
        with mode:
            found.append(dry_run.signature(SAME, (x, y)))
    assert len(set(found)) == len(found)
    assert dry_run.signature(SAME, (y, x)) == found[0]


def test_an_argument_that_contains_itself_is_refused_at_once():
    loop = []
    loop += [loop, loop]
    with pytest.raises(ValueError, match="contains itself"):
        dry_run.signature(SAME, (loop,))


@pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning")
@pytest.mark.parametrize("count", range(99_996, 100_001))
def test_arguments_at_the_limit_of_their_number_work_beside_a_keyword(count):
    assert cg.graphed(lambda items, more: len(items) + more)([0] * count, more=1) == count + 1


def test_a_result_keeps_its_types_its_sharing_and_the_objects_that_existed():
    kept = types.SimpleNamespace(size=1)

    def target(x):
        shared = [x]
        return x.max(0), x.shape, shared, shared, kept, types.SimpleNamespace(x=x)

    x = torch.ones(2, 2)
    result = Watched(target, x).result
    assert_same_bits(result[:3], target(x)[:3])
    assert result[2] is result[3] and result[4] is kept and result[5].x is x


SCALE = 2.0
VARIABLE = contextvars.ContextVar("variable", default=1.0)


class Slotted:
    __slots__ = ("value",)


class Reader(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.gain = self.unread = 1.0
        self.config = types.SimpleNamespace(sizes=[1, {"deep": 2}], unread=0)
        self.slotted = Slotted()
        self.slotted.value = 1.0
        self.local = threading.local()
        self.local.value = 1.0
        self.table = np.ones(2)
        self.computed = types.SimpleNamespace(term_0=1.0)

    def term(self, holder, index):
        return getattr(holder, f"term_{index}")

    def forward(self, x):
        factor = self.gain * self.shared * self.config.sizes[1]["deep"] * self.slotted.value
        factor *= self.local.value * self.table[0] * self.term(self.computed, 0)
        return self.linear(x) * factor * SCALE * VARIABLE.get() * getattr(self, "optional", 1)


def set_global(value):
    globals()["SCALE"] = value


CHANGES = {
    "gain": lambda m, v: setattr(m, "gain", v),
    "shared": lambda m, v: setattr(Reader, "shared", v),
    "deep": lambda m, v: m.config.sizes[1].update(deep=v),
    "sizes": lambda m, v: setattr(m.config, "sizes", [1, {"deep": v}]),
    "slot": lambda m, v: setattr(m.slotted, "value", v),
    "local": lambda m, v: setattr(m.local, "value", v),
    "table": lambda m, v: m.table.put(0, v),
    "computed": lambda m, v: setattr(m.computed, "term_0", v),
    "global": lambda m, v: set_global(v),
    "variable": lambda m, v: VARIABLE.set(v),
    "unread": lambda m, v: (setattr(m, "unread", v), setattr(m.config, "unread", v)),
}


@quick
@given(st.lists(st.tuples(st.sampled_from(sorted(CHANGES)), st.sampled_from([1.0, 3.0]))))
def test_the_watch_fails_when_a_value_that_is_read_changes_and_only_then(steps):
    model = Reader()
    for change in CHANGES.values():
        change(model, 1.0)
    watched = Watched(model, torch.ones(2))
    now = {}
    for name, value in steps:
        CHANGES[name](model, value)
        now["deep" if name == "sizes" else name] = value
        if any(v != 1.0 for key, v in now.items() if key != "unread"):
            assert watched.change is not None
            return
        assert watched.change is None


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: setattr(m, "optional", 2), "self.optional"),
        (lambda m: setattr(m, "linear", nn.Linear(2, 2)), "self.linear"),
        (lambda m: setattr(m.linear, "bias", nn.Parameter(torch.ones(2))), "self.linear.bias"),
        (lambda m: m.linear.register_forward_hook(print), "self.linear._forward_hooks"),
        (lambda m: m.config.sizes.append(1), "self.config.sizes"),
    ],
)
def test_a_change_is_named(change, name):
    model = Reader()
    watched = Watched(model, torch.ones(2))
    change(model)
    assert watched.change == name


def test_a_closure_cell_is_watched():
    gain = 1

    def target(x):
        return x * gain

    watched = Watched(target, torch.ones(2))
    assert watched.change is None
    gain = 2
    assert watched.change == "gain"


def test_a_value_is_not_taken_for_an_equal_one_that_had_its_address():
    gain = float("1")
    watched = Watched(lambda x: x * gain, torch.ones(2))
    gain = float("1")
    assert watched.change is None
    gain = None
    gain = float("2")
    assert watched.change == "gain"


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.flags = set()
        self.holder = Holder()

    def forward(self, x, shift=0):
        return x * len(self.flags) * self.holder.gain + shift


class Holder:
    def __init__(self):
        self.gain = 1


@pytest.mark.parametrize(
    "change",
    [
        lambda m, patch: m.flags.add(1),
        lambda m, patch: setattr(m.holder, "__dict__", {"gain": 2}),
        lambda m, patch: setattr(m.holder, "__class__", type("Other", (Holder,), {})),
        lambda m, patch: setattr(m, "__class__", type("Other", (Flagged,), {})),
        lambda m, patch: patch.setattr(Flagged.forward, "__defaults__", (1,)),
        lambda m, patch: patch.setattr(Flagged.forward, "__kwdefaults__", {"shift": 1}),
        lambda m, patch: patch.setattr(Flagged.forward, "__code__", Holder.__init__.__code__),
    ],
)
@pytest.mark.parametrize("renewed", [False, True])
def test_a_change_that_touches_no_watched_dict_is_seen(change, renewed, monkeypatch):
    model = Flagged()
    watched = Watched(model, torch.ones(2))
    if renewed:
        model.flags = set()
        Flagged.forward.__defaults__ = tuple(int(digit) for digit in "0")
    assert watched.change is None
    change(model, monkeypatch)
    assert watched.change is not None


CONFIG = types.SimpleNamespace(gain=1)
LOG = logging.getLogger(__name__)


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(2, 2)
        self.child.gain = self.child.weight.gain = 1
        self.settings = types.SimpleNamespace(loss=types.SimpleNamespace(gain=1))
        self.backing = {"gain": 1}
        self.view = types.MappingProxyType(self.backing)
        self.key = "".join(["ga", "in"])

    def by_name(self, x):
        holders = CONFIG, self.child, self.settings.loss
        return x * sum(getattr(holder, self.key) for holder in holders)

    def forward(self, x):
        LOG.debug("running")
        return x * self.view["gain"] * self.child.weight.gain


@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("by_name", lambda m, patch: patch.setattr(CONFIG, "gain", 2)),
        ("by_name", lambda m, patch: patch.setattr(m.child, "gain", 2)),
        ("by_name", lambda m, patch: patch.setattr(m.settings.loss, "gain", 2)),
        ("forward", lambda m, patch: patch.setitem(m.backing, "gain", 2)),
        ("forward", lambda m, patch: patch.setattr(m.child.weight, "gain", 2)),
        ("forward", lambda m, patch: LOG.setLevel(LOG.level)),
    ],
)
def test_state_that_is_reached_indirectly_is_watched(method, change, monkeypatch):
    model = Indirect()
    watched = Watched(getattr(model, method), torch.ones(2))
    assert (watched.objection, watched.change) == ("", None)
    change(model, monkeypatch)
    assert watched.change is not None


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


class Trainer:
    def __init__(self):
        self.model = nn.Linear(2, 2)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.owner = weakref.proxy(self)
        self.step, self.lr, self.history, self.mode, self.scale_0 = 0, 0.1, [], Mode.SUM, 1

    def one(self, x, index):
        self.optimizer.step()
        return x * self.owner.mode.value * getattr(self, f"scale_{index}")


def test_a_trainers_own_counters_are_not_taken_for_what_its_step_reads():
    trainer = Trainer()
    trainer.optimizer.step()  # The first one in a process imports.
    watched = Watched(trainer.one, torch.ones(2), 0)
    trainer.step, trainer.lr, trainer.mode = 1, 0.2, Mode.MEAN
    trainer.history.append(1)
    assert (watched.objection, watched.change) == ("", "self.mode")
    trainer.mode = Mode.SUM
    assert watched.change is None
    trainer.scale_0 = 2
    assert watched.change == "self.scale_0"


def test_a_watch_lets_go_of_what_a_dead_argument_held():
    cache = Indirect()
    watched = Watched(lambda x, holder: x * holder.child.bias, torch.ones(2), cache)
    bias = weakref.ref(cache.child.bias)
    watched.values = watched.result = cache = None
    assert bias() is None


def test_a_compiled_model_is_not_compiled_again_and_what_it_inlined_is_watched():
    compiled = []
    model, x = tiny_llama().cpu(), torch.zeros(1, 4, dtype=torch.long)
    model.config.use_cache = False
    target = torch.compile(model, backend=lambda graph, _: compiled.append(graph) or graph.forward)
    callee = cg.graphed(target)._cg_call
    with torch.no_grad():
        dry_run.trace(callee, (x,))
        graphs = len(compiled)
        assert dry_run.trace(callee, (x,))[1] == ""
        watch = dry_run.watch(callee, (x,))
    assert len(compiled) == graphs
    model.model.norm.variance_epsilon = 0.5
    assert watch.difference(callee, (x,)).endswith("norm.variance_epsilon")


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (lambda x: x * random.random(), "Python's random"),
        (lambda x: x * np.random.rand(), "NumPy's random"),
        (lambda x: x * next(COUNTER), "iterator"),
        (lambda x: print(end=""), "prints"),
        (lambda x: LOG.error("no"), "logs"),
        (lambda x: queue.SimpleQueue().put(x), "queue"),
        (lambda x: torch.default_generator.manual_seed(0) and x, "seed"),
        (lambda x: torch.rand(2), "random numbers on the CPU"),
        (lambda x: lambda: x, "cannot be made again"),
    ],
)
def test_what_a_replay_would_skip_is_objected_to(target, cause):
    watched = Watched(target, torch.ones(2))
    assert cause in dry_run.trace(watched.callee, watched.values)[1]


def test_the_fingerprint_tells_operators_shapes_and_scalars_apart():
    targets = [lambda x: x + 1, lambda x: x + 2, lambda x: x * 1, lambda x: x[:1] + 1]
    prints = [Watched(target, torch.ones(2)).fingerprint for target in targets]
    assert len(set(prints)) == len(prints)
    assert Watched(targets[0], torch.zeros(2)).fingerprint == prints[0]
