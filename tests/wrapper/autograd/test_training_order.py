"""Autograd through a replay takes eager's paths, and adds gradients up in eager's order."""

import pytest
import torch
from programs import CALLS, DEVICE, WIDTH, batches, compare, mlp, randn, run_in_fresh_process
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from training_programs import STEPS, Calls, gradients, loss_of


def linear():
    return nn.Linear(WIDTH, WIDTH, device=DEVICE)


def recurrent(times):
    def forward(self, x):
        for _ in range(times):
            x = self.cell(x).tanh()
        return x

    return Calls(forward, cell=linear())


LOSSES = {
    "one call": lambda fast, model, x: fast(x),
    "two calls": lambda fast, model, x: fast(x) * fast(x.cos()),
    "three calls in a chain": lambda fast, model, x: fast(fast(fast(x))),
    "an eager use before": lambda fast, model, x: model.cell(x) * fast(x),
    "an eager use after": lambda fast, model, x: fast(x) * model.cell(x),
    "a penalty on the weight": lambda fast, model, x: fast(x) + model.cell.weight.square().sum(),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("uses", [1, 3])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_weights_gradient_is_summed_as_in_eager(loss, uses, autocast):
    def program(wrap):
        model, history = recurrent(uses), []
        fast = wrap(model)
        for x in batches(STEPS):
            model.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                output = LOSSES[loss](fast, model, x)
            loss_of(output).backward()
            history.append(gradients(model))
        return history

    compare(program, at_least=CALLS)


@pytest.mark.parametrize("also_outside", [False, True])
def test_an_input_may_be_used_any_number_of_times(also_outside):
    def program(wrap):
        fast = wrap(lambda x: sum((x * (index + 0.1)).sin() for index in range(40)))
        return [
            torch.autograd.grad((fast(x) * (x.exp() if also_outside else 2)).sum(), x)
            for x in batches(STEPS, requires_grad=True)
        ]

    compare(program, at_least=CALLS)


@pytest.mark.parametrize("steps_before", [2, 3, CALLS])
def test_a_loss_of_a_result_and_its_slope_is_summed_as_in_eager(steps_before):
    def program(wrap):
        model, history = mlp(), []
        fast = wrap(model)
        for index, x in enumerate(batches(steps_before + 3, requires_grad=True)):
            result = fast(x)
            if index >= steps_before:
                result = result * torch.autograd.grad(loss_of(result), x, create_graph=True)[0]
            model.zero_grad()
            loss_of(result).backward()
            history.append((gradients(model), x.grad))
        return history

    compare(program, replayed="somehow")


def test_a_second_derivative_is_taken_under_the_modes_of_the_forward_call():
    def program(wrap):
        layer = linear()

        def attend(x):
            heads = layer(x)[None, None]
            return nn.functional.scaled_dot_product_attention(heads, heads, heads)

        fast, history = wrap(attend), []
        for index, x in enumerate(batches(STEPS)):
            with sdpa_kernel(SDPBackend.MATH), torch.autocast(DEVICE, torch.bfloat16):
                loss = loss_of(fast(x))
            twice = index >= CALLS
            (slope,) = torch.autograd.grad(loss, layer.weight, create_graph=twice)
            history.append(torch.autograd.grad(loss_of(slope), layer.bias) if twice else slope)
        return history

    compare(program, replayed="somehow")


def assign_a_row(hidden, token):
    hidden[1] = token


def add_to_columns(hidden, token):
    hidden[:, :4] += token[:4]


def scale_a_view_twice(hidden, token):
    hidden.view(-1, WIDTH)[2:].mul_(token).add_(token)


@pytest.mark.parametrize("change", [assign_a_row, add_to_columns, scale_a_view_twice])
@pytest.mark.parametrize("token_is", ["a parameter", "an input"])
def test_a_slice_may_be_changed_in_place_under_autograd(change, token_is):
    def program(wrap):
        token, layer = nn.Parameter(randn(WIDTH)), linear()

        def call(x, given=token):
            hidden = layer(x)
            change(hidden, given)
            return hidden.sin()

        fast, more = wrap(call), (token,) if token_is == "an input" else ()
        return [torch.autograd.grad(fast(x, *more).sum(), (token, layer.bias)) for x in batches()]

    compare(program)


@pytest.mark.parametrize(
    "views", [lambda h: (h, h.t()), lambda h: (h[:3], h[1:]), lambda h: (h[1:],)]
)
def test_a_result_is_a_view_for_autograd_as_it_is_in_eager(views):
    def program(wrap):
        layer, history = linear(), []
        fast = wrap(lambda x: views(layer(x)))
        for x in batches():
            results = fast(x)
            results[0].mul_(3)
            history.append(torch.autograd.grad(results[-1].sin().sum(), layer.bias))
        return history

    compare(program, replayed=None)


def test_the_hooks_of_a_parameter_that_only_an_unused_result_needs_stay_quiet():
    def program(wrap):
        model = Calls(lambda self, x: (self.used(x), self.unused(x)), used=mlp(), unused=mlp())
        fast, calls = wrap(model), []
        for name, param in model.named_parameters():
            param.register_hook(lambda _, name=name: calls.append(name))
            param.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
        for x in batches(STEPS):
            model.zero_grad()
            loss_of(fast(x)[0]).backward()
        return sorted(calls), gradients(model)

    compare(program, at_least=CALLS)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("used", [0, 1])
def test_a_result_that_is_unused_costs_the_other_no_gradient(used, create_graph):
    def program(wrap):
        layer, history = linear(), []
        fast = wrap(lambda x: (layer(x).sin(), layer(x.cos())))
        for index, x in enumerate(batches(STEPS, requires_grad=True)):
            twice = create_graph and index >= CALLS
            loss = loss_of(fast(x)[used])
            history.append(torch.autograd.grad(loss, (x, layer.weight), create_graph=twice))
        return history

    compare(program, replayed="somehow")


def vary_the_backward_of_attention(backend, dtype):
    def program(wrap):
        layer = nn.TransformerEncoderLayer(64, 2, 96, dropout=0.2, batch_first=True)
        fast, history = wrap(layer.to(DEVICE, getattr(torch, dtype))), []
        for index in range(STEPS):
            layer.zero_grad()
            with sdpa_kernel(getattr(SDPBackend, backend)):
                result = fast(randn(2, 32, 64, dtype=getattr(torch, dtype)))
            if index == CALLS:
                result.cos().sum().backward(retain_graph=True)
            (result.sum() if index == CALLS + 2 else loss_of(result)).backward()
            history.append(gradients(layer))
        return history

    compare(program, at_least=CALLS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("EFFICIENT_ATTENTION", "float32"), ("FLASH_ATTENTION", "half"), ("CUDNN_ATTENTION", "half")],
)
def test_attention_with_dropout_allows_any_backward_pass_after_the_usual_ones(backend, dtype):
    run_in_fresh_process(vary_the_backward_of_attention, backend, dtype)
