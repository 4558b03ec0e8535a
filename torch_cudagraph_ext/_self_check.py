"""Small programs that each hold one mechanism against eager. One that fails raises."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _C
from ._controls import explain, graphs, settle
from ._eager import eager
from ._graphed import graphed
from ._report import FallbackWarning

Wrap = Callable[[Any], Any]

_CALLS = 8
_WIDTH = 64


class Check(NamedTuple):
    name: str
    run: Callable[[], object]
    needs_gpu: bool = True


def _expect(holds: object, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)


def _batches(count: int = _CALLS) -> list[Tensor]:
    return [torch.randn(8, _WIDTH, device="cuda") for _ in range(count)]


def _compare(program: Callable[[Wrap], list[Tensor]]) -> Any:
    """Require the same bits with and without a wrapper, and replays. Return the wrapper."""
    wrappers = []

    def wrap(target: Any) -> Any:
        wrappers.append(graphed(target))
        return wrappers[0]

    torch.manual_seed(0)
    expected = program(lambda target: target)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        actual = program(wrap)
    report = explain(wrappers[0])
    same = all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))
    _expect(same, f"the results are not eager's\n{report}")
    _expect(report.replays > 1, f"it was not replayed\n{report}")
    return wrappers[0]


class _Branches(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.left = nn.Linear(_WIDTH, _WIDTH, device="cuda")
        self.right = nn.Linear(_WIDTH, _WIDTH, device="cuda")
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        both = self.left(x).tanh() * self.right(x).sigmoid()
        return nn.functional.dropout(both, self.dropout)


def _guards() -> None:
    activation = nn.LeakyReLU()
    wrapper: Any = graphed(nn.Sequential(nn.Linear(2, 2), activation))
    call = wrapper._cg_call, (torch.ones(2),)
    _, objection, _ = _C._dry_run.trace(*call)
    _expect(not objection, f"a plain model was refused: it {objection}")
    watch = _C._dry_run.watch(*call)
    _expect(watch.difference(*call) is None, "a change was seen where there is none")
    activation.negative_slope = 0.5
    _expect(watch.difference(*call), "a changed attribute went unseen")


@torch.no_grad()
def _inference(wrap: Wrap) -> list[Tensor]:
    model = wrap(_Branches())
    return [model(x) for x in _batches()]


def _overlap() -> None:
    _C._scramble_overlap(True)  # Independent kernels then run in another order.
    try:
        graph = graphs(_compare(_inference))[0]
    finally:
        _C._scramble_overlap(False)
    _expect(graph.statistics().optimization_count > 0, "two branches did not overlap")


@torch.no_grad()
def _dropout_and_attention(wrap: Wrap) -> list[Tensor]:
    own = torch.Generator("cuda").manual_seed(1)

    def attend(x: Tensor) -> Tensor:
        heads = nn.functional.dropout(x).view(1, 1, *x.shape)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
        return mixed + torch.rand(1, device="cuda", generator=own)

    fast = wrap(attend)
    return [*map(fast, _batches()), torch.rand(4, device="cuda"), own.get_state()]


@torch.no_grad()
def _batched_products(wrap: Wrap) -> list[Tensor]:
    fast = wrap(lambda x: (x[None] @ x.T[None]).sum(1).sin())
    return [fast(x) for x in _batches()]


def _training(wrap: Wrap, whole: bool) -> list[Tensor]:
    model = _Branches(dropout=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward = model if whole else wrap(model)

    def step(x: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = forward(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return [*map(wrap(step) if whole else step, _batches()), *model.parameters()]


@torch.no_grad()
def _segments(wrap: Wrap) -> list[Tensor]:
    body = nn.Sequential(_Branches(), _Branches())
    fast = wrap(lambda x: body(x) * x.max().item())
    return [fast(x) for x in _batches(3 * _CALLS)]


@torch.no_grad()
def _shapes(wrap: Wrap) -> list[Tensor]:
    model = wrap(_Branches())
    return [model(x[:rows]) for x in _batches() for rows in (2, 3, 5, 8)]


def _families() -> None:
    _expect(len(graphs(_compare(_shapes))) == 4, "a shape has no graph")


@torch.no_grad()
def _reads_stores_and_calls(wrap: Wrap) -> list[Tensor]:
    model, seen, state = _Branches(), [], {"last": _batches(1)[0]}
    log = eager(lambda y: seen.append(y.clone()))

    def call(x: Tensor) -> Tensor:
        y = x if x.isnan().any() else model(x + state["last"])
        log(y)
        state["last"] = y.sin()
        return y

    return [*map(wrap(call), _batches(2 * _CALLS)), *seen, state["last"]]


def _steps() -> None:
    report = explain(_compare(_reads_stores_and_calls))
    _expect(not report.reasons, f"it was not replayed whole\n{report}")


@torch.no_grad()
def _fusion() -> None:
    model = nn.Sequential(_Branches(), nn.GELU(), nn.LayerNorm(_WIDTH, device="cuda"))
    fast = graphed(model)
    for x in _batches():
        _expect(torch.equal(fast(x), model(x)), "the results are not eager's")
        settle(fast)
    report = explain(fast)
    fused = report.launched_node_count < report.node_count and not report.notes
    _expect(fused, f"its kernels were not fused\n{report}")


def _node_controls() -> None:
    total = torch.zeros(_WIDTH, device="cuda")
    graph = _C.Graph()
    with graph.capture():
        total.add_(1).mul_(2)
    graph.replay()
    graph.nodes(op="mul_").set_enabled(False)
    urgent = _C.KernelNodeAttribute.priority(_C.priority_range()[1])
    _expect(graph.nodes().set_attribute(urgent) == 2, "a kernel did not take a priority")
    graph.replay()
    _expect(total.eq(3).all(), "a toggle was not followed")
    statistics = graph.statistics()
    _expect(statistics.execution_count == 2, "the replays were not counted")
    _expect(statistics.total_execution_time_ms > 0, "the replays were not timed")


CHECKS = [
    Check("guards on Python state", _guards, needs_gpu=False),
    Check("capture", lambda: _C._try_capture(torch.cuda.current_device())),
    Check("random numbers", lambda: _C._try_random_numbers(torch.cuda.current_device())),
    Check("recovery", lambda: _C._try_recovery(torch.cuda.current_device())),
    Check("a wrapped model", lambda: _compare(_inference)),
    Check("overlap", _overlap),
    Check("dropout and attention", lambda: _compare(_dropout_and_attention)),
    Check("batched products", lambda: _compare(_batched_products)),
    Check("training a module", lambda: _compare(functools.partial(_training, whole=False))),
    Check("a training step", lambda: _compare(functools.partial(_training, whole=True))),
    Check("a family of shapes", _families),
    Check("checks, stores and call steps", _steps),
    Check("fusion", _fusion),
    Check("segments around a read", lambda: _compare(_segments)),
    Check("toggles, attributes, statistics", _node_controls),
]
