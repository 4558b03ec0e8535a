"""What a call leaves on its results, its inputs and its weights, beside their values."""

import collections
import functools

import numpy as np
import pytest
import torch
from programs import SEGMENT_CALLS, WIDTH, TwoBlocks, Watched, batches, compare, mlp, randn
from torch import nn

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._C import _dry_run


def tagged(tensor):
    tensor.stage = "decoded"
    return tensor


def with_a_view_on_the_cpu(tensor):
    sizes = torch.tensor([[4, 16], [2, 8]])
    return tensor, sizes, sizes[:, 0]


@pytest.mark.parametrize(
    ("finish", "look"),
    [
        (tagged, lambda y: (y, vars(y))),
        (functools.partial(nn.Parameter, requires_grad=False), lambda y: y),
        (with_a_view_on_the_cpu, lambda result: (result[1].add_(1), result)),
    ],
    ids=["attribute", "parameter", "cpu view"],
)
def test_a_result_is_all_that_it_was(finish, look, no_grad):
    def program(wrap):
        model = TwoBlocks()
        fast = wrap(lambda x: finish(model(x)))
        return [look(fast(x)) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="somehow")


def test_an_attribute_that_the_call_puts_on_its_input_is_there(no_grad):
    def program(wrap):
        model, inputs = mlp(), batches()
        fast = wrap(lambda x: tagged(x) is x and model(x))
        return [(fast(x), vars(x)) for x in inputs]

    compare(program, replayed=None)


ATTACHMENTS = {
    "a hook on the input": lambda model, x: x.register_hook(lambda gradient: gradient / 2),
    "retain_grad on the input": lambda model, x: x.retain_grad(),
    "a hook on a weight": lambda model, x: model.first[0].bias.register_hook(torch.neg),
}


@pytest.mark.parametrize("attach", ATTACHMENTS)
def test_what_a_forward_attaches_to_outside_tensors_takes_effect(attach):
    def program(wrap):
        model, results = TwoBlocks(), []
        fast = wrap(lambda x: (ATTACHMENTS[attach](model, x), model(x))[1])
        for leaf in batches(SEGMENT_CALLS, requires_grad=True):
            x = leaf * 2
            (fast(x).square().sum() + x.sum()).backward()
            results.append((leaf.grad, x.grad if x.retains_grad else None))
        return results, model.first[0].bias.grad

    compare(program, replayed="segments")


def test_each_version_counter_in_one_storage_is_raised(no_grad):
    def program(wrap):
        flat = randn(3, 4, WIDTH)
        parts = flat[0].data, flat[1].data, flat[2]

        def call(x):
            for times, part in enumerate(parts, 1):
                for _ in range(times):
                    part.add_(x)

        fast = wrap(call)
        for x in batches():
            fast(x)
        return flat, [it._version for it in (flat, *parts)]

    compare(program)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:]])
def test_an_input_that_the_call_stores_is_the_callers_own(view, no_grad):
    def program(wrap):
        stored, x, history = {}, randn(4, WIDTH), []

        def call(x):
            stored["last"] = view(x)
            return x.sin()

        fast = wrap(call)
        for _ in range(12):
            fast(x)
            x.add_(1)
            history.append(stored["last"].clone())
        return history

    compare(program, replayed=None)


@pytest.mark.parametrize("container", [dict, collections.OrderedDict, collections.UserDict])
def test_a_container_that_the_call_returns_is_the_callers_own(container, no_grad):
    def call(batch):
        return batch, batch["parts"], batch["parts"][0].sin()

    def is_own(result, batch):
        return result[0] is batch and result[1] is batch["parts"]

    given = [container(parts=[x]) for x in batches()]
    assert is_own(Watched(call, given[0]).result, given[0])
    fast = cg.graphed(call)
    for batch in given:
        result = fast(batch)
        assert is_own(result, batch) and torch.equal(result[2], batch["parts"][0].sin())
    assert cg.explain(fast).replays > 0 or not torch.cuda.is_available()


def test_native_objects_beside_the_items_of_a_user_dict_are_not_lost():
    def with_boxes(x):
        batch = collections.UserDict(x=x * 2)
        batch.boxes = [np.zeros(2)]
        return batch

    assert "cannot be made again" in Watched(with_boxes, randn(4)).objection
    assert Watched(lambda batch: len(batch.boxes[0]), with_boxes(randn(4))).result == 2


def test_a_tokenizers_output_counts_by_its_tensors_and_still_says_that_it_is_fast():
    from tokenizers import Encoding
    from transformers import BatchEncoding

    one, other = (BatchEncoding({"x": x}, [Encoding()]) for x in batches(2))
    watched = Watched(lambda batch: batch.is_fast, one)
    assert (watched.objection, watched.result) == ("", True)
    assert watched.watch.difference(watched.callee, (other,)) is None


@pytest.mark.parametrize(
    "read", [lambda it: it.word_ids(), lambda it: it.tokens(), lambda it: it.encodings[0].offsets]
)
def test_a_call_that_looks_into_a_tokenizers_encodings_is_objected_to(read):
    from tokenizers import Encoding
    from transformers import BatchEncoding

    batch = BatchEncoding({"x": randn(4)}, [Encoding()])
    callee = cg.graphed(lambda it, looks: read(it) if looks else it["x"] + it.x)._cg_call
    assert _dry_run.trace(callee, (batch, False))[1] == ""
    _dry_run.is_self_contained(callee, (batch, True))  # Like an observed call, it makes no copy.
    assert "tokenizer's encodings" in _dry_run.trace(callee, (batch, False))[1]


@pytest.mark.parametrize("key", [0, slice(1)])
def test_a_tokenizers_output_is_objected_to_where_a_key_selects_its_encodings(key):
    from tokenizers import Encoding
    from transformers import BatchEncoding

    def objection(encodings, key):
        batch = BatchEncoding({"x": randn(4)}, encodings)
        return Watched(lambda: [batch[key], None][1]).objection

    assert "tokenizer's encodings" in objection([Encoding()], key)
    assert objection(None, slice(1)) == ""
