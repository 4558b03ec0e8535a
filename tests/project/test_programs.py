"""The harness notices each kind of difference that the other tests rely on it for."""

import os
import subprocess
import sys
from pathlib import Path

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


def test_a_comparison_without_a_gpu_is_reported_as_skipped(tmp_path):
    (tmp_path / "test_sample.py").write_text(
        "import programs\n"
        "def test_compares(): programs.compare(lambda wrap: wrap(abs)(-1))\n"
        "def test_something_else(): assert programs.DEVICE == 'cpu'\n"
    )
    tests = Path(__file__).parents[1]
    paths = os.pathsep.join([str(tests), str(tests.parent), *sys.path])
    hidden = {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "CUDAGRAPH_EXT_REQUIRE_GPU": "0"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "conftest"],
        cwd=tmp_path,
        env=os.environ | hidden,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "1 passed, 1 skipped" in done.stdout, done.stdout + done.stderr
