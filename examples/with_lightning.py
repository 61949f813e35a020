"""PyTorch Lightning under Resurge. Stop it with TERM, start it again, and it resumes.

resurge run --nproc-per-node=2 with_lightning.py
"""

import os

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from resurge import LightningCallback


class Sums(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 1))

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.network(inputs), inputs.sin().sum(1, keepdim=True))
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


lightning.seed_everything(0)
callback = LightningCallback("runs/lightning", every=200)
trainer = lightning.Trainer(
    max_epochs=5,
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
    callbacks=[callback],
    logger=CSVLogger("logs", version=callback.run_id),
    enable_checkpointing=False,
)
trainer.fit(Sums(), DataLoader(torch.randn(10_000, 8), batch_size=32, shuffle=True))
