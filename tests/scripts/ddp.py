"""Training in which every rank has state of its own. It signals itself at the given steps."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

from resurge import Checkpointer

directory, sharding, *interruptions = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4))
if sharding == "fsdp":
    import fsdp_on_cpus  # noqa: F401
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
torch.manual_seed(rank)
optimizer = torch.optim.AdamW(model.parameters())
own = {"total": torch.zeros(()), "seen": []}

with Checkpointer(directory, {"model": model, "optimizer": optimizer, "own": own}) as checkpointer:
    for step in range(checkpointer.restore(), 60):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4)).square().mean()
        loss.backward()
        if str(step) in interruptions and rank == step % dist.get_world_size():
            os.kill(os.getpid(), signal.SIGTERM if step % 2 else signal.SIGUSR1)
        optimizer.step()
        own["total"] += loss.detach()
        own["seen"].append(loss.item())
        checkpointer.step(loss=loss)

weights = {
    name: getattr(value, "to_local", lambda v=value: v)()
    for name, value in model.state_dict().items()
}
torch.save({"weights": weights, "own": own}, f"{directory}/final-{rank}.pt")
dist.destroy_process_group()
