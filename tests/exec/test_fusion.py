"""How a graph comes to its fused form, and what users can still do with its nodes."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fusion_programs import fuse_by_hand, launched, settle
from programs import (
    DEVICE,
    WIDTH,
    assert_same_bits,
    batches,
    compare,
    convnet,
    mlp,
    randn,
    run_in_fresh_process,
    tiny_bert,
    tiny_llama,
)
from torch import nn

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.gpu

TIMEOUT = 60


def chain(x):
    return (x.sin() * 2 + 1).tanh()


def is_fused(wrapper):
    return all(launched(graph) < len(graph.nodes()) for graph in cg.graphs(wrapper))


def assert_fused(wrap):
    for wrapper in wrap.wrappers:
        assert is_fused(wrapper) and not cg.explain(wrapper).notes, cg.explain(wrapper)


def tokens(length=8):
    return torch.randint(64, (2, length), device=DEVICE)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [tiny_llama, tiny_bert, convnet])
def test_a_model_runs_fused(make, dtype):
    def program(wrap):
        fast = wrap(make().to(dtype).eval())
        draw = (lambda: randn(2, 3, 8, 8, dtype=dtype)) if make is convnet else tokens
        return settle(wrap, fast, lambda: fast(draw())[0])

    assert_fused(compare(program))


@pytest.mark.parametrize("whole_step", [False, True])
def test_training_runs_fused(whole_step):
    def program(wrap):
        model = tiny_llama().train()
        optimizer = torch.optim.AdamW(model.parameters())
        forward = model if whole_step else wrap(model)

        def step(x):
            optimizer.zero_grad()
            loss = forward(x, labels=x, use_cache=False).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        call = wrap(step) if whole_step else step
        fast = call if whole_step else forward
        return settle(wrap, fast, lambda: call(tokens())), list(model.parameters())

    assert_fused(compare(program))


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        nn.SiLU(inplace=True),
        nn.Hardswish(inplace=True),
        torch.Tensor.sin_,
        lambda y: y.mul_(y.sum()),
        lambda y: y.div_(y.sum(1, keepdim=True)),
    ],
)
def test_the_backward_pass_gets_the_old_value_of_what_is_changed_in_place(change, whole_step):
    def program(wrap):
        model = mlp()

        def loss(x):
            return change(model(x)).square().sum()

        def gradients(forward, x):
            return torch.autograd.grad(forward(x), list(model.parameters()))

        fast = wrap((lambda x: gradients(loss, x)) if whole_step else loss)
        call = fast if whole_step else lambda x: gradients(fast, x)
        return settle(wrap, fast, lambda: call(randn(4, WIDTH)))

    assert_fused(compare(program))


@torch.no_grad()
def test_a_call_step_gets_a_tensor_that_nothing_else_uses():
    def program(wrap):
        seen = []
        log = cg.eager(lambda y, value: seen.append((y.clone(), value)))
        fast = wrap(lambda x: log(chain(x), (x[0, 0] * 2).item()))
        return settle(wrap, fast, lambda: fast(randn(4, WIDTH))), seen

    assert_fused(compare(program))


@torch.no_grad()
def test_each_stage_between_checks_and_call_steps_is_fused():
    def program(wrap):
        seen, total = [], randn(4, WIDTH)
        log = cg.eager(lambda y: seen.append(y.clone()))

        def call(x):
            total.mul_(0.5).add_(chain(x))
            if total.isnan().any():
                return x
            log(chain(total))
            return chain(total * x)

        fast = wrap(call)
        return settle(wrap, fast, lambda: fast(randn(4, WIDTH))), seen, total

    (graph,) = cg.graphs(compare(program).wrappers[0])
    assert launched(graph) <= len(graph.nodes()) - 9


@torch.no_grad()
def test_calls_alone_lead_to_the_fused_form_of_every_shape():
    def long_chain(x):
        return chain(chain(chain(x)))

    fast, deadline = cg.graphed(long_chain), time.monotonic() + TIMEOUT
    while (len(cg.graphs(fast)) < 3 or not is_fused(fast)) and time.monotonic() < deadline:
        for x in (randn(rows, WIDTH) for rows in (3, 5, 7)):
            assert torch.equal(fast(x), long_chain(x))
    assert [launched(graph) for graph in cg.graphs(fast)] == [1, 1, 1]


@torch.no_grad()
def test_threads_get_eagers_bits_while_the_form_changes():
    model = nn.Sequential(mlp(), nn.SiLU(), nn.LayerNorm(WIDTH), nn.GELU()).cuda()
    fast, wrong, deadline = cg.graphed(model), [], time.monotonic() + TIMEOUT

    def has_changed():  # Threads that race may leave a second graph, which no call then uses.
        return any(launched(graph) < len(graph.nodes()) for graph in cg.graphs(fast))

    @torch.no_grad()
    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not has_changed() and time.monotonic() < deadline:
                wrong.extend(x for x in batches() if not torch.equal(fast(x), model(x)))

    with ThreadPoolExecutor(4) as threads:
        for done in [threads.submit(work) for _ in range(4)]:
            done.result()
    assert not wrong and cg.explain(fast).replays > 0 and time.monotonic() < deadline


@torch.no_grad()
def call_a_model(wraps):
    model = tiny_llama().eval()
    model(tokens())
    fast = cg.graphed(model) if wraps else model
    for _ in range(8):
        fast(tokens())
        if wraps:
            cg.settle(fast)
    assert not wraps or (cg.explain(fast).replays > 0 and is_fused(fast))


def test_the_way_to_the_fused_form_adds_no_error_to_cudas_log():
    plain, wrapped = (
        run_in_fresh_process(call_a_model, wraps, env={"CUDA_LOG_FILE": "stdout"})
        for wraps in (False, True)
    )
    assert wrapped.count("[CUDA][E]") == plain.count("[CUDA][E]"), wrapped


@pytest.mark.parametrize("option", ["fuse", "optimize"])
def test_fusion_can_be_switched_off(option):
    def program(wrap):
        fast = wrap(chain, **{option: False})
        return settle(wrap, fast, lambda: fast(randn(4)))

    assert not is_fused(compare(program).wrappers[0])


def test_nodes_are_shown_as_they_were_captured():
    x, weight = randn(4, 4), randn(4, 4)
    x @ weight
    graph, _ = fuse_by_hand(lambda: chain(x) @ weight)
    nodes = list(graph.nodes())
    assert [node.op for node in nodes[:4]] == [f"aten::{it}" for it in "sin mul add tanh".split()]
    assert [node.fused_with for node in nodes[:5]] == [
        [1, 2, 3],
        [0, 2, 3],
        [0, 1, 3],
        [0, 1, 2],
        [],
    ]
    assert [node.dependencies for node in nodes[:5]] == [[], [0], [1], [2], [3]]
    assert "sin" in nodes[0].kernel and launched(graph) == len(nodes) - 3
    assert not graph.optimize(fuse=True)


def test_a_clone_and_a_new_capture_are_fused_too():
    x = randn(4)
    graph, y = fuse_by_hand(chain, x)
    clone = graph.clone()
    x.add_(1)
    clone.replay()
    assert launched(clone) == 1 and torch.equal(y, chain(x))
    with graph.capture():
        y = chain(x).cos()
    for _ in range(2):
        graph.replay()
        assert torch.equal(y, chain(x).cos())
    assert launched(graph) == 1


def two_regions(total):
    with cg.region("first"):
        total.add_(1).mul_(2)
    with cg.region("second"):
        total.sub_(3).mul_(5)


def replayed_from_zero(graph, total):
    total.zero_()
    graph.replay()
    return total.item()


def test_a_whole_region_is_toggled_without_an_instantiation():
    total = randn(1)
    graph, _ = fuse_by_hand(two_regions, total)
    before = graph.statistics().instantiation_count
    for enabled, expected in [(False, -15), (True, -5)]:
        graph.nodes(region="first").set_enabled(enabled)
        assert replayed_from_zero(graph, total) == expected
        assert [node.enabled for node in graph.nodes()] == [enabled, enabled, True, True]
    assert (graph.statistics().instantiation_count, launched(graph)) == (before, 2)


def test_a_toggle_on_part_of_a_group_puts_that_group_back():
    total = randn(1)
    graph, _ = fuse_by_hand(two_regions, total)
    for enabled, expected in [(False, 10), (True, -5)]:
        graph.nodes(op="sub_").set_enabled(enabled)
        assert replayed_from_zero(graph, total) == expected
        assert [node.fused_with for node in graph.nodes()] == [[1], [0], [], []]


@pytest.mark.parametrize("filters", [{"op": "sub_"}, {"region": "second"}])
def test_a_toggle_from_before_the_fusion_is_followed(filters):
    total, graph = randn(1), cg.Graph()
    with graph.capture():
        two_regions(total)
    graph.optimize(fuse=True)
    graph.nodes(**filters).set_enabled(False)
    expected = 10 if "op" in filters else 2
    assert {replayed_from_zero(graph, total) for _ in range(40)} == {expected}
    deadline = time.monotonic() + TIMEOUT  # Another thread instantiates the form that is left.
    while not graph.nodes()[0].fused_with and time.monotonic() < deadline:
        assert replayed_from_zero(graph, total) == expected
    graph.nodes(**filters).set_enabled(True)
    assert (replayed_from_zero(graph, total), launched(graph)) == (-5, 3)


@pytest.mark.parametrize(("filters", "count"), [({"region": "second"}, 2), ({"op": "sub_"}, 3)])
def test_a_priority_goes_to_the_fused_kernel_if_it_is_for_the_whole_group(filters, count):
    total, urgent = randn(1), cg.KernelNodeAttribute.priority(-2)
    graph, _ = fuse_by_hand(two_regions, total)
    graph.nodes(**filters).set_attribute(urgent)
    raised = [node.attribute("priority") == urgent for node in graph.nodes()]
    assert raised == [False, False, True, "region" in filters]
    assert (replayed_from_zero(graph, total), launched(graph)) == (-5, count)


def with_a_cosine_that_is_one_bit_off():
    library = torch.library.Library("aten", "IMPL")
    cosine, one = torch.ops.aten.cos.out, torch.ones((), device=DEVICE)
    library.impl("cos", lambda x: cosine(x, out=torch.empty_like(x)).nextafter_(one), "CUDA")
    weight = randn(WIDTH, WIDTH)

    def program(wrap):
        fast = wrap(lambda x: chain((x * 2).cos() @ weight))
        return settle(wrap, fast, lambda: fast(randn(4, WIDTH)))

    fast = compare(program).wrappers[0]
    (graph,) = cg.graphs(fast)
    print(cg.explain(fast))
    assert not graph.nodes(op="cos")[0].fused_with
    assert graph.nodes(op="tanh")[0].fused_with


def test_the_check_leaves_out_a_group_whose_formula_is_wrong():
    assert "(aten::cos) run unfused" in run_in_fresh_process(with_a_cosine_that_is_one_bit_off)


def explain_a_chain():
    def program(wrap):
        fast = wrap(chain)
        return settle(wrap, fast, lambda: fast(randn(4)))

    fast = compare(program).wrappers[0]
    print(is_fused(fast), cg.explain(fast))


def test_without_nvrtc_a_graph_runs_unfused_and_explain_says_so(tmp_path):
    printed = run_in_fresh_process(explain_a_chain, env={"CUDAGRAPH_EXT_NVRTC": f"{tmp_path}/no"})
    assert printed.startswith("False") and "unfused: cannot load NVRTC" in printed


def test_a_kernel_is_kept_on_disk_and_a_damaged_one_is_compiled_again(tmp_path):
    folder = tmp_path / "cache"

    def run():
        printed = run_in_fresh_process(explain_a_chain, env={"CUDAGRAPH_EXT_CACHE": str(folder)})
        (file,) = folder.iterdir()
        assert printed.startswith("True")
        return file, file.stat().st_ino, file.read_bytes()

    file, _, contents = first = run()
    assert run() == first
    file.write_bytes(contents[:-100] + bytes(100))
    assert run()[2] == contents


def leave_while_kernels_compile():
    def many_kernels(x):
        for function in (torch.sin, torch.cos, torch.erf, torch.tanh, torch.log1p, torch.expm1):
            x = function(x * 2).cumsum(0)
        return x

    fast, x = cg.graphed(many_kernels), randn(4)
    for _ in range(24):
        fast(x)
    if os.fork() == 0:
        os._exit(0)
    assert os.wait()[1] == 0
    for _ in range(2):
        assert_same_bits(fast(x), many_kernels(x))
    other = cg.graphed(lambda x: many_kernels(x.half()))
    for _ in range(24):
        other(x)


def test_a_process_may_fork_and_exit_while_kernels_compile(tmp_path):
    run_in_fresh_process(leave_while_kernels_compile, env={"CUDAGRAPH_EXT_CACHE": str(tmp_path)})


def look_up_too_far():
    table, index = randn(8, 4), torch.zeros(3, dtype=torch.long, device=DEVICE)
    graph, _ = fuse_by_hand(lambda: table.index_select(0, index).sin())
    assert launched(graph) == 1
    index.fill_(8)
    with pytest.raises(RuntimeError, match="device-side assert"):
        graph.replay()
        torch.cuda.synchronize()
    os._exit(0)


def test_an_index_out_of_range_fails_as_in_eager():
    run_in_fresh_process(look_up_too_far)


def test_a_tensor_of_over_two_billion_elements_is_right():
    x = torch.randint(100, (2**31 + 4096,), device=DEVICE, dtype=torch.uint8)

    def call():
        whole = (x + 1).mul_(2)
        return whole, whole[-64:].float() * 3, x[:64].float() * 3

    graph, found = fuse_by_hand(call)
    assert all(map(torch.equal, found, call())) and launched(graph) < len(graph.nodes())
