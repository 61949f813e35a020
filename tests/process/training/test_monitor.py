"""The Monitor, in loops that write their own checkpoints."""

import math
import os
import signal
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from launching import RESURGE, RESURGE_RUN, TORCHRUN, log, started, worker_pid
from ranks import on_ranks
from support import assert_no_step_lost, printed_steps, run

from ckpt.ipc import own_status_block
from resurge import Monitor, ResurgeError
from slurm_hooks.core.log import log as logger

LOOP = """
import pathlib, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, resurge
dist.init_process_group("gloo")
group = dist.new_group()
pathlib.Path(f"pid-{dist.get_rank()}").write_text(str(os.getpid()))
saved = [int(path.parent.name[5:]) for path in pathlib.Path().glob("step_*/.metadata")]
with resurge.Monitor(every="1h") as monitor:
    for step in range(max(saved, default=0) + 1, 10**6):
        dist.all_reduce(loss := torch.ones(()))
        dist.get_rank() or print("step", step, flush=True)
        if monitor.step(step, loss=loss):
            path = f"step_{step}"
            future = dcp.async_save({"loss": loss}, checkpoint_id=path, process_group=group)
            monitor.saved(step, path, wait=future)
        if saved:
            break
        time.sleep(0.02)
"""


@pytest.fixture
def messages(caplog):
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("launcher", [RESURGE_RUN, TORCHRUN], ids=["resurge", "torchrun"])
def test_a_signal_to_one_rank_makes_all_finish_a_background_save_and_exit(script, launcher):
    name = script(LOOP)
    with started(*launcher, name, once="step 3\n") as process:
        os.kill(worker_pid(1), signal.SIGUSR1)
        assert process.wait(120) == (1 if launcher is TORCHRUN else 75)  # torchrun knows only 1
    resumed = run(*RESURGE_RUN, name)
    assert_no_step_lost(printed_steps(log() + resumed.stdout))
    assert f"resumed from step {printed_steps(log())[-1]}\n" in resumed.stderr


def save_by_the_clock():
    saves = []
    with Monitor(every="0.2s") as monitor:
        step = 0
        while len(saves) < 3:
            step += 1
            dist.barrier()
            if monitor.step(step):
                saves.append(step)
                monitor.saved(step, "checkpoint")
    return saves, monitor.run_id


def test_all_ranks_are_asked_to_save_at_the_same_steps():
    first, *others = on_ranks(3, save_by_the_clock)
    assert others == [first] * 2


def save_unless_a_loss_is_not_finite(bad_steps):
    with Monitor(every=2) as monitor:
        for step in range(1, 8):
            is_bad = dist.get_rank() == 1 and step in bad_steps
            if monitor.step(step, loss=torch.tensor(math.nan if is_bad else 1.0)):
                monitor.saved(step, "checkpoint")
                yield step


def steps_saved(bad_steps):
    return list(save_unless_a_loss_is_not_finite(bad_steps))


def test_a_loss_that_is_not_finite_on_one_rank_puts_the_save_off_and_then_stops_the_run():
    assert on_ranks(2, steps_saved, {2, 5}) == [[3, 4, 6]] * 2
    with pytest.raises(ResurgeError, match="the loss is not finite at step 5"):
        on_ranks(2, steps_saved, range(2, 8))


def test_a_background_save_counts_only_once_it_is_complete():
    status, is_written = own_status_block(), threading.Event()
    status.saved_step = -1
    with Monitor(every="1h") as monitor:
        monitor.step(1)
        monitor.saved(1, "checkpoint", wait=is_written.wait)
        monitor.step(2)
        assert status.saved_step == -1
        is_written.set()
    assert status.saved_step == 1


def test_a_failed_background_save_is_no_progress(messages):
    own_status_block().saved_step, future = -1, Future()
    future.set_exception(OSError("no space left"))
    with pytest.raises(SystemExit, match="75"), Monitor() as monitor:
        os.kill(os.getpid(), signal.SIGTERM)
        assert monitor.is_asked_to_leave
        assert monitor.step(1)
        monitor.saved(1, "checkpoint", wait=future)
    assert own_status_block().saved_step == -1
    assert "could not save step 1: no space left" in messages.text


def test_a_loop_that_ignores_a_request_is_warned_once_and_asked_again(messages):
    with Monitor(every=2) as monitor:
        assert [monitor.step(step) for step in range(1, 6)] == [False] + [True] * 4
    assert messages.text.count("saved() was not called") == 1


def test_a_directory_that_is_named_after_this_start_is_warned_of(messages):
    began = psutil.Process().create_time()
    with Monitor() as monitor:
        for moment, count in ((began - 60, 0), (began, 1), (began, 1)):
            dated = time.strftime("outputs/%Y-%m-%d/%H-%M-%S", time.localtime(moment))
            monitor.saved(1, Path(dated, "last.pt"))
            assert messages.text.count("A RESTART WILL NOT FIND") == count


def test_wrong_arguments_are_named():
    with Monitor() as monitor:
        with pytest.raises(ResurgeError, match=r"step=1\.5 must be"):
            monitor.step(1.5)
        with pytest.raises(ResurgeError, match="path=None must be"):
            monitor.saved(1, None)
        with pytest.raises(ResurgeError, match="wait=True must be a future"):
            monitor.saved(1, "checkpoint", wait=True)
    with pytest.raises(ResurgeError, match="this Monitor is closed"):
        monitor.step(1)


def test_a_hang_restarts_a_loop_and_one_that_then_starts_over_is_called_out(script):
    name = script("""
import resurge
with resurge.Monitor(every=2) as monitor:
    for step in range(1, 6):
        if monitor.step(step):
            monitor.saved(step, "checkpoint")
    os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and time.sleep(600)""")
    printed = run(RESURGE, "run", "--hang-timeout=1", name).stderr
    assert "after step 5, outside any phase() [hang]" in printed
    assert printed.count("STARTING OVER FROM STEP 0") == 1
