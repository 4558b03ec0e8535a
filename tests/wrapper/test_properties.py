"""Any sequence of calls and changes gives eager's bits, and ends in replays."""

import contextlib

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from programs import DEVICE, ON_GPU, SEGMENT_CALLS, WIDTH, TwoBlocks, batches, compare, mlp, randn
from torch import nn

import torch_cudagraph_ext as cg

quick = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


class Model(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.norm = nn.Sequential(nn.BatchNorm1d(WIDTH, device=DEVICE), nn.Dropout(0.25))
        self.options = {"scale": 1.0, "reads": False}

    def between(self, hidden):
        hidden = self.norm(hidden) * self.options["scale"]
        return hidden / hidden.abs().max().item() if self.options["reads"] else hidden


class Run:
    """A model in use. Each public method is a step that Hypothesis may draw."""

    def __init__(self, wrap):
        self.wrap, self.model = wrap, Model()
        self.fast = wrap(self.model)
        self.results, self.hooks = [], []
        self.streams = [torch.cuda.Stream() for _ in range(2)] if ON_GPU else [None, None]

    def call(self, times, rows, transposed, mode, stream):
        with self._on_stream(stream), MODES[mode]():
            for _ in range(times):
                x = randn(WIDTH, rows).t() if transposed else randn(rows, WIDTH)
                self.results.append(self.fast(x))

    def set_option(self, item):
        self.model.options.update([item])

    def train(self, child, training):
        self.model.get_submodule(child).train(training)

    def change_weight(self, how):
        layer = self.model.first[0]
        if how == "in place":
            layer.weight.mul_(0.9)
        elif how == "data":
            layer.weight.data = layer.weight * 0.9
        elif how == "parameter":
            layer.weight = nn.Parameter(layer.weight * 0.9)
        else:
            self.model.first = mlp()

    def add_hook(self, child, keeps):
        hook = (lambda _, x, y: self.results.append(y)) if keeps else (lambda _, x, y: y + 1)
        self.hooks.append(self.model.get_submodule(child).register_forward_hook(hook))

    def remove_hook(self):
        if self.hooks:
            self.hooks.pop().remove()

    def seed(self, seed):
        torch.manual_seed(seed)

    def reset(self):
        if self.wrap.wraps:
            cg.reset(self.fast)

    @contextlib.contextmanager
    def _on_stream(self, index):
        stream = None if index is None else self.streams[index]
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield
        if stream is not None:
            torch.cuda.current_stream().wait_stream(stream)


MODES = {
    "plain": contextlib.nullcontext,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
}


def step(name, *arguments):
    return st.tuples(st.just(name), st.tuples(*arguments))


def choice(*values):
    return st.sampled_from(values)


children = choice("", "first", "norm", "norm.1", "second.0")
calls = step(
    "call",
    choice(4, 1, 2, 3, 10),
    choice(4, 4, 4, 2),
    choice(False, False, False, True),
    choice("plain", "plain", *MODES),
    choice(None, 0, 1),
)
changes = st.one_of(
    step("set_option", choice(("scale", 1.0), ("scale", 2.0), ("reads", True), ("reads", False))),
    step("train", children, st.booleans()),
    step("change_weight", choice("in place", "data", "parameter", "child")),
    step("add_hook", children, st.booleans()),
    step("remove_hook"),
    step("seed", st.integers(0, 2)),
    step("reset"),
)


@pytest.mark.parametrize("options", [{}, {"warmup": 1}, {"max_graphs": 2}], ids=str)
@quick
@given(st.lists(st.tuples(calls, changes), min_size=4, max_size=10))
def test_any_sequence_of_calls_and_changes_gives_eagers_bits(options, pairs):
    @torch.no_grad()
    def program(wrap):
        run = Run(wrap)
        for pair in pairs:
            for name, arguments in pair:
                getattr(run, name)(*arguments)
        with wrap.replaying(0 if "max_graphs" in options else 1):
            last = [run.fast(x) for x in batches(SEGMENT_CALLS)]
        return run.results, last, dict(run.model.state_dict()), randn(3)

    compare(program, replayed=None, **options)


@st.composite
def views(draw):
    """Sizes, strides and an offset of a view into 1,024 elements, in which none repeats."""
    sizes = draw(st.lists(st.integers(1, 4), max_size=3))
    strides, reach = [0] * len(sizes), 1
    for dimension in draw(st.permutations(range(len(sizes)))):
        strides[dimension] = reach * draw(st.integers(1, 2))
        reach = strides[dimension] * sizes[dimension]
    return sizes, strides, draw(st.integers(0, 9))


@quick
@given(views(), views(), st.booleans(), choice(torch.float32, torch.float16, torch.int8))
def test_any_two_views_are_read_and_written_as_in_eager(written, read, shared, dtype):
    @torch.no_grad()
    def program(wrap):
        fast, results = wrap(lambda a, b: (a.add_(1) * 2, b + 1, a.unsqueeze(0))), []
        for _ in range(5):
            one = (randn(1024) * 9).to(dtype)
            other = one if shared else (randn(1024) * 9).to(dtype)
            results.append((fast(one.as_strided(*written), other.as_strided(*read)), one))
        return results

    compare(program)
