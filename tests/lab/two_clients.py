"""Storage as two clients of one file server see it. test_storage.py runs this inside a machine.

CLIENTS names two mounts of one directory, each with caches of its own.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckpt.runs.record import RunRecord
from ckpt.storage import directory
from ckpt.storage.commit import CommitTransaction, DirectoryWriter, Lease, LeaseHolder
from ckpt.storage.directory import Block, Manifest
from requeue.resubmit.claim import claim
from resurge import ResurgeError
from slurm_hooks.core.events import Attempt, Kind


@pytest.fixture
def views():
    first, second = map(Path, os.environ["CLIENTS"].split())
    name = Path(tempfile.mkdtemp(dir=first)).name
    return first / name, second / name


def take_lease(path, job, run="run"):
    lease = Lease(path, LeaseHolder(host=f"node-{job}", run=run, attempt=Attempt(job)))
    return DirectoryWriter(bytes(path), lease.token, keep=2)


def begin(writer, step):
    transaction = CommitTransaction(writer, Manifest(step=step, world_size=1))
    (transaction.path / "data").write_text("x")
    return lambda: transaction.commit([{"data": (Block.of(b"x"),)}])


def test_another_run_cannot_take_a_live_lease(views):
    take_lease(views[0], 1)
    with pytest.raises(ResurgeError, match="is saving to"):
        take_lease(views[1], 2, "another")


def test_a_writer_that_has_lost_its_lease_cannot_commit_and_is_told_why(views):
    former = take_lease(views[0], 1)
    begin(former, 1)()
    commit = begin(former, 2)
    take_lease(views[1], 2)
    with pytest.raises(ResurgeError, match="taken over"):
        commit()
    assert [entry.step for entry in directory.steps(views[1])] == [1]


def test_each_successor_finds_the_newest_checkpoint(views):
    for step in range(1, 7):
        view = views[step % 2]
        writer = take_lease(view, step)
        assert max((entry.step for entry in directory.steps(view)), default=0) == step - 1
        begin(writer, step)()


def test_a_record_shows_the_other_clients_events_at_once(views, monkeypatch):
    for count in range(6):
        monkeypatch.setattr("socket.gethostname", lambda host=f"node-{count % 2}": host)
        record = RunRecord(views[count % 2])
        assert len(record.history().events) == count
        record.append(Kind.SAVED, Attempt(7), "saved")


def test_both_clients_name_the_same_successor(views):
    first, second = map(RunRecord, views)
    first.after(Attempt(7)).mkdir()
    assert second.successor_of(Attempt(7)) is None  # a miss, which it may cache
    assert [first.name_successor(Attempt(7), 8), second.name_successor(Attempt(7), 9)] == [8, 8]


def test_a_claim_has_one_holder_among_both_clients(views, tmp_path):
    def hold(view):
        with claim(view):
            (tmp_path / "held").mkdir()
            (view / "work").write_text("x")
            (tmp_path / "held").rmdir()
        return True

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(hold, views * 5))
