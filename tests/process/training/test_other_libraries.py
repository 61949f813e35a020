"""Accelerate's loops resume exactly, and DeepSpeed's engines are refused."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from kinds import network
from ranks import on_ranks
from resuming import bits
from support import unavailable
from torch.utils.data import DataLoader
from training import names

from ckpt.ipc import own_status_block
from resurge import Checkpointer, ResurgeError

DEEPSPEED = Path(sys.prefix, "deepspeed")  # apart, since other libraries import it if they can


def with_accelerate(folder, options, interruptions):
    from accelerate import Accelerator
    from accelerate.utils import DataLoaderConfiguration, set_seed

    config = DataLoaderConfiguration(**options)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=config)
    set_seed(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(torch.randn(20, 4), 2, shuffle=True)
    *prepared, loader = accelerator.prepare(model, optimizer, schedule, loader)
    state = dict(zip(["model", "optimizer", "schedule"], prepared, strict=True))
    model, optimizer, schedule = prepared
    with Checkpointer(folder, state) as checkpointer:
        for epoch in checkpointer.epochs(3):
            for index, batch in checkpointer.batches(loader):
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
                if (epoch, index) in interruptions:
                    os.kill(os.getpid(), signal.SIGUSR1)
                checkpointer.step()
            if (epoch, None) in interruptions:
                checkpointer.save()
                checkpointer.wait()
                sys.exit(75)
    return repr(bits(state))


def resume_with_accelerate(folder, options):
    """Return whether the run ends as an uninterrupted one does, and how often it exited.

    All attempts share one process, to import Accelerate once.
    """
    expected = with_accelerate(f"{folder}-expected", options, [])
    exits = 0
    while True:
        try:
            resumed = with_accelerate(folder, options, [(0, 1), (0, None), (1, 1), (1, 4), (2, 2)])
        except SystemExit:
            own_status_block().signal = 0
            exits += 1
        else:
            return resumed == expected, exits


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(1, {}), (2, {}), (2, {"use_seedable_sampler": True}), (2, {"dispatch_batches": True})],
    ids=str,
)
def test_a_loop_that_accelerate_has_prepared_resumes_exactly(folder, ranks, options):
    assert on_ranks(ranks, resume_with_accelerate, folder, options) == [(True, 5)] * ranks


def with_deepspeed(folder):
    sys.path.append(str(DEEPSPEED))
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a C++ build
    refusals = []
    for stage in (1, 2, 3):
        sizes = {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
        engine, optimizer, *_ = deepspeed.initialize(
            model=(model := network()),
            optimizer=torch.optim.AdamW(model.parameters()),
            config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": sizes},
        )
        for item in (engine, optimizer, model) if stage == 3 else (engine, optimizer):
            with pytest.raises(ResurgeError) as refusal:
                Checkpointer(folder, {"trained": item})
            refusals.append(str(refusal.value))
    return refusals


def test_deepspeed_zero_is_refused_with_an_alternative(folder):
    if not (DEEPSPEED.exists() or importlib.util.find_spec("deepspeed")):
        unavailable("DeepSpeed is not installed; `make test` installs it")
    ((refusal,),) = map(set, on_ranks(1, with_deepspeed, folder))
    assert refusal.startswith("state['trained'] is run by DeepSpeed")
    assert "engine.save_checkpoint()" in refusal
    assert names(folder) == []
