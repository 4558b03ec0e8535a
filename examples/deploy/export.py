"""Saves a model that captures itself wherever it is loaded.

python examples/deploy/export.py resnet50.pt
python examples/deploy/export.py transformer.pt --model transformer
"""

import argparse
from pathlib import Path

import torchvision
from torch import nn

import torch_cudagraph_ext as cg


def transformer() -> nn.Module:
    """Takes inputs of shape (batch, tokens, 256)."""
    layer = nn.TransformerEncoderLayer(256, nhead=8, dim_feedforward=1024, batch_first=True)
    return nn.TransformerEncoder(layer, num_layers=4)


def main() -> None:
    models = {"resnet50": torchvision.models.resnet50, "transformer": transformer}
    parser = argparse.ArgumentParser(description="Saves a model with random weights for C++.")
    parser.add_argument("path", type=Path)
    parser.add_argument("--model", type=str.lower, choices=models, default="resnet50")
    arguments = parser.parse_args()

    model = models[arguments.model]().eval()  # Load your trained weights here.
    cg.script(model, name=arguments.model).save(arguments.path)
    print(f"Saved {arguments.path}")


if __name__ == "__main__":
    main()
