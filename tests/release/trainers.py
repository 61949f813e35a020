"""As loops.py, for the callbacks. Each trains two epochs of four steps, and appends to `seen`."""

import signal

import lightning
import torch
import transformers
from release.loops import SAMPLES, seed_all
from release.stored import describe
from torch import nn
from torch.utils.data import DataLoader

import resurge


def with_lightning(folder, seed, seen, leave_at=None):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())

        def values(self):
            scheduler = self.lr_schedulers()
            return describe([self, self.trainer.optimizers[0], scheduler, torch.get_rng_state()])

        def training_step(self, batch):
            seen.append({"batch": batch.tolist(), "before": self.values()})
            return self.layers(batch[:, None] + torch.randn(3, 4)).square().mean()

        def on_train_batch_end(self, *_):
            seen[-1] |= {"step": self.global_step, "after": self.values()}
            if self.global_step == leave_at:
                signal.raise_signal(signal.SIGUSR1)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    seed_all(seed)
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[resurge.LightningCallback(folder, every=100)],
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), DataLoader(range(SAMPLES), batch_size=3, shuffle=True))


def with_huggingface(folder, seed, seen, leave_at=None):
    def values():
        return describe([model, trainer.optimizer, trainer.lr_scheduler, torch.get_rng_state()])

    class Trainer(transformers.Trainer):
        def training_step(self, model, inputs, *arguments):
            seen.append({"batch": inputs["input_ids"][:, 0].tolist(), "before": values()})
            return super().training_step(model, inputs, *arguments)

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            seen[-1] |= {"step": state.global_step, "after": values()}
            if state.global_step == leave_at:
                signal.raise_signal(signal.SIGUSR1)

    seed_all(seed)
    shape = {"vocab_size": SAMPLES, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
    arguments = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=3,
        learning_rate=0.01,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(SAMPLES)]
    callback = resurge.HuggingFaceCallback(folder, every=100)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[AfterStep(), callback])
    trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))
