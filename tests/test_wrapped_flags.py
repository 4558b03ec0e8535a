"""Each of torch's settings that can change a result is part of the signature."""

import contextlib

import pytest
import torch
from programs import DEVICE, batches, compare, mlp
from torch.backends import cuda, cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._C import _rehearsal as rehearsal


@contextlib.contextmanager
def setting(holder, name, value):
    usual = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, usual)


@contextlib.contextmanager
def calling(switch, value, usual):
    switch(value)
    try:
        yield
    finally:
        switch(usual)


def determinism(warn_only):
    def switch(on):
        torch.use_deterministic_algorithms(on, warn_only=on and warn_only)

    return calling(switch, True, False)


ALL_BACKENDS = [it for name, it in SDPBackend.__members__.items() if name != "ERROR"]
SETTINGS = {
    "none": contextlib.nullcontext,
    "an idle autocast dtype": lambda: calling(
        lambda dtype: torch.set_autocast_dtype("cuda", dtype), torch.bfloat16, torch.half
    ),
    "autocast's cache": lambda: calling(torch.set_autocast_cache_enabled, False, True),
    "determinism": lambda: determinism(False),
    "determinism that warns": lambda: determinism(True),
    "filled memory": lambda: setting(torch.utils.deterministic, "fill_uninitialized_memory", False),
    "half sums": lambda: setting(cuda.matmul, "allow_fp16_accumulation", True),
    "half reductions": lambda: setting(
        cuda.matmul, "allow_fp16_reduced_precision_reduction", False
    ),
    "cuDNN's benchmark": lambda: setting(cudnn, "benchmark", True),
    "attention's priorities": lambda: sdpa_kernel(ALL_BACKENDS[::-1], set_priority=True),
    "half attention": lambda: calling(cuda.allow_fp16_bf16_reduction_math_sdp, True, False),
}


def test_each_setting_has_a_signature_of_its_own():
    callee, signatures = cg.graphed(torch.sin)._cg_call, {}
    for name, enter in SETTINGS.items():
        with enter():
            signatures[name] = rehearsal.signature(callee, (torch.ones(2),))
    assert len(set(signatures.values())) == len(SETTINGS), signatures


@pytest.mark.gpu
def test_an_inner_autocast_block_takes_the_dtype_that_is_set_outside(no_grad):
    def program(wrap):
        inner = mlp()

        def call(x):
            with torch.autocast(DEVICE):
                return inner(x)

        fast = wrap(call)
        results = [fast(x) for x in batches()]
        with SETTINGS["an idle autocast dtype"]():
            return results + [fast(x) for x in batches()]

    compare(program, at_least=6)
