"""Results, signatures, shapes and layouts, inputs changed in place, and objects as arguments."""

import dataclasses
import enum
import functools
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import pytest
import torch
from programs import (
    CALLS,
    DEVICE,
    SEGMENT_CALLS,
    WIDTH,
    TwoBlocks,
    batches,
    compare,
    convnet,
    mlp,
    randn,
)

pytestmark = pytest.mark.usefixtures("no_grad")

Pair = namedtuple("Pair", "left right")
Reduce = enum.Enum("Reduce", "SUM MEAN")


@dataclasses.dataclass
class Batch:
    left: torch.Tensor
    right: torch.Tensor
    label: str = "batch"


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenBatch:
    left: torch.Tensor
    right: torch.Tensor


# For each container: how to put two tensors in, and how to take them out.
CONTAINERS = {
    "tuple": (lambda a, b: (a, b), lambda c: c),
    "list": (lambda a, b: [a, b], lambda c: c),
    "deque": (lambda a, b: deque([a, b]), lambda c: c),
    "namedtuple": (Pair, lambda c: (c.left, c.right)),
    "dict": (lambda a, b: {"z": a, 0: b}, lambda c: c.values()),
    "OrderedDict": (lambda a, b: OrderedDict(z=a, y=b), lambda c: c.values()),
    "defaultdict": (lambda a, b: defaultdict(list, z=a, y=b), lambda c: c.values()),
    "UserDict": (lambda a, b: UserDict(z=a, y=b), lambda c: (c["z"], c["y"])),
    "dataclass": (Batch, lambda c: (c.left, c.right)),
    "frozen dataclass": (FrozenBatch, lambda c: (c.left, c.right)),
    "nested": (
        lambda a, b: {"in": [(a, None), {"deep": [b, 3, "text"]}], "empty": []},
        lambda c: (c["in"][0][0], c["in"][1]["deep"][0]),
    ),
}

LAYOUTS = {
    "short batch": lambda: randn(3, WIDTH),
    "another rank": lambda: randn(2, 4, WIDTH),
    "transposed": lambda: randn(WIDTH, 4).t(),
    "expanded": lambda: randn(1, WIDTH).expand(4, WIDTH),
    "every other row": lambda: randn(8, WIDTH)[::2],
    "some columns": lambda: randn(4, 3 * WIDTH)[:, 5 : 5 + WIDTH],
    "offset": lambda: randn(6, WIDTH)[2:],
    "misaligned": lambda: randn(4 * WIDTH + 1)[1:].view(4, WIDTH),
    "overlapping": lambda: randn(WIDTH + 3).unfold(0, WIDTH, 1),
}


def test_outputs_kept_in_a_list_are_not_overwritten():
    def program(wrap):
        fast = wrap(mlp())
        return [fast(x) for x in batches(20)]

    assert compare(program, at_least=18).report.calls == 20


def test_an_output_may_be_changed_and_fed_back():
    def program(wrap):
        fast, history = wrap(mlp()), [randn(4, WIDTH)]
        for _ in range(10):
            history.append(fast(history[-1]).add_(1))
        return history

    compare(program, at_least=8)


def test_outputs_have_eagers_strides_and_aliasing():
    def views(x):
        y = (x * 2).sin()
        return y, y, y.t(), y[1:, 4:8], y.sum(0).expand(3, -1), (y + 1)[::2, 1]

    def program(wrap):
        fast = wrap(views)
        results = [fast(x) for x in batches()]
        for result in results:
            result[3].zero_()
        return results, [(r[0] is r[1], r[3].data_ptr() - r[0].data_ptr()) for r in results]

    compare(program)


def test_a_returned_parameter_is_the_parameter_itself():
    def program(wrap):
        model = mlp()
        fast = wrap(lambda x: (model(x), model[0].bias))
        results = [fast(x) for x in batches()]
        return [(y, bias is model[0].bias) for y, bias in results]

    compare(program)


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_go_in_and_come_out(container):
    pack, unpack = CONTAINERS[container]

    def mix(packed):
        a, b = unpack(packed)
        return pack((a - b).tanh(), a * b)

    def program(wrap):
        fast = wrap(mix)
        return [fast(pack(a, b)) for a, b in zip(batches(), batches(), strict=True)]

    compare(program)


def test_torchs_named_results_and_plain_values_are_rebuilt():
    def program(wrap):
        fast = wrap(lambda x: ((x * 2).max(1), x.shape, x.dtype, None, 1.5, "done"))
        return [fast(x) for x in batches()]

    compare(program)


def test_keywords_none_numbers_and_strings_each_select_a_graph():
    def head(x, mask=None, *, scale=1.0, act="relu", how=Reduce.SUM, dtype=None, rows=slice(None)):
        y = getattr(torch, act)(x[rows] * scale)
        y = y if mask is None else y * mask
        return y.sum(1, dtype=dtype) if how is Reduce.SUM else y.mean(1)

    def program(wrap):
        fast, results = wrap(head), []
        for x, m in zip(batches(), batches(), strict=True):
            results += [fast(x), fast(x, None), fast(x, m), fast(mask=x, x=m), fast(x=x, mask=m)]
            results += [fast(x, scale=3), fast(x, scale=0.5), fast(x, act="tanh")]
            results += [fast(x, how=Reduce.MEAN), fast(x, dtype=torch.float64)]
            results += [fast(x, rows=slice(1, 3))]
        return results

    compare(program, at_least=11 * (CALLS - 3))


def test_numbers_that_python_calls_equal_are_told_apart():
    def program(wrap):
        fast = wrap(lambda x, k: x.gt(0) * k)
        values = (1, 1.0, True, 0.0, -0.0, float("nan"))
        return [fast(x, k) for x in batches() for k in values]

    compare(program, at_least=6 * (CALLS - 3))


def test_the_order_of_a_dict_is_part_of_the_signature():
    def program(wrap):
        fast = wrap(lambda parts: torch.cat([parts[key] for key in parts]) * parts["a"].sum())
        orders = ("ab", "ba") * CALLS
        return [fast({key: randn(4) for key in order}) for order in orders]

    compare(program)


def test_hundreds_of_tensors_go_in_and_out():
    def program(wrap):
        fast = wrap(lambda parts: [part + 1 for part in parts])
        return [fast([randn(1 + i % 7) for i in range(300)]) for _ in range(4)]

    compare(program)


@pytest.mark.parametrize("kind", ["method", "partial", "builtin", "callable object"])
def test_any_callable_is_a_target(kind):
    class Scale:
        factor = 3

        def __call__(self, x):
            return x.sin() * self.factor

    def program(wrap):
        targets = {
            "method": TwoBlocks().forward,
            "partial": functools.partial(torch.nn.functional.normalize, dim=0),
            "builtin": sum,
            "callable object": Scale(),
        }
        fast = wrap(targets[kind])
        return [fast(x) for x in batches()]

    compare(program)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_that_recurs_gets_a_graph(layout):
    def program(wrap):
        model = mlp()
        fast = wrap(lambda x: (model(x), x * 2, x.sum()))
        return [(fast(x), fast(LAYOUTS[layout]())) for x in batches()]

    compare(program, at_least=2 * (CALLS - 3))


def test_a_lazily_conjugated_input_is_not_mistaken_for_a_plain_one():
    def program(wrap):
        fast = wrap(lambda z: z.sin() * 2)
        return [(fast(z), fast(z.conj())) for z in batches(dtype=torch.complex64)]

    compare(program, replayed="somehow")


def test_empty_and_zero_dimensional_tensors_are_inputs_and_outputs():
    def program(wrap):
        fast = wrap(lambda x, k, rest: (torch.cat([x, rest]) * k, rest * k, x.sum()))
        return [fast(x, randn(()), randn(0, WIDTH)) for x in batches()]

    compare(program)


def test_an_empty_batch_between_full_ones_gives_an_empty_result():
    def program(wrap):
        fast = wrap(mlp())
        return [(fast(x), fast(x[:0])) for x in batches()]

    compare(program, replayed="somehow")


def test_channels_last_stays_channels_last():
    def program(wrap):
        fast = wrap(convnet()[:4].eval())
        formats = (torch.contiguous_format, torch.channels_last) * CALLS
        return [fast(randn(2, 3, 8, 8).contiguous(memory_format=f)) for f in formats]

    compare(program, at_least=2 * (CALLS - 3))


def test_every_dtype_is_copied_whole_at_odd_sizes():
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.complex128]

    def program(wrap):
        fast = wrap(lambda parts: [part.flip(0) for part in parts])
        return [fast([randn(37).abs().floor().to(d)[1:] for d in dtypes]) for _ in range(CALLS)]

    compare(program)


@pytest.mark.parametrize("layout", ["offset", "transposed", "some columns", "misaligned"])
def test_the_caller_sees_an_input_changed_in_place(layout):
    def program(wrap):
        fast, results = wrap(lambda x: x.mul_(2).sin()), []
        for _ in range(CALLS):
            x = LAYOUTS[layout]()
            version = x._version
            results.append((fast(x), x._base, x._version > version))
        return results

    compare(program)


def test_an_input_that_is_only_read_keeps_its_version():
    def program(wrap):
        fast = wrap(mlp())
        return [(fast(x), x, x._version) for x in batches()]

    compare(program)


def test_one_tensor_passed_twice_is_one_tensor():
    def program(wrap):
        fast = wrap(lambda a, b: a.add_(1) * b)
        pairs = zip(batches(), batches(), strict=True)
        return [(fast(a, a), fast(a, b), fast(b, b.view_as(b)), a, b) for a, b in pairs]

    compare(program, at_least=3 * (CALLS - 3))


def test_overlapping_inputs_see_each_others_changes():
    def program(wrap):
        fast = wrap(lambda a, b: a.add_(1) * b)
        return [(fast(x[:4], x[2:6]), fast(x[:4], x[4:]), x) for x in batches(rows=8)]

    compare(program)


def test_an_input_that_is_also_the_models_own_tensor_is_one_tensor():
    def program(wrap):
        own = randn(4, WIDTH)
        fast = wrap(lambda x: x.add_(1) * own)
        return [fast(x) for x in batches()] + [fast(own) for _ in range(CALLS)], own

    compare(program, replayed="somehow")


def test_an_output_that_is_a_view_of_an_input_aliases_that_input():
    def program(wrap):
        fast, results = wrap(lambda x: (x, x[1:, ::2], x.exp().sum())), []
        for x in batches():
            same, view, total = fast(x)
            view.fill_(7)
            results.append((same is x, view, total, x))
        return results

    compare(program)


def test_an_out_argument_is_filled():
    def program(wrap):
        fast = wrap(lambda x, out: torch.add(x.sin(), 1, out=out))
        pairs = zip(batches(), batches(), strict=True)
        return [(fast(x, out=out) is out, out) for x, out in pairs]

    compare(program)


def test_an_input_whose_shape_is_changed_in_place_keeps_the_new_shape():
    def program(wrap):
        model = TwoBlocks()
        fast = wrap(lambda x: model(x.unsqueeze_(0)))
        return [(fast(x), x) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="somehow")


@pytest.mark.parametrize(
    "change",
    [
        lambda batch, y: batch.update(out=y),
        lambda batch, y: batch.pop("x"),
        lambda batch, y: batch["history"].append(y),
        lambda batch, y: setattr(batch["record"], "left", y),
    ],
    ids=["key added", "key removed", "list appended to", "field assigned"],
)
def test_the_caller_sees_a_container_changed_by_the_call(change):
    def program(wrap):
        model = TwoBlocks()
        fast = wrap(lambda batch: change(batch, model(batch["x"])))
        given = [{"x": x, "history": [], "record": Batch(x, x)} for x in batches(SEGMENT_CALLS)]
        return [fast(batch) for batch in given], given

    compare(program)


@pytest.mark.parametrize("kind", ["grows", "counts"])
def test_a_cache_that_never_begins_again_leaves_segments(kind):
    calls = 300 if kind == "grows" else SEGMENT_CALLS

    class Decoder(TwoBlocks):
        def forward(self, x, cache):
            if kind == "grows":
                cache.keys = torch.cat([cache.keys, self.first(x)])
            else:
                cache.keys[cache.length] = self.first(x)[0]
                cache.length += 1
            return self.second(cache.keys.mean(0, keepdim=True))

    def program(wrap):
        fast, cache = wrap(Decoder()), SimpleNamespace(keys=randn(32, WIDTH), length=0)
        return [fast(x, cache) for x in batches(calls, rows=1)], vars(cache)

    compare(program, replayed="somehow")


def test_a_static_cache_is_replayed_and_never_mistaken_for_another():
    class Cache:
        def __init__(self):
            self.keys = randn(32, WIDTH)
            self.length = torch.zeros(1, dtype=torch.long, device=DEVICE)

    class Decoder(TwoBlocks):
        def forward(self, x, cache):
            cache.keys.index_copy_(0, cache.length, self.first(x))
            cache.length.add_(1)
            return self.second(cache.keys.mean(0)), cache

    def program(wrap):
        fast, results = wrap(Decoder()), []
        one, other = Cache(), Cache()
        for cache in (one, other, one, Cache()):
            with wrap.replaying():
                for x in batches(rows=1):
                    y, returned = fast(x, cache)
                    results.append((y, returned is cache))
        return results, vars(one), vars(other)

    compare(program)
