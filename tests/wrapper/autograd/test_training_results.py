"""Programs that reach into a call's gradients from outside it."""

import weakref

import pytest
import torch
from programs import (
    CALLS,
    DEVICE,
    SEGMENT_CALLS,
    TwoBlocks,
    assert_same_bits,
    batches,
    compare,
    mlp,
)

import torch_cudagraph_ext as cg


class WithFeatures(TwoBlocks):
    def forward(self, x):
        features = self.first(x)
        return features, self.second(features)


def retained(features, scores):
    features.retain_grad()
    scores.sum().backward()
    return features.grad


def hooked(features, scores):
    seen = []
    features.register_hook(seen.append)
    scores.sum().backward()
    return seen


def asked_for(features, scores):
    return torch.autograd.grad(scores.sum(), features)


@pytest.mark.parametrize("gradient_of", [retained, hooked, asked_for])
def test_a_result_that_went_into_another_gets_its_whole_gradient(gradient_of):
    def program(wrap):
        fast = wrap(WithFeatures())
        return [gradient_of(*fast(x)) for x in batches()]

    compare(program, replayed=None)


def test_a_hook_on_the_last_result_alone_is_replayed():
    def program(wrap):
        fast = wrap(WithFeatures())
        return [hooked(*[fast(x)[1]] * 2) for x in batches()]

    compare(program, at_least=CALLS - 2)


@pytest.mark.gpu
@pytest.mark.parametrize("gradient_of", [retained, asked_for])
def test_a_late_hook_on_an_inner_result_is_an_error_and_then_works(gradient_of):
    fast = cg.graphed(WithFeatures())
    for x in batches():
        fast(x)[1].sum().backward()
    with pytest.raises(RuntimeError, match="went into another result"):
        gradient_of(*fast(x))
    with pytest.warns(cg.FallbackWarning):
        assert_same_bits(gradient_of(*fast(x)), gradient_of(*cg.unwrap(fast)(x)))


def test_a_saved_buffer_that_a_later_call_writes_is_an_error_as_in_eager():
    def program(wrap):
        model, scale, inputs = mlp(), torch.ones((), device=DEVICE), batches()
        fast = wrap(lambda x: model(x) * scale.mul_(2))
        for x in inputs:
            fast(x).sum().backward()
        gradients = [it.grad.clone() for it in model.parameters()]
        for x in inputs:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                (fast(x) + fast(x)).sum().backward()
        return gradients, scale

    compare(program, at_least=CALLS - 2)


def test_a_step_finds_out_whether_a_gradient_that_it_drops_was_there():
    def program(wrap):
        weight, results = batches(1, requires_grad=True)[0], []

        def step(x):
            had = weight.grad is not None
            weight.grad = None
            (weight * x).sum().backward()
            return x + had

        fast = wrap(step)
        for clears in [False] * CALLS + [True] * CALLS:
            if clears:
                weight.grad = None
            results.append(fast(batches(1)[0]))
        return results

    compare(program, replayed="somehow")


def test_no_input_that_got_a_gradient_is_kept():
    def program(wrap):
        fast, inputs = wrap(mlp()), []
        for _ in range(CALLS):
            x = batches(1, requires_grad=True)[0]
            fast(x).sum().backward()
            inputs.append(weakref.ref(x))
        del x
        return [held() is None for held in inputs]

    compare(program, at_least=CALLS - 2)


@pytest.mark.gpu
def test_an_inputs_gradient_arrives_on_the_callers_stream():
    def program(wrap):
        fast, streams = wrap(mlp()), []
        x = batches(1, requires_grad=True)[0]
        x.register_hook(lambda _: streams.append(torch.cuda.current_stream().cuda_stream))
        for _ in range(CALLS):
            fast(x).sum().backward()
        return streams, x.grad

    compare(program, at_least=CALLS - 2)


def test_a_function_sees_the_gradients_of_the_parameters_that_it_is_given():
    @torch.no_grad()
    def descend(parameters):
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=0.1)

    def program(wrap):
        model, update = mlp(), wrap(descend)
        for x in batches(SEGMENT_CALLS):
            model(x).sum().backward()
            update(list(model.parameters()))
        return model.state_dict()

    compare(program, replayed=None)


def test_a_step_that_freezes_a_module_does_so_every_time():
    def program(wrap):
        model, flags = TwoBlocks(), []

        def step(x):
            model.second.requires_grad_(False)
            model(x).sum().backward()

        fast = wrap(step)
        for x in batches(SEGMENT_CALLS):
            model.requires_grad_(True)
            fast(x)
            flags.append(model.second[0].weight.requires_grad)
        return flags, model.first[0].weight.grad

    compare(program, replayed="segments")


def test_an_attribute_of_an_input_is_seen():
    def program(wrap):
        fast, results = wrap(lambda x: x * getattr(x, "gain", 1)), []
        for gain, x in enumerate(batches()):
            x.gain = gain
            results.append(fast(x))
        return results

    compare(program, replayed=None)


@pytest.mark.parametrize("parts", [lambda y: y.chunk(2, 1)[0], lambda y: y.unbind()[1]])
def test_a_part_of_a_split_refuses_a_change_in_place_as_in_eager(parts):
    def program(wrap):
        model, gradients = mlp(), []
        fast = wrap(lambda x: parts(model(x)))
        for x in batches():
            part = fast(x)
            with pytest.raises(RuntimeError, match="returns multiple views"):
                part.mul_(2)
            gradients.append(torch.autograd.grad(part.sum(), list(model.parameters())))
        return gradients

    compare(program)
