"""Modes switched between calls, and random numbers."""

import contextlib

import pytest
import torch
from programs import CALLS, DEVICE, SEGMENT_CALLS, WIDTH, TwoBlocks, batches, compare, mlp, randn
from torch import nn
from torch.backends import cuda, cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._C import _dry_run as dry_run

pytestmark = pytest.mark.usefixtures("no_grad")


@contextlib.contextmanager
def setting(owner, name, value):
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


@contextlib.contextmanager
def called_with(setter, value, previous):
    setter(value)
    try:
        yield
    finally:
        setter(previous)


MODES = {
    "grad": torch.enable_grad,
    "inference_mode": torch.inference_mode,
    "autocast to bfloat16": lambda: torch.autocast(DEVICE, torch.bfloat16),
    "autocast to float16": lambda: torch.autocast(DEVICE, torch.float16),
    "allow_tf32": lambda: setting(torch.backends.cuda.matmul, "allow_tf32", True),
    "fp32_precision": lambda: setting(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "matmul precision": lambda: called_with(torch.set_float32_matmul_precision, "high", "highest"),
    "cuDNN without TF32": lambda: setting(torch.backends.cudnn, "allow_tf32", False),
    "cuDNN off": lambda: setting(torch.backends.cudnn, "enabled", False),
    "attention back end": lambda: sdpa_kernel(SDPBackend.MATH),
    "default dtype": lambda: called_with(torch.set_default_dtype, torch.float64, torch.float32),
}


class Sensitive(nn.Module):
    """Large enough, and varied enough, that each mode changes its kernels."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(64, 64, 3, padding=1, device=DEVICE)
        self.linear = nn.Linear(64, 64, device=DEVICE)

    def forward(self, x):
        y = self.linear(self.conv(x)).unsqueeze(1)
        y = nn.functional.scaled_dot_product_attention(y, y, y)
        return y, torch.ones(2, device=x.device)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_has_its_own_graph(mode):
    def program(wrap):
        fast, results = wrap(Sensitive().requires_grad_(False)), []
        for _ in range(CALLS):
            x = randn(2, 64, 64)
            results.append(fast(x))
            with MODES[mode]():
                y, ones = fast(x)
            results.append((y, ones, y.is_inference()))
        return results

    compare(program, at_least=2 * (CALLS - 3))


def determinism(warn_only):
    def switch(on):
        torch.use_deterministic_algorithms(on, warn_only=on and warn_only)

    return called_with(switch, True, False)


ALL_BACKENDS = [it for name, it in SDPBackend.__members__.items() if name != "ERROR"]
SETTINGS = {
    "none": contextlib.nullcontext,
    "an idle autocast dtype": lambda: called_with(
        lambda dtype: torch.set_autocast_dtype("cuda", dtype), torch.bfloat16, torch.half
    ),
    "autocast's cache": lambda: called_with(torch.set_autocast_cache_enabled, False, True),
    "determinism": lambda: determinism(False),
    "determinism that warns": lambda: determinism(True),
    "filled memory": lambda: setting(torch.utils.deterministic, "fill_uninitialized_memory", False),
    "half sums": lambda: setting(cuda.matmul, "allow_fp16_accumulation", True),
    "half reductions": lambda: setting(
        cuda.matmul, "allow_fp16_reduced_precision_reduction", False
    ),
    "cuDNN's benchmark": lambda: setting(cudnn, "benchmark", True),
    "attention's priorities": lambda: sdpa_kernel(ALL_BACKENDS[::-1], set_priority=True),
    "half attention": lambda: called_with(cuda.allow_fp16_bf16_reduction_math_sdp, True, False),
}


def test_each_setting_has_a_signature_of_its_own():
    callee, signatures = cg.graphed(torch.sin)._cg_call, {}
    for name, enter in SETTINGS.items():
        with enter():
            signatures[name] = dry_run.signature(callee, (torch.ones(2),))
    assert len(set(signatures.values())) == len(SETTINGS), signatures


@pytest.mark.gpu
def test_an_inner_autocast_block_takes_the_dtype_that_is_set_outside():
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


def test_a_result_has_a_gradient_exactly_when_eagers_does():
    def program(wrap):
        fast, results = wrap(mlp()), []
        for x in batches():
            for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode):
                with mode():
                    y = fast(x)
                    results.append((y.detach().clone(), y.requires_grad))
                    del y
        return results

    compare(program, at_least=2 * (CALLS - 3))


def test_tensors_made_in_inference_mode_are_inputs_and_weights():
    @torch.inference_mode()
    def program(wrap):
        model = mlp()
        fast = wrap(lambda x: model(x.mul_(2)))
        return [(fast(x), x) for x in batches()]

    compare(program)


def test_a_graph_from_inference_mode_shares_memory_with_one_from_outside_it():
    def program(wrap):
        fast = wrap(mlp())
        with torch.inference_mode():
            results = [fast(x) for x in batches()]
        return results + [fast(x).add_(1) for x in batches()]

    compare(program, at_least=2 * (CALLS - 3))


def test_a_graph_does_not_keep_the_casts_of_an_autocast_block():
    def program(wrap):
        model, results = mlp(), []
        fast = wrap(model)
        for _ in range(3):
            with torch.autocast(DEVICE, torch.bfloat16):
                results += [fast(x) for x in batches(4)]
            model[0].weight.mul_(1.5)
        return results

    compare(program, at_least=8)


def test_modes_entered_inside_the_call_are_captured():
    class Mixed(TwoBlocks):
        @torch.no_grad()
        def forward(self, x):
            with torch.autocast(DEVICE, torch.bfloat16):
                hidden = self.first(x)
            return self.second(hidden.float())

    def program(wrap):
        fast = wrap(Mixed())
        return [fast(x) for x in batches()]

    compare(program)


def with_dropout():
    return nn.Sequential(mlp(), nn.Dropout(0.5), mlp(), nn.Dropout(0.25))


DRAWS = {
    "dropout": lambda x: nn.functional.dropout(x + 1, 0.5),
    "randn_like": lambda x: x + torch.randn_like(x),
    "randint": lambda x: x * torch.randint(9, x.shape, device=x.device),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()),
    "gumbel_softmax": nn.functional.gumbel_softmax,
    "randperm": lambda x: x[:, torch.randperm(WIDTH, device=x.device)],
    "attention": lambda x: nn.functional.scaled_dot_product_attention(
        *[x[None, None].bfloat16()] * 3, dropout_p=0.5
    ),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_follow_eagers_sequence_among_the_callers_own(draw):
    def program(wrap):
        fast = wrap(DRAWS[draw])
        return [(fast(x), randn(3)) for x in batches()]

    compare(program)


def test_two_wrappers_draw_from_one_sequence():
    def program(wrap):
        one, other = wrap(with_dropout()), wrap(with_dropout())
        return [other(one(x)) for x in batches()], randn(3)

    compare(program)


def test_a_seed_set_between_calls_needs_no_new_capture():
    def program(wrap):
        fast = wrap(with_dropout())
        results = [fast(x) for x in batches()]
        with wrap.replaying(CALLS):
            for i, x in enumerate(batches()):
                torch.manual_seed(i % 2)
                results.append(fast(x))
        return results, randn(3)

    compare(program)


def test_a_forked_generator_state_is_followed():
    def program(wrap):
        fast, results = wrap(with_dropout()), []
        for x in batches():
            with torch.random.fork_rng(devices=[0] if DEVICE == "cuda" else []):
                results.append(fast(x))
            results.append(fast(x))
        return results

    compare(program)


def test_a_seed_set_inside_the_call_is_set_on_every_call():
    class Seeded(TwoBlocks):
        def between(self, hidden):
            torch.manual_seed(7)
            return nn.functional.dropout(hidden, 0.5)

    def program(wrap):
        fast = wrap(Seeded())
        return [(fast(x), randn(3), torch.rand(3)) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="segments")


@pytest.mark.parametrize("held_as", ["state", "argument"])
def test_a_generator_of_ones_own_follows_eagers_sequence(held_as):
    def noisy(x, generator):
        return x * torch.rand(x.shape, device=x.device, generator=generator) + torch.rand_like(x)

    def program(wrap):
        own, results = torch.Generator(DEVICE).manual_seed(3), []
        fast = wrap(lambda x: noisy(x, own)) if held_as == "state" else wrap(noisy)
        for i, x in enumerate(batches(2 * CALLS)):
            if i == CALLS:
                own.manual_seed(4)
            results += [fast(x) if held_as == "state" else fast(x, own), randn(3, generator=own)]
        return results, own.get_state()

    compare(program)


def test_a_generator_made_inside_the_call_starts_afresh_every_time():
    class Seeded(TwoBlocks):
        def between(self, hidden):
            return hidden + randn(WIDTH, generator=torch.Generator(DEVICE).manual_seed(3))

    def program(wrap):
        fast = wrap(Seeded())
        return [fast(x) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="somehow")


def test_dropout_in_an_lstm_follows_eagers_sequence_across_a_new_seed():
    def program(wrap):
        fast, results = wrap(nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5, device=DEVICE)), []
        for seed in (1, 2):
            torch.manual_seed(seed)
            with wrap.replaying():
                results += [fast(randn(5, 2, WIDTH)) for _ in range(2 * CALLS)]
        return results

    compare(program, replayed="somehow")


@pytest.mark.gpu
def test_graphs_in_flight_on_two_streams_draw_their_own_numbers():
    def program(wrap):
        wrappers = [wrap(with_dropout()), wrap(with_dropout())]
        streams, inputs, results = [torch.cuda.Stream(), torch.cuda.Stream()], batches(12), []
        torch.cuda.synchronize()
        for x in inputs:
            for fast, stream in zip(wrappers, streams, strict=True):
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(1_000_000)
                    results.append(fast(x))
        torch.cuda.synchronize()
        return results

    compare(program)
