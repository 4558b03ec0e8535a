"""The everyday benchmark's programs that read from the GPU, keep state or step an optimizer."""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.program import Program, Shape, Training, Wrap
from benchmarks.timing import Arguments, Call
from benchmarks.workloads import DEVICE, floats, integers, llama

_NEW_TOKENS = 16
_VOCABULARY = 30_000
_TRAINER_STEPS, _TRAINER_BATCH, _TRAINER_VOCABULARY = 6, 4, 4096
_NODES, _EDGES = 2708, 10_556  # Cora's.


def _repeating(
    start: Callable[[Wrap], Call],
    inputs: Callable[[Shape], Arguments],
    shape: Shape,
    calls: int,
    **traits: Any,
) -> Program:
    return Program(start, inputs, lambda: ([shape] * calls, [shape] * calls), shape, **traits)


def _pretrained_shape(kind: str, config: str, **fields: Any) -> nn.Module:
    with torch.device(DEVICE):
        model = getattr(transformers, kind)(getattr(transformers, config)(**fields))
    return model.bfloat16().eval()


def _generating(make: Callable[[], nn.Module], wrap: Wrap) -> Call:
    transformers.logging.set_verbosity_error()
    model = wrap(make())
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    logits: list[Tensor] = []

    def note(_: Tensor, scores: Tensor) -> Tensor:
        logits.append(scores)
        return scores

    def generate(prompt: Tensor) -> list[Tensor]:
        logits.clear()
        processors = transformers.LogitsProcessorList([note])
        return [model.generate(prompt, logits_processor=processors, **lengths), torch.stack(logits)]

    return generate


def _generation(make: Callable[[], nn.Module], prompt: Callable[[], Tensor]) -> Program:
    return _repeating(partial(_generating, make), lambda _: (prompt(),), (), 10)


def _whisper() -> nn.Module:
    # For one query over 1,500 keys, cuDNN's attention differs from itself once in 2,000 calls.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return _pretrained_shape("WhisperForConditionalGeneration", "WhisperConfig")


def _tower(outputs: int) -> nn.Module:
    layers = [nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)]
    return nn.Sequential(*layers).to(DEVICE)


def _ppo(wrap: Wrap) -> Call:
    actor, critic = _tower(8), _tower(1)
    log_scale = nn.Parameter(torch.zeros(8, device=DEVICE))
    parameters = [*actor.parameters(), *critic.parameters(), log_scale]
    optimizer = torch.optim.Adam(parameters, lr=3e-4)

    def update(states: Tensor, actions: Tensor, old: Tensor, returns: Tensor) -> float:
        policy = torch.distributions.Normal(actor(states), log_scale.exp())
        values = critic(states).squeeze(-1)
        advantages = returns - values.detach()
        ratio = (policy.log_prob(actions).sum(-1) - old).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        loss = (values - returns).square().mean() / 2 - gain - policy.entropy().mean() / 100
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        return loss.item()

    fast = wrap(update)
    return Training(lambda *batch: torch.tensor(fast(*batch)), lambda: optimizer)


def _rollout(shape: Shape) -> Arguments:
    return floats(*shape, 32), floats(*shape, 8), floats(*shape) - 11, floats(*shape)


def _scheduled(wrap: Wrap) -> Call:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Linear(128, 128)).to(DEVICE)
    optimizer, steps = torch.optim.AdamW(model.parameters()), itertools.count(1)

    def step(x: Tensor, target: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        if loss.isnan():
            raise FloatingPointError("the loss is not a number")
        loss.backward()
        optimizer.step()
        return loss.detach()

    fast = wrap(step)

    def scheduled(*batch: Tensor) -> Any:
        optimizer.param_groups[0]["lr"] = 1e-3 / next(steps) ** 0.5
        return fast(*batch)

    return Training(scheduled, lambda: optimizer)


class _CausalBlock(nn.Module):
    """A convolution over time, which keeps the end of each chunk for the next."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(128, 256, 3), nn.GroupNorm(1, 128)
        self.tail: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat([x.new_zeros(1, 128, 2) if self.tail is None else self.tail, x], -1)
        self.tail = joined[..., -2:]
        return x + self.norm(nn.functional.glu(self.convolution(joined), 1))


def _streaming(wrap: Wrap) -> Call:
    fast: Call = wrap(nn.Sequential(*(_CausalBlock() for _ in range(12))).to(DEVICE).eval())
    return fast


def _emformer(wrap: Wrap) -> Call:
    from torchaudio.models import Emformer

    contexts = {"left_context_length": 30, "right_context_length": 1}
    model = wrap(Emformer(256, 4, 1024, 12, segment_length=4, **contexts).to(DEVICE).eval())
    lengths, states = torch.full((1,), 5, device=DEVICE), None

    def infer(chunk: Tensor) -> Any:
        nonlocal states
        output, _, states = model.infer(chunk, lengths, states)
        return output

    return infer


def _trainer(wrap: Wrap) -> Call:
    """Each call trains on a few batches, and returns the adapters' weights."""
    from peft import LoraConfig, get_peft_model

    base: Any = llama(num_hidden_layers=4, vocab_size=_TRAINER_VOCABULARY).float()
    model = wrap(get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05)))
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=_TRAINER_BATCH,
        num_train_epochs=1,
        bf16=DEVICE == "cuda",
        gradient_checkpointing=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments)
    trainer.remove_callback(transformers.PrinterCallback)

    def train(tokens: Tensor) -> Tensor:
        trainer.train_dataset = [{"input_ids": row, "labels": row} for row in tokens]
        trainer.train()
        arguments.gradient_checkpointing = False  # It stays on, and each start would add a hook.
        return torch.cat([it.detach().flatten() for it in model.parameters() if it.requires_grad])

    return Training(train, lambda: trainer.optimizer)


def _on_a_graph(kind: str, wrap: Wrap) -> Call:
    from torch_geometric.nn import models

    model = wrap(getattr(models, kind)(128, 64, 3, 7).to(DEVICE).eval())
    edges = integers(_NODES, 2, _EDGES)
    return lambda x: model(x, edges)


def _prompt() -> Tensor:
    return integers(_VOCABULARY, 1, 16)


STEP_PROGRAMS = {
    "generate_llama": _generation(partial(llama, use_cache=True), _prompt),
    "generate_gpt2": _generation(
        partial(_pretrained_shape, "GPT2LMHeadModel", "GPT2Config"), _prompt
    ),
    "generate_t5": _generation(
        partial(
            _pretrained_shape, "T5ForConditionalGeneration", "T5Config", decoder_start_token_id=0
        ),
        _prompt,
    ),
    "generate_whisper": _generation(_whisper, lambda: floats(1, 80, 3000).bfloat16()),
    "ppo": _repeating(_ppo, _rollout, (256,), 200, trains=True),
    "scheduled": _repeating(
        _scheduled, lambda shape: (floats(*shape), floats(*shape)), (8, 32, 128), 100, trains=True
    ),
    "streaming": _repeating(
        _streaming, lambda shape: (floats(*shape),), (1, 128, 8), 200, stateful=True
    ),
    "emformer": _repeating(
        _emformer, lambda shape: (floats(*shape),), (1, 5, 256), 100, stateful=True
    ),
    "trainer": _repeating(
        _trainer,
        lambda shape: (torch.randint(_TRAINER_VOCABULARY, shape),),
        (_TRAINER_STEPS * _TRAINER_BATCH, 64),
        10,
        trains=True,
        steps=_TRAINER_STEPS,
    ),
    **{
        kind.lower(): _repeating(
            partial(_on_a_graph, kind),
            lambda shape: (floats(*shape),),
            (_NODES, 128),
            200,
            exact=False,
        )
        for kind in ("GCN", "GAT")
    },
}
