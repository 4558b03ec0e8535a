"""Which children of a call that falls back are intercepted, and when."""

import pytest
from programs import SEGMENT_CALLS, Reads, batches, compare, mlp
from torch import nn

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._segments import TargetInfo

pytestmark = pytest.mark.usefixtures("no_grad")


def info_of(module):
    return TargetInfo(cg.graphed(module)._cg_engine, module, module, "", hooks=True)


def run_intercepted(info, call):
    interceptions = info.intercept(False)
    return call(), info.stop_intercepting(interceptions)


def test_intercepting_is_worthwhile_once_any_call_has_been_caught():
    model, (x,) = Reads(), batches(1)
    info, attributes = info_of(model), set(vars(model.first))
    calls = [lambda: None, lambda: model(x), lambda: None]
    assert [run_intercepted(info, call)[1] for call in calls] == [False, True, True]
    assert set(vars(model.first)) == attributes


def test_a_hooked_module_runs_the_forward_that_its_class_has_now(monkeypatch):
    model, (x,) = Reads(), batches(1)
    model.register_forward_hook(lambda *_: None)
    info = info_of(model)
    assert run_intercepted(info, lambda: model(x))[1]
    monkeypatch.setattr(Reads, "forward", lambda self, x: "patched")
    assert run_intercepted(info, lambda: model(x))[0] == "patched"


class Logged(Reads):
    """Its hook cannot be captured, and its forward can."""

    def __init__(self):
        super().__init__()
        self.register_forward_hook(lambda module, _, output: output + output.sum().item())

    def between(self, hidden):
        return hidden


def test_a_segment_follows_its_class_to_another_forward():
    def program(wrap):
        fast = wrap(Logged())
        results = [fast(x) for x in batches(SEGMENT_CALLS)]
        with pytest.MonkeyPatch.context() as patch, wrap.replaying():
            patch.setattr(Logged, "forward", lambda self, x: self.first(self.second(x)))
            return results, [fast(x) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="segments")


def test_replaced_children_are_used_at_once_and_replayed_soon():
    def program(wrap):
        model = Reads()
        fast = wrap(model)
        results = [fast(x) for x in batches(SEGMENT_CALLS)]
        model.first, model.second = mlp(), mlp()
        results += [fast(x) for x in batches(SEGMENT_CALLS)]
        with wrap.replaying(4):
            return results, [fast(x) for x in batches(4)]

    compare(program, replayed="segments")


class Debugged(Reads):
    debug = True

    def between(self, hidden):
        return super().between(hidden) if self.debug else hidden


def test_a_call_that_has_long_run_as_segments_is_captured_whole_once_its_cause_is_gone():
    def program(wrap):
        model = Debugged()
        fast = wrap(model)
        results = [fast(x) for x in batches(100)]
        model.debug = False
        return results, [fast(x) for x in batches(SEGMENT_CALLS)]

    wrap = compare(program, replayed="somehow")
    if wrap.graphing:
        assert "" in {segment.module for segment in wrap.report.segments}, wrap.explanation()


class Scales(nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


@pytest.mark.gpu
def test_a_child_that_is_never_called_does_not_keep_the_wrapper_looking(monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = Scales(), mlp()

        def forward(self, x):
            return self.used(x)

    looks, intercept = [], TargetInfo.intercept
    monkeypatch.setattr(
        TargetInfo, "intercept", lambda *given: looks.append(given) or intercept(*given)
    )

    def program(wrap):
        fast = wrap(Model())
        results = [fast(x) for x in batches(100)]
        looks.clear()
        return results, [fast(x) for x in batches(100)]

    compare(program, replayed="never")
    assert 0 < len(looks) < 25
