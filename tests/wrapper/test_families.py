"""Many shapes of one call share what does not depend on the shape, and each has eager's bits."""

import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import (
    DEVICE,
    WIDTH,
    TwoBlocks,
    batches,
    compare,
    convnet,
    mlp,
    randn,
    run_in_fresh_process,
    tiny_bert,
)
from torch import nn

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")


def established(fast):
    """Gives the family its first member."""
    return [fast(x) for x in batches(4, rows=2)]


def rounds(fast, sizes, count):
    return [fast(randn(rows, WIDTH)) for _ in range(count) for rows in sizes]


def test_more_shapes_are_replayed_from_their_third_calls():
    def program(wrap):
        fast = wrap(mlp())
        results = established(fast) + rounds(fast, range(3, 23), 2)
        with wrap.replaying(40):
            return results + rounds(fast, range(3, 23), 2)

    compare(program, strict=True)


def test_a_member_needs_no_walk_over_the_state(walks):
    def program(wrap):
        fast = wrap(mlp())
        results = established(fast)
        walks.clear()
        results += rounds(fast, range(3, 23), 4)
        assert not walks
        return results

    compare(program, at_least=40)


def test_a_longer_warm_up_holds_for_every_member():
    def program(wrap):
        fast = wrap(mlp(), warmup=4)
        results = rounds(fast, [2], 6)
        before = wrap.replays
        results += rounds(fast, [3], 4)
        assert wrap.replays == before
        with wrap.replaying():
            return results + rounds(fast, [3], 1)

    compare(program)


def test_a_hundred_shapes_in_random_order_come_to_be_replayed():
    shapes = [(batch, length) for batch in range(1, 5) for length in range(4, 29)]

    def program(wrap):
        fast = wrap(tiny_bert())

        def call(shape):
            mask = torch.ones(shape, dtype=torch.long, device=DEVICE)
            mask[0, -1] = 0
            return fast(torch.randint(64, shape, device=DEVICE), mask).pooler_output

        results = [call(shape) for shape in random.sample(shapes * 8, 800)]
        with wrap.replaying(100):
            return torch.cat(results + [call(shape) for shape in shapes])

    compare(program)


@pytest.mark.parametrize("autotunes", [False, True])
def test_images_of_many_sizes_are_replayed(autotunes):
    torch.backends.cudnn.benchmark = autotunes

    def program(wrap):
        fast, sides = wrap(convnet().eval()), range(8, 20)
        results = [fast(randn(2, 3, side, side + 1)) for _ in range(3) for side in sides]
        with wrap.replaying(len(sides)):
            return results + [fast(randn(2, 3, side, side + 1)) for side in sides]

    compare(program)


def test_a_change_of_state_reaches_every_member():
    class Scaled(TwoBlocks):
        scale = 1.0

        def between(self, hidden):
            return hidden * self.scale

    def program(wrap):
        model = Scaled()
        fast, results = wrap(model), []
        for model.scale in (1.0, 2.0, 1.0):
            results += rounds(fast, range(2, 6), 4)
        model.first[0].weight = nn.Parameter(randn(32, WIDTH))
        results += rounds(fast, range(2, 6), 4)
        with wrap.replaying(4):
            return results + rounds(fast, range(2, 6), 1)

    compare(program)


class Surprising(TwoBlocks):
    """Does something else for inputs of more than five rows."""

    def __init__(self, surprise):
        super().__init__()
        self.surprise, self.scale, self.count, self.kept = surprise, 2.0, 0, []
        self.generator = torch.Generator(DEVICE).manual_seed(1)
        self.total = torch.zeros(WIDTH, device=DEVICE)

    def between(self, hidden):
        return self.surprise(self, hidden) if len(hidden) > 5 else hidden


def counts(model, hidden):
    model.count += 1
    return hidden + model.count


def keeps(model, hidden):
    model.kept.append(hidden)
    return hidden


SURPRISES = {
    "other operators": lambda model, hidden: hidden.softmax(0).cumsum(1),
    "other state": lambda model, hidden: hidden * model.scale,
    "a read": lambda model, hidden: hidden / hidden.max().item(),
    "a buffer's change": lambda model, hidden: hidden + model.total.add_(hidden[0]),
    "random numbers": lambda model, hidden: hidden + torch.rand_like(hidden),
    "Python's random numbers": lambda model, hidden: hidden + random.random(),
    "its own generator": lambda model, hidden: hidden.clone().normal_(generator=model.generator),
    "a constant": lambda model, hidden: hidden * torch.tensor([len(hidden)], device=DEVICE),
    "a counter": counts,
    "a kept tensor": keeps,
}


@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_member_that_does_what_no_other_did_is_right_and_spares_the_others(surprise):
    def program(wrap):
        model = Surprising(SURPRISES[surprise])
        fast = wrap(model)
        results = rounds(fast, (2, 3, 4), 4) + rounds(fast, (7, 8), 4)
        with wrap.replaying(3):
            results += rounds(fast, (2, 3, 4), 1)
        results += rounds(fast, (2, 7, 3, 8), 4)
        model.scale = 3.0
        results += rounds(fast, (7, 2, 8), 4)
        return results, model.count, model.kept, model.total

    compare(program, replayed="somehow")


USES = {
    "changes": lambda x: x.mul_(2) + 1,
    "returns": lambda x: x,
    "views": lambda x: x[1:],
    "reads and returns": lambda x: x if x.sum().item() != 0 else None,
}


@pytest.mark.parametrize("use", USES)
def test_a_member_may_be_the_first_to_do_something_with_its_input(use):
    def program(wrap):
        model, found = mlp(), []
        fast = wrap(lambda x: (model(x), USES[use](x) if len(x) > 5 else None))
        established(fast)
        for x in batches(8, rows=7):
            results = fast(x)
            found.append((results, x.add_(1), results[1] is x))
        return found

    compare(program, replayed="somehow", at_least=2 if "reads" in use else 6)


def stores(model, x):
    model.kept.append(x)


def test_a_member_that_is_the_first_to_keep_its_input_keeps_the_callers_own():
    class Keeping(TwoBlocks):
        def forward(self, x):
            if len(x) > 5:
                stores(self, x)
            return super().forward(x)

    def program(wrap):
        model, inputs = Keeping(), batches(8, rows=7)
        model.kept = []
        fast = wrap(model)
        results = established(fast) + [fast(x) for x in inputs]
        return results, [kept is x for kept, x in zip(model.kept, inputs, strict=True)]

    compare(program, replayed="somehow")


def test_a_member_that_takes_another_path_in_a_capture_and_then_reads_gets_eagers_results():
    def call(x):
        if len(x) <= 5:
            return x.cos() * 2
        hidden = x.sin() if x.is_cuda and torch._C._cuda_isCurrentStreamCapturing() else x.cos()
        return hidden * hidden.max().item()

    def program(wrap):
        fast = wrap(call)
        return established(fast) + [fast(x) for x in batches(12, rows=7)]

    compare(program, replayed="somehow")


def test_a_toggle_holds_for_members_that_come_later():
    def program(wrap):
        model = mlp()
        fast = wrap(lambda x: model(x).neg_() if wrap.graphing else model(x), name="members")
        if wrap.graphing:
            torch.ops.cudagraph_ext.set_enabled("members", False, op="aten::neg_")
        return rounds(fast, range(2, 8), 24)

    compare(program, at_least=100)


def test_threads_share_a_family():
    def program(wrap):
        fast = wrap(mlp())
        inputs = [[randn(rows, WIDTH) for rows in [*range(2, 14)] * 20] for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(torch.no_grad()(lambda xs: [fast(x) for x in xs]), inputs))

    compare(program, at_least=400)


@torch.no_grad()
def fork_and_exit_with_work_on_another_thread():
    left, right = mlp(), mlp()
    fast = cg.graphed(lambda x: left(x) + right(x))
    rounds(fast, range(2, 30), 19)
    if (child := os.fork()) == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    rounds(fast, range(2, 30), 1)
    assert len(cg.graphs(fast)) == 28


@pytest.mark.gpu
def test_work_on_another_thread_hinders_neither_a_fork_nor_the_exit():
    run_in_fresh_process(fork_and_exit_with_work_on_another_thread)


def test_a_member_that_raises_spares_the_others():
    def program(wrap):
        model = mlp()

        def call(x):
            hidden = model(x)
            if len(x) == 7:
                raise KeyError(hidden)
            return hidden

        fast, errors = wrap(call), []
        results = rounds(fast, (2, 3), 4)
        for x in batches(4, rows=7):
            with pytest.raises(KeyError) as error:
                fast(x)
            errors.append(error.value.args[0])
            with wrap.replaying(2):
                results += rounds(fast, (2, 3), 1)
        return results, errors

    compare(program, replayed="somehow")


def test_a_table_that_is_cached_for_each_length_stays_right():
    def program(wrap):
        model = mlp()

        @functools.lru_cache(maxsize=3)
        def positions(rows):
            return torch.arange(rows, device=DEVICE)[:, None] / rows

        fast = wrap(lambda x: model(x + positions(len(x))))
        return rounds(fast, (2, 3), 5) + rounds(fast, range(2, 8), 5) + rounds(fast, (6, 7), 5)

    compare(program, replayed="somehow")


def test_when_traffic_moves_each_new_shape_is_replayed_within_ten_sightings():
    def program(wrap):
        fast, results = wrap(mlp()), []
        for first in (1, 101, 201):
            sizes = range(first, first + 40)
            results += rounds(fast, sizes, 9)
            with wrap.replaying(len(sizes)):
                results += rounds(fast, sizes, 1)
        return torch.cat(results)

    compare(program)


def test_shapes_that_come_only_twice_earn_few_captures():
    def program(wrap):
        fast = wrap(mlp())
        results = [fast(randn(rows, WIDTH)) for rows in range(1, 601) for _ in range(2)]
        assert not wrap.graphing or len(cg.graphs(fast)) < 100
        return torch.cat(results)

    compare(program, replayed=None)


def test_twelve_lora_adapters_in_turn_are_each_replayed_whole():
    import peft

    names = [f"adapter{number}" for number in range(12)]

    def program(wrap):
        config = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
        model = peft.get_peft_model(tiny_bert(), config, names[0])
        for name in names[1:]:
            model.add_adapter(name, config)
        fast, mask = wrap(model.to(DEVICE).eval()), torch.ones(2, 8, device=DEVICE).tril(5)

        def turn():
            for name in names:
                model.set_adapter(name)
                tokens = torch.randint(64, (2, 8), device=DEVICE)
                yield fast(input_ids=tokens, attention_mask=mask).last_hidden_state

        results = [list(turn()) for _ in range(6)]
        with wrap.replaying(2 * len(names)):
            return results + [list(turn()) for _ in range(2)]

    compare(program)


@pytest.mark.gpu
def test_explain_names_the_dimensions_that_vary_and_the_pads_to_write():
    fast = cg.graphed(lambda tokens, mask: (tokens.sin() * mask).sum(1))
    for batch in range(1, 9):
        for length in range(8, 40):
            fast(randn(batch, length), mask=randn(batch, length))
    (reason,) = cg.explain(fast).reasons
    assert 'dimension 0 of "tokens", "mask" runs from 1 to 8' in reason.cause
    assert 'dimension 1 of "tokens", "mask" runs from 8 to 39' in reason.cause
    pads = 'pad=[cg.Pad("tokens", "mask", dim=0), cg.Pad("tokens", "mask", dim=1)]'
    assert pads in reason.remedy


@pytest.mark.gpu
def test_settle_gives_a_member_the_overlap_that_the_first_has():
    left, right = mlp(), mlp()
    fast = cg.graphed(lambda x: left(x) + right(x))
    established(fast)
    rounds(fast, [3], 3)
    cg.settle(fast)
    first, member = cg.graphs(fast)
    assert member.statistics().optimization_count == first.statistics().optimization_count == 1
    for x in batches(40, rows=3):
        assert torch.equal(fast(x), left(x) + right(x))


@pytest.mark.gpu
def test_executables_count_against_max_memory():
    def chain(x):
        for _ in range(200):
            x = x.sin()
        return x

    fast = cg.graphed(chain, max_memory=24 << 20)
    rounds(fast, range(1, 21), 4)
    assert 1 < len(cg.graphs(fast)) < 20
    assert "max_memory" in str(cg.explain(fast))
