"""The benchmark's eight models, with random weights, and their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    BertModel,
    LlamaConfig,
    LlamaForCausalLM,
)

DEVICE = "cuda"
BERT_VOCABULARY = 30522
LLAMA_VOCABULARY = 49152


@dataclass(frozen=True)
class Workload:
    """A model of one tensor. With `labels`, a call is forward, loss and backward."""

    build: Callable[[], nn.Module]
    sample: Callable[[], Tensor]
    labels: Callable[[], Tensor] | None = None

    @property
    def trains(self) -> bool:
        return self.labels is not None

    def model(self) -> nn.Module:
        with torch.device(DEVICE):
            return self.build().train(self.trains)

    def inputs(self, count: int) -> list[tuple[Tensor, ...]]:
        makers = [self.sample] if self.labels is None else [self.sample, self.labels]
        return [tuple(make() for make in makers) for _ in range(count)]


def configure_torch(*, gradients: bool) -> None:
    """The settings that every job measures under."""
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    torch.set_grad_enabled(gradients)
    torch.manual_seed(0)


def llama_config(**changes: Any) -> LlamaConfig:
    """SmolLM2-135M's shape, with no cache."""
    fields: dict[str, Any] = {
        "vocab_size": LLAMA_VOCABULARY,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "use_cache": False,
    }
    return LlamaConfig(**(fields | changes))


def llama(kind: Callable[[LlamaConfig], nn.Module] = LlamaForCausalLM, **changes: Any) -> nn.Module:
    """A bf16 Llama on the GPU, ready for inference."""
    with torch.device(DEVICE):
        return kind(llama_config(**changes)).bfloat16().eval()


def floats(*shape: int) -> Tensor:
    """Random values from the standard normal distribution."""
    return torch.randn(shape, device=DEVICE)


def integers(limit: int, *shape: int) -> Tensor:
    """Random tokens or labels below `limit`."""
    return torch.randint(limit, shape, device=DEVICE)


def images(batch: int, height: int, width: int, dtype: torch.dtype) -> Tensor:
    """Random pixels, with the channels last."""
    pixels = torch.randn(batch, 3, height, width, device=DEVICE, dtype=dtype)
    return pixels.contiguous(memory_format=torch.channels_last)


def _mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8)
    )


def _vision(name: str, dtype: torch.dtype, **options: Any) -> nn.Module:
    model = torchvision.models.get_model(name, **options)
    converted: nn.Module = model.to(dtype=dtype, memory_format=torch.channels_last)
    return converted


def _bert(kind: Callable[[BertConfig], nn.Module]) -> nn.Module:
    fields: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(BertConfig(**fields)).bfloat16()


WORKLOADS = {
    "mlp": Workload(_mlp, lambda: torch.randn(16, 64, device=DEVICE)),
    "resnet50": Workload(
        partial(_vision, "resnet50", torch.bfloat16), partial(images, 1, 224, 224, torch.bfloat16)
    ),
    "inception": Workload(
        partial(_vision, "inception_v3", torch.bfloat16, aux_logits=False, init_weights=True),
        partial(images, 1, 299, 299, torch.bfloat16),
    ),
    "bert": Workload(partial(_bert, BertModel), partial(integers, BERT_VOCABULARY, 1, 128)),
    "llama": Workload(llama, partial(integers, LLAMA_VOCABULARY, 1, 32)),
    "train_resnet18": Workload(
        partial(_vision, "resnet18", torch.float32, num_classes=10),
        partial(images, 64, 32, 32, torch.float32),
        partial(integers, 10, 64),
    ),
    "train_bert": Workload(
        partial(_bert, BertForSequenceClassification),
        partial(integers, BERT_VOCABULARY, 4, 128),
        partial(integers, 2, 4),
    ),
    "train_llama": Workload(
        llama,
        partial(integers, LLAMA_VOCABULARY, 2, 128),
        partial(integers, LLAMA_VOCABULARY, 2, 128),
    ),
}
