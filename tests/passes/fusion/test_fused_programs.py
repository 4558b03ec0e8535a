"""Random programs, and torch's own samples of its operators, in their fused form."""

from functools import partial

import pytest
import torch
from fusion_programs import RandomProgram, fuse_by_hand, launched
from programs import assert_same_bits, run_in_fresh_process
from torch.utils._pytree import tree_leaves

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.gpu

OPERATORS = """
abs add addcdiv addcmul bitwise_and bitwise_not cat ceil clamp clamp_max clamp_min clone
constant_pad_nd contiguous cos diff div eq erf exp expm1 fill floor gather ge gt index_select
isneginf le lerp log log1p log_softmax logical_and logical_not logical_or lt masked_fill maximum
mean minimum mul native_layer_norm ne neg pow reciprocal repeat roll round rsqrt rsub sigmoid sign
sin softmax sqrt square stack sub sum tanh where __getitem__
nn.functional.avg_pool2d nn.functional.batch_norm nn.functional.gelu nn.functional.hardswish
nn.functional.hardtanh nn.functional.layer_norm nn.functional.leaky_relu nn.functional.max_pool2d
nn.functional.relu nn.functional.rms_norm nn.functional.silu nn.functional.softplus
nn.functional.threshold
""".split()
MOST_SAMPLES = 12


def fuse_unchecked(function, inputs):
    """It is checked on zeros, so that the check hides nothing."""
    values = [it.clone() for it in inputs]
    torch._foreach_zero_(inputs)
    graph, result = fuse_by_hand(function)
    torch._foreach_copy_(inputs, values)
    graph.replay()
    return graph, result


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("first_seed", range(0, 150, 10))
def test_a_random_program_has_eagers_bits(first_seed, trains):
    captured = remaining = 0
    cg._C._scramble_overlap(first_seed % 20 == 0)
    try:
        for seed in range(first_seed, first_seed + 10):
            program = RandomProgram(seed, trains=trains)
            inputs = program.inputs()
            expected = program(*inputs)
            graph, found = fuse_unchecked(lambda p=program, i=inputs: p(*i), inputs)
            assert_same_bits(found, expected, f"seed {seed}")
            captured, remaining = captured + len(graph.nodes()), remaining + launched(graph)
    finally:
        cg._C._scramble_overlap(False)
    assert remaining < 0.7 * captured


def grow_a_slice(x):
    whole = torch.cat([x + 1, x + 2])
    whole[: len(x)].resize_(4 * len(x))
    return whole * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.where(x > 0, torch.complex(x, x).conj().imag, x) * 2,
        grow_a_slice,
    ],
)
def test_what_a_check_on_zeros_cannot_see_is_right(function):
    x = torch.randn(64, device="cuda")
    expected = function(x)
    assert_same_bits(fuse_unchecked(lambda: function(x), [x])[1], expected)


def can_be_captured(operator, sample):
    tensors = [it for it in tree_leaves([sample.input, sample.args]) if torch.is_tensor(it)]
    if sample.kwargs.get("training") or not all(it.is_cuda for it in tensors):
        return False
    torch.cuda.set_sync_debug_mode("error")
    try:
        operator(sample.input, *sample.args, **sample.kwargs)
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True


def sample_calls(operators):
    for operator in operators:
        for dtype in {torch.float32, torch.bfloat16, torch.int64} & set(
            operator.supported_dtypes("cuda")
        ):
            samples = list(operator.sample_inputs("cuda", dtype))
            for sample in samples[:: len(samples) // MOST_SAMPLES + 1]:
                if can_be_captured(operator, sample):
                    yield partial(operator, sample.input, *sample.args, **sample.kwargs)


@torch.no_grad()
def try_samples(names):
    """The check before use sees these values, so this is a test of layouts and stores.

    A wrong formula would only lower the share that is fused.
    """
    from torch.testing._internal.common_methods_invocations import op_db

    captured = remaining = 0
    for name in names:
        calls = list(sample_calls(it for it in op_db if it.name == name))

        def run(calls=calls):
            return [it.clone() for call in calls for it in tree_leaves(call())]

        graph, found = fuse_by_hand(run)
        assert_same_bits(found, run(), name)
        captured, remaining = captured + len(graph.nodes()), remaining + launched(graph)
    assert remaining < 0.7 * captured


@pytest.mark.parametrize("part", range(4))
def test_torchs_samples_of_its_operators_have_eagers_bits(part):
    """Importing them freezes torch's flags for the whole process."""
    run_in_fresh_process(try_samples, OPERATORS[part::4], timeout=400)
