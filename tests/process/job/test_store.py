"""The parts of saving that need no torch."""

import errno
import fcntl
import os

import pytest
from outages import lost_mount

from ckpt.storage import directory, io, lease, memory_limit, save_interval
from ckpt.storage.commit import DirectoryWriter
from ckpt.storage.directory import (
    Block,
    CorruptCheckpoint,
    Manifest,
    decode_manifest,
    encode_manifest,
)
from ckpt.storage.io import PAGE, FileExtent, Snapshot, SnapshotBuffer
from ckpt.storage.lease import Lease, LeaseHolder, can_preempt
from ckpt.storage.save_interval import Interval
from resurge import ResurgeError
from slurm_hooks.core.events import Attempt

MIB = 1 << 20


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


def test_any_changed_byte_of_a_manifest_is_noticed():
    text = encode_manifest(Manifest(step=3, world_size=2, config={"lr": "0.1"}))
    assert decode_manifest(text, "here").config == {"lr": "0.1"}
    for place in range(len(text)):
        with pytest.raises(CorruptCheckpoint):
            decode_manifest(text[:place] + bytes([text[place] ^ 1]) + text[place + 1 :], "here")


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


def write(folder, contents, earlier=None):
    """One file of 1 MiB for each byte of `contents`."""
    folder.mkdir()
    buffer = SnapshotBuffer()
    mapped = buffer.allocate(PAGE + len(contents) * MIB)
    mapped[PAGE:] = b"".join(bytes([byte]) * MIB for byte in contents)
    snapshot = Snapshot(
        serial=1,
        manifest=Manifest(step=1, world_size=1),
        writer=DirectoryWriter(b"", "", 1),
        spans={str(n): FileExtent(PAGE + n * MIB, [MIB]) for n in range(len(contents))},
        small_files={},
    )
    written = io.write_files(folder, snapshot, io.Source(memoryview(mapped)), earlier)
    assert [(folder / name).read_bytes() for name in snapshot.spans] == [
        bytes([byte]) * MIB for byte in contents
    ]
    return io.PreviousSave(folder, written)


def link_counts(folder):
    return [path.stat().st_nlink for path in sorted(folder.iterdir())]


def test_unchanged_files_are_linked_unless_someone_has_touched_them(tmp_path):
    first = write(tmp_path / "1", b"abcd")
    with (tmp_path / "1/1").open("ab") as file:
        file.write(b"!")
    (tmp_path / "1/2").unlink()
    write(tmp_path / "2", b"abcX", first)
    assert link_counts(tmp_path / "2") == [2, 1, 1, 1]


def test_a_simulated_file_system_without_links_or_direct_io(tmp_path, monkeypatch):
    def refuse_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def refuse_direct(file, command, flags, real=fcntl.fcntl):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(file, command, flags)

    said = []
    monkeypatch.setattr(os, "link", refuse_link)
    monkeypatch.setattr(fcntl, "fcntl", refuse_direct)
    monkeypatch.setattr(io.log, "info", lambda _, message: said.append(message))
    write(tmp_path / "2", b"a", write(tmp_path / "1", b"a"))
    assert link_counts(tmp_path / "2") == [1]
    assert said == [f"{tmp_path} refuses O_DIRECT; saves go through the page cache"]


@pytest.mark.parametrize(
    ("line", "job", "contents"),
    [
        (
            "0::/job_7/step_0/task_0",
            "job_7",
            {"memory.max": 900, "memory.current": 500, "memory.stat": "inactive_file 100"},
        ),
        (
            "4:memory:/job_7/step_0\n3:cpu:/other",
            "memory/job_7",
            {
                "memory.limit_in_bytes": 900,
                "memory.usage_in_bytes": 500,
                "memory.stat": "total_inactive_file 100",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_limit_of_a_cgroup_above_ours_counts(tmp_path, line, job, contents):
    (tmp_path / "cgroup").write_text(line)
    (tmp_path / job / "step_0").mkdir(parents=True)
    for name, text in contents.items():
        (tmp_path / job / name).write_text(f"{text}\n")
        (tmp_path / job / "step_0" / name).write_text("max\n")
    events, peak = ("events", "peak") if line[0] == "0" else ("oom_control", "max_usage_in_bytes")
    (tmp_path / job / f"step_0/memory.{events}").write_text("oom 3\noom_kill 2\n")
    (tmp_path / job / f"memory.{peak}").write_text("899\n")
    cgroup, none = (
        memory_limit.Cgroup(tmp_path / "cgroup", tmp_path),
        memory_limit.Cgroup(tmp_path / "absent"),
    )
    assert memory_limit.room_for_snapshots(30, cgroup) == 530
    assert (cgroup.limit(), cgroup.oom_kills()) == ((900, 899), 2)
    assert memory_limit.room_for_snapshots(0, none) > MIB
    assert (none.limit(), none.oom_kills()) == (None, 0)


def test_auto_follows_young_and_daly_up_to_half_an_hour():
    auto = Interval.parse("auto")
    assert auto.seconds_until_due(2, 150_000 * 3600 / 10_000) == pytest.approx(465, abs=1)
    assert auto.seconds_until_due(2, 150_000 * 3600 / 8) == 1800


@pytest.mark.parametrize("cost", [0.001, 0.2, 8])
@pytest.mark.parametrize("gpus", [1, 1000, 100_000])
def test_snapshots_and_saves_together_cost_under_two_percent(cost, gpus):
    between_saves = Interval.parse("auto").seconds_until_due(cost, 150_000 * 3600 / gpus)
    assert cost / between_saves + cost / save_interval.seconds_until_snapshot(cost) < 0.02


def test_a_directory_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "mount/run").mkdir(parents=True)
    with lost_mount(tmp_path / "mount"), pytest.raises(OSError, match="not connected"):
        directory.steps(tmp_path / "mount/run")
