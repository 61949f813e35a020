"""The claim that lets one process at a time resubmit an attempt."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from requeue.resubmit.claim import Busy, claim


def test_a_claim_has_one_holder_at_a_time(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def increment(_):
        with claim(tmp_path):
            counter.write_text(str(int(counter.read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment, range(40)))
    assert counter.read_text() == "40"


def test_a_claim_from_another_host_expires(tmp_path):
    (tmp_path / "claim-0").write_text("elsewhere 1\n")
    os.utime(tmp_path / "claim-0", (1, 1))
    with claim(tmp_path):
        assert (tmp_path / "claim-1").exists()


def test_a_claim_holds_however_far_this_hosts_clock_is_from_the_file_servers(tmp_path, monkeypatch):
    (tmp_path / "claim-0").write_text("elsewhere 1\n")
    ahead = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: ahead)
    with pytest.raises(Busy), claim(tmp_path, wait=False):
        pass


def test_a_claim_that_cannot_be_written_holds_nobody_up(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(type(tmp_path), "write_text", full_disk)
        claim(tmp_path).__enter__()
    with claim(tmp_path, wait=False) as claimed:
        assert claimed.name == "claim-1"
