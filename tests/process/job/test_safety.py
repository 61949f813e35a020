"""What must never be committed, and what must never be mistaken for a run's own checkpoint."""

import math
import os
import signal
import threading
from argparse import Namespace

import pytest
import torch
import torch.distributed as dist
from full_disk import SimulatedDisk, fill_the_disk_for_folders
from launching import RESURGE, TRAIN, started
from ranks import on_ranks
from support import assert_one_line_error, run
from torch import nn
from training import build, flip_a_byte, names, restored_step, train

from ckpt.ipc import WorkerPhase, own_status_block
from ckpt.storage import lease, save_interval
from ckpt.training import checkpointer as checkpointer_module
from resurge import Checkpointer, ResurgeError
from resurge.site.run_watcher import wait_until


def test_a_full_disk_keeps_training_and_the_old_checkpoint_until_there_is_room(
    folder, monkeypatch, caplog
):
    disk = SimulatedDisk(monkeypatch)
    with Checkpointer(folder, build(), every=10**6, keep=1) as checkpointer:
        checkpointer.save()
        checkpointer.wait()
        disk.is_full = True
        checkpointer.step()
        checkpointer.save()
        while "could not save step_1: [Errno 122] Disk quota exceeded" not in caplog.text:
            checkpointer.step()
        assert (folder / "step_0/manifest.json").exists()
        disk.is_full = False
        while (folder / "step_0").exists():
            checkpointer.step()
    assert restored_step(folder) > 1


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


def test_frequent_saves_do_not_use_up_the_time_to_make_room(folder, monkeypatch, caplog):
    disk = SimulatedDisk(monkeypatch, seconds_until_retry=3600)
    with Checkpointer(folder, build(), every=1) as checkpointer:
        checkpointer.restore()
        disk.is_full = True
        for _ in range(20):
            checkpointer.step()
        with pytest.raises(ResurgeError, match=r"could not save step 20: .*quota"):
            checkpointer.wait()
        disk.is_full = False
    assert caplog.text.count("could not save") == 1
    assert names(folder) == ["step_20"]


def test_a_final_save_that_keeps_failing_is_an_error(folder, monkeypatch):
    SimulatedDisk(monkeypatch).is_full = True
    with pytest.raises(ResurgeError, match=r"could not save 5 times in a row: .*quota"):
        train(folder, 3)


def end_on_a_full_disk(folder, way_out):
    """Rank 1's disk is full. Once it waits for room, it gets that, or is preempted."""
    disk = SimulatedDisk(pytest.MonkeyPatch(), 3600)

    def end_the_wait():
        wait_until(lambda: own_status_block().activity == WorkerPhase.PHASE, "the wait for room")
        disk.is_full = disk.is_full and way_out != "room"
        os.kill(os.getpid(), signal.SIGUSR1)

    with Checkpointer(folder, build()) as checkpointer:
        checkpointer.step()
        checkpointer.save()
        checkpointer.wait()
        checkpointer.step()
        disk.is_full = dist.get_rank() == 1
        threading.Thread(target=end_the_wait).start()
    return 0


@pytest.mark.parametrize(("way_out", "code", "step"), [("room", 0, 2), ("preemption", 75, 1)])
def test_a_final_save_waits_for_room_and_leaves_if_asked_to(folder, way_out, code, step):
    assert on_ranks(2, end_on_a_full_disk, folder, way_out) == [code, code]
    assert names(folder)[-1] == f"step_{step}"


def start_on_a_full_disk(folder, way_out):
    state, patch = build(), pytest.MonkeyPatch()
    disk = fill_the_disk_for_folders(patch)

    def end_the_wait(_failures):
        disk.is_full = way_out != "room"
        if way_out == "preemption" and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return 0

    patch.setattr(save_interval, "seconds_until_retry", end_the_wait)
    try:
        with Checkpointer(folder, state) as checkpointer:
            checkpointer.restore()
            checkpointer.step()
    finally:
        assert own_status_block().activity != WorkerPhase.LEFT, "its launcher would report a save"
    return 0


@pytest.mark.parametrize(
    ("way_out", "before", "code", "saved"),
    [
        ("room", 0, 0, ["step_1"]),
        ("room", 2, 0, ["step_2", "step_3"]),
        ("preemption", 2, 75, ["step_2"]),
    ],
)
def test_a_start_waits_for_room_and_leaves_if_asked_to(folder, way_out, before, code, saved):
    if before:
        train(folder / "run", before)
    assert on_ranks(2, start_on_a_full_disk, folder / "run", way_out) == [code, code]
    assert names(folder / "run") == saved


def test_a_start_that_never_gets_room_is_an_error(folder, monkeypatch, caplog):
    train(folder, 2)
    fill_the_disk_for_folders(monkeypatch)
    with pytest.raises(ResurgeError, match=r"cannot write in .*No space.*; make room"):
        train(folder, 3)
    monkeypatch.undo()
    assert caplog.text.count("waiting for room on the disk") == 1
    assert restored_step(folder) == 2


def test_milestones_escape_rotation(folder):
    train(folder, 12, every=2, keep=1, keep_every=5)
    assert names(folder) == ["step_10", "step_12", "step_5"]
    train(folder, 14, keep=1)
    assert names(folder) == ["step_10", "step_14", "step_5"]


def step_and_report(folder, steps):
    state = {"own": {"rank": torch.full([9], dist.get_rank())}}
    with Checkpointer(folder, state, every=1) as checkpointer:
        first = checkpointer.restore()
        for _ in range(first, steps):
            checkpointer.step()
    return first


def test_damage_that_one_rank_finds_makes_all_fall_back(folder):
    on_ranks(2, step_and_report, folder, 2)
    flip_a_byte(folder / "step_2/__1_0.distcp")
    assert on_ranks(2, step_and_report, folder, 0) == [1, 1]
    assert names(folder) == ["step_1", "step_2.damaged"]


@pytest.mark.parametrize("culprit", ["model.0.weight", "optimizer.state.0.weight.exp_avg", "loss"])
def test_state_that_is_not_finite_is_never_committed(folder, culprit):
    train(folder, 2)
    state = build()
    weight, loss = state["model"][0].weight, torch.zeros(1, 1)
    with (
        pytest.raises(ResurgeError, match=f"{culprit} is not finite at step 3"),
        Checkpointer(folder, state) as checkpointer,
    ):
        checkpointer.restore()
        state["optimizer"].step()
        moment = state["optimizer"].state[weight]["exp_avg"]
        {"m": weight, "o": moment, "l": loss}[culprit[0]].data[0, 0] = math.nan
        checkpointer.step(loss)
    assert names(folder) == ["step_2"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_and_a_mask_of_infinities_are_saved(folder, fused):
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with Checkpointer(folder, {"model": model, "adam": optimizer}, every=1) as checkpointer:
        scaler.scale(loss := model(torch.tensor([math.inf]))).backward()
        scaler.step(optimizer)
        checkpointer.step(loss)
    assert names(folder) == ["step_1"]


def test_a_checkpoint_that_always_leads_to_nan_is_left_and_then_the_run_stops(folder):
    train(folder, 4)
    resumed = []
    for _ in range(6):
        with pytest.raises(ResurgeError) as error, Checkpointer(folder, {}) as checkpointer:
            resumed.append(checkpointer.restore())
            checkpointer.step(math.nan)
    assert resumed == [4, 4, 4, 2, 2]
    assert names(folder) == ["step_2", "step_4.suspect"]
    assert "failed 5 times without getting any further" in str(error.value)


def test_a_second_process_is_kept_out_of_a_live_runs_directory():
    with started("python", TRAIN, once="step 1\n"):
        done = run(RESURGE, "run", TRAIN, check=False)
    assert_one_line_error(done, "is saving to", "{run}")


def run_id_of(directory):
    with Checkpointer(directory, {}) as checkpointer:
        checkpointer.restore()
    return checkpointer.run_id


def test_each_task_of_a_sweep_has_its_own_id_and_directory(folder, monkeypatch):
    monkeypatch.setenv("RESURGE_RUN_ID", "sweep")
    for task in "121":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        assert run_id_of(folder / "{run}") == f"sweep_{task}"
    assert names(folder) == ["sweep_1", "sweep_2"]
    with pytest.raises(ResurgeError, match="array task 2 saved it, and this is task 1"):
        run_id_of(folder / "sweep_2")


def test_a_run_keeps_its_id_outside_slurm(tmp_path, folder):
    assert run_id_of(folder) == run_id_of(folder) != run_id_of(tmp_path / "other")


def test_a_run_id_cannot_leave_the_directory(folder, monkeypatch):
    monkeypatch.setenv("RESURGE_RUN_ID", "../x")
    with pytest.raises(ResurgeError, match="cannot be part of a path"):
        run_id_of(folder / "{run}")


def test_another_config_stops_with_a_diff_unless_it_is_allowed(folder, caplog):
    train(folder, 2, config={"lr": 0.1, "layers": [4, 4], "act": nn.ReLU, "loss": lambda: 0})
    changed = Namespace(lr=0.2, layers=[4], act=nn.ReLU, loss=lambda: 0)
    with pytest.raises(ResurgeError, match=r"\(layers.1: 4 -> unset, lr: 0.1 -> 0.2\)"):
        train(folder, 4, config=changed)
    train(folder, 4, config=changed, allow_config_change=True)
    assert "the config has changed" in caplog.text
    train(folder, 6, config=changed)


def test_a_config_of_ones_own_class_is_compared_by_its_fields(folder):
    settings = type("Settings", (), {})()
    settings.lr = 1
    train(folder, 2, config=settings)
    settings.lr = 2
    with pytest.raises(ResurgeError, match="lr: 1 -> 2"):
        train(folder, 2, config=settings)


def test_a_huge_config_is_refused(folder):
    with pytest.raises(ResurgeError, match="over 1 MiB"):
        Checkpointer(folder, {}, config={"data": list(range(10**6))})


def save_on_rank_zero_alone(folder, others_step):
    checkpointer_module._ALONE_SECONDS = 0.5
    with Checkpointer(folder, build(), every=1) as checkpointer:
        if dist.get_rank() == 0:
            checkpointer.save("best")
        checkpointer.step() if others_step else dist.barrier()


@pytest.mark.parametrize("others_step", [False, True])
def test_a_save_by_one_rank_raises_instead_of_hanging(folder, others_step):
    with pytest.raises(ResurgeError, match="every rank must call each method"):
        on_ranks(2, save_on_rank_zero_alone, folder, others_step)


def close_last(folder):
    with Checkpointer(folder, build()) as checkpointer:
        checkpointer.step()
        dist.destroy_process_group()


def test_close_survives_a_destroyed_process_group(folder):
    on_ranks(2, close_last, folder)
    assert names(folder) == ["step_1"]


def test_an_average_without_gradients_must_be_finite_too(folder):
    average = nn.Linear(2, 2).requires_grad_(False)
    with (
        pytest.raises(ResurgeError, match=r"ema\.bias is not finite"),
        Checkpointer(folder, {"ema": average}, every=1) as checkpointer,
    ):
        checkpointer.step()
        average.bias.fill_(math.inf)


def test_exiting_with_zero_saves_the_final_state(folder):
    with pytest.raises(SystemExit), Checkpointer(folder, {}) as checkpointer:
        checkpointer.step()
        raise SystemExit(0)
    assert names(folder) == ["step_1"]


def test_two_checkpointers_in_one_loop_are_warned_of(caplog):
    with Checkpointer("a", {}), Checkpointer("b", {}) as second:
        second.step()
    assert caplog.text.count("give all the state to one") == 1


FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, *FLOAT8], ids=str)
def test_nan_is_found_in_every_type_that_has_it(folder, dtype):
    model = nn.ParameterList([torch.full((9,), -3.0).to(dtype)])
    nan = torch.tensor(complex(0, math.nan) if dtype.is_complex else math.nan)
    with (
        pytest.raises(ResurgeError, match=r"model\.0 is not finite at step 2"),
        Checkpointer(folder, {"model": model}, every=1) as checkpointer,
    ):
        checkpointer.step()
        checkpointer.wait()
        model[0].data[7] = nan.to(dtype)
        checkpointer.step()
    assert names(folder) == ["step_1"]


def go_non_finite(folder):
    """Rank 1 is first, and one loss before that was a passing overflow."""
    with Checkpointer(folder, {}, every=9) as checkpointer:
        for step in range(1, 10):
            is_bad = step == 2 or step >= 6 - dist.get_rank()
            checkpointer.step(torch.tensor([1, math.nan if is_bad else 1]))


def test_the_step_at_which_the_loss_first_went_non_finite_is_named(folder):
    with pytest.raises(ResurgeError, match=r"at step 9, .*first went non-finite at step 5,"):
        on_ranks(2, go_non_finite, folder)


def test_a_deleted_directory_is_made_again_and_saved_to_at_once(folder, monkeypatch, caplog):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.01)
    with Checkpointer(folder, build(), every=10**9) as checkpointer:
        checkpointer.save()
        checkpointer.wait()
        folder.rename(folder.with_name("trash"))
        wait_until(lambda: checkpointer.step() or list(folder.glob("*/manifest.json")), "a save")
    assert caplog.text.count("has been deleted or moved, and its checkpoints with it") == 1
    assert restored_step(folder) > 0


def test_a_deleted_directory_that_another_run_has_made_again_is_left_to_it(folder):
    with pytest.raises(ResurgeError, match="taken over"), Checkpointer(folder, {}) as checkpointer:
        checkpointer.step()
        folder.rename(folder.with_name("trash"))
        train(folder, 2)
    assert [path.parent.name for path in folder.glob("*/manifest.json")] == ["step_2"]


def test_a_failed_save_says_whether_there_is_a_checkpoint(folder, monkeypatch):
    SimulatedDisk(monkeypatch).is_full = True
    with pytest.raises(ResurgeError, match="; there is no checkpoint; make room"):
        train(folder, 3)
