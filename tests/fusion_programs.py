"""Ways to bring a graph to its fused form, and random programs to try that on."""

import random

import torch
from programs import DEVICE
from torch.nn import functional

import torch_cudagraph_ext as cg


def fuse_by_hand(function, *inputs):
    """A graph of the call that has been through its check, and the tensors that it leaves."""
    graph = cg.Graph()
    with graph.capture():
        result = function(*inputs)
    graph.optimize(fuse=True)
    for _ in range(2):
        graph.replay()
        torch.cuda.synchronize()
    return graph, result


def settle(wrap, fast, call):
    """Calls a wrapper until it runs fused, and eager as often. Returns what `call` does."""
    results = [call() for _ in range(5)]
    for _ in range(2):
        if wrap.graphing:
            cg.settle(fast)
        results.append(call())
    return results


def launched(graph):
    return graph.statistics().launched_node_count


_FLOATS = [torch.float32, torch.bfloat16, torch.float16] * 3 + [torch.float64]
_SIZES = [1, 2, 3, 4, 7, 8, 12, 16, 33, 64, 130, 256]
_UNARY = [
    torch.neg,
    torch.abs,
    torch.tanh,
    torch.sigmoid,
    torch.relu,
    torch.sin,
    torch.square,
    functional.silu,
    functional.gelu,
    lambda x: x * 0.3 + 1,
    lambda x: x / 7,
    lambda x: 2 - x,
    lambda x: x.clamp(-1, 0.5),
    lambda x: (x.abs() + 1).rsqrt(),
]
_BINARY = [
    torch.add,
    torch.mul,
    torch.maximum,
    lambda x, y: torch.sub(x, y, alpha=0.7),
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: torch.where(x > y, x, y * 2),
]


class RandomProgram:
    """A seeded chain of views, broadcasts, casts, changes in place, reductions and products."""

    def __init__(self, seed, *, trains):
        self.seed, self.trains = seed, trains
        dice = random.Random(seed)
        self.shape = dice.choices(_SIZES, k=dice.randint(1, 4))
        while torch.Size(self.shape).numel() > 2**20:
            self.shape.pop(0)
        self.dtypes = dice.choices(_FLOATS, k=3)

    def inputs(self):
        """Some lie one element off any alignment."""
        count = torch.Size(self.shape).numel()
        return [
            torch.randn(count + i % 2, device=DEVICE, dtype=dtype)[i % 2 :].view(self.shape)
            for i, dtype in enumerate(self.dtypes)
        ]

    def __call__(self, *inputs):
        dice = random.Random(self.seed)
        leaves = [it.detach().requires_grad_(self.trains) for it in inputs]
        steps = [_unary, _unary, _binary, _binary, _binary, _view, _view, _rearrange, _cast]
        steps += [_reduce, _multiply] + ([_overwrite] if self.trains else [_change, _change, _pool])
        live = [it * 1 for it in leaves]
        for _ in range(dice.randint(4, 30)):
            live.append(dice.choice(steps)(dice, dice.choice(live[-3:]), live))
            if len(live) > 4:
                del live[dice.randrange(len(live) - 1)]
        results = live[-2:]
        if self.trains:
            loss = sum(it.float().square().sum() for it in results)
            results += torch.autograd.grad(loss, leaves, materialize_grads=True)
        return [it.detach() for it in results]


def _unary(dice, x, live):
    return dice.choice(_UNARY)(x)


def _partner(dice, x, live):
    def fits(y):
        pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
        return y.ndim <= x.ndim and all(other in (1, own) for own, other in pairs)

    return dice.choice([it for it in live if fits(it)] or [x])


def _binary(dice, x, live):
    return dice.choice(_BINARY)(x, _partner(dice, x, live))


def _cast(dice, x, live):
    return x.to(dice.choice(_FLOATS))


def _slice(dice, x):
    dim = dice.randrange(x.ndim)
    start = dice.choice([0, x.shape[dim] // 2, dice.randrange(x.shape[dim])])
    end = dice.choice([x.shape[dim], dice.randint(start + 1, x.shape[dim])])
    return x[(slice(None),) * dim + (slice(start, end, dice.choice([1, 1, 2, 3])),)]


def _view(dice, x, live):
    kind = dice.randrange(5)
    if kind == 0:
        return x.permute(dice.sample(range(x.ndim), x.ndim))
    if kind == 1:
        parts = dice.choice([it for it in range(1, 17) if x.numel() % it == 0])
        return x.reshape(dice.choice([(parts, -1), (-1, parts)]))
    if kind == 2 and x.ndim < 4 and x.numel() < 2**18:
        return x.unsqueeze(-2).expand(*x.shape[:-1], 3, -1)
    return _slice(dice, x)


def _rearrange(dice, x, live):
    dim, kind = dice.randrange(x.ndim), dice.randrange(5)
    if kind == 0 and x.numel() < 2**18:
        return torch.cat([-x, x, x.narrow(dim, 0, 1)], dim)
    if kind == 1:
        return functional.pad(x, (dice.randrange(3), dice.randrange(5)), value=0.5)
    if kind == 2:
        return x.roll(dice.choice([1, x.shape[dim] // 2]), dim)
    if kind == 3:
        return x.index_select(dim, x.shape[dim] - 1 - torch.arange(x.shape[dim], device=x.device))
    return x.contiguous()


def _change(dice, x, live):
    owner = x if x._base is None else x.clone()
    part = _slice(dice, owner) if dice.random() < 0.7 else owner
    kind = dice.randrange(4)
    if kind == 0:
        part.fill_(1.5)
    elif kind == 1:
        part.relu_()
    else:
        (part.add_ if kind == 2 else part.copy_)(_partner(dice, part, live) * 2)
    return owner


def _overwrite(dice, x, live):
    """Autograd keeps a copy of the old value."""
    if dice.random() < 0.5:
        return (x * 1).mul_(_partner(dice, x, live))
    return torch.nn.functional.silu(x * 1, inplace=True)


def _reduce(dice, x, live):
    kind = dice.randrange(6)
    if kind < 2:
        return x.sum(dice.randrange(x.ndim), keepdim=True)
    if kind < 4:
        return x - x.mean(-1, keepdim=True)
    return x.softmax(-1) if kind == 4 else functional.layer_norm(x, x.shape[-1:])


def _multiply(dice, x, live):
    width = x.shape[-1]
    return x @ x.new_full((width, width), 1 / width) if width <= 256 else x.cumsum(0)


def _pool(dice, x, live):
    if x.ndim < 3 or min(x.shape[-2:]) < 2:
        return x
    pool = dice.choice([functional.max_pool2d, functional.avg_pool2d])
    return pool(x, dice.choice([2, 3]), dice.choice([1, 2]), 1)
