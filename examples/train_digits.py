"""Learns handwritten digits in an ordinary loop, with the forward and the backward as graphs.

The data is the copy in scikit-learn of "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torch_cudagraph_ext as cg

EPOCHS = 6
BATCH = 64


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32, device=device).unsqueeze(1)
    labels = torch.tensor(digits.target, device=device)
    training, held_out = torch.randperm(len(labels), device=device).tensor_split([1500])

    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32 * 4 * 4, 10),
    ).to(device)
    model = cg.graphed(model)  # The only line that an eager script lacks.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    for epoch in range(1, EPOCHS + 1):
        model.train()
        for batch in training[torch.randperm(len(training), device=device)].split(BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
        scheduler.step()

        model.eval()
        with torch.no_grad():
            right = model(images[held_out]).argmax(1) == labels[held_out]
        print(
            f"epoch {epoch}: loss {loss.item():.3f}, held-out accuracy {right.float().mean():.1%}"
        )

    print(cg.explain(model))


if __name__ == "__main__":
    main()
