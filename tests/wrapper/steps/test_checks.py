"""Values that a call reads from the GPU and goes on with."""

import collections
import dataclasses

import pytest
import torch
from programs import CALLS, DEVICE, SEGMENT_CALLS, WIDTH, TwoBlocks, batches, compare, mlp, randn
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_programs import Calls, fit, gradients, run_steps, sgd

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._copies import put_back


def signed(signs, rows=4):
    """Inputs whose first value has these signs."""
    inputs = batches(len(signs), rows)
    for x, sign in zip(inputs, signs, strict=True):
        x[0, 0] = 1.0 if sign == "+" else -1.0
    return inputs


BOTH = "+++++-----+-+--+"
CONDITIONS = {
    "bool": lambda x: bool(x[0, 0] > 0),
    "any": lambda x: (x[:1, :1] > 0).any(),
    "int": lambda x: int(x[0, 0].long()) == 1,
    "float": lambda x: x[0, 0].item() > 0,
    "equal": lambda x: torch.equal(x[0, 0], x[0, 0].abs()),
    "tolist": lambda x: (x[:1, :1].repeat(2, 2) > 0).tolist()[1][1],
    "cpu": lambda x: (x[0, :1] > 0).cpu()[0].item(),
}


@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_each_branch_is_replayed(condition, no_grad):
    def program(wrap):
        model = TwoBlocks()
        fast = wrap(lambda x: model.first(x) if condition(x) else model.second(x))
        results = [fast(x) for x in signed("+" * 6 + "-" * 8)]
        with wrap.replaying(4):
            return results + [fast(x) for x in signed("+--+")]

    compare(program, replayed="somehow")


@pytest.mark.parametrize("paths", [2, 3, 4])
@pytest.mark.parametrize("draws", [False, True])
def test_paths_that_take_turns_are_all_replayed(paths, draws, no_grad):
    def call(x, mask):
        return nn.functional.dropout(x.mul_(2), training=draws)[mask].sin()

    def program(wrap):
        fast = wrap(call)
        masks = [torch.arange(WIDTH, device=DEVICE) <= count for count in range(paths)]
        inputs = [(randn(WIDTH), mask) for mask in masks * 12]
        results = [fast(*it) for it in inputs[: -2 * paths]]
        with wrap.replaying(2 * paths):
            return results + [fast(*it) for it in inputs[-2 * paths :]], inputs, randn(3)

    compare(program, replayed="somehow")


@pytest.mark.parametrize(("signs", "replays"), [(BOTH, 9), ("+-" * 12, 12)])
def test_a_module_in_training_has_a_pair_for_each_branch(signs, replays):
    def forward(model, x):
        hidden = nn.functional.dropout(model.first(x), 0.2)
        return model.second(hidden) if x[0, 0] > 0 else hidden.tanh()

    def program(wrap):
        return fit(wrap(Calls(forward, first=mlp(), second=mlp())), signed(signs))

    compare(program, at_least=replays)


MASKED = {
    "nonzero": lambda x, mask: (mask.nonzero(), mask[0].nonzero(), (x > 100).nonzero()),
    "an index": lambda x, mask: x[mask] * 2,
    "rows": lambda x, mask: x[:, mask[0]].sum(1),
    "masked_select": lambda x, mask: x.masked_select(mask),
    "where": lambda x, mask: torch.where(mask)[1] + 1,
}


@pytest.mark.parametrize("use", MASKED.values(), ids=MASKED)
def test_the_size_of_a_masks_result_is_a_check(use, no_grad):
    def program(wrap):
        fast = wrap(use)
        counts = [5] * 6 + [1] * 6 + [5, 1]
        masks = [torch.rand(4, WIDTH, device=DEVICE).argsort() < count for count in counts]
        return [fast(randn(4, WIDTH), mask) for mask in masks]

    compare(program, at_least=9)


def test_a_failed_check_leaves_no_trace_in_inputs_buffers_or_generators(no_grad):
    def forward(model, x):
        hidden = nn.functional.dropout(model.norm(x.mul_(2)), 0.5)
        return hidden + torch.rand_like(hidden) if x[0, 0] > 0 else hidden.sin()

    def program(wrap):
        model, inputs = Calls(forward, norm=nn.BatchNorm1d(WIDTH)), signed(BOTH)
        fast = wrap(model)
        return [fast(x) for x in inputs], inputs, model.state_dict(), randn(3)

    compare(program, at_least=9)


def test_a_branch_on_a_random_number_follows_the_generator(no_grad):
    def program(wrap):
        fast = wrap(
            lambda x: x.sin() if torch.rand((), device=DEVICE) < 0.8 else torch.rand_like(x)
        )
        return [fast(x) for x in batches(60)], randn(3)

    compare(program, replayed="somehow", at_least=20)


@pytest.mark.parametrize("bad", range(1, 6))
def test_an_assertion_guards_an_index_and_raises_from_its_own_line(bad, no_grad):
    def look_up(table, count, indices):
        count.add_(1)
        assert indices.max() < len(table), "out of range"
        assert indices.min() >= 0
        return table[indices] * 2

    def program(wrap):
        table, count, results = randn(5, 3), torch.zeros((), device=DEVICE), []
        fast = wrap(lambda indices: look_up(table, count, indices))
        for step in range(10):
            indices = torch.randint(5, (4,), device=DEVICE) + (1000 if step == bad else 0)
            if step != bad:
                results.append(fast(indices))
                continue
            with pytest.raises(AssertionError, match="out of range") as caught:
                fast(indices)
            results.append(caught.traceback[-1].lineno)
        return results, count

    compare(program, at_least=4)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    notes: list


@pytest.mark.parametrize("rare", range(1, 6))
def test_a_rare_branch_changes_the_callers_own_arguments_and_keeps_them(rare, no_grad):
    def program(wrap):
        kept = []

        def call(batch):
            if batch.x[0, 0] < 0:
                kept.append((batch, batch.x))
                batch.notes.append("odd")
            return batch.x.sin()

        fast = wrap(call)
        inputs = [Batch(x, []) for x in signed("+" * rare + "-" + "+" * CALLS)]
        results = [fast(batch) for batch in inputs]
        [(batch, x)] = kept
        return results, inputs, batch is inputs[rare], x is inputs[rare].x

    compare(program, replayed="somehow" if rare > 1 else None)


def test_copies_are_replaced_wherever_they_are_kept():
    real, stand_in = torch.ones(1), torch.ones(1)
    original = {"x": real, "gone": 1}
    copy = {"x": stand_in, "new": [stand_in]}
    twice, unchanged = [1], [1]
    holder, cell = Batch(stand_in, collections.deque([(1, (copy, stand_in))], 3)), stand_in
    kind = type("Debug", (), {"last": stand_in})
    assert kind.last is stand_in
    keyed, members = {stand_in: 1}, {stand_in}
    copies = [
        (0, copy, original),
        (1, [1, 2], twice),
        (2, unchanged, twice),
        (None, stand_in, real),
    ]
    result = put_back(copies, (stand_in, 2))
    assert list(original) == ["x", "new"] and twice == [1, 2] and holder.notes.maxlen == 3
    assert holder.notes[0][1][0] is original
    found = [result[0], original["x"], original["new"][0], holder.x, holder.notes[0][1][1]]
    assert all(it is real for it in [*found, (lambda: cell)(), *keyed, *members, kind.last])


@pytest.mark.parametrize("read", [torch.Tensor.long, torch.Tensor.float])
def test_a_value_that_keeps_changing_leads_to_segments_and_its_line(read, no_grad):
    class Scaled(TwoBlocks):
        def between(self, hidden):
            return hidden / read(hidden.abs().max() * 1e6).item()

    def program(wrap):
        fast = wrap(Scaled())
        return [fast(x) for x in batches(SEGMENT_CALLS)]

    wrap = compare(program, replayed="segments")
    if wrap.graphing:
        [reason] = wrap.report.reasons
        assert "differs" in reason.cause and "test_checks.py" in reason.location


@pytest.mark.gpu
def test_a_value_that_follows_from_no_tensor_needs_no_wait(no_grad):
    def stops(condition):
        fast = cg.graphed(lambda x: x.sin() if condition(x) else x)
        for x in signed("+" * CALLS):
            fast(x)
        return cg._C._program_text(cg.graphs(fast)[0]).count("check before")

    assert stops(lambda x: torch.arange(4, device=DEVICE).diff().eq(1).all()) == 0
    assert stops(lambda x: x[0, 0] > 0 and x[0, 0] < 2 and x.isfinite().all()) == 1


@pytest.mark.parametrize("zeroes_first", [True, False])
def test_a_step_that_is_skipped_for_a_nan_leaves_gradients_as_eager_does(zeroes_first):
    def program(wrap):
        model = mlp()
        optimizer = sgd(model)

        def step(x):
            if zeroes_first:
                optimizer.zero_grad()
            loss = model(x).square().mean()
            if loss.isnan():
                return None
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        inputs = batches(16)
        inputs[8][0, 0] = inputs[12][0, 0] = torch.nan
        return run_steps(wrap(step), model, optimizer, inputs), gradients(model)

    compare(program, at_least=6)


@pytest.mark.parametrize("odd", range(1, 7))
def test_a_checkpoint_before_a_rare_branch_draws_the_same_numbers_twice(odd):
    def program(wrap):
        model = nn.Sequential(mlp(), nn.Dropout(0.5), mlp())

        errors = []

        def step(x):
            model.zero_grad()
            loss = checkpoint(model, x, use_reentrant=False).square().mean()
            try:
                (loss if x[0, 0] > 0 else loss * 2).backward()
            except RuntimeError as error:
                errors.append(error)

        fast = wrap(step)
        return [(fast(x), gradients(model)) for x in signed("+" * odd + "-" + "+" * 8)], errors

    compare(program, replayed="somehow")


def test_further_shapes_are_captured_on_whichever_path_they_take(no_grad):
    def program(wrap):
        model = TwoBlocks()
        fast = wrap(lambda x: model.first(x) if x[0, 0] > 0 else model.second(x).sin())
        results = [fast(x) for x in signed(BOTH)]
        for rows in range(5, 12):
            results += [fast(x) for x in signed("+-"[rows % 2] * 6 + "-+-+", rows)]
        return results

    compare(program, at_least=40)


def test_padding_goes_with_a_check(no_grad):
    def call(x, mask):
        return x.sin() if mask.all() else x.sin() * mask[:, None]

    def program(wrap):
        fast = wrap(call, pad=cg.Pad(0, 1, dim=0, sizes=[8]))
        rows = [5, 6, 7, 5, 6, 8, 8, 8, 8, 3, 8, 4]
        return [fast(randn(n, 3), torch.ones(n, device=DEVICE)) for n in rows]

    compare(program, at_least=6)


@pytest.mark.gpu
def test_toggles_attributes_and_statistics_hold_on_both_sides_of_a_check(no_grad):
    before, after = (torch.zeros((), device=DEVICE) for _ in range(2))

    def call(x):
        with cg.region("before"):
            before.add_(1)
        assert x.isfinite().all()
        with cg.region("after"):
            after.add_(1)
        return x.sin()

    fast = cg.graphed(call)
    for x in batches():
        fast(x)
    [graph] = cg.graphs(fast)
    urgent = cg.priority_range()[1]
    graph.nodes().set_attribute(cg.KernelNodeAttribute.priority(urgent), skip_unsupported=True)
    for region in ("before", "after"):
        graph.nodes(region=region).set_enabled(False)
        assert torch.equal(fast(x), x.sin())
    assert (before.item(), after.item()) == (CALLS, CALLS + 1)
    assert cg.explain(fast).replays == graph.statistics().execution_count == CALLS
    assert graph.statistics().total_execution_time_ms > 0
    with pytest.raises(cg.GraphError, match="no single CUDA graph"):
        graph.raw_cuda_graph()
