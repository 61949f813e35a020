"""Several ranks, of which one has a full disk."""

import os
import signal
import threading

import pytest
import torch.distributed as dist
from full_disk import SimulatedDisk, fill_the_disk_for_folders
from ranks import on_ranks
from training import build, names, train

from ckpt.ipc import WorkerActivity, own_status_block
from ckpt.storage import save_interval
from resurge import Checkpointer, ResurgeError
from resurge.site.run_watcher import wait_until


def fill_one_ranks_disk(folder):
    disk = SimulatedDisk(pytest.MonkeyPatch())
    try:
        with Checkpointer(folder, build(), every=1) as checkpointer:
            checkpointer.step()
            checkpointer.wait()
            disk.is_full = dist.get_rank() == 1
            while True:
                checkpointer.step()
    except ResurgeError as error:
        return str(error)


def test_saves_that_keep_failing_stop_all_ranks_with_the_reason(folder):
    (reason,) = set(on_ranks(2, fill_one_ranks_disk, folder))
    assert "could not save 5 times in a row: [Errno 122] Disk quota exceeded" in reason
    assert names(folder) == ["step_1"]


def end_on_a_full_disk(folder, ending):
    """Rank 1's disk is full. Once it waits for disk space, it gets that, or is preempted."""
    disk = SimulatedDisk(pytest.MonkeyPatch(), 3600)

    def end_the_wait():
        wait_until(lambda: own_status_block().activity == WorkerActivity.PHASE, "the wait")
        disk.is_full = disk.is_full and ending != "space"
        os.kill(os.getpid(), signal.SIGUSR1)

    with Checkpointer(folder, build()) as checkpointer:
        checkpointer.step()
        checkpointer.save()
        checkpointer.wait()
        checkpointer.step()
        disk.is_full = dist.get_rank() == 1
        threading.Thread(target=end_the_wait).start()
    return 0


@pytest.mark.parametrize(("ending", "code", "step"), [("space", 0, 2), ("preemption", 75, 1)])
def test_a_final_save_waits_for_space_and_exits_if_asked_to(folder, ending, code, step):
    assert on_ranks(2, end_on_a_full_disk, folder, ending) == [code, code]
    assert names(folder)[-1] == f"step_{step}"


def start_on_a_full_disk(folder, ending):
    state, patch = build(), pytest.MonkeyPatch()
    disk = fill_the_disk_for_folders(patch)

    def end_the_wait(_failures):
        disk.is_full = ending != "space"
        if ending == "preemption" and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return 0

    patch.setattr(save_interval, "seconds_until_retry", end_the_wait)
    try:
        with Checkpointer(folder, state) as checkpointer:
            checkpointer.restore()
            checkpointer.step()
    finally:
        assert own_status_block().activity != WorkerActivity.EXITING, (
            "its launcher would report a save"
        )
    return 0


@pytest.mark.parametrize(
    ("ending", "before", "code", "saved"),
    [
        ("space", 0, 0, ["step_1"]),
        ("space", 2, 0, ["step_2", "step_3"]),
        ("preemption", 2, 75, ["step_2"]),
    ],
)
def test_a_start_waits_for_space_and_exits_if_asked_to(folder, ending, before, code, saved):
    if before:
        train(folder / "run", before)
    assert on_ranks(2, start_on_a_full_disk, folder / "run", ending) == [code, code]
    assert names(folder / "run") == saved
