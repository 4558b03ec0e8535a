"""The harness notices each kind of difference that the other tests rely on it for."""

import pytest
import torch
from programs import assert_same_bits, compare

ONES = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (ONES.nextafter(ONES + 1), ONES),
        (ONES * -0.0, ONES * 0.0),
        (ONES.t(), ONES),
        (ONES.int(), ONES),
        (ONES.clone().requires_grad_(), ONES),
        ([ONES], (ONES,)),
        ([ONES], [ONES, ONES]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a": [True]}, {"a": [1]}),
    ],
)
def test_values_that_are_nearly_the_same_differ(actual, expected):
    with pytest.raises(AssertionError):
        assert_same_bits(actual, expected)


def test_a_nan_has_its_own_bits():
    assert_same_bits([ONES * torch.nan, torch.nan], [ONES * torch.nan, torch.nan])


def test_a_program_that_differs_when_wrapped_fails_with_the_wrappers_report():
    def program(wrap):
        return wrap(torch.sin, name="the suspect")(ONES) + wrap.wraps

    with pytest.raises(AssertionError, match=r"(?s)the bits differ.*the suspect"):
        compare(program, replayed=None)
