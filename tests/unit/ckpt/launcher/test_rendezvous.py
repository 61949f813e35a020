"""How the launchers of a Slurm step find the first one's address, and the job's key."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import unavailable

from ckpt.launcher.coordination import rendezvous
from ckpt.launcher.options import Endpoint, NodeRange, RendezvousOptions
from ckpt.launcher.topology import Topology
from resurge import ResurgeError

FILE = Path(".resurge-address-7")


def task(rank):
    return Topology(requested_rank=rank, nodes=2, size=NodeRange(2, 2), srun_step="7")


def meet(rank, guess=None):
    return rendezvous.rendezvous(RendezvousOptions(), task(rank), "127.0.0.1", guess)


def test_the_key_is_new_for_each_step_and_only_its_user_can_read_it(caplog):
    FILE.touch(0o666)
    first, second = meet(0), meet(1)
    assert second.key.secret == first.key.secret != meet(0).key.secret
    assert FILE.stat().st_mode & 0o777 == 0o600
    assert not caplog.text


def test_containers_take_their_key_from_the_environment_or_warn(caplog, monkeypatch):
    guess = Endpoint("127.0.0.1", 0)
    assert meet(0, guess).key.secret == ""
    assert "this job has no key" in caplog.text
    monkeypatch.setenv("RESURGE_JOB_KEY", "k" * 16)
    assert meet(0, guess).key.secret == "k" * 16
    assert "k" * 16 not in FILE.read_text()


def test_another_users_address_file_is_not_believed():
    if os.geteuid():
        unavailable("only root can give a file away")
    FILE.write_text("n1 99 secret\n")
    assert rendezvous._look_up(task(1), None) == (Endpoint("n1", 99), "secret")
    os.chown(FILE, 1234, 1234)
    assert rendezvous._look_up(task(1), None) is None


def test_the_first_launcher_waits_for_space_on_a_full_disk(monkeypatch):
    space = []

    def full_disk(*arguments, **options):
        if not space:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open(*arguments, **options)  # noqa: PTH123

    monkeypatch.setattr(rendezvous, "open", full_disk, raising=False)
    with pytest.raises(ResurgeError, match=r"disk space in .*; free some, and resume"):
        rendezvous._publish_address(task(0), Endpoint("n1", 99), "key", None, 0)

    monkeypatch.setattr(rendezvous, "time", SimpleNamespace(sleep=space.append))
    assert (
        rendezvous._publish_address(task(0), Endpoint("n1", 99), "key", None, 60) == FILE.absolute()
    )
    assert FILE.read_text() == "n1 99 key\n"
