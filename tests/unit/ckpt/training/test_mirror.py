"""The mirror, in a local directory."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from training import build, flip_a_byte, names, train

from ckpt.storage import directory
from ckpt.storage.mirror import Mirror
from resurge import Checkpointer, ResurgeError


def resume(folder, mirror, name=None):
    with Checkpointer(folder, build(), mirror=mirror) as checkpointer:
        return checkpointer.restore(name)


def test_the_mirror_replaces_a_corrupt_checkpoint(folder):
    train(folder, 3, mirror="mirror")
    flip_a_byte(folder / "step_3/__0_0.distcp")
    assert resume(folder, "mirror") == 3
    assert names(folder) == ["step_2", "step_3", "step_3.damaged"]


def test_a_corrupt_copy_is_skipped(folder):
    for steps in (2, 3):
        train(folder, steps, mirror="mirror")
    shutil.rmtree(folder)
    for path in Path("mirror").glob("step_3*/__0_0.distcp"):
        flip_a_byte(path)
    assert resume(folder, "mirror") == 2


def test_a_named_checkpoint_is_mirrored(folder):
    with Checkpointer(folder, build(), mirror="mirror") as checkpointer:
        checkpointer.step()
        checkpointer.save("best")
        checkpointer.step()
    shutil.rmtree(folder)
    assert resume(folder, "mirror", "best") == 1


def test_a_broken_mirror_stops_no_training_and_catches_up_later(folder, caplog):
    train(folder, 1)
    Path("mirror").touch()
    train(folder, 3, mirror="mirror/a")
    assert "step_3 is not mirrored" in caplog.text
    with pytest.raises(ResurgeError, match="drop mirror= to start over"):
        resume("empty", "mirror/a")
    Path("mirror").unlink()
    resume(folder, "mirror/a")
    assert resume("empty", "mirror/a") == 3


def test_an_unknown_store_is_refused_at_once(folder):
    with pytest.raises(ResurgeError, match="cannot use the mirror"):
        Checkpointer(folder, {}, mirror="s4://bucket")


def test_the_mirror_keeps_milestones_and_drops_what_the_run_went_back_from(folder):
    train(folder, 3, mirror="mirror", keep_every=2)
    train(folder, 8, mirror="mirror")
    with Checkpointer(folder, build(), mirror="mirror", keep=1) as checkpointer:
        checkpointer.restore("step_4")
        checkpointer.step()
    assert names(Path("mirror")) == ["step_2", "step_5"]


def test_a_store_that_may_not_create_its_bucket_is_written_to_all_the_same(folder, monkeypatch):
    def makedirs(*_, **__):
        raise PermissionError("CreateBucket")

    store = "fsspec.implementations.memory.MemoryFileSystem"  # it simulates a restricted bucket
    monkeypatch.setattr(f"{store}.makedirs", makedirs)
    monkeypatch.setattr(f"{store}.mkdirs", lambda *_, **__: None)  # which its uploads call
    mirror = f"memory://bucket/{folder.parent.name}"
    train(folder, 2, mirror=mirror)
    shutil.rmtree(folder)
    assert resume(folder, mirror) == 2


def train_on_nodes(folder, broken_rank):
    """Return this rank's part of the last upload. Each rank is a node, with a folder."""
    os.environ["LOCAL_WORLD_SIZE"], directory._RANKS_PER_FOLDER = "1", 1
    uploaded, last, upload_files = [], [None], Mirror.upload_files

    def upload(self, source, target, files):
        if dist.get_rank() == broken_rank:
            raise OSError("no credentials")
        upload_files(self, source, target, files)
        uploaded[:] = [*(uploaded if target == last[0] else []), *files]
        last[0] = target

    Mirror.upload_files = upload
    state = {"own": {"rank": torch.full((9,), dist.get_rank())}}
    with Checkpointer(folder, state, every=1, keep=1, mirror="mirror") as checkpointer:
        for _ in range(checkpointer.restore(), 3):
            checkpointer.step()
            checkpointer.wait()
        assert state["own"]["rank"].eq(dist.get_rank()).all()
    return uploaded


@pytest.mark.parametrize("broken_rank", [None, 2])
def test_each_node_uploads_a_part_and_rank_0_that_of_one_that_cannot(folder, broken_rank):
    parts = on_ranks(3, train_on_nodes, folder, broken_rank)
    (copy,) = Path("mirror").iterdir()
    files = directory.read_manifest(copy).files
    assert sorted(name for part in parts for name in part) == sorted(files)
    assert [bool(part) for part in parts] == [True, True, broken_rank is None]
    assert "ranks_from_2/__2_0.distcp" in files
    shutil.rmtree(folder)
    on_ranks(3, train_on_nodes, folder, None)
    assert names(folder) == ["step_3"]
