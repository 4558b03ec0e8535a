"""Jobs that measure a wrapper where it cannot simply replay, and what its guards cost."""

import copy
import inspect
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM, StaticCache

import torch_cudagraph_ext as cg
from benchmarks import equality, peers
from benchmarks.footprint import describe, held_bytes, mebibytes
from benchmarks.processes import Row
from benchmarks.timing import Arguments, Call, time_call, time_calls, time_in_turns
from benchmarks.workloads import DEVICE, LLAMA_VOCABULARY, WORKLOADS, integers, llama

_PROMPT_TOKENS = 16
_NEW_TOKENS = 20
_SHAPES = 1000
_WIDTH = 256


class _ReadingLlama(LlamaForCausalLM):
    def forward(self, input_ids: Any) -> Any:
        output = super().forward(input_ids)
        output.logits -= output.logits[0, -1].float().mean().item()
        return output


class _CheckingLlama(LlamaForCausalLM):
    def forward(self, input_ids: Any) -> Any:
        output = super().forward(input_ids)
        if output.logits[0, -1].isnan().any():
            raise FloatingPointError("the logits are not numbers")
        return output


def _reading_location() -> str:
    lines, first = inspect.getsourcelines(_ReadingLlama.forward)
    offset = next(index for index, line in enumerate(lines) if ".item()" in line)
    return f"{Path(__file__).name}:{first + offset}"


def item(row: Row) -> None:
    """Llama with a read in its top-level forward, against the whole graph without one.

    One is a check, and the other a value that differs in each call.
    """
    inputs = WORKLOADS["llama"].inputs(4)
    whole, checking, reading = (
        peers.wrapped(llama(kind), inputs[0])
        for kind in (LlamaForCausalLM, _CheckingLlama, _ReadingLlama)
    )
    reference = peers.eager(reading.model, inputs[0])
    time_calls(reference.call, inputs, 1)
    calls = {"whole": whole.call, "checking": checking.call, "reading": reading.call}
    with row.alone():
        for peer in (whole, checking, reading):
            peers.settle(peer, inputs)
        times = time_in_turns(calls, inputs, 0.1)
    wrapper = describe(reading.wrapper)
    locations = [Path(reason["location"]).name for reason in wrapper["reasons"]]
    check = equality.compare({"reading": reading}, reference, inputs)["reading"]
    row.record(
        figures={
            "µs, whole graph": times["whole"]["us"],
            "with a check / whole": times["checking"]["us"] / times["whole"]["us"],
            "µs with .item()": times["reading"]["us"],
            "with / whole": times["reading"]["us"] / times["whole"]["us"],
            "segments": wrapper["segments"],
            "explain points at": ", ".join(locations),
        },
        checks={
            "that is the line of .item()": _reading_location() in locations,
            "equal to eager": check["verdict"] == "equal",
        },
        wrapper=wrapper,
    )


def _generate(model: Any, cache: Any, prompt: Tensor) -> Any:
    if cache is not None:
        cache.reset()
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        past_key_values=cache,
        min_new_tokens=_NEW_TOKENS,
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        pad_token_id=0,
        disable_compile=True,
    )


def generate(row: Row, *, static: bool) -> None:
    """Hugging Face's greedy `generate`, with one static cache or with its default cache."""
    # With tied random weights, a model tends to repeat the token that it is given.
    model: Any = llama(use_cache=True, tie_word_embeddings=False)
    fast = cg.graphed(copy.deepcopy(model))

    def cache() -> StaticCache | None:
        return StaticCache(model.config, _PROMPT_TOKENS + _NEW_TOKENS) if static else None

    eager, wrapped = partial(_generate, model, cache()), partial(_generate, fast, cache())
    prompts = [(integers(LLAMA_VOCABULARY, 1, _PROMPT_TOKENS),) for _ in range(3)]
    expected = [eager(*prompt) for prompt in prompts]
    time_calls(wrapped, prompts, 5)  # The prompt's own signature comes only once in a run.
    with row.alone():
        pairs = [(time_call(eager, p)[1], time_call(wrapped, p)[1]) for p in prompts]
    eager_time, wrapped_time = (median(times) for times in zip(*pairs, strict=True))
    tokens = [wrapped(*prompt) for prompt in prompts]
    equal = equality.difference(tokens, expected) == 0
    wrapper = describe(fast)
    row.record(
        figures={
            f"ms eager, {_NEW_TOKENS} tokens": eager_time * 1e3,
            "ms wrapped": wrapped_time * 1e3,
            "times as fast": eager_time / wrapped_time,
            "segments": wrapper["segments"],
            "distinct new tokens": torch.cat(expected)[:, _PROMPT_TOKENS:].unique().numel(),
        },
        wrapper=wrapper,
    )
    row.record(checks={"eager's tokens": equal})


class _ScaledBlocks(nn.Module):
    """About a millisecond of small kernels, each block of which depends on a Python number."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(32))

    def forward(self, x: Tensor, scale: float) -> Tensor:
        for block in self.blocks:
            x = torch.add(x, block(x).tanh(), alpha=scale)
        return x


def _variety(row: Row, inputs: Sequence[Arguments], eager_every: int) -> None:
    """Means over every call from the wrapper's first, so that wasted captures count."""
    model = _ScaledBlocks().to(DEVICE).eval()
    time_calls(model, inputs, len(inputs) // eager_every)
    fast = cg.graphed(copy.deepcopy(model))
    baseline = held_bytes(model)
    time_calls(model, inputs, 1)
    eager, wrapped = [], []
    with row.alone():
        for start in range(0, len(inputs), 20):
            batch = inputs[start : start + 20]
            wrapped += time_calls(fast, batch, len(batch))
            eager += time_calls(model, batch, len(batch) // eager_every)
    wrapper = describe(fast)
    row.record(
        figures={
            "mean µs eager": fmean(eager) * 1e6,
            f"mean µs wrapped, {len(wrapped)} calls": fmean(wrapped) * 1e6,
            "wrapped / eager, means": fmean(wrapped) / fmean(eager),
            "wrapped / eager, medians": median(wrapped) / median(eager),
            "graphs": wrapper["graphs"],
            "calls replayed": wrapper["replays"],
            "MiB held": mebibytes(held_bytes(model) - baseline),
        },
        checks={"equal to eager": all(torch.equal(fast(*a), model(*a)) for a in inputs[:10])},
        wrapper=wrapper,
    )


def shapes(row: Row) -> None:
    """A thousand batch sizes, three times each: often enough to tempt a capture."""
    rows = torch.randn(_SHAPES, _WIDTH, device=DEVICE)
    inputs = [(rows[:size], 0.5) for size in range(1, _SHAPES + 1)]
    random.Random(0).shuffle(inputs)
    _variety(row, inputs * 3, eager_every=3)


def floats(row: Row) -> None:
    """A float argument that never repeats."""
    x = torch.randn(16, _WIDTH, device=DEVICE)
    _variety(row, [(x, 1 / (2 + index)) for index in range(1000)], eager_every=2)


def guards(row: Row) -> None:
    """A wrapped call's host time beyond the launch of a graph by hand, at two depths.

    The model takes another path under a capture by hand, so the two graphs differ a little.
    """
    inputs = WORKLOADS["llama"].inputs(1)
    narrow: dict[str, Any] = {"hidden_size": 96, "intermediate_size": 128, "num_attention_heads": 3}
    calls: dict[str, Call] = {}
    wrappers, graphs = {}, []
    depths = (30, 300)
    for depth in depths:
        model = llama(num_hidden_layers=depth, **narrow)
        with equality.as_if_capturing():
            model(*inputs[0])  # Loads the kernels of that path.
        graph, output = peers.capture(model, inputs[0])
        graphs.append((graph, output))
        wrappers[depth] = cg.graphed(model, optimize=False)
        time_calls(wrappers[depth], inputs, 5)
        calls[f"wrapped {depth}"] = partial(wrappers[depth], *inputs[0])
        calls[f"bare {depth}"] = graph.replay
    before = {depth: cg.explain(wrappers[depth]).calls for depth in depths}
    replayed = {depth: cg.explain(wrappers[depth]).replays for depth in depths}
    with row.alone():
        times = time_in_turns(calls, [()], 0.3, rounds=3)
    beyond = {d: times[f"wrapped {d}"]["host_us"] - times[f"bare {d}"]["host_us"] for d in depths}
    after = {depth: describe(wrappers[depth]) for depth in depths}
    row.record(
        figures={f"host µs beyond the launch, {d} layers": beyond[d] for d in depths}
        | {f"host µs of the launch, {d} layers": times[f"bare {d}"]["host_us"] for d in depths}
        | {"growth for ten times the depth": beyond[depths[1]] / beyond[depths[0]]},
        checks={
            "every timed call replayed one graph": all(
                after[d]["graphs"] == 1
                and after[d]["replays"] - replayed[d] == after[d]["calls"] - before[d]
                for d in depths
            )
        },
        wrapper=after[depths[1]],
    )
