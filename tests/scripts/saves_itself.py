"""A loop with a Monitor that prefetches. It leaves the keys after its directory out of a resume."""

import sys
from pathlib import Path

import torch

from resurge import Monitor

directory, forgotten = Path(sys.argv[1]), sys.argv[2:]
directory.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
saved = torch.load(directory / "last.pt") if (directory / "last.pt").exists() else {}
saved = {key: value for key, value in saved.items() if key not in forgotten}
inputs, targets = saved.get("ahead") or (torch.randn(2, 4), torch.randn(2, 1))
model.load_state_dict(saved.get("model", model.state_dict()))
torch.set_rng_state(saved.get("rng", torch.get_rng_state()))

with Monitor() as monitor, (directory / "log.txt").open("a") as log:
    for step in range(saved.get("step", 0) + 1, 1000):
        loss = (model(inputs) - targets).square().mean()
        inputs, targets = torch.randn(2, 4), torch.randn(2, 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(step, file=log)
        if monitor.step(step, loss):
            state = {"model": model.state_dict(), "step": step, "rng": torch.get_rng_state()}
            torch.save(state | {"ahead": (inputs, targets)}, directory / "last.pt")
            monitor.saved(step, directory / "last.pt")
