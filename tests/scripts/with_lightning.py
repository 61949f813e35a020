"""A Lightning training whose weights depend on every random stream and every logged value."""

import random

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader


class Noisy(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randn(4) * random.random() + index / 40


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(40))


class Model(lightning.LightningModule):
    def __init__(self, on_step):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
        self.mean, self.on_step = torchmetrics.MeanMetric(), on_step

    def on_train_batch_end(self, *_):
        self.on_step(self.global_step)

    def training_step(self, batch):
        loss = (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.mean(loss.detach())
        self.log("mean", self.mean)
        return loss

    def validation_step(self, batch):
        self.log("score", self.layers(batch).mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedules = [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)},
            *(
                {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": key}
                for key in ("loss_epoch", "score")
            ),
        ]
        return [optimizer], schedules

    def lr_scheduler_step(self, scheduler, metric):
        if metric is None:
            scheduler.step()
        else:
            scheduler.optimizer.param_groups[0]["lr"] *= 1 + float(metric.tanh()) / 10


def train(callbacks, on_step=id, *, data=Noisy, loader=DataLoader, loading=(), io=None, **options):
    """Two epochs. Return the weights."""
    lightning.seed_everything(0, verbose=False)
    saver = options.pop("saver", None)
    usual = {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 3}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[*callbacks, *([saver()] if saver else [])],
        plugins=io and io(),
        logger=False,
        enable_checkpointing=bool(saver),
        enable_model_summary=False,
        enable_progress_bar=False,
        limit_val_batches=1,
        **usual | options,
    )
    model, rows = Model(on_step), data()
    torch.manual_seed(trainer.global_rank)
    loading = dict(loading, batch_size=8 // trainer.world_size)
    training = loader(rows, shuffle=not isinstance(rows, Stream), **loading)
    trainer.fit(model, training, DataLoader(rows, **loading))
    return model.state_dict()


def own_saves(folder):
    return {"saver": lambda: ModelCheckpoint(folder / "checkpoints", every_n_train_steps=3)}


VARIANTS = [
    {"data": Stream},
    {"loading": {"num_workers": 1}, "max_steps": 5},
    {"loading": {"num_workers": 1, "persistent_workers": True}, "data": lambda: torch.randn(40, 4)},
    {"loader": StatefulDataLoader},
    {"io": AsyncCheckpointIO, "max_steps": 3},
]
