"""A `Pad` that cannot be right is an error that names the cause, with or without a GPU."""

import numpy as np
import pytest
import torch
from programs import DEVICE, WIDTH, mlp, randn

import torch_cudagraph_ext as cg


def masked(tokens, mask=None, scale=1.0):
    return tokens * scale if mask is None else tokens * mask


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((), {}, ValueError, "at least one argument"),
        ((-1,), {}, ValueError, "counts arguments from 0"),
        ((["a", "b"],), {}, TypeError, "a name or a whole number"),
        (("a",), {"dim": "1"}, TypeError, "dim must be a whole number"),
        (("a",), {"sizes": [8, 32, 16]}, ValueError, "ascending order, but 16 follows 32"),
        (("a",), {"sizes": [8, 8]}, ValueError, "ascending"),
        (("a",), {"sizes": [0, 8]}, ValueError, "at least 1"),
        (("a",), {"sizes": []}, ValueError, "cannot be empty"),
        (("a",), {"sizes": 8}, TypeError, "a list of whole numbers"),
        (("a",), {"value": "0"}, TypeError, "must be a number"),
        (("a",), {"value": {"b": 1}}, ValueError, "a value for 'b'"),
    ],
)
def test_a_pad_that_fits_no_call_is_refused_when_it_is_made(arguments, options, error, message):
    with pytest.raises(error, match=message):
        cg.Pad(*arguments, **{"dim": 0, **options})


def test_sizes_may_be_any_whole_numbers_in_a_row():
    expected = cg.Pad(0, dim=1, sizes=(8, 16))
    for sizes in (range(8, 17, 8), np.array([8, 16]), torch.tensor([8, 16])):
        assert cg.Pad(np.int64(0), dim=1, sizes=sizes) == expected


@pytest.mark.parametrize("argument", ["token", "Tokens", 3])
def test_an_unknown_argument_is_refused_when_the_target_is_wrapped(argument):
    with pytest.raises(ValueError, match=f"{argument!r}: the target takes tokens, mask, scale"):
        cg.graphed(masked, pad=cg.Pad(argument, dim=0))


def test_of_a_target_that_takes_any_keyword_a_slip_of_the_pen_is_refused():
    def target(input_ids, **more):
        return input_ids

    cg.graphed(target, pad=cg.Pad("input_ids", "labels", dim=0))
    with pytest.raises(ValueError, match="'input_id'"):
        cg.graphed(target, pad=cg.Pad("input_id", dim=0))


@pytest.mark.parametrize("wrap", [cg.graphed, cg.script])
def test_a_module_takes_the_names_of_its_forward(wrap):
    with pytest.raises(ValueError, match="'x'.* input"):
        wrap(mlp(), pad=[cg.Pad("x", dim=0)])
    with pytest.raises((ValueError, RuntimeError), match=r"dim=2 is out of range .*\[4, 16\]"):
        wrap(mlp(), pad=[cg.Pad("input", dim=2)])(randn(4, WIDTH))


@pytest.mark.parametrize(
    ("pads", "message"),
    [
        ([cg.Pad("mask", dim=-3)], "'mask': dim=-3 is out of range"),
        ([cg.Pad("scale", dim=0)], "'scale': it is a float, not a tensor"),
        ([cg.Pad("tokens", dim=1), cg.Pad(0, dim=-1)], "dimension 1 is padded twice"),
        ([cg.Pad("tokens", dim=1, value=0.5)], "int64 cannot hold the value 0.5"),
    ],
)
def test_a_pad_that_does_not_fit_a_call_is_refused_in_that_call(pads, message):
    tokens = torch.ones(2, 3, dtype=torch.long, device=DEVICE)
    with pytest.raises(ValueError, match=message):
        cg.graphed(masked, pad=pads)(tokens, mask=tokens.clone(), scale=2.0)


def test_an_argument_that_is_omitted_or_none_is_skipped():
    fast, x = cg.graphed(masked, pad=cg.Pad("tokens", "mask", dim=1)), randn(2, 3)
    for _ in range(5):
        assert torch.equal(fast(x), x) and torch.equal(fast(x, None), x)


def test_pad_takes_only_pads():
    with pytest.raises(TypeError, match="a Pad or a list of them"):
        cg.graphed(masked, pad="tokens")
