"""Call steps that touch gradients, autograd or containers, as they may do only now and then."""

import itertools

import pytest
import torch
from programs import SEGMENT_CALLS, batches, compare, mlp
from training_programs import gradients, loss_of, run_steps

import torch_cudagraph_ext as cg


def every_eighth(action):
    calls = itertools.count(1)
    return cg.eager(lambda *arguments: None if next(calls) % 8 else action(*arguments))


def test_a_last_step_may_update_and_drop_the_gradients_now_and_then():
    def program(wrap):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        update = every_eighth(lambda: optimizer.step() or optimizer.zero_grad())

        def step(x):
            loss_of(model(x)).backward()
            update()

        return run_steps(wrap(step), model, optimizer, batches(SEGMENT_CALLS))

    compare(program, replayed="somehow", at_least=4)


@pytest.mark.gpu
@pytest.mark.parametrize("change", [".grad", "container", "hooks"])
def test_a_later_change_that_the_rest_of_the_call_would_miss_is_an_error(change):
    model = mlp()
    actions = {
        ".grad": lambda *_: model.zero_grad(),
        "container": lambda _, metrics: metrics.update(rare=None),
        "hooks": lambda loss, _: loss.register_hook(print) and None,
    }
    rarely = every_eighth(actions[change])

    @cg.graphed
    def step(x):
        loss, metrics = loss_of(model(x)), {}
        rarely(loss, metrics)
        loss.backward()
        return metrics

    for x in batches(7):
        step(x)
    with pytest.raises(cg.GraphError, match=change):
        step(x)


@pytest.mark.parametrize("how", ["given", "returned"])
def test_a_gradient_from_before_the_call_is_this_calls(how):
    def program(wrap):
        model, history = mlp(), []
        halve = cg.eager(lambda gradient: history.append(gradient.mul_(0.5).clone()))

        def call(x):
            gradient = model[0].bias.grad
            return x.sin(), halve(gradient) if how == "given" else gradient

        fast = wrap(call)
        for x in batches(SEGMENT_CALLS):
            model.zero_grad()
            loss_of(model(x)).backward()
            history.append((fast(x), gradients(model)))
        return history

    compare(program, replayed=None)


@pytest.mark.parametrize("use", ["differentiates", "reads a retained gradient"])
def test_a_step_may_use_its_arguments_autograd_history(use):
    def program(wrap):
        model, history = mlp(), []

        @cg.eager
        def log(hidden):
            if use == "differentiates":
                history.append(torch.autograd.grad(hidden.sum(), model[0].bias, retain_graph=True))
            else:
                history.append(hidden.grad)

        def step(x):
            hidden = model(x)
            if use != "differentiates":
                hidden.retain_grad()
            loss_of(hidden).backward(retain_graph=True)
            log(hidden)

        fast = wrap(step)
        return [fast(x) for x in batches(12)], history

    compare(program, replayed=None)


def test_a_step_is_given_the_callers_own_container(no_grad):
    def program(wrap):
        count, statistics = (
            every_eighth(lambda it: it.update(spikes=it["spikes"] + 1)),
            {"spikes": 0},
        )
        fast = wrap(lambda x, statistics: count(statistics) or x.sin())
        return [fast(x, statistics) for x in batches(SEGMENT_CALLS)], statistics

    compare(program, replayed="never")
