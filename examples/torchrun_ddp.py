"""Trains on several processes, with DistributedDataParallel around a wrapped module.

    torchrun --standalone --nproc-per-node gpu examples/torchrun_ddp.py

Without a GPU, give a number in place of `gpu`. With `--whole-step`, DDP is inside a wrapped step.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_cudagraph_ext as cg

STEPS = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole-step", action="store_true", help="wrap the step, not the module")
    whole_step = parser.parse_args().whole_step
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"start it with: torchrun --standalone --nproc-per-node 1 {__file__}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())

    net = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)).to(device)
    if not whole_step:
        net = cg.graphed(net)
    model = DistributedDataParallel(net)
    optimizer = cg.capturable(torch.optim.Adam(model.parameters(), lr=1e-2))

    def update(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        # The ranks exchange gradients once, after the second micro-batch.
        with model.no_sync():
            nn.functional.mse_loss(model(first), first.sin()).backward()
        loss = nn.functional.mse_loss(model(second), second.sin())
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = cg.graphed(update) if whole_step else update
    for index in range(1, STEPS + 1):
        loss = step(torch.randn(32, 8, device=device), torch.randn(32, 8, device=device))
        if dist.get_rank() == 0 and index % 20 == 0:
            print(f"step {index}: loss {loss.item():.3f}")

    wrapper = step if whole_step else net
    if dist.get_rank() == 0:
        print(cg.explain(wrapper))
    # NCCL cannot shut down while a graph holds one of its collectives.
    cg.reset(wrapper)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
