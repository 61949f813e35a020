"""`resurge install`, `doctor` and `install --undo`, on a real Slurm that has hooks of its own."""

import json
import re

import pytest
from services import Daemons, kill
from support import assert_one_line_error, run

from requeue.fleet.node_tests import submit_node_test
from resurge.sandbox.layout import NODES
from resurge.site.daemons import node_config
from resurge.site.run_watcher import wait_until
from slurm_hooks.node.remediation.node_tests import is_under_burn_in
from slurm_hooks.slurm.model import with_evacuation
from slurm_hooks.slurm.node_extra import read_extras

HOLD_ALL_BUT_75 = "RequeueExitHold=74,76"


def by_name(done):
    return {f"{row['subject']} {row['check']}": row for row in json.loads(done.stdout)["checks"]}


def faulty(rows):
    """Name the bad rows. Whether users can run this Python depends on where the checkout lies."""
    bad = {key for key, row in rows.items() if row["verdict"] in ("faulty", "could_not_check")}
    return bad - {"install closed to users"}


class Installation:
    """Runs `resurge install` on a site whose own hooks append their names to the file `ran`."""

    def __init__(self, cluster, requeue_exit_hold=HOLD_ALL_BUT_75):
        self.cluster, top, folder = cluster, cluster.top, cluster.sandbox.folder
        self.conf, self.config = folder / "slurm.conf", folder / "resurge.yaml"
        self.daemons, self.agents = Daemons(top), {}
        for name in ("prolog", "epilog", "health"):
            script = f"echo {name} >>{top}/ran\n[ ! -e {top}/fail-{name} ]"
            (top / name).write_text(f"#!/bin/sh\n{script}\n")
            (top / name).chmod(0o755)
        self.conf_before = (
            f"{self.conf.read_text()}Prolog={top}/prolog\nEpilog={top}/epilog\nPrologFlags=Serial\n"
            f"HealthCheckProgram={top}/health\nHealthCheckInterval=3000\n{requeue_exit_hold}\n"
        )
        self.config_before = self.config.read_text().replace("enforce", "observe")
        # The doctor would rightly object to a Python in the tests' world-writable directory.
        self.config_before = re.sub(r"  python: .*\n", "", self.config_before)
        self.conf.write_text(self.conf_before)
        self.config.write_text(self.config_before)
        self.files_before = set(folder.iterdir())
        done = cluster.shell(f"resurge install --yes --json --units={top}/units")
        self.steps = json.loads(done.stdout)["steps"]

    def follow(self, steps):
        """Run those of the printed commands that need no systemd."""
        lines = [line for step in steps for line in step["commands"]]
        self.cluster.shell(" && ".join(x for x in lines if x.startswith(("sed", "scontrol"))))

    def start(self):
        """Start the daemons, and include the hooks. The agent of n4 reads a different config."""
        cluster, slurm, other = self.cluster, self.cluster.slurm, self.cluster.top / "other.yaml"
        other.write_text(self.config_before.replace("calm: 1s", "calm: 2s"))
        for node in NODES:
            env = cluster.sandbox.environment | {"SLURMD_NODENAME": node}
            env |= {"RESURGE_CONFIG": str(other)} if node == "n4" else {}
            self.agents[node] = self.daemons.start(node, "resurge", "agent", env=env)
        self.daemons.start("controller", "resurge", "controller", env=cluster.sandbox.environment)
        self.follow(self.steps)
        wait_until(lambda: "Serial" in slurm.settings()["PrologFlags"], "the new settings")
        wait_until(lambda: all(read_extras(slurm).values()), "the agents' fingerprints")
        wait_until((cluster.sandbox.folder / "head/ledger.db").exists, "the controller")


@pytest.fixture
def installed(start_cluster):
    installation = Installation(start_cluster(bare=True))
    try:
        installation.start()
        yield installation
    finally:
        installation.daemons.end_all()


def test_install_edits_no_config_and_the_doctor_lists_what_is_left_to_do(start_cluster):
    cluster = start_cluster(bare=True)
    site = Installation(cluster, "RequeueExitHold=74-76")
    assert site.conf.read_text() == site.conf_before
    assert site.config.read_text() == site.config_before

    cluster.shell("scontrol reconfigure")
    rows = by_name(cluster.shell("resurge doctor --json", check=False))
    assert faulty(rows) == {
        *("install Include line", "n[1-4] agent", "Slurm RequeueExitHold"),
        *("Slurm Prolog", "Slurm Epilog", "Slurm HealthCheckProgram"),
    }
    assert rows["Slurm RequeueExitHold"]["advice"].splitlines()[-1] == HOLD_ALL_BUT_75


def test_the_doctor_passes_an_installation_and_notices_a_differing_config(installed):
    rows = by_name(installed.cluster.on_node("n1", "resurge doctor --json"))
    assert faulty(rows) == set()
    assert rows["n[1-3] agent"]["verdict"] == rows["controller daemon"]["verdict"] == "healthy"
    assert "differs" in rows["n4 config"]["reading"]
    assert {"Serial", "DeferBatch"} <= set(rows["Slurm PrologFlags"]["reading"].split(","))


def test_the_sites_own_hooks_still_run_and_their_failures_count(installed):
    cluster, top = installed.cluster, installed.cluster.top
    cluster.shell("srun -w n1 true")
    cluster.await_all_ended()
    ran = (top / "ran").read_text().split()
    assert [name for name in ran if name != "health"] == ["prolog", "epilog"]

    kill(installed.agents["n3"])
    (top / "fail-health").touch()
    for _ in range(2):
        hook = cluster.sandbox.folder / "hooks/resurge-health-check"
        assert run(hook, env={"SLURMD_NODENAME": "n3"}, check=False).returncode == 1
    assert read_extras(cluster.slurm)["n3"] == ""  # our own check has run beside it

    (top / "fail-prolog").touch()
    cluster.shell("sbatch -w n2 -o /dev/null --no-requeue --wrap true")
    assert "Prolog error" in cluster.await_drain("n2")


def test_undo_is_refused_while_resurge_is_in_use_and_then_leaves_nothing(installed):
    cluster, slurm = installed.cluster, installed.cluster.slurm
    top, folder = cluster.top, cluster.sandbox.folder
    cluster.shell("srun -w n1 true")  # so that the hooks have written their files
    cluster.await_all_ended()
    refused = cluster.shell("resurge install --undo --yes --json", check=False)
    assert_one_line_error(refused, "nothing was removed")
    steps = json.loads(refused.stdout)["steps"]
    assert str(installed.agents["n1"].pid) in steps[-1]["commands"][0].split()

    installed.follow(steps)
    installed.daemons.end_all()
    wait_until(lambda: "resurge-prolog" not in slurm.run("scontrol", "show", "config"), "Slurm")
    config = cluster.sandbox.config
    assert not is_under_burn_in(node_config(config, "n1"))  # as the agent of a drained node asks
    results = submit_node_test(config, "main", "--hold", "--wrap=true")
    slurm.update_node("n2", State="DRAIN", Reason=with_evacuation("", "new BIOS"))
    done = cluster.shell("resurge pause && resurge install --undo --yes")

    assert "n2 stays drained (new BIOS)" in done.stdout
    assert slurm.job(results).state == "CANCELLED"
    assert set(folder.iterdir()) == installed.files_before
    assert installed.conf.read_text() == installed.conf_before
    assert [*top.glob("units"), *folder.glob("n?/run"), *folder.glob("head/ledger*")] == []
    assert set(read_extras(slurm).values()) == {""}
    assert "resurge" not in slurm.run("scontrol", "show", "reservation")
