"""A wrapped module in an ordinary training loop."""

import pytest
import torch
from programs import (
    DEVICE,
    SEGMENT_CALLS,
    WIDTH,
    TwoBlocks,
    batches,
    compare,
    convnet,
    mlp,
    randn,
    tiny_llama,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from training_programs import (
    STEPS,
    Calls,
    fit,
    gradients,
    images,
    loss_of,
    sgd,
    snapshot,
    train,
)

import torch_cudagraph_ext as cg


@pytest.mark.gpu
def test_both_the_forward_and_the_backward_are_replayed():
    fast = cg.graphed(mlp())
    fit(fast, batches(STEPS))
    counts = [graph.statistics().execution_count for graph in cg.graphs(fast)]
    assert len(counts) == 2
    assert min(counts) >= STEPS - 4


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_statistics_and_optimizer_state_equal_eager_after_every_step(memory_format):
    def program(wrap):
        fast = wrap(convnet().to(memory_format=memory_format))
        inputs = [x.to(memory_format=memory_format) for x in images()]
        return fit(fast, inputs, torch.optim.Adam(fast.parameters()))

    compare(program, at_least=STEPS - 2)


def test_validation_between_epochs_sees_the_trained_weights():
    def program(wrap):
        fast, history = wrap(convnet()), []
        optimizer = sgd(fast)
        for _ in range(3):
            history.append(fit(fast.train(), images(6), optimizer))
            with torch.no_grad():
                history.append([fast.eval()(x) for x in images(6)])
        return history

    compare(program, at_least=20)


def test_a_hugging_face_model_trains_on_its_own_loss():
    def program(wrap):
        fast = wrap(tiny_llama().train())
        inputs = [torch.randint(64, (2, 8), device=DEVICE) for _ in range(STEPS)]
        with sdpa_kernel(SDPBackend.MATH):
            return train(fast, lambda x: fast(x, labels=x, use_cache=False).loss, inputs)

    compare(program, replayed="somehow")


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_attention_is_captured_whole_with_deterministic_algorithms(dropout):
    def attend(self, x):
        heads = self.norm(x).view(1, 2, -1, WIDTH)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout)

    def program(wrap):
        return fit(wrap(Calls(attend, norm=nn.LayerNorm(WIDTH))), batches(STEPS, rows=32))

    torch.use_deterministic_algorithms(True)
    compare(program, at_least=STEPS - 4)


def test_losses_of_earlier_steps_may_stay_alive():
    def program(wrap):
        fast, losses = wrap(mlp()), []

        def compute_loss(x):
            losses.append(loss_of(fast(x)))
            return losses[-1]

        return train(fast, compute_loss, batches(STEPS)), losses

    compare(program, at_least=STEPS - 4)


def test_the_model_may_have_been_trained_before_it_is_wrapped():
    def program(wrap):
        model = mlp()
        optimizer = sgd(model)
        fit(model, batches(2), optimizer)
        leftover = loss_of(model(randn(4, WIDTH)))
        return fit(wrap(model), batches(STEPS), optimizer), leftover

    compare(program, at_least=STEPS - 2)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_over_micro_batches(set_to_none):
    def program(wrap):
        fast, history = wrap(mlp()), []
        optimizer = sgd(fast)
        for index, x in enumerate(batches(STEPS)):
            loss_of(fast(x)).backward()
            history.append(snapshot(fast, optimizer))
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=set_to_none)
        return history

    compare(program, at_least=STEPS - 2)


def test_outputs_and_gradients_that_the_user_keeps_are_not_overwritten():
    def program(wrap):
        fast, kept = wrap(mlp()), []
        for x in batches(STEPS, requires_grad=True):
            fast.zero_grad()
            output = fast(x)
            loss_of(output).backward()
            kept.append((output.detach(), x.grad, [param.grad for param in fast.parameters()]))
        return kept

    compare(program, at_least=STEPS - 2)


def test_gradients_flow_through_a_wrapper_into_the_layers_before_it():
    def program(wrap):
        return fit(nn.Sequential(mlp(), wrap(mlp()), nn.ReLU(inplace=True), mlp()), batches(STEPS))

    compare(program, at_least=STEPS - 2)


def test_a_frozen_model_gives_gradients_for_its_input():
    def program(wrap):
        fast = wrap(mlp().requires_grad_(False))
        inputs = batches(STEPS, requires_grad=True)
        return [torch.autograd.grad(loss_of(fast(x)), x) for x in inputs]

    compare(program, at_least=STEPS - 2)


def test_a_siamese_network_calls_forward_twice_for_one_backward():
    def program(wrap):
        fast = wrap(convnet())
        return train(fast, lambda x: loss_of(fast(x) - fast(x.flip(3))), images())

    compare(program, at_least=STEPS + 2)


def test_a_gan_trains_its_two_networks_in_turn():
    def program(wrap):
        generator, critic, history = wrap(mlp()), wrap(mlp()), []
        for_generator, for_critic = sgd(generator), sgd(critic)
        for real in batches(STEPS):
            fake = generator(randn(4, WIDTH))
            for_critic.zero_grad()
            (loss_of(critic(real) - 1) + loss_of(critic(fake.detach()))).backward()
            for_critic.step()
            for_generator.zero_grad()
            loss_of(critic(fake) - 1).backward()
            for_generator.step()
            history.append((snapshot(generator, for_generator), snapshot(critic, for_critic)))
        return history

    compare(program, at_least=STEPS - 2)


@pytest.mark.parametrize("loss_at_each_step", [False, True])
def test_a_recurrent_cell_is_unrolled_over_time(loss_at_each_step):
    def program(wrap):
        cell = wrap(nn.GRUCell(WIDTH, WIDTH, device=DEVICE))

        def compute_loss(sequence):
            hidden, total = torch.zeros_like(sequence[0]), 0
            for x in sequence:
                hidden = cell(x, hidden)
                total = total + loss_of(hidden)
            return total if loss_at_each_step else loss_of(hidden)

        return train(cell, compute_loss, [batches(5) for _ in range(STEPS)])

    compare(program, at_least=STEPS)


@pytest.mark.parametrize("kept", [False, True])
def test_a_forward_whose_backward_never_comes_does_not_block_the_others(kept):
    def program(wrap):
        fast, strays = wrap(convnet()), []

        def compute_loss(x):
            strays[:] = [fast(x + 1)]
            if not kept:
                strays.clear()
            return loss_of(fast(x))

        return train(fast, compute_loss, images()), strays

    compare(program, at_least=STEPS + 2)


def test_a_layer_may_be_frozen_and_thawed_later():
    def program(wrap):
        fast, history = wrap(TwoBlocks()), []
        optimizer = sgd(fast)
        for trains in (True, False, True):
            fast.first.requires_grad_(trains)
            with wrap.replaying():
                history.append(fit(fast, batches(), optimizer))
        return history

    compare(program)


def test_the_gradient_of_an_unused_parameter_stays_none():
    def program(wrap):
        fast = wrap(Calls(lambda self, x: self.used(x), used=mlp(), unused=mlp()))
        history = fit(fast, batches(STEPS))
        assert all(param.grad is None for param in fast.unused.parameters())
        return history

    compare(program, at_least=STEPS - 2)


def test_the_gradients_behind_an_unused_output_stay_none():
    def program(wrap):
        fast = wrap(Calls(lambda self, x: (self.a(x), self.b(x), x.argmax(1)), a=mlp(), b=mlp()))
        history = []
        for index, x in enumerate(batches(2 * STEPS)):
            fast.zero_grad()
            outputs = fast(x)
            loss_of(outputs[index // 3 % 2]).backward()
            history.append((outputs, gradients(fast)))
        return history

    compare(program, at_least=STEPS)


def test_tied_weights_get_the_sum_of_their_gradients():
    def program(wrap):
        embed, head = nn.Embedding(32, WIDTH), nn.Linear(WIDTH, 32, bias=False)
        head.weight = embed.weight
        fast = wrap(nn.Sequential(embed, mlp(), head).to(DEVICE))
        return fit(fast, [torch.randint(32, (4, 6), device=DEVICE) for _ in range(STEPS)])

    compare(program, at_least=STEPS - 2)


@pytest.mark.parametrize("steps_before", [0, 6])
def test_hooks_on_parameters_fire_once_in_each_step(steps_before):
    def program(wrap):
        fast, seen = wrap(mlp()), []
        fit(fast, batches(steps_before))

        def halve(gradient):
            seen.append(gradient.clone())
            return gradient / 2

        fast[0].weight.register_hook(halve)
        fast[2].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        with wrap.replaying(at_least=STEPS - 3):
            history = fit(fast, batches(STEPS))
        assert len(seen) == 2 * STEPS
        return history, seen

    compare(program)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scaled", [False, True])
def test_autocast_casts_the_weights_anew_in_each_step(dtype, scaled):
    def program(wrap):
        fast, history = wrap(mlp()), []
        optimizer = sgd(fast)
        # In fp16 this scale overflows at first, so that steps are skipped.
        scaler = torch.amp.GradScaler(DEVICE, 2.0**24, growth_interval=3, enabled=scaled)
        for x in batches(STEPS):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, dtype):
                loss = loss_of(fast(x))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((snapshot(fast, optimizer), scaler.state_dict()))
        return history

    compare(program, at_least=STEPS - 2)


def test_two_forwards_in_one_autocast_block_keep_their_bits_without_its_cache():
    def program(wrap):
        fast = wrap(mlp())

        # With the cache, eager casts each weight once and so adds the two gradients in bf16.
        def compute_loss(x):
            with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
                return loss_of(fast(x) - fast(x.flip(1)))

        return train(fast, compute_loss, batches(STEPS))

    compare(program)


class ReadsFromTheGpu(TwoBlocks):
    def between(self, hidden):
        return hidden / (1 + hidden.abs().max().item())


def test_segments_are_replayed_in_training():
    def program(wrap):
        return fit(wrap(ReadsFromTheGpu()), batches(SEGMENT_CALLS))

    compare(program, replayed="segments", at_least=SEGMENT_CALLS // 2)


def test_a_residual_around_a_segment_that_uses_its_input_several_times_keeps_its_bits():
    def gated(self, x):
        return self.a(x) * self.b(x).sigmoid() + self.c(x)

    def residual(self, x):
        hidden = self.stem(x)
        hidden = hidden / (1 + hidden.abs().max().item())
        return hidden + self.gate(hidden)

    def program(wrap):
        gate = Calls(gated, **{name: nn.Linear(WIDTH, WIDTH) for name in "abc"})
        return fit(wrap(Calls(residual, stem=mlp(), gate=gate)), batches(SEGMENT_CALLS))

    compare(program, replayed="segments")


def test_a_weight_that_two_segments_share_gets_both_gradients():
    def program(wrap):
        model = ReadsFromTheGpu()
        model.second[0].weight = model.first[0].weight
        return fit(wrap(model), batches(SEGMENT_CALLS))

    compare(program, replayed="segments")
