"""A loop that resumes exactly, unless its argument names one mistake for it to make."""

import copy
import os
import sys
import time

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader

from resurge import Checkpointer

mistake = sys.argv[1]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
        if mistake == "attribute":
            self.mean = torch.zeros(4)
        else:
            self.register_buffer("mean", torch.zeros(4))

    def forward(self, inputs):
        self.mean.lerp_(inputs.mean(0), 0.1)
        return self.layers(inputs - self.mean)


def main():
    torch.manual_seed(0)
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters())
    # Neither changes the weights within the test's few steps.
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    scaler = torch.amp.GradScaler("cpu")
    ema = copy.deepcopy(model).requires_grad_(False)
    shadow = {name: p.detach().clone() for name, p in model.named_parameters()}
    augment, masks = numpy.random.default_rng(0), torch.Generator().manual_seed(0)
    progress = {"tokens": 0}
    words = set("abcdefghijklmnop")
    vocabulary = list(words) if mistake == "set" else sorted(words)
    samples = torch.randn(len(words), 4)[[ord(word) - ord("a") for word in vocabulary]]
    loader = DataLoader(samples, batch_size=4, shuffle=True)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    state |= {"ema": ema, "shadow": shadow, "masks": masks, "progress": progress}
    state["augment"] = {"augment": augment}
    state.pop(mistake, None)
    directory = f"runs/{os.getpid()}" if mistake == "directory" else "runs/toy"
    started, total_loss = time.time(), 0.0

    with Checkpointer(directory, state) as checkpointer:
        for _ in checkpointer.epochs(100):
            batches = enumerate(loader) if mistake == "sampler" else checkpointer.batches(loader)
            for _, batch in batches:
                progress["tokens"] += len(batch)
                noise = torch.tensor(augment.normal(size=4), dtype=torch.float32)
                outputs = model(batch + noise) * torch.rand(4, 1, generator=masks)
                loss = outputs.square().mean() * min(progress["tokens"] / 100, 1)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                if mistake != "order":
                    scheduler.step()
                for name, parameter in model.named_parameters():
                    ema.get_parameter(name).lerp_(parameter.detach(), 0.1)
                    shadow[name].lerp_(parameter.detach(), 0.1)
                total_loss += loss.item()
                seconds = time.time() - started
                print(total_loss, seconds)
                checkpointer.step(loss)
                if mistake == "order":
                    scheduler.step()


main()
