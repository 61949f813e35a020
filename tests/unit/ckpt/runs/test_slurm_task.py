"""What a process concludes from its place in an srun task."""

import os
from signal import SIGUSR1

import pytest

from ckpt.launcher.topology import resource_warnings
from ckpt.runs.slurm_task import Wrapper, lost_signal_warning


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ([Wrapper("bash", False)], "bash will die of it, and nothing will be saved; start this"),
        ([Wrapper("bash", True)], "unless bash passes it on"),
        ([Wrapper("starter", True), Wrapper("time", False)], "time will die"),
        ([Wrapper("pt_elastic", False)], "use `resurge run` in its place"),
    ],
)
def test_a_wrapper_that_loses_the_signal_is_named(between, expected):
    assert expected in lost_signal_warning(between, SIGUSR1)


@pytest.mark.parametrize("between", [[], [Wrapper("starter", True)]])
def test_the_task_itself_or_a_runtime_that_handles_the_signal_gets_no_warning(between):
    assert lost_signal_warning(between, SIGUSR1) is None


def test_too_few_cpus_and_gpus_bound_to_tasks_get_warnings(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert not list(resource_warnings(8, 1))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert not list(resource_warnings(1, 1))
    assert "8 workers share 1 CPU; ask for more with --cpus-per-task" in next(
        resource_warnings(8, 1)
    )
    assert "--gpus-per-task" in next(resource_warnings(1, 8))
