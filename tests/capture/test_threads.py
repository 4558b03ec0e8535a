"""Other threads and other streams."""

import contextlib
import gc
import threading
from concurrent.futures import Future

import pytest
import torch
from programs import CALLS, SEGMENT_CALLS, WIDTH, Reads, TwoBlocks, batches, compare, mlp, randn
from torch import nn
from torch.utils.data import DataLoader

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")

TIMEOUT = 60
# GPU cycles: long enough that work which does not wait for it reads stale data.
DELAY = 2_000_000


@pytest.fixture
def no_collector_callbacks():
    """Hypothesis leaves one that sets a global, which rightly keeps a collecting call eager."""
    callbacks = gc.callbacks.copy()
    gc.callbacks.clear()
    yield
    gc.callbacks.extend(callbacks)


def start(work, *arguments):
    """Runs `work` on a daemon thread, so that a hang fails the test and not the whole run."""
    future = Future()

    def run():
        try:
            with torch.no_grad():
                future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextlib.contextmanager
def repeated_on_another_thread(work):
    stop, running = threading.Event(), threading.Event()

    def repeat():
        try:
            while not stop.wait(0.0002):
                work()
                running.set()
        finally:
            running.set()

    future = start(repeat)
    running.wait(TIMEOUT)
    try:
        yield
    finally:
        stop.set()
        future.result(TIMEOUT)


def on_four_streams(call, inputs):
    """Four threads, each on a stream of its own, pass their inputs to `call(thread, x)`."""
    barrier = threading.Barrier(4)

    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream() if torch.cuda.is_available() else None):
            barrier.wait(TIMEOUT)
            return [call(thread, x).cpu() for x in inputs[thread]]

    torch.zeros_like(inputs[0][0]).cpu()  # Waits for the inputs and the weights.
    return [future.result(TIMEOUT) for future in [start(work, thread) for thread in range(4)]]


@pytest.mark.parametrize("rows", [(4, 4, 4, 4), (1, 2, 3, 4)], ids=["one shape", "four shapes"])
def test_four_threads_on_their_own_streams_share_a_wrapper(rows):
    def program(wrap):
        fast = wrap(TwoBlocks())
        return on_four_streams(lambda _, x: fast(x), [batches(60, rows=n) for n in rows])

    assert compare(program, at_least=60).report.calls == 240


def test_four_threads_share_a_wrapper_with_segments():
    def program(wrap):
        fast = wrap(Reads())
        return on_four_streams(lambda _, x: fast(x), [batches(60) for _ in range(4)])

    compare(program, replayed="segments")


def test_four_threads_capture_their_own_wrappers_of_one_model():
    def program(wrap):
        model = TwoBlocks()
        wrappers = [wrap(model) for _ in range(4)]
        with wrap.replaying():
            at_once = on_four_streams(lambda i, x: wrappers[i](x), [batches(60) for _ in range(4)])
        # A thread may have made all its calls while the others had the turn to capture.
        return at_once, [fast(x) for fast in wrappers for x in batches(2)]

    compare(program)


def test_each_thread_keeps_its_own_modes():
    def program(wrap):
        fast = wrap(TwoBlocks())

        def call(thread, x):
            # Eager itself races if streams share autocast's cache.
            with torch.autocast(x.device.type, torch.bfloat16, thread % 2 == 0, False):
                return fast(x)

        return on_four_streams(call, [batches(60) for _ in range(4)])

    compare(program)


def test_a_reset_on_another_thread_costs_no_result():
    def program(wrap):
        fast, inputs = wrap(TwoBlocks()), batches(60)
        with repeated_on_another_thread(lambda: wrap.wraps and cg.reset(fast)):
            results = [fast(x) for x in inputs]
        with wrap.replaying():
            return results + [fast(x) for x in batches()]

    compare(program, replayed=None)


def pin_and_upload():
    assert torch.ones(1000).pin_memory().to("cuda", non_blocking=True).sum().item() == 1000


def train_a_little():
    with torch.enable_grad():
        weight = torch.ones(8, 8, device="cuda", requires_grad=True)
        (weight @ weight).sum().backward()
    assert weight.grad[0, 0].item() == 16


def draw():
    assert torch.rand(8, device="cuda").max().item() < 1


@pytest.mark.gpu
@pytest.mark.parametrize("work", [pin_and_upload, train_a_little, draw])
def test_another_thread_uses_the_gpu_during_captures(work):
    def program(wrap):
        fast = wrap(nn.Sequential(*[mlp() for _ in range(8)]))
        inputs = [x for rows in range(1, 9) for x in batches(rows=rows)]
        with repeated_on_another_thread(work):
            return [fast(x) for x in inputs]

    compare(program, at_least=8)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_loader_pins_memory_during_captures():
    def program(wrap):
        fast = wrap(TwoBlocks())
        data = [torch.randn(rows, WIDTH) for rows in range(1, 6) for _ in range(CALLS)]
        loader = DataLoader(data, batch_size=None, num_workers=1, pin_memory=True, timeout=TIMEOUT)
        return [fast(x.to("cuda", non_blocking=True)) for x in loader]

    compare(program, at_least=5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wait", [torch.cuda.synchronize, torch.accelerator.synchronize, torch.cuda.empty_cache]
)
def test_another_thread_may_wait_for_the_device_during_captures(wait):
    def program(wrap):
        fast = wrap(nn.Sequential(*(TwoBlocks() for _ in range(8))))
        with repeated_on_another_thread(wait):
            return [fast(x) for rows in range(1, 9) for x in batches(rows=rows)]

    compare(program, at_least=8)


@pytest.mark.usefixtures("no_collector", "no_collector_callbacks")
def test_the_collector_may_destroy_a_wrapper_in_the_middle_of_a_capture():
    class Collects(TwoBlocks):
        def between(self, hidden):
            gc.collect(0)
            return hidden

    def leave_a_wrapper_in_a_cycle():
        cycle = [cg.graphed(mlp())]
        cycle.append(cycle)
        for x in batches(4):
            cycle[0](x)

    def program(wrap):
        fast, results = wrap(Collects()), []
        for x in batches():
            leave_a_wrapper_in_a_cycle()
            results.append(fast(x))
        return results

    compare(program)


@pytest.mark.gpu
def test_a_call_is_ordered_on_whichever_stream_is_current():
    def program(wrap):
        fast, inputs, results = wrap(TwoBlocks()), batches(SEGMENT_CALLS), []
        streams = [torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream(priority=-1)]
        torch.cuda.synchronize()
        for i, x in enumerate(inputs):
            with torch.cuda.stream(streams[i % 3]):
                torch.cuda._sleep(DELAY * (i % 2))
                results.append(fast(x.mul_(2)) + 1)
                x.zero_()
                assert torch.cuda.current_stream() == streams[i % 3]
        torch.cuda.synchronize()
        return results

    compare(program, at_least=SEGMENT_CALLS // 2)


@pytest.mark.gpu
def test_long_replays_that_share_memory_take_turns():
    def slow(x):
        hidden = x * 2
        torch.cuda._sleep(DELAY)
        return hidden + 1

    def program(wrap):
        fast, results = wrap(slow), []
        streams = [torch.cuda.Stream() for _ in range(3)]
        inputs = [randn(4 + i % 2, WIDTH) for i in range(SEGMENT_CALLS)]
        torch.cuda.synchronize()
        for i, x in enumerate(inputs):
            with torch.cuda.stream(streams[i % 3]):
                results.append(fast(x))
        torch.cuda.synchronize()
        return results

    compare(program, at_least=SEGMENT_CALLS // 2)


class Forked(TwoBlocks):
    def __init__(self, keeps_stream):
        super().__init__()
        self.side = torch.cuda.Stream() if keeps_stream else None

    def forward(self, x):
        main, side = torch.cuda.current_stream(), self.side or torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY)
            left = nn.functional.dropout(self.first(x), 0.5)
        right = nn.functional.dropout(self.second(x), 0.5)
        main.wait_stream(side)
        return left + right


@pytest.mark.gpu
@pytest.mark.parametrize("keeps_stream", [True, False])
def test_a_forward_that_forks_to_a_side_stream_and_draws_on_both_is_replayed(keeps_stream):
    def program(wrap):
        fast = wrap(Forked(keeps_stream))
        return [fast(x) for x in batches()], randn(3)

    compare(program)


@pytest.mark.gpu
def test_a_side_stream_that_the_caller_joins_keeps_its_order():
    def program(wrap):
        model, side, results = TwoBlocks(), torch.cuda.Stream(), []

        def launch(x):
            hidden = model.first(x)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                return hidden, model.second(hidden)

        fast = wrap(launch)
        for x in batches(SEGMENT_CALLS):
            hidden, y = fast(x)
            torch.cuda.current_stream().wait_stream(side)
            results.append(hidden + y)
        return results

    compare(program, replayed=None)


@pytest.mark.gpu
def test_another_thread_keeps_its_own_work_on_a_side_stream_of_the_call():
    def program(wrap):
        model, total, added = Forked(keeps_stream=True), randn(1).zero_(), []
        fast, inputs = wrap(model), [x for rows in range(1, 9) for x in batches(rows=rows)]
        torch.cuda.synchronize()

        def count():
            with torch.cuda.stream(model.side):
                added.append(total.add_(1) is total)

        with repeated_on_another_thread(count):
            results = [fast(x) for x in inputs]
        torch.cuda.synchronize()
        assert total.item() == len(added)
        return results

    compare(program, at_least=8)


@pytest.mark.gpu
@pytest.mark.parametrize("whole_step", [False, True])
def test_another_thread_takes_gradients_of_the_same_leaves_during_captures(whole_step):
    def program(wrap):
        model, probe = nn.Sequential(*[mlp() for _ in range(8)]), randn(4, WIDTH)

        def gradient(output):
            return torch.autograd.grad(output.sum(), list(model.parameters()))[0]

        @torch.enable_grad()
        def check():
            assert torch.equal(gradient(model(probe)), expected)

        fast = wrap((lambda x: gradient(model(x))) if whole_step else (lambda x: model(x)))
        inputs = [x for rows in range(1, 9) for x in batches(rows=rows)]
        with torch.enable_grad():
            expected = gradient(model(probe))
            with repeated_on_another_thread(check):
                return [fast(x) if whole_step else gradient(fast(x)) for x in inputs]

    compare(program, at_least=4)
