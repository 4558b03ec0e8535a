"""Padded calls are close to eager, in eager's shapes. Where they would not be, padding ends."""

import copy
import random

import pytest
import torch
from programs import DEVICE, WIDTH, batches, convnet, mlp, randn, tiny_bert, tiny_llama
from torch import nn
from torchscript import reloaded
from training_programs import loss_of, sgd, whole_step

import torch_cudagraph_ext as cg

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning"),
]

ROWS = cg.Pad(0, dim=0)


def sizes(low=3, high=40, count=80):
    return random.Random(0).choices(range(low, high + 1), k=count)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_stride=True)


def agree(target, pad, inputs):
    """Returns the wrapper. Results are compared last, so one that was overwritten shows."""
    fast = cg.graphed(target, pad=pad)
    with torch.no_grad():
        assert_close([fast(*it) for it in inputs], [target(*it) for it in inputs])
    return fast


def assert_padded(fast, most_graphs=12):
    report = cg.explain(fast)
    assert not report.reasons and report.replays >= 0.8 * report.calls, report
    assert len(cg.graphs(fast)) <= most_graphs


def assert_stopped(fast, what):
    report = cg.explain(fast)
    assert any("no longer padded" in it.cause and what in it.cause for it in report.reasons), report


def test_rows_are_padded_to_a_few_sizes():
    assert_padded(agree(mlp(), ROWS, [(randn(rows, WIDTH),) for rows in sizes()]))


def test_a_size_above_the_last_runs_unpadded():
    model = mlp()
    fast = agree(
        model, cg.Pad("input", dim=0, sizes=[8, 16]), [(randn(n, WIDTH),) for n in sizes(1, 16)]
    )
    assert_padded(fast, 2)
    with torch.no_grad():
        for x in batches(rows=17):
            assert torch.equal(fast(x), model(x))
    assert len(cg.graphs(fast)) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.int64, torch.uint8, torch.bool])
@pytest.mark.parametrize("dims", [(0,), (1,), (-1,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
def test_any_dimensions_of_any_type_are_filled_and_trimmed(dims, dtype):
    def function(x):
        return x.clone(), x.ne(1).sum(), x.permute(2, 0, 1).clone()

    dice = random.Random(0)
    shapes = [
        [dice.randint(5, 8) if {d, d - 3} & {*dims} else 3 for d in range(3)] for _ in range(40)
    ]
    inputs = [(torch.randint(2, shape, device=DEVICE).to(dtype),) for shape in shapes]
    assert_padded(agree(function, [cg.Pad(0, dim=d, sizes=[8], value=1) for d in dims], inputs), 1)


def test_strided_inputs_and_channels_last_are_padded():
    assert_padded(agree(mlp(), ROWS, [(randn(WIDTH, rows).T,) for rows in sizes()]))
    images = [randn(n, 3, 8, 8).contiguous(memory_format=torch.channels_last) for n in sizes()]
    torch.backends.cudnn.allow_tf32 = False
    assert_padded(agree(convnet().eval(), ROWS, [(x,) for x in images]))


def test_a_result_dimension_that_equals_the_size_by_chance_is_left_whole():
    inputs = [(randn(rows, WIDTH),) for rows in [WIDTH] * 5 + sizes(9, 16)]
    assert_padded(agree(mlp(), ROWS, inputs))


def test_results_may_have_the_size_twice_or_one_less():
    inputs = [(randn(rows, WIDTH),) for rows in sizes(5)]
    assert_padded(agree(lambda x: {"pairs": x @ x.T, "steps": x[1:] - x[:-1]}, ROWS, inputs))


def request(length):
    mask = torch.ones(1 + length % 5, length, dtype=torch.long, device=DEVICE)
    mask[-1, length // 2 :] = 0
    return {"input_ids": torch.randint(64, mask.shape, device=DEVICE), "attention_mask": mask}


def test_bert_is_padded_in_batch_and_length():
    model = tiny_bert()
    names = "input_ids", "attention_mask", "token_type_ids"
    fast = cg.graphed(model, pad=[cg.Pad(*names, dim=1), cg.Pad(*names, dim=0)])
    with torch.no_grad():
        for arguments in map(request, sizes(count=200)):
            assert_close(dict(fast(**arguments)), dict(model(**arguments)))
    assert_padded(fast, 40)


UNPADDABLE = {
    "a mean without a mask": (lambda x: x - x.mean(0), "its results"),
    "the last row": (lambda x: x[-1] * 2, "its results"),
    "a flip": (lambda x: x.flip(0), "its results"),
    "a size in the result": (lambda x: (x * 2, len(x)), "a number"),
    "a product of sizes": (lambda x: (x * 2).flatten(), "shapes"),
    "half the size": (lambda x: x[::2] * 2, "shapes"),
    "a view of the input": (lambda x: (x.sum(1), x[:, :4]), "view"),
}


@pytest.mark.parametrize("kind", UNPADDABLE)
def test_padding_that_would_change_a_result_ends_with_the_reason(kind):
    function, what = UNPADDABLE[kind]
    inputs = [(randn(rows, WIDTH) + 1,) for rows in [16] * 4 + sizes(9, 16)]
    fast = agree(function, ROWS, inputs)
    assert_stopped(fast, what)
    assert cg.explain(fast).replays > 40


def test_an_input_that_is_changed_in_place_is_not_padded():
    fast = cg.graphed(lambda x: x.mul_(2).sum(1), pad=ROWS)
    for x in [randn(rows, WIDTH) for rows in sizes(9, 16)]:
        doubled = x * 2
        assert_close((fast(x), x), (doubled.sum(1), doubled))
    assert_stopped(fast, "in place")


def test_a_size_at_which_only_the_padded_call_fails_runs_unpadded():
    table = randn(30, WIDTH)
    fast = agree(lambda x: x + table[: len(x)], ROWS, [(randn(n, WIDTH),) for n in sizes(17, 30)])
    assert "fails at some padded sizes" in str(cg.explain(fast))


def test_a_sparse_argument_beside_a_padded_one_makes_the_wrapper_step_aside():
    sparse, x = torch.eye(4, device=DEVICE).to_sparse_csr(), randn(4, 5)
    fast = cg.graphed(lambda x, sparse: sparse @ x, pad=cg.Pad("x", dim=1))
    assert torch.equal(fast(x, sparse), x)
    assert any("sparse" in note for note in cg.explain(fast).notes)


def test_an_error_of_the_call_itself_reaches_the_caller():
    fast = agree(mlp(), ROWS, [(randn(rows, WIDTH),) for rows in sizes()])
    for _ in range(3):
        with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be multiplied"):
            fast(randn(5, WIDTH + 1))


def test_a_saved_script_module_pads():
    model = mlp()
    fast = reloaded(cg.script(model, pad=cg.Pad("input", dim=0)))
    with torch.no_grad():
        for x in [randn(rows, WIDTH) for rows in sizes(count=200)]:
            assert_close(fast(x), model(x))
    assert_padded(fast)


def test_a_module_trains_with_gradients_for_its_weights_and_its_input():
    model = mlp()
    twin = copy.deepcopy(model)
    fast = cg.graphed(twin, pad=ROWS)
    for x in [randn(rows, WIDTH, requires_grad=True) for rows in sizes()]:
        found, expected = (
            torch.autograd.grad(loss_of(it(x)), [x, *it.parameters()]) for it in (fast, model)
        )
        assert_close(found, expected)
    assert_padded(fast, 24)


@pytest.mark.parametrize("wraps_step", [False, True])
def test_a_language_model_trains_with_labels_that_are_padded_with_their_own_value(wraps_step):
    pad = cg.Pad("input_ids", "labels", dim=1, value={"labels": -100})

    def losses(wrap):
        torch.manual_seed(0)
        model = tiny_llama().train()
        optimizer, model = sgd(model), model if wraps_step else wrap(model)

        def step(input_ids, labels):
            optimizer.zero_grad()
            loss = model(input_ids=input_ids, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        step = wrap(step) if wraps_step else step
        tokens = [torch.randint(64, (2, length), device=DEVICE) for length in sizes(9, 32)]
        return torch.stack([step(it, it.clone()) for it in tokens]), step if wraps_step else model

    found, fast = losses(lambda target: cg.graphed(target, pad=pad))
    assert_close(found, losses(lambda target: target)[0])
    assert_padded(fast)


def test_dropout_is_no_obstacle_and_still_drops():
    fast = cg.graphed(nn.Sequential(mlp(), nn.Dropout(0.5)), pad=ROWS)
    results = []
    for rows in sizes():
        results.append(fast(randn(rows, WIDTH)))
        loss_of(results[-1]).backward()
    assert_padded(fast, 24)
    assert 0.45 < torch.cat(results).eq(0).float().mean() < 0.55


@pytest.mark.parametrize("kind", ["batch norm", "a loss without a mask"])
def test_a_step_that_padding_would_change_trains_exactly_as_eager(kind):
    def weights(wrap):
        torch.manual_seed(0)
        model = (
            nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH).cuda()) if kind == "batch norm" else mlp()
        )
        step = wrap(whole_step(model, sgd(model)))
        for rows in sizes(9, 15, 40):
            step(randn(rows, WIDTH))
        return model.state_dict(), step

    found, fast = weights(lambda step: cg.graphed(step, pad=ROWS))
    torch.testing.assert_close(found, weights(lambda step: step)[0], rtol=0, atol=0)
    assert_stopped(fast, "padding changes")
