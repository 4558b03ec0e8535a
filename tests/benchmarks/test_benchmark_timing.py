"""How the times of contenders that took turns are compared."""

import pytest
import torch

from benchmarks.timing import speed_up, summarize, time_in_turns


def turns_of(*seconds):
    return summarize([[(total / 2, total)] for total in seconds])


def test_a_host_that_slows_down_between_two_turns_does_not_turn_a_gain_into_a_loss():
    slow, fast = turns_of(5, 5, 5, 10, 10), turns_of(4, 4, 8, 8, 8)
    assert fast["us"] > slow["us"]
    assert speed_up(fast, over=slow) == pytest.approx(1.25)
    assert speed_up(slow, over=fast) == pytest.approx(0.8)


def test_the_shortest_turns_time_every_contender_on_every_input_in_the_same_order(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    first, second = [], []
    calls = {"first": first.append, "second": second.append}
    time_in_turns(calls, [(0,), (1,), (2,), (3,)], seconds=0, rounds=4)
    assert first == second
    timed = first[1::2]
    assert sorted(timed) == [0, 1, 2, 3]
