"""Unusual backward passes through a wrapped module, and those that eager refuses."""

import pytest
import torch
from programs import CALLS, DEVICE, SEGMENT_CALLS, TwoBlocks, batches, compare, convnet, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_programs import STEPS, Calls, fit, gradients, images, loss_of, train

import torch_cudagraph_ext as cg


def with_dropout():
    return nn.Sequential(mlp(), nn.Dropout(0.25), mlp())


def through(function):
    """Two blocks with `function` between them."""
    return Calls(lambda self, x: self.second(function(self.first(x))), first=mlp(), second=mlp())


@pytest.mark.parametrize("steps_before", [0, 6])
def test_retain_graph_allows_a_second_backward(steps_before):
    def program(wrap):
        fast = wrap(with_dropout())

        def compute_loss(x):
            output = fast(x)
            output.abs().mean().backward(retain_graph=True)
            return loss_of(output)

        return fit(fast, batches(steps_before)), train(fast, compute_loss, batches(STEPS))

    compare(program, replayed="somehow")


def test_a_retained_graph_survives_later_steps():
    def program(wrap):
        fast = wrap(with_dropout())
        fit(fast, batches())
        loss = loss_of(fast(batches(1)[0]))
        first = torch.autograd.grad(loss, list(fast.parameters()), retain_graph=True)
        for x in batches():
            loss_of(fast(x)).backward()
        return first, torch.autograd.grad(loss, list(fast.parameters())), gradients(fast)

    compare(program, replayed="somehow")


@pytest.mark.parametrize("steps_before", [0, 6])
@pytest.mark.parametrize(("build", "make_inputs"), [(with_dropout, batches), (convnet, images)])
def test_create_graph_gives_a_gradient_penalty_its_gradients(build, make_inputs, steps_before):
    def program(wrap):
        fast = wrap(build())

        def penalty(x):
            (slope,) = torch.autograd.grad(fast(x).sum(), x, create_graph=True)
            return loss_of(slope)

        inputs = [x.requires_grad_() for x in make_inputs(steps_before + 4)]
        before, after = inputs[:steps_before], inputs[steps_before:]
        return fit(fast, before), train(fast, penalty, after), torch.rand_like(inputs[0])

    compare(program, replayed="somehow" if steps_before else None)


def test_autograd_grad_asks_for_some_gradients_and_leaves_grad_alone():
    def program(wrap):
        fast, history = wrap(mlp()), []
        for index, x in enumerate(batches(2 * STEPS, requires_grad=True)):
            wanted = [[x], [fast[2].weight], [x, *fast.parameters()]][index % 3]
            history.append(torch.autograd.grad(loss_of(fast(x)), wanted))
        assert all(param.grad is None for param in fast.parameters())
        return history

    compare(program, replayed="somehow", at_least=STEPS)


def test_the_gradient_of_the_output_may_have_any_strides():
    def program(wrap):
        fast = wrap(mlp())
        losses = [loss_of, torch.sum, lambda y: loss_of(y.t().contiguous()), lambda y: y[0, 0]]
        return [train(fast, lambda x, f=f: f(fast(x)) / 64, batches()) for f in losses]

    compare(program, replayed="somehow", at_least=STEPS)


def test_a_backward_that_reads_from_the_gpu_gives_eagers_gradients():
    def program(wrap):
        # The backward of prod counts the zeros in its input, and takes another path if it has any.
        fast = wrap(Calls(lambda self, x, mask: (self.net(x) * mask).prod(1), net=mlp()))
        inputs = [(x, torch.full_like(x, 3.0)) for x in batches(STEPS)]
        for _, mask in inputs[5::3]:
            mask[0, 0] = 0
        return train(fast, lambda pair: fast(*pair).mean(), inputs)

    compare(program, replayed="somehow")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_a_wrapper_gives_eagers_gradients(reentrant):
    def forward(self, x):
        return checkpoint(self.second, self.first(x), use_reentrant=reentrant)

    def program(wrap):
        fast = wrap(Calls(forward, first=mlp(), second=with_dropout()))
        history = fit(fast, batches(STEPS))
        torch.manual_seed(5)
        return history, fit(fast, batches(STEPS)), torch.rand(2, device=DEVICE)

    wrap = compare(program, replayed="segments" if reentrant else "whole")
    if wrap.graphing and not reentrant:
        counts = [graph.statistics().execution_count for graph in cg.graphs(wrap.wrappers[0])]
        assert len(counts) == 2 and min(counts) > STEPS


def test_a_selective_checkpoint_has_a_new_context_in_each_call():
    def contexts():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts(
            [torch.ops.aten.addmm.default]
        )

    def forward(self, x):
        return checkpoint(self.second, self.first(x), use_reentrant=False, context_fn=contexts)

    compare(
        lambda wrap: fit(wrap(Calls(forward, first=mlp(), second=mlp())), batches(STEPS)),
        replayed=None,
    )


def test_a_checkpoint_finds_the_tensor_that_the_caller_has_stored():
    def forward(self, x):
        if not self.training:
            self.memory = x.sin()
        return checkpoint(lambda it: self.first(it * self.memory), x, use_reentrant=False)

    def program(wrap):
        fast, bank = wrap(Calls(forward, first=mlp())).eval(), batches(2)
        with torch.no_grad():
            for x in batches():
                fast(x)

        def loss(x):
            bank.reverse()
            fast.memory = bank[0]
            return loss_of(fast(x))

        return train(fast.train(), loss, batches(SEGMENT_CALLS))

    compare(program, replayed="somehow")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("preserves", [False, True])
def test_checkpoints_draw_their_own_calls_numbers_again(preserves, autocast):
    def forward(self, x):
        hidden = x.sin().requires_grad_()
        for block in (self.first, self.second):
            hidden = nn.functional.dropout(hidden, 0.1)
            hidden = checkpoint(block, hidden, use_reentrant=False, preserve_rng_state=preserves)
        return hidden

    def program(wrap):
        fast = wrap(Calls(forward, first=with_dropout(), second=with_dropout()))

        def two_losses(x):
            with torch.autocast(DEVICE, enabled=autocast):
                return loss_of(fast(x)) + loss_of(fast(torch.rand_like(x)))

        return train(fast, two_losses, batches(STEPS))

    compare(program, replayed="somehow", at_least=STEPS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_a_wrapper_gives_eagers_gradients(reentrant):
    def program(wrap):
        fast = wrap(with_dropout())
        inputs = batches(STEPS, requires_grad=True)
        history = train(
            fast, lambda x: loss_of(checkpoint(fast, x, use_reentrant=reentrant)), inputs
        )
        return history, [x.grad for x in inputs]

    compare(program, replayed=None)


def test_a_custom_function_is_replayed():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.mask = x > 0
            return x * ctx.mask

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.mask + ctx.saved_tensors[0] * 1e-3

    compare(lambda wrap: fit(wrap(through(Gate.apply)), batches(SEGMENT_CALLS)), replayed="somehow")


def test_the_side_effects_of_a_custom_backward_happen_in_every_step():
    def program(wrap):
        seen = []

        class Spy(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, gradient):
                seen.append(gradient)
                return gradient * 2

        return fit(wrap(through(Spy.apply)), batches(SEGMENT_CALLS)), seen

    compare(program, replayed="somehow")


def test_a_python_value_that_only_the_backward_reads_is_never_frozen():
    def program(wrap):
        settings = {}

        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * -settings["strength"]

        fast, history = wrap(through(Reverse.apply)), []
        for settings["strength"] in (0.1, 0.2, 0.3):
            history.append(fit(fast, batches(8)))
        return history

    compare(program, replayed="somehow")


def test_a_hook_on_an_intermediate_fires_once_in_every_step():
    def program(wrap):
        seen = []

        def watch(hidden):
            hidden.register_hook(seen.append)
            return hidden

        return fit(wrap(through(watch)), batches(SEGMENT_CALLS)), seen

    compare(program, replayed="somehow")


def test_a_hook_on_an_intermediate_uses_the_tensors_of_its_own_call():
    def clip(hidden):
        mask = hidden > 0
        hidden.register_hook(lambda gradient: gradient * mask)
        return hidden

    compare(lambda wrap: fit(wrap(through(clip)), batches(SEGMENT_CALLS)), replayed="somehow")


def test_a_backward_hook_on_a_child_fires_once_in_every_step():
    def program(wrap):
        fast, seen = wrap(TwoBlocks()), []
        history = fit(fast, batches())
        fast.second.register_full_backward_hook(lambda _, *gradients: seen.append(gradients))
        return history, fit(fast, batches(SEGMENT_CALLS)), seen

    compare(program, replayed="somehow")


def test_retain_grad_on_an_output_works():
    def program(wrap):
        fast, kept = wrap(mlp()), []
        for x in batches(STEPS):
            output = fast(x)
            output.retain_grad()
            loss_of(output).backward()
            kept.append(output.grad)
        return kept

    compare(program, at_least=STEPS - 2)


@pytest.mark.parametrize("changed", ["weight", "input", "output"])
def test_a_saved_tensor_that_is_changed_before_the_backward_raises(changed):
    def program(wrap):
        fast, history = wrap(mlp().append(nn.Tanh())), []
        for x in batches(STEPS):
            output = fast(x)
            with torch.no_grad():
                {"weight": fast[2].weight, "input": x, "output": output}[changed].mul_(0.5)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                output.sum().backward()
            history.append(fit(fast, batches(1)))
        return history

    compare(program, replayed="somehow")


def test_a_tensor_that_the_backward_does_not_need_may_be_changed():
    def program(wrap):
        fast = wrap(mlp())

        def compute_loss(x):
            output = fast(x)
            with torch.no_grad():
                fast[2].bias.mul_(0.5)
            return loss_of(output.relu_())

        return train(fast, compute_loss, batches(STEPS))

    compare(program, at_least=STEPS - 2)


def test_a_second_backward_without_retain_graph_raises():
    def program(wrap):
        fast, history = wrap(mlp()), []
        for x in batches(STEPS):
            fast.zero_grad()
            total = fast(x).sum()
            total.backward()
            history.append(gradients(fast))
            with pytest.raises(RuntimeError, match="backward through the graph a second time"):
                total.backward()
        return history

    compare(program, at_least=STEPS - 2)


def test_a_backward_still_works_after_its_wrapper_is_reset():
    def program(wrap):
        fast = wrap(with_dropout())
        with wrap.replaying():
            fit(fast, batches())
        loss = loss_of(fast(batches(1)[0]))
        if wrap.wraps:
            cg.reset(fast)
        history = fit(mlp(), batches())
        loss.backward()
        return history, gradients(fast)

    compare(program, replayed=None)


@pytest.mark.parametrize("retains_first", [False, True])
def test_a_deep_tape_outlasts_backward_passes_that_reuse_its_memory(retains_first):
    def program(wrap):
        fast, history = wrap(nn.Sequential(*(mlp() for _ in range(20)))), []
        for step, x in enumerate(batches(3 * CALLS)):
            fast.zero_grad()
            loss = fast(x).square().sum()
            if (step % 3 == 2) == retains_first:
                history.append(torch.autograd.grad(loss, fast[0][0].weight, retain_graph=True))
            loss.backward()
            history.append([parameter.grad for parameter in fast.parameters()])
        return history

    compare(program, at_least=3 * CALLS - 2)
