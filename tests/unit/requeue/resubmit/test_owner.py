"""The child process that runs as a job's owner."""

import json
import os

import psutil
import pytest
from support import PLAIN_USER, make_job, needs_root

from requeue.resubmit import owner
from resurge.site.run_watcher import wait_until


class NoSlurm:
    def environment(self, base):
        return dict(base)

    def command(self, name):
        return f"/usr/bin/{name}"


def run(code, **job):
    return owner.run_as_owner(NoSlurm(), make_job(**job), ["timeit", "-n1", "-r1", code], b"asked")


def test_a_descendant_that_holds_the_pipe_is_killed_and_not_waited_for():
    code = "import subprocess, sys; print(input(), subprocess.Popen(['sleep', '600']).pid)"
    exit_code, output = run(code)
    request, pid = output.split()[:2]
    assert (exit_code, request) == (0, b"asked")

    def is_dead():
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(is_dead, "the descendant to die")


@pytest.mark.parametrize("first", ["pass", "os.closerange(0, 3)"])
def test_a_child_that_hangs_is_killed(monkeypatch, first):
    monkeypatch.setattr(owner, "_TIMEOUT_SECONDS", 0.5)
    assert run(f"import os, time; {first}; time.sleep(600)")[0] == -9


@needs_root
def test_another_users_child_is_isolated_and_has_only_that_users_groups(monkeypatch):
    monkeypatch.setattr("sys.executable", "/usr/bin/python3")  # which every user can run
    code = "import os, sys; print([sys.flags.isolated, os.getuid(), os.getgid(), *os.getgroups()])"
    isolated, uid, *gids = json.loads(run(code, uid=PLAIN_USER.pw_uid, gid=0)[1].splitlines()[0])
    assert (isolated, uid) == (1, PLAIN_USER.pw_uid)
    assert set(gids) == set(os.getgrouplist(PLAIN_USER.pw_name, PLAIN_USER.pw_gid))
