"""Python side effects, reads from the GPU, and data from the CPU."""

import collections
import itertools
import logging
import random
import warnings

import numpy as np
import pytest
import torch
from programs import DEVICE, SEGMENT_CALLS, WIDTH, TwoBlocks, batches, compare, mlp, randn
from torch import nn

pytestmark = pytest.mark.usefixtures("no_grad")

TOTAL = 0


class Hazard(TwoBlocks):
    """Runs `act(self, hidden)` between its blocks, and goes on with a tensor if that gives one."""

    def __init__(self, act):
        super().__init__()
        self.act = act
        self.count = 0
        self.features = None
        self.history = []
        self.tally = collections.Counter()
        self.window = collections.deque(maxlen=3)
        self.ticks = itertools.count()
        self.schedule = iter([0.1 * i for i in range(100)])
        self.steps = (i * i for i in range(100))
        self.python_generator = random.Random(1)
        self.numpy_generator = np.random.default_rng(1)
        self.array = np.zeros(2)
        self.on_cpu = torch.zeros(WIDTH)
        self.register_buffer("average", randn(WIDTH))

    def between(self, hidden):
        result = self.act(self, hidden)
        return result if isinstance(result, torch.Tensor) else hidden

    def observable(self):
        names = ["count", "features", "history", "tally", "window", "array", "on_cpu", "average"]
        return {name: getattr(self, name) for name in names}


def compare_hazard(act, replayed="segments", read=lambda: None):
    def program(wrap):
        model = Hazard(act)
        fast = wrap(model)
        results = [fast(x) for x in batches(SEGMENT_CALLS)]
        return results, model.observable(), read(), random.random(), np.random.rand(), randn(2)

    return compare(program, replayed=replayed)


EFFECTS = {
    "a counter": lambda m, h: setattr(m, "count", m.count + 1),
    "features kept": lambda m, h: setattr(m, "features", h),
    "a list appended to": lambda m, h: m.history.append(h),
    "a dict counted in": lambda m, h: m.tally.update(["calls"]),
    "a bounded deque": lambda m, h: m.window.append(h),
    "a buffer rebound": lambda m, h: setattr(m, "average", 0.9 * m.average + 0.1 * h.mean(0)),
    "a numpy array counted in": lambda m, h: np.add(m.array, 1, out=m.array),
    "a CPU tensor counted in": lambda m, h: (m.on_cpu.add_(1), h)[1],
    "itertools.count": lambda m, h: h * next(m.ticks),
    "a list's iterator": lambda m, h: h * next(m.schedule),
    "a Python generator": lambda m, h: h * next(m.steps),
    "random": lambda m, h: h * random.random(),
    "random that rarely matters": lambda m, h: -h if random.random() < 0.15 else h,
    "random.Random": lambda m, h: -h if m.python_generator.random() < 0.15 else h,
    "numpy.random": lambda m, h: -h if np.random.rand() < 0.15 else h,
    "a numpy generator": lambda m, h: -h if m.numpy_generator.random() < 0.15 else h,
    "a draw on the CPU": lambda m, h: -h if torch.rand(()) < 0.15 else h,
}

READS = {
    "item": lambda m, h: h / h.abs().max().item(),
    "float": lambda m, h: h * float(h[0, 0]),
    "if": lambda m, h: h if h[0, 0] > h[1, 0] else -h,
    "boolean mask": lambda m, h: h + h[h > 0].sum(),
    "assignment by mask": lambda m, h: h.index_put((h > 0,), h[h > 0] * 2),
    "nonzero": lambda m, h: h * len(h.relu().nonzero()),
    "where": lambda m, h: h * len(torch.where(h > 0)[0]),
    "masked_select": lambda m, h: h + h.masked_select(h > 0).sum(),
    "unique": lambda m, h: h * len((h * 20).round().unique()),
    "tolist": lambda m, h: h * h[0].tolist()[1],
    "numpy": lambda m, h: h * float(h.cpu().numpy().max()),
    "equal": lambda m, h: h if torch.equal(h[0, :1] > 0, h[1, :1] > 0) else -h,
    "allclose": lambda m, h: h if torch.allclose(h[0], h[1], atol=0.5) else -h,
    "a tensor as a size": lambda m, h: h + h[:, : h[0].argmax() + 1].sum(),
    "repeat_interleave": lambda m, h: h + h[0].repeat_interleave(h[1].gt(0).long()).sum(),
    "bincount": lambda m, h: h * len(h.argmax(1).bincount()),
    "linalg.inv": lambda m, h: torch.linalg.inv(h @ h.t()) @ h,
    # They are on by default, but only until some test of this process has used torch.compile.
    "a distribution's checks": lambda m, h: torch.distributions.Normal(
        h, h.exp(), validate_args=True
    ).rsample(),
}

UPLOADS = {
    "torch.tensor": lambda m, h: h * torch.tensor([2.0], device=DEVICE),
    "as_tensor of an array": lambda m, h: h * torch.as_tensor(m.array, device=DEVICE)[0].float(),
    "to": lambda m, h: h + m.on_cpu.to(DEVICE),
    "made on the CPU": lambda m, h: h + torch.arange(WIDTH).to(DEVICE),
    "a list as an index": lambda m, h: h[[3, 0, 2, 1]],
    "a CPU tensor as an index": lambda m, h: h[:, m.on_cpu.argsort(stable=True)],
    "a CPU scalar as an operand": lambda m, h: h * m.on_cpu[0],
    "item of a CPU tensor": lambda m, h: h * m.on_cpu[0].item(),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_side_effect_happens_on_every_call(effect):
    compare_hazard(EFFECTS[effect], replayed="somehow")


def test_a_global_a_cell_and_a_class_attribute_count_every_call():
    def program(wrap):
        global TOTAL
        TOTAL = cell = 0

        class Counted:
            calls = 0

        def count_in_global(model, hidden):
            global TOTAL
            TOTAL += 1

        def count_in_cell(model, hidden):
            nonlocal cell
            cell += 1

        def count_in_class(model, hidden):
            Counted.calls += 1

        wrappers = [wrap(Hazard(act)) for act in (count_in_global, count_in_cell, count_in_class)]
        results = [fast(x) for fast in wrappers for x in batches(SEGMENT_CALLS)]
        return results, TOTAL, cell, Counted.calls

    compare(program, replayed="somehow")


def test_a_flag_that_the_call_sets_and_the_caller_clears_is_set_every_time():
    def program(wrap):
        model, results = Hazard(lambda m, h: setattr(m, "count", 1)), []
        fast = wrap(model)
        for i, x in enumerate(batches(SEGMENT_CALLS)):
            if i % 5 == 4:
                model.count = 0
            results.append((fast(x), model.count))
        return results

    compare(program, replayed="somehow")


def test_a_table_built_by_the_first_call_does_not_prevent_a_whole_capture():
    def add_table(model, hidden):
        if model.features is None:
            model.features = torch.arange(WIDTH).to(DEVICE)
        return hidden + model.features

    compare_hazard(add_table, replayed="whole")


def test_a_buffer_updated_in_place_does_not_prevent_a_whole_capture():
    compare_hazard(lambda m, h: h - m.average.lerp_(h.mean(0), 0.1), replayed="whole")


@pytest.mark.parametrize("what", ["text", "a tensor"])
def test_print_prints_on_every_call(what, capsys):
    act = (lambda m, h: print("here")) if what == "text" else (lambda m, h: print(h[0, :2]))
    compare_hazard(act, read=lambda: capsys.readouterr().out)


def test_a_log_record_is_made_on_every_call(caplog):
    def read():
        messages = list(caplog.messages)
        caplog.clear()
        return messages

    compare_hazard(lambda m, h: logging.getLogger("model").warning("here"), read=read)


def test_a_warning_of_the_model_reaches_the_caller():
    def program(wrap):
        fast = wrap(Hazard(lambda m, h: warnings.warn("old model", stacklevel=1)))
        with pytest.warns(UserWarning, match="old model"):
            return [fast(x) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="somehow")


HOOKS = {
    "on the root": lambda m, keep: m.register_forward_hook(lambda _, x, y: keep(y)),
    "on a child": lambda m, keep: m.first.register_forward_hook(lambda _, x, y: keep(y)),
    "on a leaf": lambda m, keep: m.first[1].register_forward_hook(lambda _, x, y: keep(y)),
    "before a child": lambda m, keep: m.second.register_forward_pre_hook(lambda _, x: keep(x)),
    "with keywords": lambda m, keep: m.second.register_forward_pre_hook(
        lambda _, x, keywords: keep((x, keywords)), with_kwargs=True
    ),
    "global": lambda m, keep: nn.modules.module.register_module_forward_hook(
        lambda module, x, y: keep(y) if module is m.first else None
    ),
}


@pytest.mark.parametrize("calls_before", [0, 1, 2, 6])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_added_at_any_time_runs_until_it_is_removed(hook, calls_before):
    def program(wrap):
        model, seen = TwoBlocks(), []
        fast = wrap(model)
        results = [fast(x) for x in batches(calls_before)]
        # Every module runs a global hook, and so reads the list that it grows.
        with HOOKS[hook](model, seen.append), wrap.replaying(0 if hook == "global" else 1):
            results += [fast(x) for x in batches(SEGMENT_CALLS)]
        with wrap.replaying():
            results += [fast(x) for x in batches(3 * SEGMENT_CALLS if hook == "global" else 6)]
        assert len(seen) == SEGMENT_CALLS
        return results, seen

    compare(program, replayed="somehow")


def test_a_hook_that_changes_the_result_is_seen_coming_and_going():
    def program(wrap):
        model = TwoBlocks()
        fast = wrap(model)
        results = [fast(x) for x in batches()]
        with model.first.register_forward_hook(lambda _, x, y: y * 2), wrap.replaying():
            results += [fast(x) for x in batches(SEGMENT_CALLS)]
        return results + [fast(x) for x in batches()]

    compare(program, replayed="somehow")


@pytest.mark.parametrize("read", READS)
def test_a_read_from_the_gpu_gets_this_calls_value(read):
    compare_hazard(READS[read], replayed="somehow")


def test_a_read_deep_in_the_model_leaves_the_largest_pieces_as_segments():
    def program(wrap):
        fast = wrap(nn.Sequential(TwoBlocks(), Hazard(READS["item"])))
        return [fast(x) for x in batches(SEGMENT_CALLS)]

    wrap = compare(program, replayed="segments")
    if wrap.graphing:
        replayed = {segment.module for segment in wrap.report.segments if segment.replays}
        assert replayed == {"0", "1.first", "1.second"}, wrap.explanation()


def test_a_loop_that_ends_on_a_value_runs_as_often_as_in_eager():
    def program(wrap):
        cell = mlp()

        def refine(x):
            budget = x.abs().max()
            while budget > 0.5:
                x, budget = cell(x), budget / 1.5
            return x

        fast = wrap(refine)
        return [fast(x) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="somehow")


def test_segments_of_a_changed_model_are_captured_again():
    def program(wrap):
        model = Hazard(READS["item"])
        fast = wrap(model)
        results = [fast(x) for x in batches(SEGMENT_CALLS)]
        model.first, model.second[1] = mlp(), nn.ReLU()
        with wrap.replaying():
            return results + [fast(x) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="segments")


@pytest.mark.gpu
def test_a_stream_synchronized_in_forward_leaves_segments():
    compare_hazard(lambda m, h: torch.cuda.current_stream().synchronize())


@pytest.mark.parametrize("upload", UPLOADS)
def test_data_from_the_cpu_is_never_stale(upload):
    def program(wrap):
        model, results = Hazard(UPLOADS[upload]), []
        fast = wrap(model)
        for i, x in enumerate(batches(SEGMENT_CALLS)):
            if i > SEGMENT_CALLS // 2:
                # Through NumPy, so that no version counter gives the change away.
                model.on_cpu.numpy()[:] = np.random.rand(WIDTH)
                model.array[0] = i
            results.append(fast(x))
        return results

    compare(program, replayed="somehow")


@pytest.mark.parametrize("scalar", [torch.tensor, np.float32, np.array])
def test_a_scalar_argument_on_the_cpu_is_never_stale(scalar):
    class Scaled(TwoBlocks):
        def forward(self, x, scale):
            scale = scale if isinstance(scale, torch.Tensor) else float(scale)
            return self.second(self.first(x) * scale)

    def program(wrap):
        fast = wrap(Scaled())
        values = [2.0] * SEGMENT_CALLS + [3.0, 4.0, 2.0]
        return [fast(randn(4, WIDTH), scalar(value)) for value in values]

    compare(program, replayed="segments" if scalar is torch.tensor else "somehow")


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_pinned_buffer_is_never_stale(direction):
    def upload(model, hidden):
        return hidden + model.on_cpu.to(DEVICE, non_blocking=True)

    def download(model, hidden):
        model.on_cpu.copy_(hidden[0], non_blocking=True)

    def program(wrap):
        model, results = Hazard(upload if direction == "upload" else download), []
        model.on_cpu = model.on_cpu.pin_memory()
        fast = wrap(model)
        for x in batches(SEGMENT_CALLS):
            model.on_cpu.normal_()
            y = fast(x)
            torch.cuda.synchronize()
            results.append((y, model.on_cpu.clone()))
        return results

    compare(program, replayed="segments")
