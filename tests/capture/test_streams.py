"""Streams, events and generators that a call shares with its caller."""

import ctypes

import pytest
import torch
from programs import CALLS, DEVICE, WIDTH, batches, compare, mlp, randn, run_in_fresh_process
from torch import nn

import torch_cudagraph_ext as cg

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_grad")]

DELAY = 20_000_000  # GPU cycles: far longer than the host needs for a call.


def test_another_stream_may_wait_for_an_event_that_the_call_recorded():
    def program(wrap):
        done, side, saved, seen = torch.cuda.Event(), torch.cuda.Stream(), randn(4, WIDTH), []

        def call(x):
            saved.copy_(x.exp())
            done.record()

        fast = wrap(call)
        for x in batches():
            torch.cuda._sleep(DELAY)
            fast(x)
            with torch.cuda.stream(side):
                side.wait_event(done)
                seen.append(saved.clone())
            torch.cuda.synchronize()
        return seen

    compare(program, replayed=None)


@pytest.mark.parametrize("wait", ["for an event", "for the stream"])
def test_the_call_may_wait_for_what_its_caller_queued_on_another_stream(wait):
    def program(wrap):
        ready, side, staged, results = torch.cuda.Event(), torch.cuda.Stream(), randn(4, WIDTH), []

        def call(x):
            main = torch.cuda.current_stream()
            main.wait_event(ready) if wait == "for an event" else main.wait_stream(side)
            return (x + staged).sin()

        fast = wrap(call)
        for x in batches():
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                torch.cuda._sleep(DELAY)
                staged.copy_(x)
                ready.record()
            results.append(fast(x))
        return results

    compare(program, replayed=None)


def test_an_event_that_stays_inside_the_call_is_replayed():
    def program(wrap):
        side = torch.cuda.Stream()

        def call(x):
            main = torch.cuda.current_stream()
            side.wait_event(main.record_event())
            with torch.cuda.stream(side):
                left = x.sin()
            right = x.cos()
            main.wait_event(side.record_event())
            return left + right

        fast = wrap(call)
        return [fast(x) for x in batches()]

    compare(program)


@pytest.mark.parametrize("forks", [True, False])
def test_what_the_call_leaves_on_a_side_stream_is_in_order_there(forks):
    def program(wrap):
        side, total, seen = torch.cuda.Stream(), torch.zeros(WIDTH, device=DEVICE), []

        def call(x):
            if forks:
                side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                total.mul_(2).add_(1)
            return x.sin()

        fast = wrap(call)
        for x in batches():
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                torch.cuda._sleep(DELAY)
                total.add_(3)
            result = fast(x)
            with torch.cuda.stream(side):
                seen.append((result, total.clone()))
        torch.cuda.synchronize()
        return seen

    compare(program, replayed=None)


def test_a_call_may_leave_another_stream_current():
    def program(wrap):
        main, side, results = torch.cuda.current_stream(), torch.cuda.Stream(), []

        def call(x):
            result = x.sin()
            torch.cuda.set_stream(side)
            return result

        fast = wrap(call)
        for x in batches():
            results.append((fast(x), torch.cuda.current_stream() == side))
            torch.cuda.set_stream(main)
        return results

    compare(program, replayed=None)


def destroy_streams_after_use():
    def program(wrap):
        fast, runtime, results = wrap(mlp()), torch.cuda.cudart(), []
        for _ in range(3):
            handle, inputs = ctypes.c_void_p(), batches()
            torch.cuda.check_error(runtime.cudaStreamCreate(ctypes.addressof(handle)))
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)), torch.no_grad():
                results += [fast(x).cpu() for x in inputs]
            torch.cuda.check_error(runtime.cudaStreamDestroy(handle.value))
        with torch.no_grad():
            return results + [fast(x) for x in inputs]

    compare(program, at_least=3 * CALLS)


def test_a_callers_stream_may_be_destroyed_also_if_the_capture_was_on_it():
    run_in_fresh_process(destroy_streams_after_use)


def call_in_a_green_context():
    from torch.cuda.green_contexts import GreenContext

    fast, x = cg.graphed(lambda x: x.sin().exp()), randn(4, WIDTH)
    expected = [fast(x) for _ in range(CALLS)]
    replays = cg.explain(fast).replays
    torch.cuda.synchronize()
    share = GreenContext.create(16, x.device.index)
    with torch.cuda.stream(share.Stream()):
        assert all(torch.equal(fast(x), it) for it in expected)
    assert cg.explain(fast).replays == replays > 0
    assert "green context" in str(cg.explain(fast))


def test_a_graph_is_not_launched_in_a_green_context():
    run_in_fresh_process(call_in_a_green_context)


def swap_generator_states(where):
    def program(wrap):
        torch.cuda.init()
        default = torch.cuda.default_generators[0]
        states = default.graphsafe_get_state(), torch.Generator(DEVICE).manual_seed(1)

        def call(x, turn):
            if turn is not None:
                default.graphsafe_set_state(states[turn])
            return nn.functional.dropout(x.sin(), 0.5)

        fast, results = wrap(call), []
        for index, x in enumerate(batches(4 * CALLS)):
            turn = index // CALLS % 2
            if where == "outside":
                default.graphsafe_set_state(states[turn])
            results.append(fast(x, turn if where == "inside" else None))
        default.graphsafe_set_state(states[0])
        return results, randn(3), randn(3, generator=states[1])

    compare(program, replayed=None)


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_draw_uses_the_state_that_was_swapped_in(where):
    run_in_fresh_process(swap_generator_states, where)


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("directly", [False, True])
def test_a_call_that_asks_whether_it_is_captured_takes_eagers_path(reads, directly):
    ask_cuda, ask_torch = (
        torch._C._cuda_isCurrentStreamCapturing,
        torch.cuda.is_current_stream_capturing,
    )

    def call(x):
        hidden = x.sin() if (ask_cuda() if directly else ask_torch()) else x.cos()
        return hidden * hidden.max().item() if reads else hidden

    def program(wrap):
        fast = wrap(call)
        return [fast(x) for x in batches(2 * CALLS)]

    compare(program, replayed="never" if reads or directly else "whole")
