"""Draws the graph of a small network after `optimize` has let its branches overlap."""

import argparse
from pathlib import Path

import torch
from torch import nn

import torch_cudagraph_ext as cg


def branch(kernel_size: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(16, 16, kernel_size, padding="same", bias=False), nn.ReLU())


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, bias=False)
        self.narrow = branch(1)
        self.medium = branch(3)
        self.wide = branch(5)
        self.classifier = nn.Linear(48, 10)
        self.auxiliary = nn.Linear(48, 4)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.stem(x)
        features = torch.cat([self.narrow(x), self.medium(x), self.wide(x)], dim=1).mean((2, 3))
        return self.classifier(features), self.auxiliary(features)


@torch.no_grad()
def main(path: Path) -> None:
    model = Network().cuda()
    x = torch.randn(1, 3, 32, 32, device="cuda")
    expected, _ = model(x)

    graph = cg.Graph("network")
    with graph.capture():
        scores, _ = model(x)
    overlaps = graph.optimize()
    graph.nodes(module="auxiliary").set_enabled(False)
    graph.nodes(module="wide").set_attribute(
        cg.KernelNodeAttribute.priority(cg.priority_range()[1])
    )

    graph.replay()
    assert overlaps and torch.equal(scores, expected)
    graph.draw(path)
    print(f"drew {len(graph.nodes())} nodes to {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        default=Path("network.dot"),
        help="where to draw; .svg, .png and .pdf need Graphviz (default: %(default)s)",
    )
    file = parser.parse_args().file
    if torch.cuda.is_available():
        main(file)
    else:
        print("This example needs a CUDA GPU, and none was found.")
