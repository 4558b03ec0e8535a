"""A wrapper inside other machinery steps aside; compiled and scripted targets are captured."""

import pytest
import torch
import torchscript
from programs import CALLS, WIDTH, TwoBlocks, batches, compare, mlp, randn
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")


def compare_inside(use):
    """`use(fast, x)` puts a wrapper that already replays inside something. It must not replay."""

    def program(wrap):
        fast = wrap(TwoBlocks())
        results = [fast(x) for x in batches()]
        replays = wrap.replays
        results += use(fast, batches())
        assert wrap.replays == replays, "the wrapper did not step aside"
        with wrap.replaying():
            return results + [fast(x) for x in batches()]

    return compare(program, replayed="somehow")


@pytest.mark.parametrize("inner_calls", [0, CALLS])
def test_a_wrapper_inside_a_wrapper_becomes_part_of_the_outer_graph(inner_calls):
    def program(wrap):
        model = TwoBlocks()
        outer = wrap(model)
        model.first = wrap(model.first)
        results = [model.first(x) for x in batches(inner_calls)]
        results += [outer(x) for x in batches()]
        model.first[1] = nn.ReLU()
        return results + [outer(x) for x in batches()]

    wrap = compare(program, replayed=None)
    if wrap.graphing:
        assert wrap.report.replays >= 2 * (CALLS - 3), wrap.explanation()
        assert not wrap.report.reasons, wrap.explanation()


def test_a_wrapper_wrapped_again_replays():
    def program(wrap):
        fast = wrap(wrap(mlp()))
        with wrap.replaying():
            return [fast(x) for x in batches()]

    compare(program, replayed=None)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["torch.cuda.graph", "cg.Graph"])
def test_a_wrapper_inside_a_capture_by_hand_is_recorded_there(kind):
    def use(fast, inputs):
        static, results = torch.zeros_like(inputs[0]), []
        graph = cg.Graph() if kind == "cg.Graph" else torch.cuda.CUDAGraph()
        with graph.capture() if kind == "cg.Graph" else torch.cuda.graph(graph):
            y = fast(static)
        for x in inputs:
            static.copy_(x)
            graph.replay()
            results.append(y.clone())
        return results

    assert compare_inside(use).report.notes


@pytest.mark.parametrize("directly", [True, False])
def test_a_wrapper_inside_torch_compile_is_compiled_without_a_break(directly):
    def use(fast, inputs):
        torch.compiler.reset()
        target = fast if directly else lambda x: fast(x) + 1
        compiled = torch.compile(target, backend="eager", fullgraph=True)
        return [compiled(x) for x in inputs]

    compare_inside(use)


def test_a_wrapper_inside_vmap_steps_aside():
    compare_inside(lambda fast, inputs: [torch.vmap(fast)(x.expand(3, -1, -1)) for x in inputs])


def test_a_wrapper_inside_func_grad_steps_aside():
    def use(fast, inputs):
        return [torch.func.grad(lambda x: fast(x).sum())(x) for x in inputs]

    compare_inside(use)


def test_a_wrapper_given_dual_tensors_steps_aside():
    from torch.autograd import forward_ad

    def use(fast, inputs):
        with forward_ad.dual_level():
            duals = [fast(forward_ad.make_dual(x, x.cos())) for x in inputs]
            return [forward_ad.unpack_dual(y).tangent for y in duals]

    compare_inside(use)


def test_a_wrapper_inside_export_steps_aside():
    def use(fast, inputs):
        exported = torch.export.export(fast, (inputs[0],)).module()
        return [exported(x) for x in inputs]

    compare_inside(use)


def test_a_wrapper_inside_jit_trace_steps_aside():
    def use(fast, inputs):
        traced = torchscript.trace(nn.Sequential(fast), inputs[0], check_trace=False)
        return [traced(inputs[1])]

    compare_inside(use)


def test_a_dispatch_mode_sees_every_operator():
    class Operators(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.seen = []

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            self.seen.append(str(function))
            return function(*arguments, **(keywords or {}))

    def use(fast, inputs):
        with Operators() as mode:
            return [[fast(x) for x in inputs], mode.seen]

    wrap = compare_inside(use)
    assert wrap.report.notes or not wrap.graphing


def test_a_function_mode_changes_what_it_changes_in_eager():
    class SineForTanh(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            function = torch.sin if function is torch.tanh else function
            return function(*arguments, **(keywords or {}))

    def use(fast, inputs):
        with SineForTanh():
            return [fast(x) for x in inputs]

    compare_inside(use)


def test_a_tensor_subclass_comes_back_as_that_subclass():
    class Tagged(torch.Tensor):
        pass

    def program(wrap):
        fast = wrap(mlp())
        return [fast(x) for x in batches()] + [fast(x.as_subclass(Tagged)) for x in batches()]

    compare(program, replayed="somehow")


def test_a_sparse_argument_gives_eagers_result():
    def program(wrap):
        fast = wrap(lambda sparse, x: sparse.to_dense() * x)
        return [fast(x.relu().to_sparse(), x) for x in batches()]

    compare(program, replayed=None)


def test_functional_call_uses_the_weights_that_it_is_given():
    def program(wrap):
        fast = wrap(mlp())
        results = [fast(x) for x in batches()]
        for x in batches():
            results += [torch.func.functional_call(fast, {"0.bias": randn(32)}, (x,)), fast(x)]
        return results

    compare(program, replayed="somehow")


class Scaled(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.scale = 2.0
        self.gain = nn.Parameter(randn(WIDTH))

    def forward(self, x):
        return self.second((self.first(x) * self.gain).sin() * self.scale)


def changed_twice(prepare):
    """A program that replaces a weight, and then an attribute, of what `prepare` returns."""

    def program(wrap):
        target, model = prepare(Scaled())
        fast, results, replaced = wrap(target), [], model.gain
        for name, value in [("scale", 2.0), ("gain", nn.Parameter(-replaced)), ("scale", 3.0)]:
            setattr(model, name, value)
            with wrap.replaying():
                results += [fast(x) for x in batches(2 * CALLS)]
        return results

    return program


def compiled_with(**options):
    def prepare(model):
        torch.compiler.reset()
        return torch.compile(model, dynamic=False, **options), model

    return prepare


@pytest.fixture
def inductor_in_this_process():
    from torch._inductor import config

    with config.patch(compile_threads=1):
        yield
    torch.compiler.reset()


def test_a_compiled_target_sees_a_replaced_weight_and_a_changed_attribute():
    compare(changed_twice(compiled_with(backend="aot_eager")))


@pytest.mark.gpu
@pytest.mark.usefixtures("inductor_in_this_process")
def test_a_weight_that_only_a_fused_kernel_reads_is_guarded():
    compare(changed_twice(compiled_with(backend="inductor")))


@pytest.mark.gpu
@pytest.mark.usefixtures("inductor_in_this_process")
def test_a_target_that_makes_its_own_graphs_is_left_to_do_so():
    def program(wrap):
        target, _ = compiled_with(mode="reduce-overhead")(mlp())
        fast = wrap(target)
        return [fast(x).clone() for x in batches(2 * CALLS)]

    report = compare(program, replayed="never").report
    assert report.notes or report.reasons


def test_a_scripted_target_sees_a_replaced_weight_and_a_changed_attribute():
    def prepare(model):
        scripted = torchscript.script(model)
        return scripted, scripted

    # The optimizer fuses after a few calls of a class, which may fall in either run.
    with torch.jit.optimized_execution(False):
        compare(changed_twice(prepare))


def test_a_traced_target_is_replayed_once_its_executor_has_settled():
    def program(wrap):
        fast = wrap(torchscript.trace(mlp(), randn(4, WIDTH), check_trace=False))
        return [fast(x) for x in batches(2 * CALLS)]

    compare(program)


class Counting(TwoBlocks):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return self.second(self.first(x))


def test_a_scripted_target_that_counts_its_calls_counts_them_all():
    def program(wrap):
        scripted = torchscript.script(Counting())
        fast = wrap(scripted)
        return [fast(x) for x in batches(2 * CALLS)], scripted.count

    compare(program, replayed=None)
