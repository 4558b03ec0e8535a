"""Calls that replace state of their own, or change their arguments."""

import collections
import copy
import dataclasses
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import DEVICE, WIDTH, assert_same_bits, batches, compare, mlp, randn
from torch import nn
from training_programs import loss_of, run_steps

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._C import _dry_run

STEPS = 14


class Streaming(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act, self.block, self.ticks = act, mlp().requires_grad_(False), 0
        self.register_buffer("average", randn(WIDTH))
        self.reset()

    def reset(self):
        self.hidden, self.pair = None, (randn(4, WIDTH), randn(4, WIDTH))
        self.layers, self.named = [randn(4, WIDTH), [randn(4, WIDTH)]], {"key": randn(4, WIDTH)}
        self.window = collections.deque(batches(2), maxlen=2)

    def forward(self, x):
        return self.act(self, x)

    def observable(self):
        names = ["ticks", "average", "hidden", "pair", "layers", "named", "window"]
        return copy.deepcopy([getattr(self, name) for name in names])


def an_attribute(model, x):
    model.hidden = model.block(x if model.hidden is None else x + model.hidden)
    return model.hidden * 2


def a_tuple(model, x):
    model.pair = model.pair[1], model.block(x + model.pair[0])
    return model.pair


def a_buffer(model, x):
    model.average = 0.9 * model.average + model.block(x).mean(0)
    return x - model.average


def items_of_lists(model, x):
    model.layers[0] = model.block(x + model.layers[0])
    model.layers[1][0] = model.layers[1][0].tanh() + x
    return model.layers[0] + model.layers[1][0]


def an_item_of_a_dict(model, x):
    model.named["key"] = torch.cat([model.named["key"], model.block(x)])[-4:]
    return model.named["key"].sum()


def a_window_of_inputs(model, x):
    model.window.append(x)
    return model.block(model.window[0]) + x


def a_counter(model, x):
    model.ticks += 2
    return model.block(x)


ACTS = [
    an_attribute,
    a_tuple,
    a_buffer,
    items_of_lists,
    an_item_of_a_dict,
    a_window_of_inputs,
    a_counter,
]


@pytest.mark.parametrize("act", ACTS)
def test_a_run_on_copies_gives_the_changes_that_an_eager_call_makes(act):
    def run(on_copies):
        torch.manual_seed(0)
        model, inputs = Streaming(act), batches(6)
        callee = cg.graphed(model)._cg_call
        _dry_run.trace(callee, (inputs[0],))
        assert _dry_run.learn_stores(callee, (inputs[1],))
        call = (lambda x: _dry_run.store(callee, (x,))) if on_copies else model
        return [call(x) for x in inputs[2:]], model.observable()

    assert_same_bits(run(True), run(False))


def grows(model, x):
    model.layers.append(x)


def is_replaced_by_more(model, x):
    model.layers = [*model.layers, x]


def reads_its_counter(model, x):
    model.ticks += 1
    return x * model.ticks


def sets_a_class_attribute(model, x):
    type(model).last = x.sin()


@pytest.mark.parametrize(
    "act", [grows, is_replaced_by_more, reads_its_counter, sets_a_class_attribute]
)
def test_other_changes_are_no_stores(act):
    callee = cg.graphed(type("Own", (Streaming,), {})(act))._cg_call
    _dry_run.trace(callee, (randn(4, WIDTH),))
    assert not _dry_run.learn_stores(callee, (randn(4, WIDTH),))


@pytest.mark.parametrize("look", [dataclasses.asdict, copy.copy])
def test_a_counter_that_a_library_reads_stays_watched(look):
    @dataclasses.dataclass
    class Statistics:
        frames: int = 0

    statistics = Statistics()

    def count(x):
        statistics.frames += 1
        return x, look(statistics)

    callee, x = cg.graphed(count)._cg_call, (randn(2),)
    _dry_run.trace(callee, x)
    _dry_run.learn_stores(callee, x)
    watch = _dry_run.watch(callee, x)
    statistics.frames += 1
    assert "frames" in watch.difference(callee, x)


@pytest.mark.parametrize("then", ["reset", "call"])
def test_stores_do_not_keep_a_dead_models_weights(then):
    fast, model = cg.graphed(an_attribute), Streaming(None)
    _dry_run.trace(fast._cg_call, (model, randn(4, WIDTH)))
    assert _dry_run.learn_stores(fast._cg_call, (model, randn(4, WIDTH)))
    weight = weakref.ref(model.block[0].weight)
    del model
    cg.reset(fast) if then == "reset" else fast(Streaming(None), randn(4, WIDTH))
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("act", ACTS)
def test_a_streaming_model_is_replayed_whole_and_its_caller_may_reset_it(act):
    def program(wrap):
        model, history = Streaming(act), []
        fast = wrap(model)
        for _ in range(3):
            history += [(fast(x), model.observable()) for x in batches(STEPS)]
            model.reset()
        return history

    compare(program, at_least=2 * STEPS)


def test_what_is_stored_is_the_very_tensor_that_is_returned_or_was_given():
    def act(model, x):
        model.hidden, model.pair = model.block(x), (x, model.hidden)
        return model.hidden

    def program(wrap):
        model, same = Streaming(act), []
        fast = wrap(model)
        for x in batches(STEPS):
            before = model.hidden
            same.append((fast(x) is model.hidden, model.pair[0] is x, model.pair[1] is before))
        return same, model.hidden

    compare(program, at_least=6)


@pytest.mark.parametrize("failing", range(1, 9))
def test_an_error_after_a_store_leaves_what_eager_leaves(failing):
    def act(model, x):
        model.ticks += 1
        model.pair = x, model.pair[0] * 2
        assert x.isfinite().all()
        return an_attribute(model, x)

    def program(wrap):
        model, history, inputs = Streaming(act), [], batches(2 * STEPS)
        inputs[failing][0, 0] = torch.inf
        fast = wrap(model)
        for x in inputs:
            try:
                history.append(fast(x))
            except AssertionError:
                history.append(None)
            history.append((model.pair[0] is x, model.observable()))
        return history

    compare(program, at_least=STEPS)


class Layer:
    keys = None


class Cache:
    def __init__(self):
        self.layers, self.length = [Layer(), Layer()], 0


def decode(model, x, cache):
    for layer in cache.layers:
        layer.keys = x if layer.keys is None else torch.cat([layer.keys, x])
        x = model(layer.keys).mean(0, keepdim=True)
    cache.length += 1
    return x / cache.length, cache


def test_a_fresh_cache_reuses_the_graphs_of_the_last(no_grad):
    def program(wrap):
        model, history = mlp(), []
        fast = wrap(lambda x, cache: decode(model, x, cache))
        for round_ in range(6):
            cache = Cache()
            layers = list(cache.layers)
            with wrap.replaying(10 if round_ == 5 else 0):
                for x in batches(10, rows=1):
                    result, returned = fast(x, cache)
                    history.append((result, returned is cache, [it.keys for it in layers]))
        return history

    compare(program)


def test_a_dict_among_the_arguments_is_changed_and_returned_as_itself(no_grad):
    def program(wrap):
        model = mlp()

        def embed(features):
            features["embedding"] = model(features.pop("x"))
            return features

        fast, inputs = wrap(embed), [{"x": x, "name": "text"} for x in batches(STEPS)]
        return [fast(features) is features for features in inputs], inputs

    compare(program, at_least=STEPS - 5)


@pytest.mark.parametrize("alias", ["given twice", "held"])
def test_a_container_that_the_call_reaches_in_two_ways_is_one(alias, no_grad):
    def program(wrap):
        held = [randn(4, WIDTH)]

        def call(first, second):
            first[0] = first[0].sin()
            return second[0] + held[0]

        fast = wrap(call)
        results = [fast([x], [x * 2]) for x in batches(STEPS)]
        shared = held if alias == "held" else [randn(4, WIDTH)]
        other = shared if alias == "given twice" else [randn(4, WIDTH)]
        return results, [fast(shared, other) for _ in range(STEPS)], held

    compare(program, replayed="somehow")


def test_a_step_carries_its_hidden_state_past_a_stock_optimizer():
    def program(wrap):
        model = mlp()
        model.hidden, optimizer = randn(4, WIDTH), torch.optim.Adam(model.parameters())

        def step(x):
            hidden = model(x + model.hidden)
            optimizer.zero_grad()
            loss_of(hidden).backward()
            optimizer.step()
            model.hidden = hidden.detach()
            return hidden.sum().item()

        return run_steps(wrap(step), model, optimizer, batches(STEPS)), model.hidden

    compare(program, at_least=5)


def test_threads_count_each_call_once():
    def program(wrap):
        model = Streaming(a_counter)
        fast, inputs = wrap(model), [batches(100, rows) for rows in (2, 3, 4, 4)]
        results = [fast(x) for x in inputs[0][:8]]
        with ThreadPoolExecutor(4) as pool:
            results += pool.map(lambda own: [fast(x) for x in own], inputs)
        return results, 760 < model.ticks <= 816  # Eager's own addition may lose a few.

    compare(program, at_least=90)


def test_another_thread_sees_only_values_that_were_stored():
    def act(model, x):
        model.average = x[0] * 0 + 7
        for _ in range(100):
            x = model.block(x)
        return x

    def program(wrap):
        model, done = Streaming(act), threading.Event()
        model(randn(4, WIDTH))

        def watch():
            seen = set()
            while not done.wait(1e-4):
                seen.update(model.average.tolist())
            return seen

        fast, inputs = wrap(model), batches(STEPS)
        with ThreadPoolExecutor(1) as pool:
            seen = pool.submit(watch)
            results = [fast(x) for x in inputs]
            done.set()
        return results, seen.result()

    compare(program, replayed="somehow")


def test_a_method_that_does_not_go_through_forward_is_replayed(no_grad):
    class Coder(nn.Sequential):
        def encode(self, x, *, scale=1.0):
            return self[1](self[0](x)) * scale

        def twice(self, x):
            return self(self.same(x)) * 2

        def same(self, x):
            return x

        def stream(self, x):
            yield self(x)

    def program(wrap):
        fast = wrap(Coder(*mlp()).to(DEVICE))
        with wrap.replaying(3 * STEPS - 6):
            return [
                (fast.encode(x, scale=2.0), fast.twice(x), *fast.stream(x)) for x in batches(STEPS)
            ]

    compare(program)
