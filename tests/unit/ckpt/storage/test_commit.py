"""Commits, rotation and fencing by the lease."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest

from ckpt.storage import directory
from ckpt.storage.commit import (
    CommitTransaction,
    CrashLoopGuard,
    DirectoryWriter,
    Lease,
    LeaseHolder,
    await_deletions,
    can_preempt,
)
from ckpt.storage.directory import (
    Block,
    Manifest,
)
from resurge import ResurgeError
from slurm_hooks.core.events import Attempt


@pytest.fixture
def writer_of(monkeypatch):
    monkeypatch.setattr("ckpt.storage.commit.HEARTBEAT_SECONDS", 0.05)
    leases = {}

    def make(path, keep=1, **holder):
        held = Lease(path, LeaseHolder(**{"run": "a", "attempt": None} | holder))
        leases[held.token] = held
        return DirectoryWriter(bytes(path), held.token, keep)

    make.leases = leases
    yield make
    for held in leases.values():
        held.close()


def begin(writer, step, name=None):
    return CommitTransaction(writer, Manifest(step=step, name=name, world_size=1))


def commit(transaction, text="x"):
    (transaction.path / "data").write_text(text)
    return transaction.commit([{"data": (Block.of(b"x"),)}])


def save(writer, step, text="x"):
    return commit(begin(writer, step), text)


def names(folder):
    return sorted(path.name for path in folder.glob("step_*"))


def test_a_commit_lists_the_files_of_all_ranks(tmp_path, writer_of):
    transaction = begin(writer_of(tmp_path), 1)
    first, second = {"a": (Block.of(b"a"),)}, {"b": (Block.of(b"b"),)}
    assert directory.steps(tmp_path) == []
    assert directory.read_manifest(transaction.commit([first, second])).files == first | second


def test_a_step_that_is_saved_again_ends_under_its_plain_name(tmp_path, writer_of):
    writer = writer_of(tmp_path)
    save(writer, 1)
    assert save(writer, 1, "y") == tmp_path / "step_1"
    assert (tmp_path / "step_1/data").read_text() == "y"


@pytest.mark.parametrize(("step", "name", "left"), [(4, None, 0), (3, None, 1), (4, "best", 1)])
def test_only_a_later_step_checkpoint_clears_a_crash(tmp_path, writer_of, step, name, left):
    writer, guard = writer_of(tmp_path), CrashLoopGuard(tmp_path)
    guard.record_failure(3, writer.token)
    commit(begin(writer, step, name))
    assert guard.count() == left


def test_directories_that_are_not_ours_are_never_deleted(tmp_path, writer_of):
    for name in ("step_1", "step_final", "logs"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "precious").touch()
    (tmp_path / "empty").mkdir()
    for step in (2, 3):
        save(writer_of(tmp_path), step)
    assert len(list(tmp_path.glob("*/precious"))) == 3
    assert (tmp_path / "empty").exists()


def test_a_link_to_another_runs_checkpoint_is_only_unlinked(tmp_path, writer_of):
    save(writer_of(tmp_path / "first"), 1)
    (tmp_path / "second").mkdir()
    (tmp_path / "second/step_1").symlink_to(tmp_path / "first/step_1")
    save(writer_of(tmp_path / "second"), 2, "y")
    assert (tmp_path / "first/step_1/data").read_text() == "x"
    assert names(tmp_path / "second") == ["step_2"]


def test_going_back_quarantines_the_later_steps(tmp_path, writer_of):
    writer = writer_of(tmp_path, keep=2)
    for step in (8, 9, 3):
        save(writer, step)
    assert names(tmp_path) == ["step_3", "step_8.abandoned", "step_9.abandoned"]


def test_a_live_writer_keeps_a_second_one_out(tmp_path, writer_of):
    first = writer_of(tmp_path, host="n1")
    with pytest.raises(ResurgeError, match=r"process \d+ on n1 is saving to"):
        writer_of(tmp_path, host="n2")
    save(first, 1)
    assert names(tmp_path) == ["step_1"]


@pytest.mark.parametrize("why", ["a later attempt", "no heartbeat"])
def test_a_writer_that_was_replaced_can_neither_commit_nor_delete(tmp_path, writer_of, why):
    old = writer_of(tmp_path, host="n1", attempt=Attempt(7))
    save(old, 1)
    stale = begin(old, 9)
    if why == "no heartbeat":
        writer_of.leases[old.token].close(leave_to_launcher=True)
    new = writer_of(tmp_path, host="n2", attempt=None if why == "no heartbeat" else Attempt(7, 1))
    with pytest.raises(ResurgeError, match="another process has taken over"):
        commit(stale)
    in_flight = begin(new, 2)
    with pytest.raises(ResurgeError, match="another process has taken over"):
        begin(old, 10)
    assert [entry.step for entry in directory.steps(tmp_path)] == [1]
    commit(in_flight)
    assert names(tmp_path) == ["step_2"]


@pytest.mark.parametrize(
    ("old", "is_alive", "expected"),
    [
        ({"attempt": Attempt(7)}, True, True),
        ({"attempt": Attempt(8)}, True, False),
        ({"attempt": Attempt(9)}, True, False),
        ({"attempt": Attempt(7), "run": "b"}, True, False),
        ({"host": "n2"}, True, False),
        ({"host": "n2"}, False, True),
        ({}, False, False),
    ],
)
def test_which_holder_can_be_preempted_at_once(old, is_alive, expected):
    old = LeaseHolder(**{"host": "n1", "pid": 1, "run": "a", "attempt": None} | old)
    new = LeaseHolder(host="n2", pid=2, run="a", attempt=Attempt(8))
    assert can_preempt(old, new, is_alive) is expected


def test_a_mount_that_cannot_rename_a_directory_is_refused_at_once(
    tmp_path, writer_of, monkeypatch
):
    def rename(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(Path, "rename", rename)  # simulates Mountpoint for S3
    with pytest.raises(ResurgeError, match=r"cannot rename a directory .* mirror="):
        writer_of(tmp_path)
    assert names(tmp_path / directory.RUN_STATE) == []


def test_a_former_lease_is_deleted_although_its_holder_writes_to_it(
    tmp_path, writer_of, monkeypatch
):
    writer_of(tmp_path)
    rmdir, beats = os.rmdir, iter(range(3))

    def beat_and_rmdir(path, **options):  # simulates NFS, where the holder's handle stays valid
        if next(beats, None) is not None:
            Path(path, "beat").touch()
        rmdir(path, **options)

    monkeypatch.setattr(os, "rmdir", beat_and_rmdir)
    new = writer_of(tmp_path)
    assert [path.name for path in (tmp_path / directory.RUN_STATE).iterdir()] == [
        f"writer-{new.token}"
    ]


def test_a_commit_does_not_wait_for_old_files_to_be_deleted(tmp_path, writer_of, monkeypatch):
    writer, gate, rmtree = writer_of(tmp_path), threading.Event(), shutil.rmtree
    save(writer, 1)
    monkeypatch.setattr(shutil, "rmtree", lambda *a, **k: gate.wait() and rmtree(*a, **k))
    save(writer, 2)
    assert (names(tmp_path), len([*tmp_path.rglob("data")])) == (["step_2"], 2)
    gate.set()
    await_deletions()
    assert len([*tmp_path.rglob("data")]) == 1


def test_a_save_reads_no_milestones_manifest_again(tmp_path, writer_of, monkeypatch):
    writer, reads, read = writer_of(tmp_path), [], directory.read_manifest_head
    monkeypatch.setattr(directory, "read_manifest_head", lambda p: reads.append(p) or read(p))
    for step in range(9):
        commit(CommitTransaction(writer, Manifest(step=step, is_milestone=True, world_size=1)))
    assert len(names(tmp_path)) == len(reads) == len(set(reads)) == 9
