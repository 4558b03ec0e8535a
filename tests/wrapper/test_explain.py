"""What a wrapper tells its user, and the controls that it offers."""

import inspect
import json
import time
import warnings

import pytest
import torch
from programs import (
    CALLS,
    SEGMENT_CALLS,
    TwoBlocks,
    assert_same_bits,
    batches,
    compare,
    mlp,
    randn,
)
from torch import nn

import torch_cudagraph_ext as cg

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning"),
]


class Reads(TwoBlocks):
    def between(self, hidden):
        return hidden / hidden.abs().max().item()  # The cause.


class Uploads(TwoBlocks):
    def between(self, hidden):
        return hidden * torch.ones(4096).to(hidden.device)[0]  # The cause.


class Counts(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.visits = 0

    def between(self, hidden):
        self.visits = self.visits * 2 + 1  # The cause.
        return hidden


def line_of_the_cause(kind):
    lines, first = inspect.getsourcelines(kind.between)
    offset = next(i for i, line in enumerate(lines) if "The cause" in line)
    return f"test_explain.py:{first + offset}"


def called(fast, count=CALLS, rows=4):
    for x in batches(count, rows=rows):
        fast(x)
    return fast


def test_a_wrapper_that_was_never_called_says_so():
    report = cg.explain(cg.graphed(mlp()))
    assert (report.calls, report.replays, len(report.reasons)) == (0, 0, 0)
    assert "never called" in str(report)


def test_a_report_has_the_wrappers_name_as_it_was_given():
    name = 'encoder "{0}" %s é'
    report = cg.explain(called(cg.graphed(mlp(), name=name)))
    assert name in str(report)
    assert report.calls == CALLS


def test_a_report_is_a_snapshot():
    fast = called(cg.graphed(mlp()), 2)
    report = cg.explain(fast)
    called(fast, 3)
    assert (report.calls, cg.explain(fast).calls) == (2, 5)


@pytest.mark.gpu
@pytest.mark.parametrize("warmup", [1, 2, 5])
def test_the_call_after_the_warm_up_is_the_first_to_launch_a_graph(warmup):
    fast = called(cg.graphed(mlp(), warmup=warmup), warmup)
    assert (cg.explain(fast).replays, len(cg.graphs(fast))) == (0, 0)
    report = cg.explain(called(fast, 3))
    assert (report.calls, report.replays) == (warmup + 3, 3), str(report)
    assert [(s.module, s.graphs, s.replays) for s in report.segments] == [("", 1, 3)]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Reads, Uploads, Counts])
def test_a_reason_gives_the_module_the_cause_the_line_and_a_remedy(kind):
    model = nn.ModuleDict({"body": kind(), "head": mlp()})
    fast = cg.graphed(nn.Sequential(model.body, model.head))
    report = cg.explain(called(fast, SEGMENT_CALLS))
    line = line_of_the_cause(kind)
    reasons = [r for r in report.reasons if r.module == "0" and r.location.endswith(line)]
    assert len(reasons) == 1, str(report)
    (reason,) = reasons
    assert {Reads: "GPU", Uploads: "CPU", Counts: "visits"}[kind] in reason.cause
    assert reason.remedy
    assert line in str(report) and "0.first" in str(report)
    assert report.replays <= report.calls == SEGMENT_CALLS


@pytest.mark.gpu
def test_a_model_that_gains_nothing_is_not_flattered_and_its_dearest_reason_comes_first():
    class Sleeps(TwoBlocks):
        def between(self, hidden):
            time.sleep(0.1)
            return hidden

    fast = called(cg.graphed(nn.Sequential(Reads(), Sleeps())), SEGMENT_CALLS)
    report = cg.explain(fast)
    assert report.replays > 0 and 0 < report.time_in_graphs < 0.5
    assert (report.reasons[0].module, report.reasons[-1].module) == ("1", "0"), report
    assert report.reasons[0].seconds > 1


@pytest.mark.gpu
def test_a_call_step_does_not_count_as_time_in_graphs():
    rest = cg.eager(lambda: time.sleep(0.1))
    report = cg.explain(called(cg.graphed(lambda x: (x.sin(), rest())), SEGMENT_CALLS))
    assert report.replays > CALLS and 0 < report.time_in_graphs < 0.5


@pytest.mark.gpu
def test_a_report_gives_the_memory_held_and_what_was_fused():
    fast = called(cg.graphed(lambda x: x.sin().cos().exp()))
    for _ in range(2):
        cg.settle(called(fast))
    report = cg.explain(fast)
    assert (report.node_count, report.launched_node_count) == (3, 1)
    assert report.memory_bytes > cg.graphs(fast)[0].statistics().memory_bytes
    assert "launch 1 nodes for the 3" in str(report)


@pytest.mark.gpu
def test_a_reason_that_no_line_has_caused_gives_the_one_that_made_the_wrapper():
    line = inspect.currentframe().f_lineno + 1
    fast = cg.graphed(mlp())
    for rows in range(1, 400):
        called(fast, 1, rows)
    (reason,) = cg.explain(fast).reasons
    assert reason.location.endswith(f"test_explain.py:{line}")


def test_a_model_that_contains_wrappers_is_explained_as_one():
    shared = cg.graphed(mlp())
    model = nn.Sequential(shared, nn.Sequential(cg.graphed(Reads()), shared))
    model.add_module("unused", None)
    for x in batches(SEGMENT_CALLS):
        model[1](model[0](x))
    report = cg.explain(model)
    assert (report.name, report.calls) == ("Sequential", 3 * SEGMENT_CALLS)
    if torch.cuda.is_available():
        assert {it.module for it in report.segments} == {"0", "1.0.first", "1.0.second"}
        assert [it.module for it in report.reasons] == ["1.0"]


def test_a_report_is_plain_data():
    fields = json.loads(json.dumps(cg.explain(called(cg.graphed(Reads()))).as_dict()))
    assert fields["calls"] == CALLS and {"reasons", "time_in_graphs"} <= set(fields)


@pytest.mark.gpu
def test_a_fallback_warns_once_per_cause():
    fast = cg.graphed(Reads())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (2, 3):
            called(fast, SEGMENT_CALLS, rows)
    (warning,) = [w for w in caught if w.category is cg.FallbackWarning]
    assert line_of_the_cause(Reads) in str(warning.message)


@pytest.mark.gpu
def test_a_fallback_warning_that_is_made_an_error_leaves_the_wrapper_usable():
    model = Reads()
    fast = cg.graphed(model)
    with warnings.catch_warnings(), pytest.raises(cg.FallbackWarning):
        warnings.simplefilter("error", cg.FallbackWarning)
        called(fast)
    for x in batches(SEGMENT_CALLS):
        assert_same_bits(fast(x), model(x))


@pytest.mark.filterwarnings("error::torch_cudagraph_ext.FallbackWarning")
def test_a_call_that_is_captured_whole_neither_warns_nor_fails_when_strict():
    assert not cg.explain(called(cg.graphed(mlp(), strict=True))).reasons


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Reads, Uploads, Counts])
def test_strict_raises_with_the_line_and_leaves_the_gpu_usable(kind):
    fast = cg.graphed(kind(), strict=True)
    for _ in range(2):
        with pytest.raises(cg.CaptureError, match=line_of_the_cause(kind)):
            called(fast)
    assert not torch.cuda.is_current_stream_capturing()
    assert cg.explain(called(cg.graphed(nn.Sequential(mlp(), nn.Dropout())))).replays > 0


def test_the_errors_and_the_warning_have_their_stated_bases():
    assert issubclass(cg.CaptureError, cg.GraphError)
    assert issubclass(cg.GraphError, RuntimeError)
    assert issubclass(cg.FallbackWarning, Warning)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [TwoBlocks, Reads])
def test_a_frozen_wrapper_replays_what_it_has_and_captures_nothing_until_reset(kind):
    fast = called(cg.graphed(kind()), SEGMENT_CALLS)
    cg.freeze(fast)
    graphs, replays = len(cg.graphs(fast)), cg.explain(fast).replays
    called(called(fast, SEGMENT_CALLS, rows=7), 3)
    assert (len(cg.graphs(fast)), cg.explain(fast).replays) == (graphs, replays + 3)
    cg.reset(fast)
    assert not cg.graphs(fast)
    assert len(cg.graphs(called(fast, SEGMENT_CALLS, rows=7))) == graphs


def test_a_frozen_wrapper_still_sees_a_replaced_weight():
    def program(wrap):
        fast = called(wrap(mlp()))
        if wrap.wraps:
            cg.freeze(fast)
        fast[0].bias = nn.Parameter(randn(32))
        return [fast(x) for x in batches()]

    compare(program, replayed="somehow")


@pytest.mark.gpu
def test_graphs_lists_a_wrappers_graphs_and_every_live_one():
    fast = cg.graphed(mlp(), name="listed")
    called(called(fast, rows=2), rows=3)
    names = {graph.name for graph in cg.graphs(fast)}
    assert len(names) == 2 and all("listed" in name for name in names)
    assert names <= {graph.name for graph in cg.graphs()}


def test_unwrap_gives_the_original():
    model = mlp()
    for target in (model, model.forward, torch.sin):
        assert cg.unwrap(cg.graphed(target)) is target


@pytest.mark.parametrize("control", [cg.explain, cg.freeze, cg.reset, cg.graphs])
def test_a_control_refuses_what_is_not_a_wrapper(control):
    with pytest.raises(TypeError, match="graphed"):
        control(mlp())


@pytest.mark.parametrize("target", [3, "model", torch.ones(2)])
def test_a_target_must_be_callable(target):
    with pytest.raises(TypeError, match=type(target).__name__):
        cg.graphed(target)


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("warmup", 0, ValueError),
        ("warmup", 1.5, TypeError),
        ("max_graphs", -1, ValueError),
        ("max_graphs", "many", TypeError),
        ("max_memory", -1, ValueError),
        ("max_memory", "1GB", TypeError),
        ("name", 3, TypeError),
        ("attributes", [3], TypeError),
        ("warm_up", 2, TypeError),
    ],
)
def test_a_bad_option_is_named(option, value, error):
    with pytest.raises(error, match=option):
        cg.graphed(mlp(), **{option: value})
