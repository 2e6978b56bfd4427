"""The optimizers under a real Lightning Trainer."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchsysid.optim import GPO, SPSA, AdaptiveRandomSearch, bounded

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 24)[torch.arange(24) * 7 % 24, None]


class Line(lightning.LightningModule):
    def __init__(self, make, skip=None):
        super().__init__()
        self.make, self.skip = make, skip
        self.line = nn.Linear(1, 1)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def training_step(self, batch, index):
        return None if index == self.skip else nn.functional.mse_loss(self.line(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = self.make([{"params": list(self.parameters()), "bounds": (-2, 2)}])
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]

    def values(self):
        return [p.item() for p in self.parameters()]


def train(model, epochs, folder, batch_size=8, checkpoint=None):
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(X, 1.5 * X - 0.5), batch_size), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize(
    ("make", "epochs", "batch_size"),
    [
        (lambda groups: AdaptiveRandomSearch(groups, seed=0), 6, 8),
        (lambda groups: AdaptiveRandomSearch(groups, classic=True, min_lr=1e-3, seed=0), 90, 8),
        (lambda groups: SPSA(groups, seed=0), 20, 8),
        (lambda groups: GPO(groups, seed=0), 8, 24),
        (lambda groups: bounded(torch.optim.Adam(groups, lr=0.05, betas=(0.5, 0.99))), 20, 8),
    ],
    ids=["search", "classic", "spsa", "gpo", "bounded"],
)
def test_it_trains_and_resumes_from_a_checkpoint(make, epochs, batch_size, tmp_path):
    unbroken, resumed = Line(make), Line(make)
    train(unbroken, epochs, tmp_path, batch_size)
    assert unbroken.values() == pytest.approx([1.5, -0.5], abs=0.03)

    train(Line(make), 2, tmp_path, batch_size).save_checkpoint(tmp_path / "early.ckpt")
    train(resumed, epochs, tmp_path, batch_size, checkpoint=tmp_path / "early.ckpt")
    assert resumed.values() == unbroken.values()


def test_a_skipped_batch_does_no_harm(tmp_path):
    model = Line(lambda groups: AdaptiveRandomSearch(groups, seed=0), skip=1)
    train(model, 8, tmp_path)
    assert model.values() == pytest.approx([1.5, -0.5], abs=1e-3)
