"""What a capture records of a call, in its text form."""

import re

import pytest
import torch
from programs import WIDTH, batches, mlp, randn

import torch_cudagraph_ext as cg

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_grad")]


def program_of(target):
    fast = cg.graphed(target)
    for x in batches():
        fast(x)
    (graph,) = cg.graphs(fast)
    return cg._C._program_text(graph)


def line(text, pattern):
    found = re.search(pattern, text, re.M)
    assert found, f"no {pattern!r} in\n{text}"
    return found


def test_an_operator_opens_down_to_the_one_that_launches():
    text = program_of(mlp())
    line(text, rf'^0: aten::linear\(%\d+ float32\[4, {WIDTH}\], .* nodes 0\.\.\d module "0"')
    line(text, rf"^  \| aten::addmm\(.* float32\[{WIDTH}, 32\] strides \[1, {WIDTH}\], 1, 1\)")
    assert "aten::t(" not in text


def test_operands_have_their_scalars_offsets_and_effects():
    text = program_of(lambda x: (x[1:] * 2.5).add_(3, alpha=4))
    line(text, rf"aten::mul\.Tensor\(%\d+ float32\[3, {WIDTH}\] offset {WIDTH}, 2\.5\)")
    line(text, rf"aten::add_\.Tensor\(inout %\d+ float32\[3, {WIDTH}\], 3, 4\)")


def test_only_what_outlives_the_launch_is_live_out():
    weight = randn(WIDTH)
    text = program_of(lambda x: (x * weight).sin())
    outside, scratch = line(text, r"aten::mul\.Tensor\(.*, %(\d+) .*-> \(%(\d+)").groups()
    result = line(text, r"aten::sin\(.*-> \(%(\d+)")[1]
    line(text, rf"^buffer %{outside} .* outside live_out$")
    line(text, rf"^buffer %{scratch} .* lives 0\.\.2$")
    line(text, rf"^buffer %{result} .* lives 1\.\.2 live_out$")


def test_a_graph_made_by_hand_has_a_program_too():
    graph, x = cg.Graph(), torch.ones(4, device="cuda")
    with graph.capture(), cg.region('a "name"\n'):
        x.neg_()
        x.abs_()
    text = cg._C._program_text(graph)
    assert r'nodes 0..1 region "a \"name\"\n"' in text
    line(text, r"^node 1 kernel blocks 1 threads \d+\nedges 0 -> 1$")
