"""Kernels that torch knows nothing about: Triton's, CuPy's and those of other extensions."""

import functools

import pytest
import torch
from programs import DEVICE, WIDTH, batches, compare, randn, run_in_fresh_process
from torch import nn

pytestmark = pytest.mark.gpu

SCALE = 'extern "C" __global__ void scale(float* data) { data[threadIdx.x] *= 3; }'


@pytest.fixture
def triton_multiply():
    triton = pytest.importorskip("triton")
    tl = pytest.importorskip("triton.language")

    @triton.jit
    def kernel(left, right, out):
        index = tl.arange(0, 64)
        tl.store(out + index, tl.load(left + index) * tl.load(right + index))

    def multiply(left, right):
        out = torch.empty_like(left)
        kernel[(1,)](left, right, out)
        return out

    return multiply


def cupy_scale(on_torchs_stream):
    """Triples a tensor of 64 elements in place."""
    cupy = pytest.importorskip("cupy")
    kernel = cupy.RawKernel(SCALE, "scale")
    kernel.compile()

    def scale(tensor):
        handle = torch.cuda.current_stream().cuda_stream if on_torchs_stream else 0
        with cupy.cuda.ExternalStream(handle):
            kernel((1,), (64,), (tensor.data_ptr(),))
        return tensor

    return scale


def test_a_triton_kernel_is_replayed(triton_multiply, no_grad):
    def program(wrap):
        weight = randn(4, WIDTH)
        fast = wrap(lambda x: triton_multiply(x, weight).sin())
        return [fast(x) for x in batches()]

    compare(program, at_least=3)


def test_a_custom_function_with_triton_kernels_is_replayed(triton_multiply):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return triton_multiply(x, x)

        @staticmethod
        def backward(ctx, gradient):
            return 2 * triton_multiply(gradient.contiguous(), *ctx.saved_tensors)

    def program(wrap):
        layer = nn.Linear(WIDTH, WIDTH, device=DEVICE)
        fast = wrap(lambda x: Square.apply(layer(x)).tanh())
        return [torch.autograd.grad(fast(x).sum(), layer.weight) for x in batches(12)]

    compare(program, at_least=8)


@pytest.mark.parametrize("holder", ["gradient", "cache"])
def test_a_tensor_that_only_triton_reads_may_be_replaced(holder, triton_multiply, no_grad):
    def program(wrap):
        weight, results = randn(4, WIDTH), []
        table = functools.lru_cache(maxsize=2)(lambda: weight.grad.clone())
        read = table if holder == "cache" else lambda: weight.grad
        fast = wrap(lambda x: triton_multiply(x, read()).sin())
        for _ in range(3):
            weight.grad = randn(4, WIDTH)
            table.cache_clear()
            results += [fast(x) for x in batches()]
        return results

    compare(program, replayed="somehow")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_extension_on_torchs_stream_is_replayed_and_its_trial_leaves_no_trace(no_grad):
    scale = cupy_scale(on_torchs_stream=True)

    def program(wrap):
        state, count = randn(4, WIDTH), torch.zeros((), device=DEVICE)

        def call(x):
            count.add_(1)
            return nn.functional.dropout(scale(x.exp()) + scale(state), 0.5)

        fast = wrap(call)
        return [fast(x) for x in batches(12)], state, count, count._version, randn(3)

    compare(program, at_least=8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("target", ["an intermediate", "state", "the input"])
def test_a_kernel_on_the_default_stream_runs_once_in_every_call(target, no_grad):
    scale = cupy_scale(on_torchs_stream=False)

    def program(wrap):
        state = randn(4, WIDTH)

        def call(x):
            hidden = x.exp()
            scale({"an intermediate": hidden, "state": state, "the input": x}[target])
            return hidden.sin()

        fast, inputs = wrap(call), batches(12)
        return [fast(x) for x in inputs], state, inputs

    compare(program, replayed="never")


def use_deformable_convolutions(trains):
    import torchvision

    def program(wrap):
        layer = torchvision.ops.DeformConv2d(2, 4, kernel_size=3, padding=1).to(DEVICE)
        fast, results = wrap(layer), []
        for _ in range(12):
            with torch.set_grad_enabled(trains):
                results.append(fast(randn(1, 2, 5, 5), randn(1, 18, 5, 5)))
            if trains:
                results.append(torch.autograd.grad(results[-1].square().sum(), layer.weight))
        return results

    compare(program, replayed=None)


@pytest.mark.parametrize("trains", [False, True])
def test_an_operator_with_a_kernel_on_the_default_stream_gives_eagers_results(trains):
    run_in_fresh_process(use_deformable_convolutions, trains)


def test_an_extensions_operator_on_torchs_stream_is_replayed(no_grad):
    import torchvision

    def program(wrap):
        boxes = torch.tensor([[0, 1, 1, 4, 5.0]], device=DEVICE)
        fast = wrap(lambda x: torchvision.ops.roi_pool(x.sin(), boxes, 2).cos())
        return [fast(randn(1, 2, 8, 8)) for _ in range(12)]

    compare(program, at_least=8)


def test_a_kernel_outside_any_operator_may_write_to_a_strided_input(triton_multiply, no_grad):
    def program(wrap):
        table, weight = randn(4, 2 * WIDTH), randn(4, WIDTH)
        fast = wrap(lambda x: x.copy_(triton_multiply(x.contiguous(), weight)).sin())
        return [fast(table[:, WIDTH:]) for _ in range(6)], table

    compare(program)


def test_a_compiled_function_with_a_constant_tensor_is_replayed(no_grad):
    def program(wrap):
        values = [float(index) for index in range(WIDTH)]
        fast = wrap(torch.compile(lambda x: (x * torch.tensor(values, device=DEVICE)).sin()))
        return [fast(x) for x in batches(12)]

    compare(program, at_least=6)


def drop_fft_plans(how):
    def program(wrap):
        fast, results = wrap(lambda x: torch.fft.ifft(torch.fft.fft(x).square()).abs()), []
        plans = torch.backends.cuda.cufft_plan_cache
        plans.max_size = 4
        for turn in range(3):
            results += [fast(randn(4, 2003)) for _ in range(6)]
            if how == "cleared":
                plans.clear()
            for length in range(6):
                torch.fft.fft(randn(4, 2011 + 8 * turn + length))
        return results

    compare(program, replayed="somehow")


@pytest.mark.parametrize("how", ["cleared", "evicted"])
def test_fft_plans_may_go_after_the_capture(how):
    run_in_fresh_process(drop_fft_plans, how)
