"""A graph made by hand: capture, replay, streams, pools, random numbers and failures."""

import contextlib
import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from graph_samples import Counters, capture, captured_net, driver, kernel, libcuda, zeros
from programs import assert_same_bits, reserved, run_in_fresh_process

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.gpu
MODES = [cg.CaptureMode.GLOBAL, cg.CaptureMode.THREAD_LOCAL, cg.CaptureMode.RELAXED]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_capture_records_without_running_and_each_replay_runs(mode):
    count = zeros()
    graph = capture(lambda: count.add_(1), capture_mode=mode)
    assert count.item() == 0
    for _ in range(3):
        graph.replay()
    assert count.item() == 3
    assert graph.statistics().capture_mode == mode


def test_replays_give_eagers_bits_on_new_inputs(no_grad):
    net = captured_net()
    for _ in range(3):
        net.x.normal_()
        net.graph.replay()
        assert_same_bits(net.outputs, net.model(net.x))


def test_a_graph_has_a_name_and_a_device():
    graph = cg.Graph("named")
    assert graph.name == "named"
    assert graph.device == torch.device("cuda", torch.cuda.current_device())
    first, second = cg.Graph(), cg.Graph()
    assert first.name != second.name


@pytest.mark.parametrize("device", [0, "cuda", "cuda:0", torch.device("cuda:0")], ids=repr)
def test_a_device_may_be_given_in_any_of_torchs_forms(device):
    assert cg.Graph(device=device).device == torch.device("cuda:0")


@pytest.mark.parametrize("device", ["cpu", 99])
def test_a_device_that_is_no_gpu_here_is_refused(device):
    with pytest.raises(ValueError, match=str(device)):
        cg.Graph(device=device)


def test_live_graphs_are_listed_until_they_are_dropped():
    counters = Counters("listed")
    assert "listed" in [graph.name for graph in cg.graphs()]
    del counters
    gc.collect()
    assert "listed" not in [graph.name for graph in cg.graphs()]


def test_the_given_stream_is_current_during_the_capture_only():
    count, stream, graph = zeros(), torch.cuda.Stream(), cg.Graph()
    before = torch.cuda.current_stream()
    with graph.capture(stream):
        assert torch.cuda.current_stream() == stream
        assert torch.cuda.is_current_stream_capturing()
        count.add_(1)
    assert torch.cuda.current_stream() == before
    graph.replay()
    assert count.item() == 1


def test_the_default_stream_cannot_be_captured():
    with pytest.raises(ValueError, match="default"):
        with cg.Graph().capture(torch.cuda.default_stream()):
            pass


def test_a_replay_is_ordered_on_the_current_stream():
    x, y, stream = zeros(), zeros(), torch.cuda.Stream()
    graph = capture(lambda: y.add_(x))
    pause = kernel("pause")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        pause(args=[20_000])
        x.fill_(5)
        graph.replay()
        assert y.item() == 5


def test_a_side_stream_that_joins_the_capture_becomes_a_branch():
    a, b, side, graph = zeros(), zeros(), torch.cuda.Stream(), cg.Graph()
    with graph.capture():
        a.add_(1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            b.add_(2)
        a.mul_(3)
        torch.cuda.current_stream().wait_stream(side)
        total = a + b
    graph.replay()
    assert total.item() == 5
    assert [sorted(node.dependencies) for node in graph.nodes()] == [[], [0], [0], [1, 2]]


def test_an_empty_capture_replays():
    graph = capture(lambda: None)
    graph.replay()
    assert (len(graph.nodes()), graph.statistics().execution_count) == (0, 1)


def test_graphs_that_share_a_pool_share_memory():
    out = zeros()

    def block():
        out.copy_(torch.ones(2**22, device="cuda")[:1])

    def growth(**options):
        before = torch.cuda.memory_reserved()
        graphs.append(capture(block, **options))
        return torch.cuda.memory_reserved() - before

    gc.collect()
    graphs = [capture(block)]
    assert growth(pool=graphs[0].pool()) < 2**24 <= growth()
    assert graphs[0].pool() == graphs[1].pool() != graphs[2].pool()
    graphs[1].replay()
    assert out.item() == 1


def test_a_pool_handle_of_torchs_is_used():
    handle, x, graph_of_torch = torch.cuda.graph_pool_handle(), zeros(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph_of_torch, pool=handle):
        y = x + 1
    graph = cg.Graph(pool=handle)
    with graph.capture():
        z = y * 2
    graph_of_torch.replay()
    graph.replay()
    assert (graph.pool(), z.item()) == (tuple(handle), 2)


@pytest.mark.parametrize("reset", [True, False], ids=["reset", "deleted"])
def test_a_graph_gives_its_memory_back(reset):
    graph = capture(lambda: torch.ones(2**24, device="cuda"))
    graph.replay()
    gc.collect()
    held = reserved()
    if reset:
        graph.reset()
    else:
        del graph
    gc.collect()
    assert held - reserved() >= 2**26


def capture_first():
    torch.manual_seed(1)
    graph = cg.Graph()
    with graph.capture():
        drawn = torch.rand(4, device="cuda")
    graph.replay()
    torch.manual_seed(1)
    assert torch.equal(drawn, torch.rand(4, device="cuda"))


def test_a_capture_may_be_a_seeded_programs_first_use_of_the_gpu():
    run_in_fresh_process(capture_first)


def test_after_a_reset_a_graph_can_be_captured_again_and_has_no_rules():
    counters = Counters("emptied")
    counters.graph.nodes(region="a").set_enabled(False)
    counters.graph.reset()
    with pytest.raises(cg.GraphError, match="emptied"):
        counters.graph.replay()
    counters.capture(step=2)
    assert counters.replay() == (2, 2)


@pytest.mark.parametrize("member", ["replay", "optimize", "clone", "raw_cuda_graph_exec"])
def test_a_graph_that_was_never_captured_says_so(member):
    with pytest.raises(cg.GraphError, match=r"'blank'.*captur"):
        getattr(cg.Graph("blank"), member)()


def test_the_raw_executable_can_be_launched_through_the_driver():
    counters = Counters()
    stream = torch.cuda.current_stream().cuda_stream
    driver("cuGraphLaunch", counters.graph.raw_cuda_graph_exec(), stream)
    assert counters.a.item() == 1


def test_replays_continue_eagers_random_sequence():
    x = torch.ones(256, device="cuda")

    def draw():
        return torch.nn.functional.dropout(x) + torch.rand_like(x)

    torch.manual_seed(1)
    expected = [draw() for _ in range(4)]
    torch.manual_seed(1)
    graph = cg.Graph()
    with graph.capture():
        out = draw()

    def replayed():
        graph.replay()
        return out.clone()

    assert_same_bits([replayed(), draw(), replayed(), replayed()], expected)
    torch.manual_seed(1)
    assert_same_bits(replayed(), expected[0])


def test_a_capture_inside_a_capture_is_refused_and_the_outer_one_goes_on():
    count, outer, inner = zeros(), cg.Graph(), cg.Graph()
    with outer.capture():
        with pytest.raises(cg.CaptureError), inner.capture():
            pass
        count.add_(1)
    outer.replay()
    assert count.item() == 1


def fail_and_check_that_all_still_works(failure, expected, **options):
    counters = Counters()
    graph = cg.Graph(**options)
    stream = torch.cuda.current_stream()
    torch.manual_seed(2)
    draws = torch.rand(8, device="cuda")
    torch.manual_seed(2)
    gc.collect()
    allocated = torch.cuda.memory_allocated()

    with pytest.raises(expected) as raised, graph.capture():
        torch.rand(2**20, device="cuda")
        failure()
    message = str(raised.value)
    del raised
    gc.collect()

    assert torch.cuda.current_stream() == stream
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.cuda.memory_allocated() < allocated + 2**20
    assert graph.statistics().error_count == 1
    assert_same_bits(torch.rand(8, device="cuda"), draws)
    counters.graph = graph
    counters.capture()
    assert counters.replay() == (1, 1)
    return message


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_in_the_block_comes_through_and_harms_nothing(error):
    def failure():
        raise error("mine")

    assert "mine" in fail_and_check_that_all_still_works(failure, error)


def test_a_failed_capture_leaves_the_earlier_one_in_force():
    counters = Counters()
    with pytest.raises(ZeroDivisionError), counters.graph.capture():
        counters.a.add_(5)
        counters.b.add_(1 // 0)
    assert counters.replay() == (1, 1)


def invalidate_captures():
    x, side = zeros(), torch.cuda.Stream()

    def swallowed_read():
        with contextlib.suppress(RuntimeError):
            x.item()

    def unjoined_stream():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)

    for mode in MODES:
        fail_and_check_that_all_still_works(x.item, RuntimeError, capture_mode=mode)
    fail_and_check_that_all_still_works(torch.cuda.synchronize, RuntimeError)
    assert "aten::item" in fail_and_check_that_all_still_works(swallowed_read, cg.CaptureError)
    fail_and_check_that_all_still_works(unjoined_stream, cg.CaptureError)


def test_a_capture_that_cuda_invalidates_harms_nothing():
    run_in_fresh_process(invalidate_captures)


def try_to_allocate_in_each_mode():
    x, context = zeros(), ctypes.c_void_p()
    torch.cuda.synchronize()
    driver("cuCtxGetCurrent", ctypes.byref(context))

    def allocates():
        driver("cuCtxSetCurrent", context)
        return libcuda().cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(256)) == 0

    def allocates_on_another_thread():
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(allocates).result(timeout=30)

    def allowed(attempt, mode):
        with contextlib.suppress(cg.CaptureError), cg.Graph(capture_mode=mode).capture():
            x.add_(1)
            succeeded = attempt()
        return succeeded

    assert [allowed(allocates, mode) for mode in MODES] == [False, False, True]
    assert [allowed(allocates_on_another_thread, mode) for mode in MODES] == [False, True, True]


def test_the_mode_decides_which_threads_may_make_unsafe_calls():
    run_in_fresh_process(try_to_allocate_in_each_mode)
