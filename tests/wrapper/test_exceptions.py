"""A call that raises, is interrupted or runs out of memory, in each phase of a wrapper."""

import gc

import pytest
import torch
from programs import DEVICE, ON_GPU, SEGMENT_CALLS, WIDTH, TwoBlocks, batches, compare, mlp, randn
from torch import nn

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")

PHASES = {"first call": 0, "observed": 1, "captured": 2, "replayed": 5}


def bad_value(hidden):
    raise ValueError("bad value")


def interrupt(hidden):
    raise KeyboardInterrupt("stop")


def bad_shape(hidden):
    return hidden @ hidden


def out_of_memory(hidden):
    return torch.empty(1 << 50, dtype=torch.uint8, device=hidden.device)


FAULTS = [bad_value, interrupt, bad_shape, out_of_memory]


class Faulty(TwoBlocks):
    """Changes its input and a buffer, and draws, before it may fail.

    It fails while `failing` is set. While `lurking` is, it fails on any stream but the default
    one, and so in the middle of a capture.
    """

    def __init__(self, fault, failing=False, lurking=False):
        super().__init__()
        self.fault, self.failing, self.lurking = fault, failing, lurking
        self.register_buffer("count", torch.zeros((), device=DEVICE))

    def forward(self, x):
        hidden = nn.functional.dropout(self.first(x.mul_(2)), 0.5)
        self.count.add_(1)
        if self.failing or self.lurking and torch.cuda.current_stream().cuda_stream != 0:
            self.fault(hidden)
        return nn.functional.dropout(self.second(hidden), 0.5)


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except (Exception, KeyboardInterrupt) as error:
        return type(error), str(error)[:18]


def stream_state():
    if not ON_GPU:
        return None
    return torch.cuda.current_stream().cuda_stream, torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_call_leaves_what_eager_leaves_and_the_next_works(fault, phase):
    def program(wrap):
        lurks = wrap.graphing and phase == "captured" and fault is not out_of_memory
        model, results = Faulty(fault, lurking=lurks), []
        fast = wrap(model)
        results += [fast(x) for x in batches(PHASES[phase])]
        model.failing = not model.lurking
        x = randn(4, WIDTH)
        error = outcome(fast, x)
        assert isinstance(error, tuple), "the call did not raise"
        model.failing = model.lurking = False
        results += [error, x, model.count.clone(), stream_state(), randn(3)]
        with wrap.replaying():
            return results + [fast(x) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="somehow")


def test_a_call_whose_capture_alone_runs_out_of_memory_is_made_eagerly():
    def program(wrap):
        model = Faulty(out_of_memory, lurking=wrap.graphing)
        fast = wrap(model)
        return [fast(x) for x in batches(PHASES["captured"] + 1)], model.count, randn(3)

    compare(program, replayed="never")


def test_a_call_that_always_raises_raises_every_time():
    def program(wrap):
        model = Faulty(bad_value, failing=True)
        fast = wrap(model, strict=True)
        return [outcome(fast, x) for x in batches()], model.count

    compare(program, replayed=None)


def test_bad_arguments_get_eagers_errors_and_cost_no_graph():
    def program(wrap):
        fast = wrap(mlp())
        results = [fast(x) for x in batches()]
        for arguments in [(randn(4, 3),), (randn(4, WIDTH).double(),), ("text",), ()]:
            results += [outcome(fast, *arguments) for _ in range(4)]
        with wrap.replaying():
            return [*results, fast(randn(4, WIDTH))]

    compare(program, replayed="somehow")


def test_an_exception_that_the_call_handles_does_not_prevent_its_capture():
    class Careful(TwoBlocks):
        def between(self, hidden):
            try:
                return hidden.t().view(-1)
            except RuntimeError:
                return hidden.sin()

    def program(wrap):
        fast = wrap(Careful())
        return [fast(x) for x in batches()]

    compare(program)


def test_a_check_on_values_raises_on_exactly_the_calls_that_fail_it():
    class Checked(TwoBlocks):
        def between(self, hidden):
            if hidden.isnan().any():
                raise FloatingPointError("not a number")
            return hidden

    def program(wrap):
        fast, inputs = wrap(Checked()), batches(SEGMENT_CALLS)
        for i in (2, 7, 20):
            inputs[i][0, 0] = torch.nan
        return [outcome(fast, x) for x in inputs]

    compare(program, at_least=SEGMENT_CALLS - 6)


def test_the_traceback_reaches_the_line_that_raised():
    fast = cg.graphed(Faulty(bad_value, lurking=ON_GPU))
    for x in batches(PHASES["captured"]):
        fast(x)
    fast.failing = not ON_GPU
    with pytest.raises(ValueError, match="bad value") as caught:
        fast(x)
    assert caught.traceback[-1].name == "bad_value"


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning")
def test_failed_captures_leak_no_memory():
    def reserved_after_failed_captures():
        for fault in FAULTS:
            fast = cg.graphed(Faulty(fault, lurking=True))
            for x in batches(PHASES["captured"]):
                fast(x)
            assert isinstance(outcome(fast, x), tuple) == (fault is not out_of_memory)
        torch.cuda.synchronize()
        del fast, x
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    first = reserved_after_failed_captures()
    assert reserved_after_failed_captures() <= first
