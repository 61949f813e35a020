"""Takes one compiled step of a small transformer, and then has its job resubmitted once."""

import json
import os
import sys
import time
from pathlib import Path

import torch

started = time.time()
layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
model = torch.nn.Sequential(
    torch.nn.Embedding(100, 64), torch.nn.TransformerEncoder(layer, 2), torch.nn.Linear(64, 100)
)
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(100, (8, 32))


@torch.compile
def loss() -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


loss().backward()
optimizer.step()
seconds = {"launch": time.time() - float(os.environ["LAUNCHED"]), "script": time.time() - started}
is_first = not Path("cold.json").exists()
Path("cold.json" if is_first else "carried.json").write_text(json.dumps(seconds))
if is_first:
    time.sleep(float(sys.argv[1]))  # stands for the training that follows
    sys.exit(75)
