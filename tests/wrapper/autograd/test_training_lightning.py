"""A wrapped network inside a LightningModule."""

import copy

import pytest
import torch
from programs import DEVICE, compare, convnet
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def loader(samples):
    data = TensorDataset(torch.randn(samples, 3, 8, 8), torch.randint(10, (samples,)))
    return DataLoader(data, batch_size=4)


def classifier(lightning, wrap):
    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = convnet().cpu()
            self.net = wrap(self.net)
            self.validation_losses = []

        def training_step(self, batch, index):
            loss = functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.validation_losses.append(functional.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    return Classifier()


def test_lightning_fits_validates_and_resumes_as_in_eager(tmp_path):
    # Imported here so that only the process that runs this test pays for it.
    import lightning

    def trainer(epochs):
        return lightning.Trainer(
            accelerator=DEVICE,
            devices=1,
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def program(wrap):
        training, validation = loader(50), loader(24)
        model, first = classifier(lightning, wrap), trainer(2)
        first.fit(model, training, validation)
        first.save_checkpoint(tmp_path / "run.ckpt")
        halfway = copy.deepcopy(model.state_dict())

        resumed = classifier(lightning, wrap)
        trainer(4).fit(resumed, training, validation, ckpt_path=tmp_path / "run.ckpt")
        return halfway, resumed.state_dict(), model.validation_losses, resumed.validation_losses

    # Each fit makes 26 calls to train and 12 or more to validate.
    compare(program, at_least=22)
