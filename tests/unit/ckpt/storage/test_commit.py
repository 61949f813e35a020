"""Commits, rotation and fencing by the lease."""

import pytest

from ckpt.storage import directory, lease
from ckpt.storage.commit import DirectoryWriter
from ckpt.storage.directory import (
    Block,
    Manifest,
)
from ckpt.storage.lease import Lease, LeaseHolder, can_preempt
from resurge import ResurgeError
from slurm_hooks.core.events import Attempt


@pytest.fixture
def writer_of(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    leases = {}

    def make(path, keep=1, **holder):
        held = Lease(path, LeaseHolder(**{"run": "a", "attempt": None} | holder))
        leases[held.token] = held
        return DirectoryWriter(bytes(path), held.token, keep)

    make.leases = leases
    yield make
    for held in leases.values():
        held.close()


def save(writer, step, text="x", folder=None):
    folder = folder or writer.begin(f"step_{step}")
    (folder / "data").write_text(text)
    writer.commit(folder, Manifest(step=step, world_size=1, files={"data": (Block.of(b"x"),)}))


def names(folder):
    return sorted(path.name for path in folder.glob("step_*"))


def test_folders_that_are_not_ours_are_never_deleted(tmp_path, writer_of):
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


def test_going_back_keeps_the_later_steps_out_of_the_way(tmp_path, writer_of):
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


@pytest.mark.parametrize("why", ["a later attempt", "silence"])
def test_a_writer_that_was_replaced_can_neither_commit_nor_delete(tmp_path, writer_of, why):
    old = writer_of(tmp_path, host="n1", attempt=Attempt(7))
    save(old, 1)
    folder = old.begin("step_9")
    if why == "silence":
        writer_of.leases[old.token].close(leave_to_launcher=True)
    new = writer_of(tmp_path, host="n2", attempt=None if why == "silence" else Attempt(7, 1))
    with pytest.raises(ResurgeError, match="another process has taken over"):
        save(old, 9, folder=folder)
    in_flight = new.begin("step_2")
    with pytest.raises(ResurgeError, match="another process has taken over"):
        old.begin("step_10")
    assert [entry.step for entry in directory.steps(tmp_path)] == [1]
    save(new, 2, folder=in_flight)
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
def test_who_gives_way_at_once(old, is_alive, expected):
    old = LeaseHolder(**{"host": "n1", "pid": 1, "run": "a", "attempt": None} | old)
    new = LeaseHolder(host="n2", pid=2, run="a", attempt=Attempt(8))
    assert can_preempt(old, new, is_alive) is expected
