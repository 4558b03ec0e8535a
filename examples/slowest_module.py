"""Finds a model's slowest module with a profile, and gives that module's kernels top priority."""

from collections import Counter

import torch
from torch import Tensor, nn

import torch_cudagraph_ext as cg


def tower(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(256, width), nn.GELU(), nn.Linear(width, 256), nn.LayerNorm(256))


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.user, self.item, self.context = tower(512), tower(8192), tower(256)
        self.head = nn.Linear(256, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.user(x) * self.item(x) + self.context(x)).sigmoid()


@torch.no_grad()
def main() -> None:
    model, x = Recommender().cuda().eval(), torch.randn(64, 256, device="cuda")
    fast = cg.graphed(model)
    for _ in range(2):
        for _ in range(20):
            fast(x)
        cg.settle(fast)

    with cg.profile(fast) as profile:
        for _ in range(20):
            fast(x)
    print(profile.table(depth=1))
    profile.draw("timeline.svg")

    times: Counter[str] = Counter()
    for node in profile.nodes:
        times[node.module.partition(".")[0]] += node.duration_us
    slowest = max(filter(None, times), key=times.__getitem__)
    urgent = cg.KernelNodeAttribute.priority(cg.priority_range()[1])
    raised = cg.graphs(fast)[0].nodes(module=slowest, kind="kernel").set_attribute(urgent)
    print(f"\n{raised} kernels of {slowest!r} now have top priority")
    assert slowest == "item" and torch.equal(fast(x), model(x))


if __name__ == "__main__":
    if torch.cuda.is_available():
        main()
    else:
        print("This example needs a CUDA GPU, and none was found.")
