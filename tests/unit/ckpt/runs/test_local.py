"""The record of a run outside Slurm, on a disk that has room for directories but not for data."""

import resource
from pathlib import Path

import pytest

from ckpt.runs.local import open_local_run


def fail_to_open_on_a_full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            open_local_run(Path.cwd(), ["train.py"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_try_leaves_no_run_behind():
    open_local_run(Path.cwd(), ["other.py"])
    fail_to_open_on_a_full_disk()
    record, _ = open_local_run(Path.cwd(), ["train.py"])
    assert record.id == "local-2"


def test_git_ignores_records_whose_directory_was_made_on_a_full_disk():
    fail_to_open_on_a_full_disk()
    open_local_run(Path.cwd(), ["train.py"])
    assert Path(".resurge/.gitignore").read_text() == "*\n"
