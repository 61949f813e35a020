"""The training scripts that wrote the stored checkpoints, and that the tests go on with.

They use the public API alone. Stored checkpoints depend on them, so add to them and change nothing.
"""

import random
import signal
from collections import deque

import numpy
import torch
import torch.distributed as dist
from release.stored import describe
from torch import nn
from torch.utils.data import DataLoader

from resurge import Checkpointer, PerRank

CONFIG = {"lr": 0.01, "layers": [4, 4], "data": {"name": "noise", "shuffle": True}}
SAMPLES = 12


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def random_streams():
    return {
        "python": numpy.array(random.getstate()[1]),
        "numpy": numpy.random.get_state(),
        "torch": torch.get_rng_state(),
    }


def values_of(state):
    gradients = {name: weight.grad for name, weight in state["model"].named_parameters()}
    return describe(state | {"gradients": gradients, "random": random_streams()})


def make_state(seed):
    seed_all(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9),
        "generator": torch.Generator().manual_seed(seed),
    }


def make_progress():
    return {
        "tokens": 0,
        "note": None,
        "average": torch.zeros(4, dtype=torch.bfloat16),
        "nested": {"mask": torch.zeros(3, dtype=torch.bool), "pair": (0, "")},
        "losses": [],
        "outputs": [],
        "recent": deque(maxlen=2),
        "small": numpy.zeros(3, dtype=numpy.float32),
        "large": numpy.zeros(12_500, dtype=numpy.int64),
    }


def train_micro_batch(state, step):
    """The optimizer steps after every second one."""
    output = state["model"](torch.randn(8, 4, generator=state["generator"]))
    loss = output.square().mean() * (1 + random.random() + numpy.random.rand())
    loss.backward()
    if step % 2:
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    progress = state["progress"]
    progress["tokens"] += 32
    progress["note"] = f"after step {step}"
    progress["average"] += output.detach()[0]
    progress["nested"]["mask"][step % 3] ^= True
    progress["nested"]["pair"] = (step, "café")
    progress["losses"].append(loss.item())
    progress["outputs"].append(output.detach()[1].clone())
    progress["recent"].append(step)
    progress["small"] += loss.item()
    progress["large"][step::100] += step + 1


def step_loop(folder, seed, last_step):
    """Return the values after the restore and at the end, by step."""
    state = make_state(seed) | {"progress": make_progress()}
    with Checkpointer(folder, state, every=100, config=CONFIG) as checkpointer:
        first = checkpointer.restore()
        values = {str(first): values_of(state)} if first else {}
        for step in range(first, last_step):
            train_micro_batch(state, step)
            checkpointer.step()
        return values | {str(last_step): values_of(state)}


def epoch_loop(folder, seed, seen, leave_at=None):
    """Three shuffled epochs. Appends each batch to `seen`, with the values before and after it."""
    state = make_state(seed)
    loader = DataLoader(range(SAMPLES), batch_size=3, shuffle=True)
    with Checkpointer(folder, state, every=100) as checkpointer:
        for epoch in checkpointer.epochs(3):
            for index, batch in checkpointer.batches(loader):
                entry = {"at": [epoch, index], "batch": batch.tolist(), "before": values_of(state)}
                state["model"](batch[:, None] + torch.randn(3, 4)).square().mean().backward()
                state["optimizer"].step()
                state["optimizer"].zero_grad()
                seen.append(entry | {"after": values_of(state)})
                if (epoch, index) == leave_at:
                    signal.raise_signal(signal.SIGUSR1)
                checkpointer.step()
            state["scheduler"].step()
            if epoch == 0:
                checkpointer.save("best")
                seen[-1]["best"] = values_of(state)


def sharded_loop(kind, folder, seed, last_step):
    """Run on every rank. Return this rank's values after the restore and at the end, by step."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    seed_all(seed)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    if kind == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    seed_all(seed + 10 * dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    reader, own = {"offset": 0}, {"sum": torch.zeros(4)}

    def values():
        shards = dict(model.named_parameters())
        return describe([shards, optimizer, reader, own, random_streams()])

    state = {"model": model, "optimizer": optimizer, "reader": PerRank(reader), "own": own}
    with Checkpointer(folder, state, every=100) as checkpointer:
        first = checkpointer.restore()
        found = {str(first): values()} if first else {}
        for _ in range(first, last_step):
            batch = torch.randn(2, 4)
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            reader["offset"] += 1 + dist.get_rank()
            own["sum"] += batch[0]
            checkpointer.step()
        return found | {str(last_step): values()}
