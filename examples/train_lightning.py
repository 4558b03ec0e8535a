"""Trains under Lightning, with the network's forward and backward replayed as graphs."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_cudagraph_ext as cg


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))
        # The network, not the LightningModule, whose logging changes Python state in every step.
        self.net = cg.graphed(self.net)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, wanted = batch
        loss = nn.functional.mse_loss(self.net(inputs), wanted)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main() -> None:
    torch.manual_seed(0)
    inputs = torch.randn(1024, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=64, shuffle=True)
    model = Regressor()
    trainer = lightning.Trainer(
        max_epochs=5, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(model, loader)
    print(f"loss {trainer.callback_metrics['loss']:.3f}")
    print(cg.explain(model.net))


if __name__ == "__main__":
    main()
