"""Reads whose number matters only as far as it lies in a range."""

import math
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from programs import DEVICE, TwoBlocks, batches, compare

from torch_cudagraph_ext._guards import ranges

LARGEST = sys.float_info.max
pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="its arithmetic is not followed")


class Number:
    """Stands for a tensor, and notes the range that its reader allows."""

    def __init__(self, value):
        self.value, self.range = value, None

    def item(self):
        uses = ranges.uses_of_call(sys._getframe(1), lambda name: name == "position")
        if uses is not None:
            self.range = ranges.range_around(uses, self.value, isinstance(self.value, int))
        return self.value


class Settings:
    context, segment, position = 30, 4, 0

    @property
    def computed(self):
        return 5


def saturates(x, settings):
    length = x.item()
    return min(settings.context, length), min(2, math.ceil(length / settings.segment))


def also_returns_it(x, settings):
    loss = x.item()
    return loss > 3, loss


def moves_its_limit(x, settings):
    loss, limit = x.item(), 1
    limit += 1
    return loss > limit


def in_a_closure(x, settings):
    loss = x.item()
    return (lambda: loss)() > 3


READERS = [
    (lambda x, _: x.item() > 10, 2.0, (-LARGEST, 10.0)),
    (lambda x, _: 2 * x.item() + 1 >= 7, 5, (3, 2**53 - 1)),
    (lambda x, _: "odd" if math.isnan(x.item()) else "fine", -0.5, (-LARGEST, LARGEST)),
    (lambda x, _: x.item() // 8, 19, (16, 23)),
    (saturates, 40, (30, 2**53 - 1)),
    (saturates, 12, None),
    (lambda x, _: math.isnan(x.item()), math.nan, None),
    (lambda x, _: 1 / x.item() > 1, 2.0, None),
    (lambda x, _: abs(x.item()) > 1, 2.0, None),
    (lambda x, _: 0 < x.item() < 5, 2, None),
    (lambda x, _: x.item() * 0, 2.0, None),
    (lambda x, settings: x.item() > settings.computed, 2.0, None),
    (lambda x, _: SimpleNamespace(a=x.item()).a > 1, 2.0, None),
    (lambda x, _: (x.item() or 1) > 5, 2, None),
    (lambda x, settings: x.item() > settings.position, 2, None),
    (also_returns_it, 2.0, None),
    (moves_its_limit, 1.5, None),
    (in_a_closure, 2.0, None),
]


@pytest.mark.parametrize(("reader", "value", "expected"), READERS)
def test_a_reader_does_the_same_with_every_number_in_its_range(reader, value, expected):
    number = Number(value)
    result = reader(number, Settings())
    assert number.range == expected
    for _ in range(0 if expected is None else 50):
        other = type(value)(min(max(random.uniform(-50, 50), expected[0]), expected[1]))
        assert repr(reader(Number(other), Settings())) == repr(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_float_that_is_only_compared_is_replayed_on_both_sides(dtype, no_grad):
    class Guarded(TwoBlocks):
        limit = 50

        def between(self, hidden):
            largest = hidden.abs().max().to(dtype).item()
            if not math.isfinite(largest):
                return torch.zeros_like(hidden)
            return hidden if largest < self.limit else hidden / 100

        def forward(self, x):
            return self.second(self.between(x))

    def program(wrap):
        fast, inputs = wrap(Guarded()), batches(30)
        for x in inputs[6:14] + inputs[20::2]:
            x *= 1000
        inputs[17][0, 0] = torch.nan
        return [fast(x) for x in inputs]

    compare(program, at_least=22)


def test_a_position_that_saturates_is_replayed_from_there_on(no_grad):
    def step(x, position):
        seen = min(3, position.item())
        return x[:seen].sum(0), position + 1

    def program(wrap):
        fast, results = wrap(step), [(None, torch.zeros((), dtype=torch.int32, device=DEVICE))]
        for x in batches(20):
            results.append(fast(x, results[-1][1]))
        return results

    compare(program, at_least=13)


def test_a_bound_that_another_function_moves_is_no_constant(no_grad):
    class Decoder:
        def __init__(self):
            self.done = 0

        def advance(self, x):
            self.done += 1
            return x.sin()

        def run(self, x, length):
            wanted = length.item()
            while self.done < wanted:
                x = self.advance(x)
            return x

    def program(wrap):
        fast = wrap(lambda x, length: Decoder().run(x, length))
        lengths = torch.tensor([5] * 6 + [3, 7, 5], device=DEVICE)
        return [fast(x, length.clone()) for x, length in zip(batches(9), lengths, strict=True)]

    compare(program, at_least=4)
