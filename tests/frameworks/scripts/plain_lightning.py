"""A script on Lightning that knows nothing of Resurge, and never resumes."""

import os
import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 1024), nn.Dropout(), nn.Linear(1024, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch), batch.sum(1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
trainer = lightning.Trainer(
    default_root_dir="output",
    max_steps=int(sys.argv[1]),
    devices=int(os.environ["WORLD_SIZE"]),
    callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=5)],
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Model(), DataLoader(torch.randn(88, 8), batch_size=4, shuffle=True))
