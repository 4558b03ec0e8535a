"""The benchmark's verdict on a peer's results, which needs no GPU."""

import itertools

import torch
from torch import nn

from benchmarks import equality
from benchmarks.peers import Peer

INPUTS = [(torch.tensor([float(value)]),) for value in range(10)]


def verdict(ours, reference):
    model = nn.Identity().eval()
    checks = equality.compare({"ours": Peer(ours, model)}, Peer(reference, model), INPUTS)
    return checks["ours"]["verdict"]


def seldom_off_at(value):
    """Gives that one input another result on every fiftieth try."""
    tries = itertools.count(1)
    return lambda x: x + (x.item() == value and next(tries) % 50 == 0)


def test_only_the_same_bits_are_equal():
    assert verdict(torch.clone, torch.clone) == "equal"
    assert verdict(lambda x: x.where(x != 0, -0.0), torch.clone) == "different"


def test_a_result_that_is_overwritten_later_is_different():
    assert verdict(torch.empty(1).copy_, torch.clone) == "different"


def test_a_rare_difference_of_the_reference_from_itself_is_found():
    assert verdict(lambda x: x + (x == 7), seldom_off_at(7)) == "within spread"


def test_it_excuses_neither_another_input_nor_a_larger_difference():
    assert verdict(lambda x: x + (x == 6), seldom_off_at(7)) == "different"
    assert verdict(lambda x: x + 1.01 * (x == 7), seldom_off_at(7)) == "different"


def test_the_spread_is_between_the_two_runs_that_are_farthest_apart():
    def wandering():
        offsets = itertools.cycle([0, 0, 1, 0, -1])
        return lambda x: x + next(offsets) if x == 7 else x

    assert verdict(lambda x: x + 2 * (x == 7), wandering()) == "within spread"
    assert verdict(lambda x: x + 2.01 * (x == 7), wandering()) == "different"


def test_a_nan_that_the_reference_always_gives_excuses_nothing():
    def beside_nans(x):
        return torch.cat([x, torch.full((64,), torch.nan)])

    assert verdict(lambda x: beside_nans(x + 1), beside_nans) == "different"
