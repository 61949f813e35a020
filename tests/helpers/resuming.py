"""Trains any mix of the kinds of state with interruptions, and compares the bits of the result."""

import argparse
import os
import random
import signal
from collections import deque
from pathlib import Path
from types import MethodType
from typing import NamedTuple

import numpy
import torch
import torch.distributed as dist
from kinds import STEPS, BareWrapper, Memory, Meter
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from ckpt.ipc import own_status_block
from resurge import Checkpointer

BATCHES = 3  # in each epoch


class Loop(NamedTuple):
    """Describes a training loop."""

    accumulation: int = 1
    # When gradients are cleared: "before" the backward pass, "after" the update, or "never"
    clears: str = "after"
    set_to_none: bool = True
    loader: str | None = None  # a key of LOADERS, for a loop over epochs
    every: int = 1

    def train_step(self, optimizer, step, loss, accumulation=None):
        period = accumulation or self.accumulation
        if self.clears == "before" and step % period == 0:
            optimizer.zero_grad(self.set_to_none)
        loss().backward()
        if (step + 1) % period == 0:
            optimizer.step()
            if self.clears == "after":
                optimizer.zero_grad(self.set_to_none)


class Crash(Exception):
    pass


def run_attempt(folder, kinds, loop, seed, interruption=None, steps=STEPS):
    """Train, and return the bits of all state. `interruption` is ("crash" or "usr1", step)."""
    for set_seed in (torch.manual_seed, numpy.random.seed, random.seed):
        set_seed(seed + 100 * (dist.get_rank() if dist.is_initialized() else 0))
    built = {kind.__name__: kind(loop) for kind in kinds}
    state = {f"{k}-{name}": item for k, parts in built.items() for name, item in parts[0].items()}
    state["log"] = log = {"batches": []}
    loader_for = LOADERS[loop.loader]() if loop.loader else None

    def iterate(step, batch=None):
        if interruption == ("crash", step):
            raise Crash
        log["batches"].append(batch)
        for _, iterate_kind, _ in built.values():
            iterate_kind(step)
        if interruption == ("usr1", step):
            os.kill(os.getpid(), signal.SIGUSR1)
        checkpointer.step()

    with Checkpointer(folder, state, every=loop.every) as checkpointer:
        first = checkpointer.restore()
        if loader_for:
            for epoch in checkpointer.epochs(steps // BATCHES):
                for index, batch in checkpointer.batches(loader_for(epoch)):
                    iterate(epoch * BATCHES + index, batch)
        for step in () if loader_for else range(first, steps):
            iterate(step)
    return {name: bits((parts[0], parts[2])) for name, parts in built.items()} | {"log": bits(log)}


def run_interrupted(folder, kinds, loop, interruptions):
    """Start one attempt for each interruption, and a last one that finishes."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    for number, interruption in enumerate([*interruptions, None]):
        seed = number if any(Path(folder).glob("step_*")) else 0
        try:
            return run_attempt(folder, kinds, loop, seed, interruption)
        except (Crash, SystemExit):
            continue
        finally:  # a real process would have exited
            own_status_block().signal = own_status_block().activity = 0
            for signal_number, handler in handlers.items():
                signal.signal(signal_number, handler)
    raise AssertionError("the last attempt was interrupted")


def assert_resumes_exactly(folder, kinds, loop=None, interruptions=None):
    """Assert that an interrupted run ends with the same bits as an uninterrupted one."""
    loop = loop or Loop()
    if interruptions is None:
        interruptions = [("crash", 1), ("usr1", 2), ("crash", 4), ("usr1", 5), ("crash", 8)]
    expected = run_attempt(f"{folder}-expected", kinds, loop, 0)
    resumed = run_interrupted(f"{folder}-resumed", kinds, loop, interruptions)
    differing = [name for name in expected if resumed[name] != expected[name]]
    assert not differing, differing


def bits(item):
    """Return a value that is equal only for the same types, shapes and bytes."""
    if isinstance(item, DTensor):
        return str(item.placements), item.shape, bits(item.detach().to_local())
    if hasattr(item, "__tensor_flatten__"):
        return type(item), [bits(getattr(item, name)) for name in item.__tensor_flatten__()[0]]
    if isinstance(item, BareWrapper):
        return bits(item.inner), item.gain
    if torch.is_tensor(item):
        flat = item.detach().to_dense().flatten()
        dense = torch.empty(len(flat), dtype=item.dtype, device="cpu").copy_(flat)
        return type(item), item.dtype, item.shape, dense.view(torch.uint8).numpy().tobytes()
    if isinstance(item, numpy.ndarray):
        return item.dtype, item.shape, item.tobytes()
    if isinstance(item, nn.Module):
        parameters = {k: (p, p.requires_grad) for k, p in item.named_parameters()}
        return bits((parameters, dict(item.named_buffers())))
    if hasattr(item, "state_dict"):
        tree = item.state_dict()
        return bits(tree | {"state": sorted(tree["state"].items())} if "state" in tree else tree)
    if isinstance(item, dict):
        return type(item), [(bits(key), bits(value)) for key, value in item.items()]
    if isinstance(item, list | tuple | deque):
        return type(item), list(map(bits, item))
    if isinstance(item, torch.Generator | random.Random | numpy.random.RandomState):
        return bits((getattr(item, "get_state", None) or item.getstate)())
    if isinstance(item, numpy.random.Generator):
        return bits(item.bit_generator.state)
    if isinstance(item, MethodType):
        return bits(item.__self__)
    return bits(vars(item)) if isinstance(item, Memory | Meter | argparse.Namespace) else item


class Shuffler:
    """A sampler that counts the epochs itself, and has a generator of its own."""

    def __init__(self):
        self.passes, self.generator = 0, numpy.random.default_rng(random.randrange(99))

    def __iter__(self):
        self.passes += 1
        return iter((self.generator.permutation(BATCHES) + 10 * self.passes).tolist())


def same_each_epoch(**options):
    loader = DataLoader(range(99), **options)
    return lambda _epoch: loader


def with_a_generator():
    generator = torch.Generator().manual_seed(random.randrange(99))
    return lambda _: DataLoader(range(2 * BATCHES), 2, shuffle=True, generator=generator)


def with_set_epoch():
    sampler = torch.utils.data.DistributedSampler(range(2 * BATCHES), 1, 0)
    loader = DataLoader(range(2 * BATCHES), 2, sampler=sampler)
    return lambda epoch: sampler.set_epoch(3 * epoch) or loader


class Curriculum:
    size = None

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        return self.size + index


def with_a_curriculum():
    loader = DataLoader(dataset := Curriculum())
    return lambda epoch: setattr(dataset, "size", [8, 8, 64][epoch]) or loader


LOADERS = {
    "a curriculum": with_a_curriculum,
    "shuffled": lambda: lambda _: DataLoader(range(2 * BATCHES), 2, shuffle=True),
    "a generator": with_a_generator,
    "set_epoch": with_set_epoch,
    "own sampler": lambda: same_each_epoch(sampler=Shuffler()),
}


# On two ranks or more
