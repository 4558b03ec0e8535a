"""Replays a whole training step as one graph: forward, backward, clipping and the optimizer.

A small transformer learns to reverse sequences of digits.
"""

import torch
from torch import nn

import torch_cudagraph_ext as cg

STEPS = 150
LENGTH = 8
WIDTH = 32


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.head(self.layer(self.embedding(digits) + self.positions))
        return scores


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Reverser().to(device)
    optimizer = cg.capturable(torch.optim.AdamW(model.parameters(), lr=1e-2))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    @cg.graphed
    def step(digits: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = nn.functional.cross_entropy(model(digits).flatten(0, 1), wanted.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    for index in range(1, STEPS + 1):
        digits = torch.randint(10, (32, LENGTH), device=device)
        loss = step(digits, digits.flip(1))
        # A scheduler counts in Python and printing reads from the GPU, so both stay outside.
        scheduler.step()
        if index % 30 == 0:
            print(f"step {index}: loss {loss.item():.3f}")

    print(cg.explain(step))


if __name__ == "__main__":
    main()
