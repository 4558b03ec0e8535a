"""Seeded programs of reads, branches, stores, call steps, errors and random numbers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import DEVICE, WIDTH, batches, compare, mlp, randn
from torch import nn

import torch_cudagraph_ext as cg


class Drawn(nn.Module):
    """Runs `pieces` in order. The first values of its input steer the branches."""

    def __init__(self, pieces, effects):
        super().__init__()
        self.pieces, self.block, self.odd = pieces, mlp(), []
        self.register_buffer("total", torch.zeros(WIDTH, device=DEVICE))
        self.previous, self.passes = torch.zeros(WIDTH, device=DEVICE), 0
        self.log = cg.eager(lambda hidden: effects.append(hidden))
        self.noise = cg.eager(lambda hidden: effects.append("noise") or torch.rand_like(hidden))

    def forward(self, x):
        hidden = x * 1
        for piece in self.pieces:
            hidden = piece(self, hidden, x)
        return hidden, hidden.sum().item()


def asserts(model, hidden, x):
    assert x[0, 1] > 0
    return hidden


def keeps_rarely(model, hidden, x):
    if x[0, 2] < 0:
        model.odd.append(x)
    return hidden


def stores(model, hidden, x):
    model.previous, earlier = hidden.mean(0), model.previous
    model.passes += 1
    return hidden + earlier


WORK = [
    lambda model, hidden, x: model.block(hidden),
    lambda model, hidden, x: nn.functional.dropout(hidden, 0.3),
    lambda model, hidden, x: hidden + model.total.mul_(0.5).add_(hidden.mean(0)),
    lambda model, hidden, x: hidden + x[1:].mul_(0.9).sum(),
    lambda model, hidden, x: hidden.tanh_(),
]
READS = [
    lambda model, hidden, x: hidden.sin() if x[0, 0] > 0 else torch.rand_like(hidden),
    lambda model, hidden, x: hidden.roll(int(x[0, 0].long()) + 1, 1),
    lambda model, hidden, x: hidden if hidden.isfinite().all() else x,
    asserts,
    keeps_rarely,
]
CALL_STEPS = [
    lambda model, hidden, x: model.log(hidden) or hidden,
    lambda model, hidden, x: hidden + model.noise(hidden),
]


def steered(dice, count):
    inputs = [randn(dice.choice([4, 4, 4, 5]), WIDTH) for _ in range(count)]
    for x in inputs:
        for place, chance in enumerate([0.2, 0.04, 0.04]):
            x[0, place] = -1.0 if dice.random() < chance else 1.0
    return inputs


def outcome(call, x):
    try:
        return call(x)
    except AssertionError:
        return "failed"


@pytest.mark.parametrize("seed", range(60))
def test_a_drawn_program_has_eagers_results_state_and_effects(seed, no_grad):
    def program(wrap):
        dice, effects = random.Random(seed), []
        pieces = dice.choices(WORK + READS, k=4) + dice.choices(WORK + CALL_STEPS, k=3)
        if seed % 2 == 0:
            pieces.insert(
                len(pieces) if set(pieces) & set(CALL_STEPS) else dice.randrange(7), stores
            )
        if seed % 4 == 0:
            dice.shuffle(pieces)
        model, inputs = Drawn(pieces, effects), steered(dice, 50)
        fast = wrap(model)
        results = [outcome(fast, x) for x in inputs]
        kept = [[it is x for x in inputs].index(True) for it in model.odd]
        return results, effects, inputs, kept, model.total, model.previous, model.passes, randn(3)

    compare(program, replayed="somehow" if seed % 4 else None, at_least=5)


def test_four_threads_share_a_wrapper_with_checks_and_call_steps():
    def program(wrap):
        model, sums = mlp().requires_grad_(False), []
        double = cg.eager(lambda hidden: sums.append(hidden.sum().item()) or hidden * 2)

        def call(x):
            hidden = model(x) if x[0, 0] > 0 else x.cos()
            return model(double(hidden)) + hidden

        fast = wrap(call)
        inputs = [batches(150) for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda own: [fast(x) for x in own], inputs))
        with wrap.replaying():
            return results, [fast(x) for x in batches(400)], sorted(sums)

    compare(program, replayed="somehow")
