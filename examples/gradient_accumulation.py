"""Gradient accumulation with one graph: its optimizer step is switched on for every fourth batch.

It uses only torch.ops, which TorchScript and C++ can call too.
"""

import copy

import torch
from torch import nn

import torch_cudagraph_ext  # noqa: F401  (registers the operators)

ops = torch.ops.cudagraph_ext
BATCHES_PER_UPDATE = 4


def accumulate(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    loss = nn.functional.mse_loss(model(x), y)
    torch.autograd.backward(loss)
    return loss.detach()


def update(optimizer: torch.optim.Optimizer) -> None:
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1)).cuda()
    eager_model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    eager_optimizer = torch.optim.SGD(eager_model.parameters(), lr=0.01)

    # One eager pass sets up cuBLAS and makes the gradient tensors that the graph adds to.
    x, y = torch.zeros(16, 32, device="cuda"), torch.zeros(16, 1, device="cuda")
    accumulate(model, x, y)
    optimizer.zero_grad(set_to_none=False)

    ops.capture_begin("step")
    loss = accumulate(model, x, y)
    ops.region_begin("update")
    update(optimizer)
    ops.region_end()
    ops.capture_end("step", [x, y], [loss])

    for step in range(1, 41):
        batch = torch.randn(16, 32, device="cuda")
        target = batch[:, :1].sin()
        is_update = step % BATCHES_PER_UPDATE == 0

        ops.set_enabled("step", is_update, region="update")
        (loss,) = ops.run("step", [batch, target])

        assert torch.equal(loss, accumulate(eager_model, batch, target))
        if is_update:
            update(eager_optimizer)

    assert all(map(torch.equal, model.parameters(), eager_model.parameters()))
    statistics = ops.statistics("step")
    assert statistics["instantiation_count"] == 1
    print(f"{statistics['execution_count']:.0f} replays of one executable")
    print("every loss and the final weights equal eager's, bit for bit")
    ops.release("step")


if __name__ == "__main__":
    if torch.cuda.is_available():
        main()
    else:
        print("This example needs a CUDA GPU, and none was found.")
