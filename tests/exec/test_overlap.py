"""Overlap changes when kernels run, and never what they compute."""

import functools
import gc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from graph_samples import scrambled, zeros
from programs import DEVICE, WIDTH, assert_same_bits, compare, mlp, randn, run_in_fresh_process
from torch import nn

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.gpu

WARMUP = 2
ROWS = 8


class Fork(nn.Module):
    """Two independent branches, so that every program has something to overlap."""

    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(), mlp()

    def forward(self, x):
        return self.left(x) * self.right(x)


class Block(nn.Module):
    """Attention and a gated MLP."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.gate, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH) for _ in range(6)
        )

    def forward(self, x):
        h = self.norm(x)
        x = x + (self.query(h) @ self.key(h).T).softmax(-1) @ self.value(h)
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def flat(*tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


# Each program builds its model, and returns a function from an input to one tensor.


def attention():
    model = nn.Sequential(Block(), Block()).to(DEVICE, torch.bfloat16)
    return lambda x: model(x.bfloat16())


def products_with_workspaces():
    """Products this deep are split, and their parts summed in cuBLAS's workspace."""
    weights = [randn(8192, WIDTH) for _ in range(6)]

    def call(x):
        deep = x.repeat(1, 8192 // WIDTH)
        return flat(*[deep @ weight for weight in weights])

    return call


def training_step():
    model = Block().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @torch.enable_grad()
    def call(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return call


def shared_batch_norm():
    convolutions = [nn.Conv2d(ROWS, 4, 3, padding=1).to(DEVICE) for _ in range(3)]
    batch = nn.BatchNorm2d(4).to(DEVICE)
    instance = nn.InstanceNorm2d(4, track_running_stats=True).to(DEVICE)

    def call(x):
        features = [convolution(x.view(1, ROWS, 4, 4)) for convolution in convolutions]
        outputs = [norm(feature) for norm in (batch, instance) for feature in features]
        return flat(*outputs, batch.running_mean, batch.running_var, instance.running_mean)

    return call


def in_place_on_views():
    fork, memory = Fork(), randn(ROWS, WIDTH)

    def call(x):
        y = fork(x)
        before = y.sin()
        y[:4].mul_(2)
        y[4:].add_(x[:4])
        y.T[::2].neg_()
        old = memory * 3
        memory[2:6].copy_(x[2:6])
        torch.add(x[0], x[1], out=memory[5])
        return flat(before, y, old, memory)

    return call


def recurrent_layers():
    """cuDNN keeps one dropout state for all of them."""
    kinds = (nn.LSTM, nn.GRU)
    layers = [kind(WIDTH, WIDTH, num_layers=2, dropout=0.5).to(DEVICE) for kind in kinds]
    fork = Fork()

    def call(x):
        sequence = fork(x).view(2, -1, WIDTH)
        return flat(*[layer(sequence)[0] for layer in layers])

    return call


def dropout():
    branches = [nn.Sequential(mlp(), nn.Dropout(0.5)) for _ in range(3)]
    return lambda x: flat(*[branch(x) for branch in branches], torch.rand_like(x))


@functools.cache
def blend():
    """A kernel that torch cannot see into: total = total / 2 + x."""
    source = """extern "C" __global__ void blend(const float* x, float* total) {
      total[threadIdx.x] = total[threadIdx.x] * 0.5f + x[threadIdx.x];
    }"""
    torch.cuda.synchronize()  # It is loaded into the current context, so there must be one.
    kernel = torch.cuda._compile_kernel(source, "blend")
    return lambda x, total: kernel((1, 1, 1), (ROWS * WIDTH, 1, 1), [x, total])


def unknown_kernel():
    first, second, total, launch = Fork(), Fork(), randn(ROWS, WIDTH), blend()

    def call(x):
        launch(first(x), total)
        return second(total) + x.cos()

    return call


@functools.cache
def extension():
    """An operator whose schema does not admit that it changes `total`."""
    library, launch = torch.library.Library("overlap_tests", "DEF"), blend()
    library.define("blend(Tensor x, Tensor total) -> ()")
    library.impl("blend", launch, "CUDA")
    return library


def extension_operator():
    extension()
    fork, total, operator = Fork(), randn(ROWS, WIDTH), torch.ops.overlap_tests.blend.default

    def call(x):
        a, b = fork(x), x.cos()
        operator(a, total)
        operator(b, total)
        return total * 2

    return call


def user_streams():
    first, second, third, side = Fork(), Fork(), Fork(), torch.cuda.Stream()

    def call(x):
        main, shared = torch.cuda.current_stream(), x.tanh()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            a = first(shared)
        b = second(shared)
        main.wait_stream(side)
        return third(a + b)

    return call


def collectives():
    first, second = Fork(), Fork()

    def call(x):
        a, gathered = first(x), torch.empty_like(x)
        dist.all_reduce(a)
        work = dist.all_gather_into_tensor(gathered, a, async_op=True)
        b = second(x)
        work.wait()
        return gathered + b

    return call


PROGRAMS = [
    attention,
    products_with_workspaces,
    training_step,
    shared_batch_norm,
    in_place_on_views,
    recurrent_layers,
    dropout,
    unknown_kernel,
    extension_operator,
    user_streams,
]


def eagerly(call, inputs):
    return map(call, inputs)


def by_hand(call, inputs):
    yield from map(call, inputs[:WARMUP])
    graph, static = cg.Graph(), torch.empty_like(inputs[0])
    with graph.capture():
        output = call(static)
    assert graph.optimize()
    for x in inputs[WARMUP:]:
        static.copy_(x)
        graph.replay()
        yield output.clone()


def wrapped(call, inputs):
    fast = cg.graphed(call)
    yield from map(fast, inputs)
    report = cg.explain(fast)
    assert not report.reasons and report.replays >= len(inputs) - 3 * WARMUP, str(report)


@torch.no_grad()
def outputs(program, way, replays):
    """What `program` returns for changing inputs, while another stream keeps the GPU busy."""
    torch.manual_seed(0)
    call, inputs = program(), [x.clone() for x in randn(WARMUP + replays, ROWS, WIDTH)]
    rival, ballast = torch.cuda.Stream(), zeros(1 << 23)
    rival.wait_stream(torch.cuda.current_stream())
    results = []
    for result in way(call, inputs):
        results.append(result)
        with torch.cuda.stream(rival):
            ballast.add_(1)
    rival.synchronize()
    return torch.stack(results)


def assert_eager_bits(program, way, replays):
    expected = outputs(program, eagerly, replays)
    assert expected.isfinite().all()
    assert_same_bits(outputs(program, way, replays), expected)


@pytest.mark.parametrize("way", [by_hand, wrapped])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_thousand_replays_beside_a_busy_stream_keep_eagers_bits(program, way):
    assert_eager_bits(program, way, 1000)


@pytest.mark.parametrize("way", [by_hand, wrapped])
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_most_reordered_order_keeps_eagers_bits(program, way):
    with scrambled():
        assert_eager_bits(program, way, 12)


def test_a_wrapped_modules_scrambled_backward_keeps_eagers_gradients():
    def program(wrap):
        model = nn.Sequential(Block(), Block()).to(DEVICE)
        fast = wrap(model)
        for _ in range(10):
            fast(randn(ROWS, WIDTH)).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    with scrambled():
        compare(program)


def check_collectives(store):
    torch.cuda.set_device(0)
    limit = timedelta(seconds=60)
    dist.init_process_group("nccl", f"file://{store}", rank=0, world_size=1, timeout=limit)
    for way in (by_hand, wrapped):
        assert_eager_bits(collectives, way, 1000)
        with scrambled():
            assert_eager_bits(collectives, way, 12)
    gc.collect()  # NCCL waits for every graph that used it to be destroyed.
    dist.destroy_process_group()


def test_collectives_keep_eagers_bits(tmp_path):
    local = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    run_in_fresh_process(check_collectives, str(tmp_path / "store"), env=local)
