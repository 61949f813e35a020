"""`resurge sandbox` and `resurge demo`."""

import json
import re
from contextlib import suppress

import psutil
import pytest
from processes import named
from support import assert_one_line_error, needs_root, require_slurm, run

from resurge.sandbox.cluster import Sandbox
from resurge.site.run_watcher import wait_until

MACHINES = ("head", "n1", "n2", "n3", "n4")


def processes(sandbox):
    return [process for name in MACHINES for process in sandbox.machine(name).processes()]


@pytest.mark.long
@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(wheel_bin, tmp_path):
    require_slurm()
    result = json.loads(run(wheel_bin / "resurge", "demo", "--json", cwd=tmp_path).stdout)
    assert result["identical"] is True
    assert len(result["drained"]) == 1
    timeline = " ".join(moment["what"] for moment in result["timeline"])
    assert len(re.findall(r"start\w* 4 ranks", timeline)) == 3
    assert re.search(r"job 2 [^:]*--dependency=afterany:1", timeline)
    # Slurm 24.11 requeues a job that exits within its grace time. 22.05 leaves that to us.
    assert result["jobs"] == ([1, 2] if "requeued by Slurm" in timeline else [1, 2, 4])
    assert result["steps_lost_to_preemption"] == 0
    assert result["recovery_seconds"] > 0
    assert re.search(r"preempted [^:]*SIGUSR1", timeline)
    assert result["report"] == str(tmp_path / "resurge-demo.html")
    assert "XID 79" in (tmp_path / "resurge-demo.html").read_text()


def test_two_run_at_once_and_down_leaves_no_process(start_cluster):
    first, second = start_cluster(), start_cluster()
    first.submit("setsid sh -c 'echo $$ > escaped; exec sleep 600' & srun sleep 600", "-N2")
    escaped = first.work / "escaped"
    pid = int(wait_until(lambda: escaped.exists() and escaped.read_text(), "the job"))
    started = [psutil.Process(pid), *processes(first.sandbox)]
    assert second.slurm.jobs() == []

    run("resurge", "sandbox", "down", first.sandbox.folder)
    assert [process for process in started if process.is_running()] == []
    second.await_state(second.submit("true"), "COMPLETED")


def test_its_daemons_listen_on_loopback_only(bare):
    listening = set()  # slurmd's forks share its socket for a moment
    for daemon in named(processes(bare.sandbox), "slurmd", "slurmctld"):
        with suppress(psutil.NoSuchProcess):
            listening |= {c.laddr for c in daemon.net_connections() if c.status == "LISTEN"}
    assert [address.ip for address in listening] == ["127.0.0.1"] * 5


@needs_root
def test_it_works_where_the_hosts_name_is_not_127_0_0_1(tmp_path):
    require_slurm()
    if run("unshare", "--uts", "--mount", "true", check=False).returncode:
        pytest.skip("needs namespaces")
    # As Debian installs it
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 debian\n")
    script = """mount --bind hosts /etc/hosts; hostname debian
        resurge sandbox up box; . box/env; timeout 60 srun -N2 hostname"""
    try:
        done = run("unshare", "--uts", "--mount", "sh", "-ec", script, cwd=tmp_path)
    finally:
        Sandbox(tmp_path / "box").down()
    assert done.stdout.endswith("debian\ndebian\n")


def test_a_long_name_with_spaces_works_and_can_be_started_again(tmp_path):
    require_slurm()
    folder = tmp_path / ("a long folder's name " * 6)
    try:
        for _ in range(2):
            run("resurge", "sandbox", "up", folder)
            assert (
                run("sh", "-c", '. "$0/env"; srun -N4 true; sinfo -ho %D -p main', folder).stdout
                == "4\n"
            )
            assert_one_line_error(
                run("resurge", "sandbox", "up", folder, check=False), "up already"
            )
            run("resurge", "sandbox", "down", folder)
    finally:
        Sandbox(folder).down()


def test_mistakes_get_one_line(bare):
    folder = bare.sandbox.folder
    for arguments, words in [
        (["up", bare.work], ["not empty"]),
        (["down", bare.work], ["not a sandbox"]),
        (["inject", folder, "n9", "ecc"], ["n9", "n1, n2"]),
        (["inject", folder, "n1", "fire"], ["fire", "xid:N"]),
    ]:
        assert_one_line_error(run("resurge", "sandbox", *arguments, check=False), *words)
