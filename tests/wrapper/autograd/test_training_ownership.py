"""A gradient is its caller's: no other call, stream or thread changes it."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import CALLS, DEVICE, ON_GPU, WIDTH, batches, compare, mlp, randn, reserved
from torch import nn
from training_programs import STEPS, loss_of

import torch_cudagraph_ext as cg

DELAY = 20_000_000  # GPU cycles: far longer than the host needs for a call.


def backward_step(model):
    def step(x):
        model.zero_grad()
        loss_of(model(x)).backward()

    return step


def steps_of(wrap, whole):
    model = mlp()
    return model, wrap(backward_step(model)) if whole else backward_step(wrap(model))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g[1], lambda g: g.detach()])
def test_a_gradient_that_is_kept_stays_as_and_where_it_is(whole, keep):
    def program(wrap):
        (model, step), kept = steps_of(wrap, whole), []
        for index, x in enumerate(batches(2 * STEPS)):
            step(x)
            if index >= STEPS:
                kept.append(keep(model[0].weight.grad))
                kept.append(kept[-1].data_ptr())
        assert [it.data_ptr() for it in kept[::2]] == kept[1::2]
        return kept[::2]

    compare(program, at_least=STEPS)


@pytest.mark.parametrize("whole", [False, True])
def test_evaluation_and_other_shapes_leave_a_gradient_alone(whole):
    def program(wrap):
        model, history = mlp(), []

        def call(x, trains):
            if not trains:
                return model(x.repeat(64, 1)).sum().detach()
            loss = loss_of(model(x))
            if whole:
                loss.backward()
            return loss

        fast = wrap(call)
        for x in batches(STEPS):
            model.zero_grad()
            loss = fast(x, True)
            if not whole:
                loss.backward()
            with torch.no_grad():
                fast(x, False), fast(x[:2], False)
            history.append([param.grad.clone() for param in model.parameters()])
        return history

    compare(program, at_least=STEPS)


@pytest.mark.gpu
@pytest.mark.parametrize("whole", [False, True])
def test_a_gradient_that_was_recorded_on_another_stream_may_be_dropped_at_once(whole):
    def program(wrap):
        (model, step), side, copies = steps_of(wrap, whole), torch.cuda.Stream(), []
        for index, x in enumerate(batches(STEPS)):
            step(x)
            if index < CALLS:
                continue
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(DELAY)
                copies.append(model[0].weight.grad.clone())
            model[0].weight.grad.record_stream(side)
        torch.cuda.synchronize()
        return copies

    compare(program, at_least=CALLS)


@pytest.mark.gpu
@pytest.mark.parametrize("whole", [False, True])
def test_a_gradient_that_was_copied_and_dropped_costs_no_capture(whole):
    wrappers = []
    model, step = steps_of(lambda it: wrappers.append(cg.graphed(it)) or wrappers[0], whole)
    for x in batches():
        step(x)
    cg.freeze(wrappers[0])
    before = cg.explain(wrappers[0]).replays
    for x in batches():
        copy.deepcopy(model[0].weight.grad)
        step(x)
    assert cg.explain(wrappers[0]).replays == before + CALLS


def test_four_threads_on_their_own_streams_get_their_own_gradients():
    def program(wrap):
        model = mlp().requires_grad_(False)
        fast, inputs = wrap(model), [batches(100) for _ in range(4)]
        inputs[0][0].cpu()  # Waits for the inputs and the weights.

        def work(own):
            with torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
                found = [torch.autograd.grad(loss_of(fast(x.requires_grad_())), x)[0] for x in own]
                return torch.stack(found).cpu()

        with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(1,)) as threads:
            return list(threads.map(work, inputs))

    compare(program, at_least=200)


@pytest.mark.gpu
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("first_to_go", ["wrapper", "gradients"])
def test_a_dropped_wrappers_memory_comes_back_once_its_gradients_have_gone(whole, first_to_go):
    def train_and_drop():
        layer = nn.Linear(2048, 2048, device=DEVICE)
        step = cg.graphed(backward_step(layer)) if whole else backward_step(cg.graphed(layer))
        for _ in range(CALLS):
            step(randn(4, 2048))
        if first_to_go == "gradients":
            layer.zero_grad()
        del step
        gc.collect()

    def peak():
        for _ in range(3):
            train_and_drop()
        gc.collect()
        return torch.cuda.memory_reserved()

    reserved()
    assert -peak() + peak() < 16 << 20


def test_a_change_through_data_between_the_passes_counts_as_in_eager():
    def program(wrap):
        layer, gradients = nn.Linear(WIDTH, WIDTH, device=DEVICE), []
        fast = wrap(lambda x: layer(x).tanh())
        for x in batches(STEPS):
            result = fast(x)
            x.data.mul_(2), result.data.mul_(0.5)
            gradients.append(torch.autograd.grad(result.sum(), layer.weight))
        return gradients

    compare(program, at_least=CALLS)
