"""Runs one seeded program unwrapped and wrapped, and requires the same bits from both.

A program is a function of `wrap`. It builds its model, passes it through `wrap`, calls the result
on inputs that change with every call, and returns all that a user could observe:

    def program(wrap):
        fast = wrap(mlp())
        return [fast(x) for x in batches()]

    compare(program)                       # captured whole
    compare(program, replayed="segments")

Without a GPU a wrapper only calls its target. The program still runs, but a test that passes has
then held eager against eager, so `conftest.py` reports it as skipped.
"""

import contextlib
import dataclasses
import inspect
import os
import random
import subprocess
import sys
import warnings
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._C import _dry_run

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WIDTH = 16

# How many calls it takes, with room to spare, until a call or its segments are replayed.
CALLS = 6
SEGMENT_CALLS = 24

compared_without_a_gpu = []
"""The programs of the test that is running."""


def assert_same_bits(actual, expected, where="result"):
    """Compares nested values: types, and each tensor's dtype, shape, strides, device and bits."""
    assert type(actual) is type(expected), f"{where}: {type(actual)}, expected {type(expected)}"
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(actual, expected, where)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected), f"{where}: the keys differ"
        for key in expected:
            assert_same_bits(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (list, tuple, deque)):
        assert len(actual) == len(expected), f"{where}: the lengths differ"
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"{where}[{i}]")
    elif dataclasses.is_dataclass(expected):
        for name in (field.name for field in dataclasses.fields(expected)):
            assert_same_bits(getattr(actual, name), getattr(expected, name), f"{where}.{name}")
    elif isinstance(expected, np.ndarray):
        assert_same_bits(torch.tensor(actual), torch.tensor(expected), where)
    elif isinstance(expected, float):
        assert actual.hex() == expected.hex(), f"{where}: {actual}, expected {expected}"
    else:
        assert actual == expected, f"{where}: {actual!r}, expected {expected!r}"


def _assert_same_tensor(actual, expected, where):
    def describe(t):
        strides = t.stride() if t.layout == torch.strided else t.layout
        return t.dtype, tuple(t.shape), strides, t.device, f"requires_grad={t.requires_grad}"

    def dense(t):
        return t.detach().to_dense().resolve_conj().resolve_neg().cpu()

    def bits(t):
        return t.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    found, wanted = describe(actual), describe(expected)
    assert found == wanted, f"{where}: {found}, expected {wanted}"
    actual, expected = dense(actual), dense(expected)
    if not torch.equal(bits(actual), bits(expected)):
        gap = (actual.to(torch.complex128) - expected.to(torch.complex128)).abs()
        raise AssertionError(
            f"{where}: the bits differ, in {gap.ne(0).sum()} of {gap.numel()} values "
            f"and by up to {gap.max():.3g}"
        )


class Wrap:
    """The `wrap` that a program is given: `cg.graphed` in one run, the identity in the other."""

    def __init__(self, wraps, options):
        self.wraps = wraps
        self.graphing = wraps and ON_GPU
        self.wrappers = []
        self._options = options

    def __call__(self, target, **options):
        if not self.wraps:
            return target
        self.wrappers.append(cg.graphed(target, **{**self._options, **options}))
        return self.wrappers[-1]

    @property
    def report(self):
        """The report of the first wrapper that the program made."""
        return cg.explain(self.wrappers[0])

    @property
    def replays(self):
        return sum(cg.explain(wrapper).replays for wrapper in self.wrappers)

    @contextlib.contextmanager
    def replaying(self, at_least=1):
        """Requires that so many calls in the block launch a graph."""
        before = self.replays
        yield
        if self.graphing:
            launched = self.replays - before
            assert launched >= at_least, f"{launched} replays in the block, expected {at_least}"

    def explanation(self):
        return "\n".join(str(cg.explain(wrapper)) for wrapper in self.wrappers)


def seed_everything():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def compare(program, *, replayed="whole", at_least=1, **options):
    """Runs `program` twice, compares what it returns, and returns the wrapped run's `Wrap`.

    `replayed` is what every wrapper must have done on a GPU, in `at_least` calls:
    "whole" (and never fell back), "segments" (and gives a reason), "somehow" (either),
    "never" (no call launched a graph), or None (only the bits count).
    `options` go to `cg.graphed`. `FallbackWarning` is silenced.
    """
    assert replayed in ("whole", "segments", "somehow", "never", None)
    seed_everything()
    expected = program(Wrap(False, options))
    assert expected is not None, "the program returns nothing to compare"
    wrap = Wrap(True, options)
    seed_everything()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cg.FallbackWarning)
            actual = program(wrap)
        assert wrap.wrappers, "the program wraps nothing"
        assert_same_bits(actual, expected)
        if ON_GPU and replayed is not None:
            for wrapper in wrap.wrappers:
                _assert_replayed(cg.explain(wrapper), replayed, at_least)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{wrap.explanation()}") from error
    if not ON_GPU:
        compared_without_a_gpu.append(program)
    return wrap


def _assert_replayed(report, how, at_least):
    replays, reasons = report.replays, len(report.reasons)
    if how == "never":
        assert replays == 0, "expected no replay"
        return
    assert replays >= at_least, f"expected {at_least} or more replays"
    if how == "whole":
        modules = {segment.module for segment in report.segments}
        assert reasons == 0 and modules <= {""}, "expected the call to be captured whole"
    elif how == "segments":
        assert reasons > 0, "expected a reason why the call is not captured whole"


def randn(*shape, **options):
    return torch.randn(*shape, device=DEVICE, **options)


def batches(count=CALLS, rows=4, **options):
    """Different inputs for `mlp` and `TwoBlocks`."""
    return [randn(rows, WIDTH, **options) for _ in range(count)]


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, WIDTH)).to(DEVICE)


def convnet():
    """With batch norm. Takes images of 3 channels and gives 10 scores."""
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)]
    return nn.Sequential(*layers, *head).to(DEVICE)


class TwoBlocks(nn.Module):
    """Two children, each large enough to be a segment. Subclasses put a hazard between them."""

    def __init__(self):
        super().__init__()
        self.first = mlp()
        self.second = mlp()

    def between(self, hidden):
        return hidden

    def forward(self, x):
        return self.second(self.between(self.first(x)))


class Reads(TwoBlocks):
    """Reads a value from the GPU between its blocks, so that it runs as segments."""

    def between(self, hidden):
        return hidden / hidden.abs().max().item()


TINY_SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


def tiny_llama():
    """Has 64 tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        **TINY_SIZES, num_attention_heads=4, num_key_value_heads=2, eos_token_id=None
    )
    return LlamaForCausalLM(config).to(DEVICE).eval()


def tiny_bert():
    """Has 64 tokens."""
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(**TINY_SIZES, num_attention_heads=4)).to(DEVICE).eval()


def reserved():
    """Bytes of GPU memory that torch holds once its cache is emptied."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


class Watched:
    """Follows one call of a target, and then tells what has changed since."""

    def __init__(self, target, *values):
        self.callee, self.values = cg.graphed(target)._cg_call, values
        self.fingerprint, self.objection, self.result = _dry_run.trace(self.callee, values)
        self.watch = _dry_run.watch(self.callee, values)

    @property
    def change(self):
        return self.watch.difference(self.callee, self.values)


def run_in_fresh_process(function, *arguments, timeout=120, env=None):
    """Calls a top-level function of a test file in a new interpreter, and returns what it printed.

    `arguments` must survive `repr`. The process must exit with status 0 within `timeout` seconds.
    """
    file = Path(inspect.getfile(inspect.unwrap(function)))
    code = (
        f"import sys; sys.path[:0] = {[str(file.parent), str(Path(__file__).parent)]!r}; "
        f"import {file.stem} as tests; tests.{function.__name__}(*{arguments!r})"
    )
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", code],
        env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    status = done.returncode
    assert status == 0, f"{function.__name__} exited with {status}\n{done.stdout}\n{done.stderr}"
    return done.stdout
