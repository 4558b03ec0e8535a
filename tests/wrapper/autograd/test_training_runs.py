"""Whole training runs: 200 steps with a schedule and a short last batch, and their checkpoints."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
from programs import (
    DEVICE,
    ON_GPU,
    Wrap,
    assert_same_bits,
    compare,
    run_in_fresh_process,
    seed_everything,
)
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_cudagraph_ext as cg

STEPS = 200
BATCH = 8
# Nine full batches and a short one.
SAMPLES = 9 * BATCH + 3


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet():
    stem = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    model = nn.Sequential(*stem, Block(8, 8, 1), Block(8, 16, 2), *head).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    return model, optimizer, torch.randn(SAMPLES, 3, 8, 8)


def transformer():
    layers = [nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True) for _ in "ab"]
    head = [nn.Flatten(), nn.Linear(6 * 16, 10)]
    model = nn.Sequential(nn.Embedding(32, 16), nn.Dropout(0.1), *layers, *head).to(DEVICE)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3), torch.randint(32, (SAMPLES, 6))


MODELS = {"resnet": resnet, "transformer": transformer}
CASES = list(itertools.product(MODELS, ["module", "step"]))


class Run:
    def __init__(self, name, form, wrap):
        seed_everything()
        model, self.optimizer, inputs = MODELS[name]()
        labels = torch.randint(10, (SAMPLES,))
        splits = (each.to(DEVICE).split(BATCH) for each in (inputs, labels))
        self.batches = list(zip(*splits, strict=True))
        if form == "step":
            cg.capturable(self.optimizer)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS)
        self.model = wrap(model) if form == "module" else model
        self.step = wrap(self.update) if form == "step" else self.update

    def update(self, x, labels):
        self.optimizer.zero_grad()
        loss = functional.cross_entropy(self.model(x), labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def advance(self, start, stop):
        losses = []
        # The fused attention back ends add up their gradients in no fixed order.
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True),
        ):
            for index in range(start, stop):
                x, labels = self.batches[index % len(self.batches)]
                losses.append(self.step(x.clone(), labels.clone()))
                self.scheduler.step()
        return torch.stack(losses)

    def checkpoint(self):
        generator = torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state()
        parts = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler")}
        states = {name: part.state_dict() for name, part in parts.items()}
        return copy.deepcopy({**states, "generator": generator})

    def load(self, checkpoint):
        for name in ("model", "optimizer", "scheduler"):
            getattr(self, name).load_state_dict(checkpoint[name])
        (torch.cuda.set_rng_state if ON_GPU else torch.set_rng_state)(checkpoint["generator"])


@pytest.mark.parametrize(("name", "form"), CASES)
def test_two_hundred_steps_equal_eager_and_over_nine_in_ten_are_replayed(name, form):
    def program(wrap):
        run = Run(name, form, wrap)
        losses = run.advance(0, STEPS)
        assert losses[-10:].mean() < 0.8 * losses[:10].mean(), "the model does not learn"
        return losses, run.checkpoint()

    compare(program, at_least=STEPS * 9 // 10 + 1)


def resume_every_case(folder):
    for name, form in CASES:
        wrap = Wrap(True, {})
        run = Run(name, form, wrap)
        run.load(torch.load(Path(folder, f"{name}-{form}-half.pt")))
        with wrap.replaying(at_least=STEPS // 2 - 15):
            run.advance(STEPS // 2, STEPS)
        torch.save(run.checkpoint(), Path(folder, f"{name}-{form}-end.pt"))


def test_a_run_resumed_in_a_new_process_ends_with_the_same_bits(tmp_path):
    expected = {}
    for name, form in CASES:
        run = Run(name, form, Wrap(True, {}))
        run.advance(0, STEPS // 2)
        torch.save(run.checkpoint(), tmp_path / f"{name}-{form}-half.pt")
        run.advance(STEPS // 2, STEPS)
        expected[f"{name}-{form}"] = run.checkpoint()

    run_in_fresh_process(resume_every_case, str(tmp_path))
    assert_same_bits({case: torch.load(tmp_path / f"{case}-end.pt") for case in expected}, expected)


@pytest.mark.parametrize(("name", "form"), CASES)
def test_a_checkpoint_of_a_wrapped_run_goes_on_unwrapped(name, form):
    wrapped = Run(name, form, Wrap(True, {}))
    wrapped.advance(0, 15)
    checkpoint = wrapped.checkpoint()
    expected = wrapped.advance(15, 25), wrapped.checkpoint()

    plain = Run(name, form, Wrap(False, {}))
    plain.load(checkpoint)
    assert_same_bits((plain.advance(15, 25), plain.checkpoint()), expected)
