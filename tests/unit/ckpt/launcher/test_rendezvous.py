"""How the first launcher of a Slurm step publishes its address. /dev/full is the full disk."""

from types import SimpleNamespace

import pytest

from ckpt.launcher.coordination import rendezvous
from ckpt.launcher.options import Endpoint, NodeRange
from ckpt.launcher.topology import Topology
from resurge import ResurgeError


def test_the_first_launcher_waits_for_space_on_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    topology = Topology(
        requested_rank=0, nodes=2, size=NodeRange(2, 2), tasks_per_node=1, srun_step="7"
    )
    file = tmp_path / ".resurge-address-7"
    file.symlink_to("/dev/full")
    with pytest.raises(ResurgeError, match=r"disk space in .*; free some, and resume"):
        rendezvous._publish_address(topology, Endpoint("n1", 99), None, 0)

    free_space = SimpleNamespace(sleep=lambda _: file.unlink())
    monkeypatch.setattr(rendezvous, "time", free_space)
    assert rendezvous._publish_address(topology, Endpoint("n1", 99), None, 60) == file
    assert file.read_text() == "n1 99\n"
