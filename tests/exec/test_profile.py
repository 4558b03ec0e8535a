"""Profiles of replays. Those on a GPU compare shares and orders, which no load on it can upset."""

import hashlib
import json
import threading
from functools import partial
from itertools import pairwise
from xml.etree import ElementTree

import pytest
import torch
from fusion_programs import fuse_by_hand
from programs import CALLS, WIDTH, Reads, TwoBlocks, batches, mlp, randn, run_in_fresh_process
from torch import nn

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._profile import _Launched

ODD_NAME = 'a<b>&"\n'


@pytest.fixture
def diamond():
    """Two launches of a copy in, a slow and a fast branch side by side, and a fused kernel."""

    def node(kernel, origins, dependencies, start, end):
        runs = [(launch, (start + launch) * 1000, (end + launch) * 1000) for launch in (100, 200)]
        return _Launched(kernel, origins, dependencies, runs)

    both = [(2, "body.left", "aten::relu", "tail.a"), (3, "body.right", "aten::add", "tail.b")]
    profile = cg.Profile(ODD_NAME)
    profile.replays = 2
    nodes = [
        node("fused_relu_add", both, [2, 3], 31, 35),
        node("transfer", [], [], 0, 1),
        node("gemm", [(0, "body.left.fc", "aten::linear", "")], [1], 1, 31),
        node("gemm", [(1, ODD_NAME, "aten::linear", "")], [1], 2, 7),
        _Launched("disabled", [(4, "off", "aten::sin", "")], [0], []),
    ]
    profile._add("graph", nodes)
    return profile


def rows_of(table):
    return [line.split() for line in table.splitlines()[3:]]


def test_nodes_are_in_the_order_of_their_starts_with_the_longest_path_marked(diamond):
    found = [(it.indices, it.start_us, it.duration_us, it.on_longest_path) for it in diamond.nodes]
    assert found == [
        ((), 0, 1, True),
        ((0,), 1, 30, True),
        ((1,), 2, 5, False),
        ((2, 3), 31, 4, True),
    ]
    fused = diamond.nodes[-1]
    assert (fused.module, fused.region, fused.op) == ("body", "tail", "aten::relu, aten::add")
    assert diamond.total_ms == pytest.approx(0.07)


def test_a_fused_kernels_time_is_listed_under_the_modules_that_it_covers(diamond):
    assert rows_of(diamond.table())[:4] == [
        ["body", "34.0", "85%", "2", "34.0"],
        ["left", "32.0", "80%", "2", "32.0"],
        ["fc", "30.0", "75%", "1", "30.0"],
        ["right", "2.0", "5%", "1", "2.0"],
    ]


def test_a_table_is_cut_by_depth_and_top_and_still_adds_up(diamond):
    assert rows_of(diamond.table(depth=1, top=1)) == [
        ["body", "34.0", "85%", "2", "34.0"],
        ["(2", "more)", "6.0", "15%", "2", "1.0"],
    ]


@pytest.mark.parametrize(
    ("by", "first"), [("op", "aten::linear"), ("Kernel", "gemm"), ("region", "(none)")]
)
def test_a_table_goes_by_other_names(diamond, by, first):
    assert rows_of(diamond.table(by))[0][:2] == [first, "35.0"]


@pytest.mark.parametrize("options", [{"by": "layer"}, {"depth": 0}, {"top": "3"}])
def test_a_bad_option_of_a_table_is_named(diamond, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        diamond.table(**options)


def test_a_trace_has_every_run_in_lanes_that_never_overlap(diamond, tmp_path):
    diamond.save(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [it for it in events if it["ph"] == "X"]
    assert len(slices) == 8 and {it["ph"] for it in events} == {"X", "M"}
    assert all({"name", "pid", "tid", "ts", "dur"} <= set(it) for it in slices)
    for lane in (1, 2):
        own = [it for it in slices if it["tid"] == lane]
        assert own and all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(own))
    assert json.loads(json.dumps(diamond.as_dict()))["nodes"][1]["module"] == "body.left.fc"


def test_a_timeline_is_well_formed_whatever_the_names_are(diamond, tmp_path):
    diamond.draw(tmp_path / "timeline.SVG")
    hints = ElementTree.parse(tmp_path / "timeline.SVG").findall(".//{*}title")
    assert len(hints) == 4 and 'a<b>&"  linear: 5.0 µs' in [it.text for it in hints]
    with pytest.raises(ValueError, match="must end with .svg"):
        diamond.draw(tmp_path / "timeline.png")


def test_a_block_without_a_replay_says_so(tmp_path):
    with cg.profile(cg.graphed(mlp())) as profile:
        pass
    profile.save(tmp_path / "trace.json")
    profile.draw(tmp_path / "timeline.svg")
    assert "no replay was timed" in str(profile) and (profile.replays, profile.nodes) == (0, [])


def test_only_a_wrapper_or_a_graph_is_profiled():
    with pytest.raises(TypeError, match="found Sequential"), cg.profile(mlp()):
        pass


def test_inside_torchs_profiler_it_says_why_it_cannot_work():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        with pytest.raises(cg.GraphError, match="inside torch.profiler"):
            cg.profile(cg.graphed(mlp())).__enter__()


class Branches(nn.Module):
    """Its branches launch the same kernels on the same grids, and one takes far longer."""

    def __init__(self, slow):
        super().__init__()
        self.branches = nn.ModuleList(Scan(2**17 if i == slow else 2**7) for i in range(4))

    def forward(self, x):
        return sum(branch(x) for branch in self.branches)


class Scan(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("table", randn(length, WIDTH))

    def forward(self, x):
        return (x * self.table.cumsum(0)[-1]).tanh()


def profile_of(fast, call, calls=5):
    for _ in range(2):
        for _ in range(CALLS):
            call()
        cg.settle(fast)
    with cg.profile(fast) as profile:
        for _ in range(calls):
            call()
    return profile


@pytest.mark.gpu
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("slow", [0, 2, 3])
def test_the_profile_names_the_block_that_was_made_slow(slow, optimize):
    fast, x = cg.graphed(Branches(slow), optimize=optimize), randn(4, WIDTH)
    profile = profile_of(fast, lambda: fast(x))
    slowest = max(profile.nodes, key=lambda node: node.duration_us)
    assert (slowest.module, slowest.op) == (f"branches.{slow}", "aten::cumsum")
    assert slowest.on_longest_path and rows_of(str(profile))[1][0] == str(slow)
    assert profile.replays == 5 and {node.runs for node in profile.nodes} == {5}
    assert any(len(node.indices) > 1 for node in profile.nodes) == optimize
    indices = sorted(index for node in profile.nodes for index in node.indices)
    assert indices == list(range(len(cg.graphs(fast)[0].nodes())))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning")
def test_a_backward_graph_and_segments_belong_to_their_wrapper_and_no_other_graph_does():
    fast, other, x = cg.graphed(Reads()), cg.graphed(TwoBlocks(), name="other"), randn(4, WIDTH)

    def step():
        for wrapper in (fast, other):
            wrapper.zero_grad()
            wrapper(x.normal_()).sum().backward()

    for _ in range(20):
        step()
    profile = profile_of(fast, step)
    assert {node.graph for node in profile.nodes} == {it.name for it in cg.graphs(fast)}
    assert {it.module for it in profile.nodes if it.op == "aten::tanh_backward"} == {
        "first.1",
        "second.1",
    }


@pytest.mark.gpu
def test_a_graph_is_followed_through_its_capture_its_checks_and_its_changes_of_form():
    def call(x):
        assert not x.isnan().any()
        return (x * 2).sin()

    fast = cg.graphed(call)
    with cg.profile(fast) as profile:
        for x in batches(3 * CALLS):
            assert torch.equal(fast(x), call(x))
            cg.settle(fast)
    assert sum(it.runs for it in profile.nodes if "sin" in it.op) == profile.replays > CALLS


@pytest.mark.gpu
def test_a_graph_by_hand_is_profiled_without_its_disabled_nodes():
    total = randn(4)

    def work():
        with cg.region("first"):
            total.add_(1).mul_(2)
        total.cumsum_(0)

    graph, _ = fuse_by_hand(work)
    graph.nodes(region="first").set_enabled(False)
    with cg.profile(graph) as profile:
        graph.replay()
        with pytest.raises(cg.GraphError, match="inside another"):
            cg.profile(graph).__enter__()
    assert {it.op for it in profile.nodes} == {"", "aten::cumsum_"} and profile.replays == 1


@pytest.mark.gpu
def test_a_graph_that_was_updated_in_place_is_profiled_by_its_new_names():
    total, graph = randn(4), cg.Graph()
    for name in ("old", "new"):
        with graph.capture(), cg.region(name):
            total.add_(len(name)).cumsum_(0)
        graph.replay()
    with cg.profile(graph) as profile:
        graph.replay()
    assert graph.statistics().update_count == 1
    found = {(it.op, it.region) for it in profile.nodes if it.op}
    assert found == {("aten::add_", "new"), ("aten::cumsum_", "new")}


def take_turns_with_torchs_profiler(beside_native_code):
    if beside_native_code:  # That keeps CUPTI attached.
        endless = partial(hashlib.pbkdf2_hmac, "sha256", b"", b"", 2**31 - 1)
        threading.Thread(target=endless, daemon=True).start()
    fast, x = cg.graphed(Branches(0), optimize=False), randn(4, WIDTH)
    for _ in range(2):
        kernels = {it.kernel for it in profile_of(fast, lambda: fast(x)).nodes if it.op}
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
            fast(x)
            torch.cuda.synchronize()
        assert kernels and kernels <= {event.name for event in theirs.events()}


@pytest.mark.gpu
@pytest.mark.parametrize("beside_native_code", [False, True])
def test_it_takes_turns_with_torchs_profiler(beside_native_code):
    run_in_fresh_process(take_turns_with_torchs_profiler, beside_native_code)


def profile_beside_a_busy_thread():
    fast, x, stop = cg.graphed(Branches(0)), randn(4, WIDTH), threading.Event()
    total, added = torch.zeros(1, device="cuda"), []

    def count():
        while not stop.is_set():
            added.append(total.add_(1))

    thread = threading.Thread(target=count)
    thread.start()
    replays = [profile_of(fast, lambda: fast(x)).replays for _ in range(20)]
    stop.set()
    thread.join()
    assert replays == [5] * 20 and total.item() == len(added)


@pytest.mark.gpu
def test_another_thread_may_use_the_gpu_as_a_block_begins_and_ends():
    run_in_fresh_process(profile_beside_a_busy_thread)
