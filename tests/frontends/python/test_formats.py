"""A pickled wrapper opens in every later release. TorchScript files have their own tests.

data/wrapped_v1.pt is `torch.save(cg.graphed(network(), **OPTIONS), path)` in format 1, and
wrapped_v2.pt the same with OPTIONS_2, and wrapped_v3.pt that with `fuse=False`. They stand for the
files that users have, so they are never written again.
"""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._wrapper import FORMAT_VERSION, restore

VERSION_1 = Path(__file__).parents[2] / "data" / "wrapped_v1.pt"
OPTIONS = {
    "name": "v1",
    "warmup": 3,
    "strict": True,
    "max_graphs": 7,
    "max_memory": 2**33,
    "optimize": False,
    "attributes": (
        ({"module": "0", "op": "aten::linear"}, cg.KernelNodeAttribute.priority(-1)),
        ({"kernel": "*gemm*"}, cg.KernelNodeAttribute.cluster_dimension(2, 3, 4)),
        ({"region": "head"}, cg.KernelNodeAttribute.cluster_scheduling_policy("spread")),
        ({"kind": "kernel", "index": 1}, cg.KernelNodeAttribute.cooperative(True)),
    ),
}
OPTIONS_2 = {
    **OPTIONS,
    "max_graphs": None,
    "pad": (cg.Pad("input", dim=0, sizes=(4, 64), value={"input": -1.5}), cg.Pad(0, dim=1)),
}
SAVED_2 = {
    **OPTIONS_2,
    "pad": (
        {"arguments": ("input",), "dim": 0, "sizes": (4, 64), "value": {"input": -1.5}},
        {"arguments": (0,), "dim": 1, "sizes": None, "value": 0},
    ),
}


def network():
    linear = nn.Linear(2, 2)
    linear.load_state_dict(
        {"weight": torch.tensor([[1.0, 2.0], [-3.0, -4.0]]), "bias": torch.tensor([0.5, 0.5])}
    )
    return nn.Sequential(linear, nn.ReLU())


def version_1():
    return torch.load(VERSION_1, weights_only=False)


def saved_options(wrapper):
    _, (_, _, options) = wrapper.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return options


def test_a_pickle_of_format_1_opens_as_a_wrapper_of_its_model():
    fast = version_1()
    assert type(cg.unwrap(fast)) is nn.Sequential
    assert fast(torch.ones(1, 2)).tolist() == [[3.5, 0.0]]
    report = cg.explain(fast)
    assert (report.name, report.calls) == ("v1", 1)


def test_a_pickle_of_format_1_keeps_its_options_and_attribute_rules():
    assert saved_options(version_1()) == {**OPTIONS, "fuse": True, "pad": ()}


@pytest.mark.parametrize(("name", "fuse"), [("wrapped_v2.pt", True), ("wrapped_v3.pt", False)])
def test_a_pickle_of_a_later_format_opens_with_its_pads(name, fuse):
    fast = torch.load(VERSION_1.with_name(name), weights_only=False)
    assert fast(torch.ones(1, 2)).tolist() == [[3.5, 0.0]]
    assert saved_options(fast) == {**SAVED_2, "fuse": fuse}


def test_what_is_saved_does_not_change_without_a_new_format_version():
    function, (version, _, options) = cg.graphed(network(), **OPTIONS_2).__reduce_ex__(2)
    assert (function, version, options) == (restore, 3, {**SAVED_2, "fuse": True})


def test_a_pickle_of_a_newer_format_gets_an_error_that_gives_both_versions():
    class FromALaterRelease:
        def __reduce__(self):
            return restore, (FORMAT_VERSION + 1, network(), {**OPTIONS, "unheard_of": 1})

    message = f"saved in format {FORMAT_VERSION + 1}, .* up to format {FORMAT_VERSION}. Upgrade"
    with pytest.raises(ValueError, match=message):
        pickle.loads(pickle.dumps(FromALaterRelease()))
