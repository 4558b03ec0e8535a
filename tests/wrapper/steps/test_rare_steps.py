"""Call steps that touch gradients, autograd or containers, as they may do only now and then."""

import itertools
import sys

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


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["none", "middle", "end"])
def test_a_debugger_may_keep_the_calls_frames(place, no_grad):
    def program(wrap):
        frames, history = [], []
        log = cg.eager(lambda it: history.append(it.clone()))

        def call(x):
            hidden = x.exp()
            if place == "middle":
                log(hidden)
            result = hidden.sin()
            if place == "end":
                log(result)
            return result

        def keep(frame, *_):
            if frame.f_code is call.__code__:
                frames.append(frame)

        fast, inputs, before = wrap(call), batches(), sys.gettrace()
        sys.settrace(keep)
        try:
            results = [fast(x) for x in inputs]
        finally:
            sys.settrace(before)
        return results, history, [frame.f_locals["hidden"] for frame in frames]

    assert "keeps a tensor that it made" in compare(program, replayed=None).explanation()


@pytest.mark.gpu
@pytest.mark.parametrize("is_last", [False, True])
def test_a_step_may_drop_the_fft_plans_only_once_the_call_is_done_with_them(is_last, no_grad):
    rarely = every_eighth(torch.backends.cuda.cufft_plan_cache.clear)

    def call(x):
        hidden = torch.fft.rfft(x)
        rarely()
        return hidden if is_last else torch.fft.irfft(hidden)

    fast = cg.graphed(call)
    *inputs, x = batches(8)
    for earlier in inputs:
        fast(earlier)
    assert cg.explain(fast).replays > 0
    if is_last:
        assert torch.equal(fast(x), torch.fft.rfft(x))
    else:
        with pytest.raises(cg.GraphError, match="FFT plan"):
            fast(x)
