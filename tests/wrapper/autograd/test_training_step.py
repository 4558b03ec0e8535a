"""A wrapped function that holds the forward, the backward and the optimizer's step."""

import copy

import pytest
import torch
from programs import DEVICE, SEGMENT_CALLS, WIDTH, batches, compare, convnet, mlp, randn
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from training_programs import (
    KINDS,
    STEPS,
    Calls,
    fit,
    images,
    loss_of,
    run_steps,
    sgd,
    snapshot,
    whole_step,
)

import torch_cudagraph_ext as cg

MOST = STEPS - 5


def adam(model):
    return cg.capturable(optim.AdamW(model.parameters(), lr=0.01))


@pytest.mark.parametrize("kind", KINDS)
def test_each_capturable_optimizer_follows_its_schedule_in_one_graph(kind):
    def program(wrap):
        model = mlp()
        optimizer = getattr(optim, kind)(model.parameters(), lr=0.01)
        scheduler = lr_scheduler.LambdaLR(cg.capturable(optimizer), lambda step: step / STEPS)
        step = wrap(whole_step(model, optimizer))
        return run_steps(step, model, optimizer, batches(STEPS), scheduler.step)

    compare(program, at_least=MOST)


def test_batch_norm_statistics_and_optimizer_state_equal_eager_after_every_step():
    def program(wrap):
        model = convnet()
        optimizer = cg.capturable(sgd(model))
        return run_steps(wrap(whole_step(model, optimizer)), model, optimizer, images())

    compare(program, at_least=MOST)


def test_the_loss_of_an_earlier_eager_step_may_stay_alive():
    def program(wrap):
        model = mlp()
        optimizer = adam(model)
        fit(model, batches(2), optimizer)
        leftover = loss_of(model(randn(4, WIDTH)))
        step = wrap(whole_step(model, optimizer))
        return run_steps(step, model, optimizer, batches(STEPS)), leftover

    compare(program, at_least=MOST)


def test_a_step_may_return_its_loss_without_detaching_it():
    def program(wrap):
        model = mlp()
        optimizer = adam(model)

        def step(x):
            optimizer.zero_grad()
            loss = loss_of(model(x))
            loss.backward()
            optimizer.step()
            return loss

        history = run_steps(wrap(step), model, optimizer, batches(STEPS))
        return [(loss.detach(), state) for loss, state in history]

    compare(program, at_least=MOST)


@pytest.mark.parametrize("place", ["first", "last", "outside"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_may_be_zeroed_anywhere_and_either_way(place, set_to_none):
    def program(wrap):
        model = mlp()
        optimizer = adam(model)

        def zero_if(here):
            if here == place:
                optimizer.zero_grad(set_to_none=set_to_none)

        def step(x):
            zero_if("first")
            for micro_batch in x.chunk(2):
                loss_of(model(micro_batch)).backward()
            optimizer.step()
            zero_if("last")

        return run_steps(wrap(step), model, optimizer, batches(STEPS), lambda: zero_if("outside"))

    compare(program, at_least=MOST)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_over_calls_with_the_optimizer_outside(set_to_none):
    def program(wrap):
        model, history = mlp(), []
        optimizer = sgd(model)
        accumulate = wrap(lambda x: loss_of(model(x)).backward())
        for index, x in enumerate(batches(3 * STEPS)):
            accumulate(x)
            history.append(snapshot(model, optimizer))
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=set_to_none)
        return history

    compare(program, replayed="somehow", at_least=STEPS)


def test_gradients_that_the_user_keeps_are_not_overwritten():
    def program(wrap):
        model, kept = mlp(), []
        step = wrap(whole_step(model, adam(model)))
        for index, x in enumerate(batches(2 * STEPS)):
            step(x)
            if index >= STEPS:
                kept.append(model[0].weight.grad)
        return kept

    compare(program, replayed="somehow")


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_is_part_of_the_graph(clip):
    def program(wrap):
        model = mlp()
        optimizer = adam(model)

        def step(x):
            optimizer.zero_grad()
            loss_of(model(x)).backward()
            norm = clip(model.parameters(), 0.01)
            optimizer.step()
            return norm

        return run_steps(wrap(step), model, optimizer, batches(STEPS))

    compare(program, at_least=MOST)


def mixed_precision_program(dtype, scaled, make_optimizer, clips, steps):
    def program(wrap):
        model, scales = mlp(), []
        optimizer = make_optimizer(model)
        scaler = torch.amp.GradScaler(DEVICE, 256.0, growth_interval=2, enabled=scaled)

        def step(x):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, dtype):
                loss = loss_of(model(x))
            scaler.scale(loss).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

        inputs = batches(steps)
        if scaled:
            inputs[-3].fill_(float("inf"))
        history = run_steps(
            wrap(step), model, optimizer, inputs, lambda: scales.append(scaler.get_scale())
        )
        assert all(param.isfinite().all() for param in model.parameters())
        assert not scaled or scales[-3] == scales[-4] / 2
        return history, scales

    return program


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_the_weights_anew_in_each_step(dtype):
    compare(mixed_precision_program(dtype, False, adam, False, STEPS), at_least=MOST)


@pytest.mark.parametrize("make_optimizer", [adam, lambda model: cg.capturable(sgd(model))])
@pytest.mark.parametrize("clips", [False, True])
def test_a_scaler_skips_a_step_and_changes_its_scale_inside_the_graph(make_optimizer, clips):
    program = mixed_precision_program(torch.float16, True, make_optimizer, clips, STEPS)
    compare(program, at_least=MOST)


def test_a_scaler_with_an_optimizer_that_is_not_fused_has_checks():
    program = mixed_precision_program(torch.float16, True, sgd, False, SEGMENT_CALLS)
    compare(program)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_stock_adam_is_a_call_step(options):
    def program(wrap):
        model = mlp()
        optimizer = optim.Adam(model.parameters(), **options)
        step = wrap(whole_step(model, optimizer))
        return run_steps(step, model, optimizer, batches(SEGMENT_CALLS))

    compare(program, at_least=SEGMENT_CALLS - 4)


def test_adagrad_never_has_its_count_frozen():
    def program(wrap):
        model = mlp()
        optimizer = optim.Adagrad(model.parameters(), lr_decay=0.1)
        step = wrap(whole_step(model, optimizer))
        return run_steps(step, model, optimizer, batches(SEGMENT_CALLS))

    compare(program)


@pytest.mark.parametrize("prepare", [lambda optimizer: optimizer, cg.capturable])
def test_a_rate_that_is_assigned_now_and_then_is_captured_again(prepare):
    def program(wrap):
        model, history = mlp(), []
        optimizer = prepare(sgd(model))
        step = wrap(whole_step(model, optimizer))
        for rate in (0.1, 0.05, 0.02):
            with wrap.replaying():
                history.append(run_steps(step, model, optimizer, batches(8)))
            optimizer.param_groups[0]["lr"] = rate
        return history

    compare(program)


def test_a_rate_that_is_filled_by_hand_is_followed_and_replayed():
    def program(wrap):
        model = mlp()
        optimizer = adam(model)
        rates = iter(range(STEPS))

        def set_rate():
            optimizer.param_groups[0]["lr"].fill_(0.001 * next(rates))

        step = wrap(whole_step(model, optimizer))
        return run_steps(step, model, optimizer, batches(STEPS), set_rate)

    compare(program, at_least=MOST)


@pytest.mark.parametrize(
    ("make_optimizer", "make_scheduler"),
    [
        (sgd, lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9)),
        (adam, lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=100)),
    ],
    ids=["rate", "betas"],
)
def test_a_float_that_a_scheduler_changes_in_every_step_is_never_frozen(
    make_optimizer, make_scheduler
):
    def program(wrap):
        model = mlp()
        optimizer = make_optimizer(model)
        scheduler = make_scheduler(optimizer)
        step = wrap(whole_step(model, optimizer))
        return run_steps(step, model, optimizer, batches(SEGMENT_CALLS), scheduler.step)

    compare(program, replayed="segments")


def test_a_scheduler_inside_the_step_is_never_frozen():
    def program(wrap):
        model = mlp()
        optimizer = adam(model)
        # Its count is all that changes for the first ten steps.
        scheduler = lr_scheduler.StepLR(optimizer, 10)
        update = whole_step(model, optimizer)

        def step(x):
            loss = update(x)
            scheduler.step()
            return loss

        history = run_steps(wrap(step), model, optimizer, batches(SEGMENT_CALLS))
        return history, scheduler.last_epoch

    compare(program, replayed="segments")


def test_loading_a_checkpoint_in_mid_run_is_followed_and_replayed():
    def program(wrap):
        model = convnet()
        optimizer = adam(model)
        step = wrap(whole_step(model, optimizer))
        history = run_steps(step, model, optimizer, images(3))
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        optimizer.param_groups[0]["lr"].fill_(0.02)
        history += run_steps(step, model, optimizer, images())
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        with wrap.replaying(at_least=4):
            return history + run_steps(step, model, optimizer, images(6))

    compare(program)


def test_a_layer_that_joins_the_optimizer_later_is_trained():
    def program(wrap):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = adam(model[2])
        step = wrap(whole_step(model, optimizer))
        history = run_steps(step, model, optimizer, batches(STEPS))
        optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
        with wrap.replaying(at_least=MOST):
            return history + run_steps(step, model, optimizer, batches(STEPS))

    compare(program)


def test_a_hook_on_a_parameter_fires_once_in_every_step():
    def program(wrap):
        model, seen = mlp(), []
        optimizer = adam(model)
        step = wrap(whole_step(model, optimizer))
        history = run_steps(step, model, optimizer, batches(STEPS))
        model[0].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        return history + run_steps(step, model, optimizer, batches(STEPS)), seen

    compare(program, replayed="somehow")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_a_step_is_replayed(reentrant):
    def forward(self, x):
        return checkpoint(self.second, self.first(x), use_reentrant=reentrant)

    def program(wrap):
        model = Calls(forward, first=mlp(), second=nn.Sequential(mlp(), nn.Dropout(0.25), mlp()))
        optimizer = adam(model)
        step = wrap(whole_step(model, optimizer))
        return run_steps(step, model, optimizer, batches(SEGMENT_CALLS))

    compare(program, replayed="somehow")


def test_a_wrapped_module_steps_aside_in_a_wrapped_step():
    def program(wrap):
        model = wrap(mlp())
        optimizer = adam(model)
        step = wrap(whole_step(model, optimizer))
        history = run_steps(step, model, optimizer, batches(STEPS))
        assert not wrap.graphing or cg.explain(step).replays >= MOST
        return history

    compare(program, replayed=None)
