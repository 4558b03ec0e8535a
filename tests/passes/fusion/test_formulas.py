"""Each primitive against torch's kernel.

A graph is checked on ones, so that the check hides nothing, and then runs fused on hard values.
"""

import itertools

import pytest
import torch
from fusion_programs import fuse_by_hand
from torch.nn import functional

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_grad")]

aten = torch.ops.aten
FLOATS = [torch.float16, torch.bfloat16, torch.float32]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS = [torch.bool, torch.uint8, *SIGNED]
NUMBERS, ALL = [*FLOATS, torch.uint8, *SIGNED], [*FLOATS, *INTEGERS]
AS_INTEGER = dict(zip([1, 2, 4, 8], SIGNED, strict=True))
COUNT = 2**18

FORMULAS = {
    "fill": (lambda x: x.clone().fill_(3), ALL),
    "zero": (lambda x: x.clone().zero_(), ALL),
    "add": (lambda x, y: x + y, ALL),
    "add with alpha": (lambda x, y: torch.add(x, y, alpha=0.3), FLOATS),
    "add a number": (lambda x: torch.add(x, 0.7, alpha=0.3), FLOATS),
    "add a whole number": (lambda x: x + 3, ALL),
    "sub": (lambda x, y: torch.sub(x, y, alpha=3), NUMBERS),
    "sub from a number": (lambda x: 0.7 - x, NUMBERS),
    "mul": (lambda x, y: x * y, ALL),
    "mul by a number": (lambda x: x * 0.3, ALL),
    "mul and then add": (lambda x, y, z: x * y + z, NUMBERS),
    "signs that cancel": (lambda x: torch.cat([x.neg().neg(), x.abs().neg().abs()]), NUMBERS),
    "div": (lambda x, y: x / y, NUMBERS),
    "div by a number": (
        lambda x: torch.stack([x / it for it in (0.3, 1e-3, 576, 0.7, 1.1, 2**24 + 1)]),
        FLOATS,
    ),
    "addcmul": (lambda x, y, z: torch.addcmul(x, y, z, value=0.3), FLOATS),
    "addcmul 1": (lambda x, y, z: torch.addcmul(x, y, z), FLOATS),
    "addcdiv": (lambda x, y, z: torch.addcdiv(x, y, z, value=0.3), FLOATS),
    "addcdiv 1": (lambda x, y, z: torch.addcdiv(x, y, z), FLOATS),
    "lerp": (lambda x, y, z: x.lerp(y, z), FLOATS),
    "lerp by a number": (lambda x, y: torch.stack([x.lerp(y, 0.1), x.lerp(y, 0.9)]), FLOATS),
    "pow": (lambda x: x**1.7, FLOATS[2:]),
    **{f"pow {it}": (lambda x, it=it: x**it, FLOATS) for it in (0, 1, 2, 3, 0.5, -0.5, -1, -2)},
    **{it: (getattr(torch, it), NUMBERS) for it in ("neg", "abs", "sign", "relu")},
    **{
        it: (getattr(torch, it), FLOATS)
        for it in "reciprocal sqrt rsqrt exp expm1 log log1p log2 log10 sin cos erf floor ceil "
        "trunc round tanh sigmoid isneginf isposinf".split()
    },
    **{
        it: (lambda x, it=it: getattr(functional, it)(x), FLOATS)
        for it in "silu gelu hardsigmoid hardswish leaky_relu softplus relu6".split()
    },
    "gelu tanh": (lambda x: functional.gelu(x, approximate="tanh"), FLOATS),
    "softplus with beta": (lambda x: functional.softplus(x, 0.3, 5), FLOATS),
    "threshold": (lambda x: functional.threshold(x, 0.3, 0.7), FLOATS),
    **{
        f"{it}_backward": (lambda x, y, it=it: getattr(aten, f"{it}_backward")(x, y), FLOATS)
        for it in "tanh sigmoid silu gelu hardsigmoid hardswish".split()
    },
    "gelu_backward tanh": (lambda x, y: aten.gelu_backward(x, y, approximate="tanh"), FLOATS),
    "hardtanh_backward": (lambda x, y: aten.hardtanh_backward(x, y, -0.3, 0.7), FLOATS),
    "leaky_relu_backward": (lambda x, y: aten.leaky_relu_backward(x, y, 0.3, False), FLOATS),
    "threshold_backward": (lambda x, y: aten.threshold_backward(x, y, 0.3), FLOATS),
    "native_dropout_backward": (lambda x, y: aten.native_dropout_backward(x, y > 0, 1.1), FLOATS),
    "clamp": (lambda x: x.clamp(-0.3, 0.7), NUMBERS),
    "clamp min": (lambda x: x.clamp(min=0), NUMBERS),
    "clamp max": (lambda x: x.clamp(max=0), NUMBERS),
    "clamp_max": (lambda x: x.clamp_max(0.3), FLOATS),
    "where": (lambda x, y, z: torch.where(x.bool(), y, z), ALL),
    "masked_fill": (lambda x, y: x.masked_fill(y.bool(), 0.3), FLOATS),
    **{
        it: (lambda x, y, it=it: getattr(torch, it)(x, y), ALL)
        for it in "maximum minimum eq ne lt le gt ge logical_and logical_or".split()
    },
    "eq a number": (lambda x: x == 0.3, FLOATS),
    "lt a number": (lambda x: x < 0.3, FLOATS),
    "ge a whole number": (lambda x: x >= 3, ALL),
    "logical_not": (torch.logical_not, ALL),
    "bitwise_not": (torch.bitwise_not, INTEGERS),
    "bitwise": (lambda x, y, z: (x & y) | (y ^ z), INTEGERS),
    **{
        f"to {it}": (lambda x, it=it: x.to(it, copy=True), ALL)
        for it in (*FLOATS, torch.bool, torch.uint8, torch.int32, torch.int64)
    },
    "in place with another dtype": (lambda x, y: x.clone().mul_(y.float()).add_(y.half()), FLOATS),
    "compared with another dtype": (lambda x, y: (x < y.half()) ^ (x > y.float()[0]), ALL),
}


def hard_values(dtype, operand):
    """Any bits, all of them for 16; common values; and every pair or triple of special ones."""
    if dtype == torch.bool:
        return torch.rand(COUNT, device="cuda") < 0.5
    noise = torch.randint(256, (COUNT * dtype.itemsize,), device="cuda", dtype=torch.uint8)
    values = noise.view(dtype)
    if dtype.itemsize == 2:
        values.view(torch.int16)[-(2**16) :] = torch.randperm(2**16, device="cuda") - 2**15
    values[: COUNT // 2] = torch.randn(COUNT // 2, device="cuda") * 3
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        special = [0.0, 0.3, 0.5, 1, 3, limits.tiny, limits.tiny / 4, limits.max, torch.inf]
        special = [torch.nan, *special, *(-it for it in special)]
        triples = [it[operand] for it in itertools.product(special, repeat=3)]
        values[: len(triples)] = torch.tensor(triples, dtype=torch.float64)
    return values


def differences(found, expected, inputs):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    kind = AS_INTEGER[found.itemsize]
    wrong = (found.view(kind) != expected.view(kind)).flatten().nonzero().flatten()
    if len(wrong) == 0:
        return []
    first = [it.flatten()[wrong[0] % it.numel()].item() for it in (*inputs, found, expected)]
    bits = [hex(it.view(kind).flatten()[wrong[0]].item()) for it in (found, expected)]
    return [f"{len(wrong)} in {inputs[0].dtype}{list(inputs[0].shape)}, such as {first} {bits}"]


def assert_fused_like_eager(function, cases, refills=(), *, all_fuse=True):
    """Each case is a list of inputs. `refills` gives more values for the first one's first."""
    hard = [[it.clone() for it in case] for case in cases]
    for tensor in itertools.chain(*cases):
        tensor.fill_(1)

    def run(inputs):
        result = function(*inputs)
        return [it.clone() for it in (result if isinstance(result, tuple) else [result])]

    run(cases[0])  # A library cannot start inside a capture.
    graph, results = fuse_by_hand(lambda: [run(case) for case in cases])
    unfused = [node.op for node in graph.nodes() if not node.fused_with]
    for tensor, values in zip(itertools.chain(*cases), itertools.chain(*hard), strict=True):
        tensor.copy_(values)
    graph.replay()
    wrong = []
    for case, found in zip(cases, results, strict=True):
        for pair in zip(found, run(case), strict=True):
            wrong += differences(*pair, case)
    for values in refills:
        cases[0][0].copy_(values)
        graph.replay()
        wrong += differences(results[0][0], run(cases[0])[0], cases[0])
    assert not wrong, wrong[:8]
    assert not unfused if all_fuse else len(unfused) < len(graph.nodes()) / 2, unfused


def operand_count(function):
    code = getattr(function, "__code__", None)
    return code.co_argcount - len(function.__defaults__ or ()) if code else 1


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_has_the_bits_of_torchs_kernel(name):
    function, dtypes = FORMULAS[name]
    operands = range(operand_count(function))
    assert_fused_like_eager(function, [[hard_values(it, i) for i in operands] for it in dtypes])


@pytest.mark.parametrize("name", [it for it in FORMULAS if operand_count(FORMULAS[it][0]) == 1])
def test_a_formula_of_one_operand_holds_for_every_float32(name):
    function, dtypes = FORMULAS[name]
    dtype, part = torch.float32 if torch.float32 in dtypes else torch.int32, 2**24
    first = torch.arange(part, device="cuda", dtype=torch.int32)
    every = ((first + start).view(dtype) for start in range(-(2**31), 2**31, part))
    assert_fused_like_eager(function, [[first.view(dtype).clone()]], every)


def rough(*shape, dtype):
    """Common values, with special ones in a few rows."""
    values = (torch.randn(shape, device="cuda") * 3 + 1).to(dtype)
    rows = values.view(-1, shape[-1])
    if len(rows) > 8:
        rows[0], rows[1], rows[2] = -0.0, -torch.inf, torch.finfo(dtype).tiny / 4
        rows[3, 0], rows[4, -1], rows[5, 0] = torch.nan, torch.inf, -torch.inf
    return values


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [1, 3, 9, 40])
@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
def test_a_row_is_added_up_in_torchs_order(reduce, rows, dtype):
    lengths = [2, 7, 32, 49, 127, 128, 131, 576, 1022, 4096, 7000]
    cases = [[rough(rows, length, dtype=dtype)] for length in lengths]
    assert_fused_like_eager(lambda x: reduce(-x, -1, keepdim=rows > 3), cases)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_sum_follows_the_layout_that_eager_had(dtype):
    def sums(x):
        return (
            (-x)[..., 1:].sum(-1),
            x.abs()[:, ::2, 3:-2].mean(-1),
            x.sin().transpose(0, 2).sum(0),
            x.cos().sum((1, 2), dtype=torch.float32),
            x.tanh()[2].mean(),
        )

    assert_fused_like_eager(sums, [[rough(5, 4, 200, dtype=dtype)]], all_fuse=False)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "normalize",
    [
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, eps=1e-12),
        lambda x, weight, bias: torch.native_layer_norm(x, weight.shape, None, None, 1e-5),
        lambda x, weight, bias: functional.rms_norm(x, weight.shape, weight, 1e-6),
        lambda x, weight, bias: functional.rms_norm(x, weight.shape),
    ],
)
def test_a_norm_has_the_bits_of_torchs_kernel(normalize, dtype):
    shapes = [(4,), (96,), (516,), (768,), (4096,), (6, 10)]
    cases = [[rough(*it, dtype=dtype) for it in ((2, 9, *it), it, it)] for it in shapes]
    assert_fused_like_eager(normalize, cases)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_has_the_bits_of_torchs_kernel(softmax, dtype):
    cases = [[rough(3, 7, length, dtype=dtype)] for length in (2, 10, 32, 49, 197, 1024)]
    assert_fused_like_eager(lambda x: (softmax(x, -1), softmax(x, -1, torch.float32)), cases)


def images(dtype):
    planes = [rough(*shape, dtype=dtype) for shape in [(2, 16, 12, 12), (3, 5, 7, 9)]]
    return [*planes, *(it.contiguous(memory_format=torch.channels_last) for it in planes)]


@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("statistics", [None, torch.float32])
def test_batch_norm_has_the_bits_of_torchs_kernel(statistics, dtype, cudnn):
    torch.backends.cudnn.enabled = cudnn
    cases = [
        [x, *(torch.rand(x.shape[1], device="cuda").to(statistics or dtype) for _ in range(4))]
        for x in [*images(dtype), rough(9, 24, dtype=dtype), rough(2, 6, 50, dtype=dtype)]
    ]
    assert_fused_like_eager(functional.batch_norm, cases)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        lambda x: functional.max_pool2d(x, (2, 3), ceil_mode=True),
        lambda x: functional.avg_pool2d(x, 3, 1, 1),
        lambda x: functional.avg_pool2d(x, (3, 2), 2, 1, count_include_pad=False),
    ],
)
def test_pooling_has_the_bits_of_torchs_kernel(pool, dtype):
    assert_fused_like_eager(pool, [[it] for it in images(dtype)])


@pytest.mark.parametrize(
    "choose",
    [
        lambda x, at: functional.embedding(at, x),
        lambda x, at: x.gather(1, at),
        lambda x, at: x.index_select(1, at[0]),
        lambda x, at: x[at - 5, at[0]],
        lambda x, at: x[:, at],
        lambda x, at: torch.cat([x, at, x[:0, 0]], 1),
        lambda x, at: x + torch.arange(-3, 29, 2, device="cuda"),
        lambda x, at: x + torch.arange(0.1, 4.8, 0.3, device="cuda"),
    ],
)
def test_elements_are_chosen_as_torch_chooses_them(choose):
    cases = [[rough(12, 16, dtype=it), torch.randint(12, (12, 4), device="cuda")] for it in FLOATS]
    assert_fused_like_eager(choose, cases)
