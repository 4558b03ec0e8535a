"""The sweep's public architectures: their own code, random weights and small configurations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import nn

from benchmarks.workloads import DEVICE, floats, integers

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_VOCABULARY = 1000
_WIDTH = 256
_LAYERS = 4


@dataclass(frozen=True)
class Architecture:
    """How to build a model on the CPU and make one call's arguments, and whether to train it."""

    build: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]
    trains: bool = False


def _images(side: int) -> Inputs:
    return (floats(2, 3, side, side),), {}


def _vision(name: str, side: int = 224, *, trains: bool = False, **options: Any) -> Architecture:
    build = partial(torchvision.models.get_model, name, weights=None, **options)
    return Architecture(build, partial(_images, side), trains)


def _detector(name: str, **options: Any) -> Architecture:
    # Few classes, or no score of a random model would pass the threshold.
    build = partial(
        torchvision.models.get_model, name, weights_backbone=None, num_classes=3, **options
    )
    return Architecture(build, lambda: (([torch.rand(3, 320, 320, device=DEVICE)],), {}))


def _timm(name: str, side: int = 224, *, trains: bool = False) -> Architecture:
    return Architecture(partial(timm.create_model, name), partial(_images, side), trains)


def _hugging_face(
    name: str, inputs: Callable[[], dict[str, Any]], *, trains: bool = False, **fields: Any
) -> Architecture:
    kind = getattr(transformers, name)  # Imports its module, once for all the jobs.
    return Architecture(lambda: kind(kind.config_class(**fields)), lambda: ((), inputs()), trains)


def _text() -> dict[str, Any]:
    """Two sentences, as a tokenizer would give them: the second is padded."""
    mask = torch.ones(2, 64, dtype=torch.long, device=DEVICE)
    mask[1, 48:] = 0
    return {"input_ids": integers(_VOCABULARY - 3, 2, 64) + 3, "attention_mask": mask}


def _translation() -> dict[str, Any]:
    return _text() | {"decoder_input_ids": integers(_VOCABULARY, 2, 16)}


def _pixels() -> dict[str, Any]:
    return {"pixel_values": floats(2, 3, 224, 224)}


def _speech() -> dict[str, Any]:
    return {"input_values": floats(2, 16000)}


def _spectrogram() -> dict[str, Any]:
    return {
        "input_features": floats(1, 80, 3000),
        "decoder_input_ids": integers(_VOCABULARY, 1, 8),
    }


def _sequences(count: int = 1) -> Inputs:
    return tuple(floats(32, 4, _WIDTH) for _ in range(count)), {}


def _recurrent(kind: Callable[..., nn.Module], **options: Any) -> Architecture:
    return Architecture(partial(kind, _WIDTH, _WIDTH, 2, **options), _sequences, trains=True)


def _encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(_WIDTH, 4, 512, batch_first=True)
    return nn.TransformerEncoder(layer, _LAYERS)


def _graph_network(name: str, *, trains: bool = False) -> Architecture:
    def build() -> Any:
        # Importing it starts the CUDA driver, after which no job could be forked.
        from torch_geometric.nn import models

        return getattr(models, name)(64, 128, _LAYERS, 16)

    return Architecture(build, lambda: ((floats(1000, 64), integers(1000, 2, 5000)), {}), trains)


_STACK: dict[str, Any] = {
    "hidden_size": _WIDTH,
    "intermediate_size": 512,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 4,
}
_ENCODER: dict[str, Any] = _STACK | {"vocab_size": _VOCABULARY}
_DECODER: dict[str, Any] = _ENCODER | {"num_key_value_heads": 2, "head_dim": 64}
_ENCODER_DECODER: dict[str, Any] = {
    "vocab_size": _VOCABULARY,
    "d_model": _WIDTH,
    "pad_token_id": 1,
    **{
        f"{half}_{field}": value
        for half in ("encoder", "decoder")
        for field, value in {"layers": 3, "attention_heads": 4, "ffn_dim": 512}.items()
    },
}

ARCHITECTURES = {
    "maskrcnn": _detector("maskrcnn_resnet50_fpn", min_size=320, rpn_post_nms_top_n_test=100),
    "fasterrcnn": _detector("fasterrcnn_mobilenet_v3_large_320_fpn"),
    "retinanet": _detector("retinanet_resnet50_fpn", min_size=320, score_thresh=0.0),
    "fcos": _detector("fcos_resnet50_fpn", min_size=320, score_thresh=0.0),
    "deeplabv3": _vision("deeplabv3_mobilenet_v3_large", weights_backbone=None, trains=True),
    "fcn": _vision("fcn_resnet50", weights_backbone=None),
    "resnet18": _vision("resnet18", trains=True),
    "densenet121": _vision("densenet121"),
    "mobilenet_v3": _vision("mobilenet_v3_small", trains=True),
    "efficientnet_b0": _vision("efficientnet_b0", trains=True),
    "shufflenet_v2": _vision("shufflenet_v2_x0_5"),
    "squeezenet": _vision("squeezenet1_1"),
    "swin": _vision("swin_t"),
    "timm_vit": _timm("vit_tiny_patch16_224", trains=True),
    "timm_convnext": _timm("convnext_atto", trains=True),
    "timm_regnet": _timm("regnety_002"),
    "timm_levit": _timm("levit_128s"),
    "timm_mobilevit": _timm("mobilevit_xxs", 256),
    "timm_pvt": _timm("pvt_v2_b0"),
    "timm_nfnet": _timm("nf_regnet_b0", 192),
    "bert": _hugging_face("BertForMaskedLM", _text, trains=True, **_ENCODER),
    "roberta": _hugging_face("RobertaModel", _text, **_ENCODER),
    "deberta_v2": _hugging_face("DebertaV2Model", _text, relative_attention=True, **_ENCODER),
    "modernbert": _hugging_face("ModernBertModel", _text, pad_token_id=0, **_ENCODER),
    "gpt2": _hugging_face(
        "GPT2LMHeadModel",
        _text,
        trains=True,
        vocab_size=_VOCABULARY,
        n_embd=_WIDTH,
        n_layer=_LAYERS,
        n_head=4,
    ),
    "llama": _hugging_face("LlamaForCausalLM", _text, trains=True, **_DECODER),
    "qwen3": _hugging_face("Qwen3ForCausalLM", _text, **_DECODER),
    "gemma2": _hugging_face("Gemma2ForCausalLM", _text, **_DECODER),
    "gpt_neox": _hugging_face("GPTNeoXForCausalLM", _text, **_ENCODER),
    "mixtral": _hugging_face(
        "MixtralForCausalLM", _text, trains=True, num_local_experts=4, **_DECODER
    ),
    "t5": _hugging_face(
        "T5ForConditionalGeneration",
        _translation,
        trains=True,
        vocab_size=_VOCABULARY,
        d_model=_WIDTH,
        d_ff=512,
        num_layers=3,
        num_heads=4,
    ),
    "bart": _hugging_face("BartForConditionalGeneration", _translation, **_ENCODER_DECODER),
    "vit": _hugging_face("ViTForImageClassification", _pixels, trains=True, **_STACK),
    "dinov2": _hugging_face("Dinov2Model", _pixels, **_STACK),
    "segformer": _hugging_face("SegformerForSemanticSegmentation", _pixels),
    "clip": _hugging_face(
        "CLIPModel", lambda: _text() | _pixels(), text_config=_ENCODER, vision_config=_STACK
    ),
    "whisper": _hugging_face("WhisperForConditionalGeneration", _spectrogram, **_ENCODER_DECODER),
    "wav2vec2": _hugging_face("Wav2Vec2ForCTC", _speech, **_STACK),
    "lstm": _recurrent(nn.LSTM),
    "gru": _recurrent(nn.GRU, bidirectional=True),
    "rnn": Architecture(partial(nn.RNN, _WIDTH, _WIDTH, 2), _sequences),
    "transformer": Architecture(
        partial(nn.Transformer, _WIDTH, 4, 3, 3, 512), partial(_sequences, 2), trains=True
    ),
    "transformer_encoder": Architecture(_encoder, _sequences),
    "gcn": _graph_network("GCN", trains=True),
    "gat": _graph_network("GAT"),
    "graphsage": _graph_network("GraphSAGE", trains=True),
    "gin": _graph_network("GIN"),
}
