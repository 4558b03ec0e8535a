"""What is not known to be repeatable keeps a call eager."""

import collections
import ctypes
import datetime
import functools
import hashlib
import inspect
import io
import operator
import os
import sys
import threading
import time
import warnings
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from programs import DEVICE, WIDTH, Watched, batches, compare, mlp, randn
from torchscript import script

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")

DIGEST = hashlib.sha256()
LINES = io.StringIO("1\n" * 100)
LOCK = threading.Lock()
LIBC = ctypes.CDLL(None)
CLOCKED = type("Clocked", (), {"now": property(time.gmtime), "__len__": os.getpid})()
STAMPS = collections.defaultdict(time.time)
WRITE = functools.partial(sys.__stderr__.write, "")


def locks():
    LOCK.acquire()
    LOCK.release()


UNREPEATABLE = {
    "the clock": (lambda: time.perf_counter(), "time.perf_counter"),
    "the date": (lambda: datetime.date.today(), "date.today"),
    "a folder": (lambda: os.path.exists("/"), "posix.stat"),
    "an extension": (lambda: zlib.crc32(b""), "zlib.crc32"),
    "a C library": (lambda: LIBC.rand(), "ctypes.rand"),
    "a hash object": (lambda: DIGEST.update(b"1"), "update"),
    "a file's lines": (lambda: next(LINES), "LINES"),
    "a lock": (locks, "lock"),
    "the caller's frame": (lambda: inspect.currentframe().f_back, "_getframe"),
    "a clock behind map": (lambda: list(map(time.gmtime, [None])), "time.gmtime"),
    "a clock as a key": (lambda: sorted([None], key=time.gmtime), "time.gmtime"),
    "a clock behind a dict": (lambda: STAMPS[0] and STAMPS.clear(), "time.time"),
    "a special method": (lambda: len(CLOCKED), "posix.getpid"),
    "a write behind partial": (lambda: WRITE(), "writes to a file"),
}


@pytest.mark.parametrize("case", UNREPEATABLE)
def test_what_is_not_known_to_repeat_is_objected_to(case):
    act, words = UNREPEATABLE[case]

    def call(x):
        act()
        return x.sin()

    call(randn(2))
    assert words in Watched(call, randn(2)).objection


class Talks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.loud = False

    def forward(self, x):
        return x

    @torch.jit.export
    def encode(self, x):
        if self.loud:
            print(x)
        return x * 2


def talks(loud: bool, x):
    if loud:
        print(x)
    return x * 2


def keeps_quiet(x):
    return x * 2


def test_a_side_effect_in_a_torchscript_function_is_objected_to():
    loud, quiet = script(talks), script(keeps_quiet)
    assert "prints" in Watched(lambda x: loud(True, x), randn(4)).objection
    assert Watched(lambda x: quiet(x), randn(4)).objection == ""


@pytest.mark.parametrize("reach", [lambda it: lambda x: it.encode(x), lambda it: it.encode])
def test_an_exported_torchscript_method_is_watched_and_searched_for_side_effects(reach):
    model = script(Talks())
    method = reach(model)
    watched = Watched(lambda x: method(x), randn(4))
    assert (watched.objection, watched.change) == ("", None)
    model.loud = True
    assert watched.change is not None
    assert "prints" in Watched(lambda x: method(x), randn(4)).objection


def test_pure_functions_are_not_objected_to():
    def call(x):
        sizes = sorted(map(int, "2,1".split(",")), key=abs)
        gain = float(np.sqrt(functools.reduce(operator.mul, sizes))) + len(os.path.join("a", "b"))
        with torch.profiler.record_function("part"), torch.autocast(DEVICE, enabled=False):
            return F.gelu(x) * gain

    call(randn(2))
    assert Watched(call, randn(2)).objection == ""


def test_a_call_that_reads_the_clock_names_it_and_has_its_modules_replayed():
    def program(wrap):
        model = mlp()
        fast = wrap(lambda x: model(x) * (time.time() > 0))
        results = [fast(x) for x in batches(24)]
        assert "time.time" in str(wrap.report) if wrap.graphing else True
        return results

    compare(program, replayed="segments")


def test_a_warning_that_was_ignored_is_given_once_the_filters_change():
    def call(x):
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return x.sin()

    fast = cg.graphed(call)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        watched = Watched(call, randn(2))
        assert (watched.objection, watched.change) == ("", None)
        for x in batches():
            fast(x)
        warnings.simplefilter("error", DeprecationWarning)
        assert watched.change is not None
        with pytest.raises(DeprecationWarning):
            fast(x)


def test_a_cache_may_gain_entries_that_the_call_does_not_use():
    square = functools.lru_cache(maxsize=8)(lambda n: n * n)
    watched = Watched(lambda x: x * square(2), randn(2))
    square(3)
    assert watched.change is None


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: id(x) % 2,
        lambda x: x.data_ptr() % 64,
        lambda x: x.storage_offset(),
        lambda x: x.untyped_storage().nbytes(),
    ],
)
def test_asking_which_object_an_input_is_or_where_it_lies_is_objected_to(ask):
    assert "which object an input is" in Watched(lambda x: x * ask(x), randn(2)).objection
    if sys.version_info >= (3, 12):  # Earlier ones do not show what a function is asked about.
        weight = randn(2)
        assert Watched(lambda x: x * ask(weight), randn(2)).objection == ""


def test_an_input_may_be_looked_up_in_a_dict_of_tensors():
    def program(wrap):
        special = randn(4, WIDTH)
        gains = {special: 3.0}
        fast = wrap(lambda x: x.sin() * gains.get(x, 2.0))
        return [fast(x) for x in (*batches(), special, special, special, *batches())]

    compare(program, replayed="somehow")


def test_an_inputs_version_counts_where_the_call_reads_it():
    x = randn(2)
    watched = Watched(lambda x: x * x._version, x)
    assert watched.change is None
    x.add_(1)
    assert watched.change is not None


def test_an_input_with_any_attribute_is_not_taken_for_a_plain_one():
    def program(wrap):
        fast, marked = wrap(lambda x: x.sin() * vars(x).get("_weight", 2.0)), randn(4, WIDTH)
        marked._weight = 3.0
        return [fast(x) for x in (*batches(), marked, *batches())]

    compare(program, replayed="somehow")
