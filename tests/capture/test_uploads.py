"""Small uploads are constants of the graph, wherever the guards cover their source."""

import datetime
import gc
import math
import os
import re
import time
import zlib

import numpy as np
import pytest
import torch
from programs import (
    CALLS,
    DEVICE,
    SEGMENT_CALLS,
    WIDTH,
    TwoBlocks,
    assert_same_bits,
    batches,
    compare,
    tiny_llama,
)
from torch.utils._pytree import tree_map_only

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._C import _dry_run as dry_run


class Uploading(TwoBlocks):
    def __init__(self, upload):
        super().__init__()
        self.upload = upload
        self.scale = 2.0
        self.on_cpu = torch.arange(WIDTH) / 4

    def between(self, hidden):
        return self.upload(self, hidden)


def into_a_row(model, hidden):
    hidden = hidden.clone()
    hidden[2] = model.on_cpu * model.scale
    return hidden


def one_source_changed_between_uploads(model, hidden):
    source = torch.full((WIDTH,), model.scale)
    first = source.to(DEVICE, copy=True)
    source += model.on_cpu
    return hidden * first + source.to(DEVICE)


def changed_on_the_gpu(model, hidden):
    return hidden * torch.tensor([model.scale], device=DEVICE).add_(hidden.sum())


CONSTANTS = {
    "a number": lambda m, h: h * torch.tensor(m.scale, device=DEVICE),
    "a list": lambda m, h: h + h.new_tensor([m.scale] * WIDTH),
    "an attribute": lambda m, h: h + m.on_cpu.to(DEVICE),
    "strided": lambda m, h: h + m.on_cpu.view(4, 4).t()[1].to(DEVICE).sum(),
    "converted": lambda m, h: h + m.on_cpu.to(DEVICE, torch.float16),
    "converted later": lambda m, h: h + m.on_cpu.to(DEVICE, torch.float16, non_blocking=True),
    "computed": lambda m, h: h + (torch.arange(WIDTH) * m.scale).sin().to(DEVICE),
    "an index": lambda m, h: h[:, m.on_cpu.argsort(stable=True).clone()][[int(m.scale), 0, 1, 1]],
    "into a row": into_a_row,
    "twice": one_source_changed_between_uploads,
    "changed on the GPU": changed_on_the_gpu,
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("upload", CONSTANTS)
def test_a_small_upload_is_captured_and_follows_its_source(upload, gradients):
    def program(wrap):
        model, results = Uploading(CONSTANTS[upload]), []
        fast = wrap(model)
        for _ in range(2):
            with wrap.replaying(), torch.set_grad_enabled(gradients):
                for x in batches():
                    results.append(fast(x))
                    if gradients:
                        results[-1].square().sum().backward()
            model.scale += 1
            model.on_cpu.numpy()[:] = np.random.rand(WIDTH)
        return results, [parameter.grad for parameter in model.parameters()]

    compare(program)


def test_constants_in_a_capture_that_is_left_reach_the_rest_of_the_call(no_grad):
    def upload(model, hidden):
        hidden = hidden * torch.tensor([3.0], device=DEVICE)
        capturing = hidden.is_cuda and torch.cuda.current_stream().cuda_stream != 0
        return hidden + (hidden.sum().item() * 0 if capturing else 0.0)

    def program(wrap):
        fast = wrap(Uploading(upload))
        return [fast(x) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="segments")


def test_an_upload_from_a_file_that_seldom_changes_is_never_stale(tmp_path, no_grad):
    file = tmp_path / "scale"

    def upload(model, hidden):
        return hidden * torch.tensor(float(file.read_text()), device=DEVICE)

    def program(wrap):
        fast, results = wrap(Uploading(upload)), []
        for i, x in enumerate(batches(SEGMENT_CALLS)):
            file.write_text(str(1 + i // 10))
            results.append(fast(x))
        return results

    compare(program, replayed="segments")


def test_an_upload_from_an_unknown_operator_is_never_stale(no_grad):
    readings = []

    with torch.library._scoped_library("uploads_test", "FRAGMENT") as library:
        library.define("read() -> Tensor")
        library.impl("read", lambda: torch.tensor(readings[-1]), "CompositeExplicitAutograd")

        def program(wrap):
            fast = wrap(Uploading(lambda m, h: h * torch.ops.uploads_test.read().to(DEVICE)))
            results = []
            for i, x in enumerate(batches(SEGMENT_CALLS)):
                readings.append(1.0 + i // 10)
                results.append(fast(x))
            return results

        compare(program, replayed="segments")


@pytest.mark.gpu
def test_constants_live_as_long_as_their_graph_and_no_longer(no_grad):
    model = Uploading(CONSTANTS["a list"])
    inputs = batches()
    model(inputs[0])
    gc.collect()
    before = torch.cuda.memory_allocated()
    fast, other = cg.graphed(model), cg.graphed(Uploading(CONSTANTS["an attribute"]))
    for x in inputs + inputs:
        other(x)
        assert_same_bits(fast(x), model(x))
    assert cg.explain(fast).replays > CALLS
    del fast, other
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def is_self_contained(target, *values):
    target(*values)  # The first call may import.
    return dry_run.is_self_contained(cg.graphed(target)._cg_call, values)


OUTSIDE_WORLD = {
    "the clock": lambda: time.time(),
    "the date": lambda: datetime.datetime.now(),
    "the system": lambda: os.getpid(),
    "a file": lambda: open(__file__).close(),
    "another extension": lambda: zlib.crc32(b""),
}


@pytest.mark.parametrize("source", OUTSIDE_WORLD)
def test_a_call_that_looks_outside_the_process_has_no_constants(source):
    assert not is_self_contained(OUTSIDE_WORLD[source])


def test_plain_python_and_torch_keep_a_call_self_contained():
    def compute():
        words = sorted(re.split(",", "b,a".upper()))
        return torch.tensor([math.sqrt(len(words))]).add(1).to(torch.float64)

    assert is_self_contained(compute)
    assert is_self_contained(lambda: tree_map_only(int, abs, [-1]))  # It evaluates annotations.
    assert is_self_contained(tiny_llama(), torch.zeros(1, 4, dtype=torch.long, device=DEVICE))
