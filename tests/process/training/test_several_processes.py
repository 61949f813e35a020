"""Errors and misuse that only show with more than one process."""

import math

import pytest
import torch
import torch.distributed as dist
from launching import RESURGE, TRAIN, started
from ranks import on_ranks
from support import assert_one_line_error, run
from training import build, flip_a_byte, names

from ckpt.training import checkpointer as checkpointer_module
from resurge import Checkpointer, ResurgeError


def step_and_report(folder, steps):
    state = {"own": {"rank": torch.full([9], dist.get_rank())}}
    with Checkpointer(folder, state, every=1) as checkpointer:
        first = checkpointer.restore()
        for _ in range(first, steps):
            checkpointer.step()
    return first


def test_corruption_that_one_rank_finds_makes_all_fall_back(folder):
    on_ranks(2, step_and_report, folder, 2)
    flip_a_byte(folder / "step_2/__1_0.distcp")
    assert on_ranks(2, step_and_report, folder, 0) == [1, 1]
    assert names(folder) == ["step_1", "step_2.damaged"]


def test_a_second_process_is_kept_out_of_a_live_runs_directory():
    with started(RESURGE, "run", TRAIN, once="step 1\n"):
        done = run(RESURGE, "run", TRAIN, check=False)
    assert_one_line_error(done, "is saving to", "{run}")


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


def go_non_finite(folder):
    """Rank 1 is first, and one loss before that was a passing overflow."""
    with Checkpointer(folder, {}, every=9) as checkpointer:
        for step in range(1, 10):
            is_bad = step == 2 or step >= 6 - dist.get_rank()
            checkpointer.step(torch.tensor([1, math.nan if is_bad else 1]))


def test_the_step_at_which_the_loss_first_went_non_finite_is_named(folder):
    with pytest.raises(ResurgeError, match=r"at step 9, .*first went non-finite at step 5,"):
        on_ranks(2, go_non_finite, folder)
