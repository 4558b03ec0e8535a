"""Training on many shapes, or in many states, has eager's bits and holds little memory."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import DEVICE, WIDTH, compare, convnet, mlp, randn, reserved
from torch import nn
from training_programs import Calls, fit, gradients, loss_of, run_steps, sgd, train, whole_step

import torch_cudagraph_ext as cg


def ragged(sizes=range(2, 10), count=5):
    return [randn(rows, WIDTH) for rows in random.sample(list(sizes) * count, len(sizes) * count)]


def test_a_module_trains_on_many_lengths():
    compare(
        lambda wrap: fit(wrap(nn.Sequential(mlp(), nn.Dropout(), mlp())), ragged()), at_least=16
    )


def test_the_backward_pass_of_a_member_needs_no_walk_over_the_state(walks):
    def program(wrap):
        fast = wrap(mlp())
        history = fit(fast, ragged([20]))
        walks.clear()
        history += fit(fast, ragged())
        assert not walks
        return history

    compare(program, at_least=16)


def test_batch_norm_trains_on_many_sizes():
    def program(wrap):
        return fit(wrap(convnet()), [randn(4, 3, side, 8) for side in [*range(6, 12)] * 6])

    compare(program, at_least=18)


def test_a_whole_step_trains_on_many_lengths():
    def program(wrap):
        model = mlp()
        optimizer = cg.capturable(torch.optim.AdamW(model.parameters()))
        return run_steps(wrap(whole_step(model, optimizer)), model, optimizer, ragged())

    compare(program, at_least=16)


@pytest.mark.parametrize("order", ["together", "forwards", "backwards"])
def test_lengths_whose_activations_are_alive_at_once_keep_them_apart(order):
    def program(wrap):
        fast, found = wrap(mlp()), []
        for _ in range(12):
            fast.zero_grad()
            losses = [loss_of(fast(x)) for x in ragged(range(2, 7), 1)]
            passes = {"together": [sum(losses)], "forwards": losses, "backwards": losses[::-1]}
            for loss in passes[order]:
                loss.backward()
            found.append(gradients(fast))
        return found

    compare(program, at_least=16)


def test_a_retained_graph_outlasts_other_lengths():
    def program(wrap):
        fast = wrap(mlp())
        history = fit(fast, ragged())
        retained = loss_of(fast(randn(3, WIDTH)))
        found = [torch.autograd.grad(retained, list(fast.parameters()), retain_graph=True)]
        for x in ragged(count=2):
            found.append(torch.autograd.grad(loss_of(fast(x)), list(fast.parameters())))
        return history, found, torch.autograd.grad(retained, list(fast.parameters()))

    compare(program, at_least=16)


def test_gradients_accumulate_over_lengths_with_evaluations_between():
    def program(wrap):
        fast, found = wrap(mlp()), []
        for step, x in enumerate(ragged(count=8)):
            loss = loss_of(fast(x))
            with torch.no_grad():
                found.append(fast(x * 2))
            loss.backward()
            if step % 3 == 2:
                found.append([parameter.grad for parameter in fast.parameters()])
                fast.zero_grad()
        return found

    compare(program, at_least=40)


def doubled(hidden):
    return hidden * 2


DETOURS = {"other code": doubled, "a read": lambda hidden: hidden / hidden.abs().max().item()}


@pytest.mark.parametrize("wraps_step", [False, True])
@pytest.mark.parametrize("detour", DETOURS)
def test_a_length_that_takes_a_path_of_its_own_trains_among_the_others(detour, wraps_step):
    def forward(self, x):
        hidden = self.first(x)
        return self.last(DETOURS[detour](hidden) if len(x) > 10 else hidden)

    def program(wrap):
        model = Calls(forward, first=mlp(), last=mlp())
        inputs = ragged(range(2, 6)) + ragged([2, 3, 4, 5, 11, 12], 8)
        if not wraps_step:
            return fit(wrap(model), inputs)
        optimizer = sgd(model)
        return run_steps(wrap(whole_step(model, optimizer)), model, optimizer, inputs)

    compare(program, replayed="somehow", at_least=20)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * 3 * context.saved_tensors[0] ** 2


def test_a_backward_function_of_the_users_trains_on_many_lengths():
    def program(wrap):
        model = Calls(lambda self, x: self.last(Cube.apply(self.first(x))), first=mlp(), last=mlp())
        return fit(wrap(model), ragged(count=10))

    compare(program, at_least=40)


def test_autocast_trains_on_many_lengths():
    def program(wrap):
        fast = wrap(mlp())
        return train(fast, torch.autocast(DEVICE)(lambda x: loss_of(fast(x) + fast(-x))), ragged())

    compare(program, at_least=16)


def test_a_second_derivative_is_right_among_many_lengths():
    def program(wrap):
        fast = wrap(mlp())
        history = fit(fast, ragged())
        for x in ragged(count=2):
            (slope,) = torch.autograd.grad(loss_of(fast(x)), fast[0].weight, create_graph=True)
            history.append(torch.autograd.grad(loss_of(slope), fast[2].weight))
        return history + fit(fast, ragged())

    compare(program, replayed="somehow", at_least=16)


def test_threads_train_on_many_lengths_at_once():
    def program(wrap):
        fast = wrap(mlp())
        weights = list(fast.parameters())

        def work(inputs):
            return [torch.autograd.grad(loss_of(fast(x)), weights) for x in inputs]

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(work, [ragged(count=15) for _ in range(3)]))

    compare(program, at_least=60)


def held_for(lengths, wraps_step):
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True, device=DEVICE)

    def step(x, model=layer):
        layer.zero_grad()
        loss_of(model(x)).backward()

    step(randn(1, 8, 512))
    layer.zero_grad()
    gc.collect()
    before = reserved()
    fast = cg.graphed(step if wraps_step else layer)
    for _ in range(6):
        replays = cg.explain(fast).replays
        for length in lengths:
            x = randn(16, length, 512)
            fast(x) if wraps_step else step(x, fast)
    assert cg.explain(fast).replays - replays == len(lengths), cg.explain(fast)
    layer.zero_grad()
    return reserved() - before


@pytest.mark.gpu
@pytest.mark.parametrize("wraps_step", [False, True])
@pytest.mark.parametrize("order", ["ascending", "random"])
def test_thirty_lengths_hold_at_most_twice_the_memory_of_the_longest(order, wraps_step):
    lengths = list(range(24, 264, 8))
    alone = held_for(lengths[-1:], wraps_step)
    if order == "random":
        random.Random(1).shuffle(lengths)
    assert held_for(lengths, wraps_step) <= 2 * alone


@pytest.mark.gpu
def test_a_rate_that_is_annealed_leaves_no_dead_graphs_behind():
    model = nn.Sequential(nn.Linear(WIDTH, 1024), nn.Linear(1024, 1024)).to(DEVICE)
    optimizer = sgd(model)
    gc.collect()
    before = reserved()
    step, held = cg.graphed(whole_step(model, optimizer)), []
    for _ in range(40):
        optimizer.param_groups[0]["lr"] *= 0.9
        for _ in range(20):
            step(randn(64, WIDTH))
        held.append(reserved() - before)
    assert cg.explain(step).replays > 600 and len(cg.graphs(step)) <= 2
    assert max(held) <= 3 * held[0], held
