"""The everyday benchmark's programs, with random weights, and the traffic that they meet."""

import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertForSequenceClassification, BertModel

import torch_cudagraph_ext as cg
from benchmarks.everyday_steps import STEP_PROGRAMS
from benchmarks.program import Program, Shape, Training, Wrap
from benchmarks.timing import Arguments, Call
from benchmarks.workloads import BERT_VOCABULARY, DEVICE, WORKLOADS, images, integers

_SIGHTINGS = 8
_SENTENCES_IN_A_BATCH = 16


def minilm(kind: Callable[[BertConfig], nn.Module] = BertModel) -> nn.Module:
    """The six-layer encoder all-MiniLM-L6-v2's shape, in fp32."""
    sizes: dict[str, Any] = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    with torch.device(DEVICE):
        return kind(BertConfig(**sizes)).eval()


def sentences(lengths: Sequence[int]) -> Arguments:
    """Tokens and their mask, padded to the longest as a tokenizer does."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(DEVICE)
    return integers(BERT_VOCABULARY, *mask.shape) * mask, mask


def _request(shape: Shape) -> Arguments:
    batch, length = shape
    return sentences([length, *(random.randint(length // 2, length) for _ in range(batch - 1))])


def _encoder(wrap: Wrap) -> Call:
    model = wrap(minilm())
    return lambda tokens, mask: model(input_ids=tokens, attention_mask=mask).last_hidden_state


def _recurring(shapes: Iterable[Shape]) -> tuple[list[Shape], list[Shape]]:
    """Each shape eight times in random order, and then as the dice fall."""
    distinct = list(shapes)
    cold = random.sample(distinct * _SIGHTINGS, len(distinct) * _SIGHTINGS)
    return cold, random.choices(distinct, k=len(cold) // 4)


def _ragged_requests() -> tuple[list[Shape], list[Shape]]:
    shapes: list[Shape] = [(random.randint(1, 16), random.randint(8, 256)) for _ in range(3500)]
    return shapes[:3000], shapes[3000:]


def _batches_of_sentences(steps: int) -> tuple[list[Shape], list[Shape]]:
    """The lengths in each batch: log-normal, with a median of 20 tokens."""
    batches = [
        tuple(round(20 * random.lognormvariate(0, 0.4)) for _ in range(_SENTENCES_IN_A_BATCH))
        for _ in range(steps + 100)
    ]
    return batches[:steps], batches[steps:]


def _labelled(lengths: Shape) -> Arguments:
    return *sentences(lengths), integers(2, len(lengths))


def _fine_tuning(wrap: Wrap, *, whole_step: bool) -> Call:
    model = minilm(BertForSequenceClassification).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    if whole_step:
        cg.capturable(optimizer)
    else:
        model = wrap(model)

    def step(tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(input_ids=tokens, attention_mask=mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Training(wrap(step) if whole_step else step, lambda: optimizer)


def _training(steps: int, *, whole_step: bool) -> Program:
    return Program(
        partial(_fine_tuning, whole_step=whole_step),
        _labelled,
        partial(_batches_of_sentences, steps),
        (7, 6) * (_SENTENCES_IN_A_BATCH // 2),
        trains=True,
        exact=False,
    )


_PADS = [cg.Pad("input_ids", "attention_mask", dim=dim) for dim in (0, 1)]

PROGRAMS = {
    "encoder": Program(
        _encoder, _request, lambda: _recurring(product(range(1, 5), range(8, 83))), (2, 7)
    ),
    "cnn": Program(
        lambda wrap: wrap(WORKLOADS["resnet50"].model()),
        lambda shape: (images(1, *shape, dtype=torch.bfloat16),),
        lambda: _recurring(product(range(160, 320, 16), repeat=2)),
        (144, 144),
    ),
    "requests": Program(
        _encoder,
        _request,
        _ragged_requests,
        (2, 7),
        forms={"wrapped": {}, "padded": {"pad": _PADS}},
    ),
    "tune_70": _training(70, whole_step=False),
    "tune_500": _training(500, whole_step=False),
    "tune_step_70": _training(70, whole_step=True),
    "tune_step_500": _training(500, whole_step=True),
    **STEP_PROGRAMS,
}
