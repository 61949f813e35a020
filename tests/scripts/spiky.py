"""DDP training with poisoned batches and simulated bit flips. Its settings are JSON.

`poisoned` maps a batch, counted from 1, to how it is bad. `flips` maps a step to a rank and what
flips there, once. With `undisturbed`, nothing flips and the poisoned batches do not exist.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from resurge import Checkpointer, GlobalBatches

BATCHES, SIZE = 120, 48


def learn(directory, source="GlobalBatches", poisoned=(), flips=(), undisturbed=False, **options):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    poisoned = {int(number): how for number, how in dict(poisoned).items()}
    flips = {} if undisturbed else {int(step): flip for step, flip in dict(flips).items()}
    torch.manual_seed(0)
    inputs = torch.randn(200 * SIZE, 8)
    targets = inputs @ torch.randn(8, 1) / 4 + torch.randn(len(inputs), 1) / 4
    bare = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.05), nn.Linear(16, 1))
    model = nn.parallel.DistributedDataParallel(bare, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    order = GlobalBatches(len(inputs), batch_size=SIZE, micro_batch_size=SIZE)
    in_order = torch.arange(len(inputs)).view(-1, SIZE)[:, rank::ranks].tolist()
    if source == "GlobalBatches":
        in_order = [order.at(step)[0].indices for step in range(200)]
    bad = {in_order[number - 1][0]: how for number, how in poisoned.items() if rank == ranks - 1}
    kept = [b for n, b in enumerate(in_order, 1) if not (undisturbed and n in poisoned)]

    def flip(tensor, step, where):
        if flips.get(step) == [rank, where] and not (done := Path(f"flipped-{step}")).exists():
            done.touch()
            values = tensor.data.view(-1)
            values.view(torch.int32)[(values.abs() - 0.5).abs().argmin()] ^= 1 << 30
        return tensor

    def train(step, indices):
        optimizer.zero_grad()
        outputs, how = flip(model(inputs[indices]), step, "activation"), bad.get(indices[0])
        scale = {"large": 100, "nan": math.nan}.get(how, 1)
        loss = nn.functional.mse_loss(outputs, targets[indices] * scale)
        if how == "gradient":  # which is NaN, though the loss is as it would have been
            loss = loss + (outputs * 0).sqrt().sum()
        with bare[3].weight.register_hook(lambda g: flip(g.clone(), step, "gradient")):
            loss.backward()
        optimizer.step()
        flip(bare[3].weight, step, "weight")
        while Path(f"hold-{step}").exists():
            time.sleep(0.05)
        return loss

    options = {"every": 25, "on_spike": "warn" if undisturbed else "skip"} | options
    with Checkpointer(directory, {"model": model, "sgd": optimizer}, **options) as checkpointer:
        step, loss = checkpointer.restore(), None
        if source == "batches":
            for _ in checkpointer.epochs(1):
                for _, indices in checkpointer.batches(kept[: BATCHES + len(kept) - 200]):
                    checkpointer.step(train(step := step + 1, indices))
        for step in range(step, BATCHES) if source != "batches" else ():  # noqa: B020
            if source == "should_skip":
                if not (checkpointer.should_skip or (undisturbed and step + 1 in poisoned)):
                    loss = train(step + 1, in_order[step])
            elif source == "GlobalBatches" and not undisturbed:
                loss = train(step + 1, order.at(step)[0].indices)
            else:
                loss = train(step + 1, kept[step])
            checkpointer.step(loss)
    return bare.state_dict()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    weights = learn("checkpoints", **json.loads(sys.argv[1]))
    torch.save(weights, f"weights-{dist.get_rank()}.pt")
    dist.destroy_process_group()
