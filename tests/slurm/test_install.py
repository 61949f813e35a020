"""An admin's whole way, on a real Slurm that has hooks of its own: install, doctor and undo."""

import json
import subprocess
from contextlib import ExitStack

import pytest
from support import assert_one_line_error, run

from resurge.site.run_watcher import wait_until
from slurm_hooks.slurm.node_fingerprint import read_extras


def doctor(cluster):
    checks = json.loads(cluster.shell("resurge doctor --json", check=False).stdout)["checks"]
    return {f"{row['subject']} {row['check']}": row for row in checks}


def faulty(rows):
    """Whether users can run this Python depends on where the checkout lies."""
    bad = {key for key, row in rows.items() if row["verdict"] in ("faulty", "could_not_check")}
    return bad - {"install closed to users"}


def follow(cluster, steps, *programs):
    lines = [line for step in steps for line in step["commands"] if line.startswith(programs)]
    cluster.shell(" && ".join(lines))


@pytest.mark.long
def test_install_doctor_and_undo_beside_a_sites_own_hooks(start_cluster):
    cluster = start_cluster(bare=True)
    top, folder, slurm = cluster.top, cluster.sandbox.folder, cluster.slurm
    conf, config = folder / "slurm.conf", folder / "resurge.yaml"
    for name in ("prolog", "epilog", "health"):
        (top / name).write_text(f"#!/bin/sh\necho {name} >>{top}/ran\n[ ! -e {top}/fail-{name} ]\n")
        (top / name).chmod(0o755)
    conf.write_text(
        f"{conf.read_text()}Prolog={top}/prolog\nEpilog={top}/epilog\nPrologFlags=Serial\n"
        f"HealthCheckProgram={top}/health\nHealthCheckInterval=3000\nRequeueExitHold=74-76\n"
    )
    config.write_text(config.read_text().replace("enforce", "observe"))
    (top / "other.yaml").write_text(config.read_text().replace("calm: 1s", "calm: 2s"))
    before, own_conf, own_config = set(folder.iterdir()), conf.read_text(), config.read_text()

    done = json.loads(cluster.shell(f"resurge install --yes --json --units={top}/units").stdout)
    assert (conf.read_text(), config.read_text()) == (own_conf, own_config)
    cluster.shell("scontrol reconfigure")
    rows = doctor(cluster)
    assert faulty(rows) == {
        *("install Include line", "n[1-4] agent", "Slurm RequeueExitHold"),
        *("Slurm Prolog", "Slurm Epilog", "Slurm HealthCheckProgram"),
    }
    mend = rows["Slurm RequeueExitHold"]["advice"].splitlines()[-1]
    assert mend == "RequeueExitHold=74,76"
    conf.write_text(own_conf := own_conf.replace("RequeueExitHold=74-76", mend))

    with ExitStack() as running:

        def start(daemon, **variables):
            env = cluster.sandbox.environment | variables
            process = running.enter_context(subprocess.Popen(["resurge", daemon], env=env))
            running.callback(process.kill)
            return process

        agents = [start("agent", SLURMD_NODENAME=node) for node in ("n1", "n2", "n3")]
        start("agent", SLURMD_NODENAME="n4", RESURGE_CONFIG=f"{top}/other.yaml")
        start("controller")
        follow(cluster, done["steps"], "sed", "scontrol")
        wait_until(lambda: "Serial" in slurm.settings()["PrologFlags"], "the new settings")
        wait_until(lambda: all(read_extras(slurm).values()), "the agents' marks")
        wait_until((folder / "head/ledger.db").exists, "the controller")
        cluster.shell("srun -w n1 true")
        wait_until(lambda: all(job.ended for job in slurm.jobs()), "the epilog")
        ran = (top / "ran").read_text().split()
        assert [name for name in ran if name != "health"] == ["prolog", "epilog"]

        rows = json.loads(cluster.on_node("n1", "resurge doctor --json").stdout)["checks"]
        rows = {f"{row['subject']} {row['check']}": row for row in rows}
        assert faulty(rows) == set()
        assert rows["n[1-3] agent"]["verdict"] == rows["controller daemon"]["verdict"] == "healthy"
        assert rows["n4 config"]["reading"] == "differs from this host's"
        assert {"Serial", "DeferBatch"} <= set(rows["Slurm PrologFlags"]["reading"].split(","))

        agents[2].kill()
        agents[2].wait()
        (top / "fail-health").touch()
        for _ in range(2):
            hook = folder / "hooks/resurge-health-check"
            assert run(hook, env={"SLURMD_NODENAME": "n3"}, check=False).returncode == 1
        assert read_extras(slurm)["n3"] == ""

        (top / "fail-prolog").touch()
        cluster.shell("sbatch -w n2 -o /dev/null --no-requeue --wrap true")
        assert "Prolog error" in cluster.await_drain("n2")
        wait_until(lambda: not any(job.state == "COMPLETING" for job in slurm.jobs()), "its end")

        refused = cluster.shell("resurge install --undo --yes --json", check=False)
        assert_one_line_error(refused, "nothing was removed")
        steps = json.loads(refused.stdout)["steps"]
        assert str(agents[0].pid) in steps[-1]["commands"][0].split()
        follow(cluster, steps, "sed", "scontrol")
    wait_until(lambda: "resurge-prolog" not in slurm.run("scontrol", "show", "config"), "Slurm")

    cluster.shell("resurge pause && resurge install --undo --yes")
    assert (set(folder.iterdir()), conf.read_text()) == (before, own_conf)
    assert [*top.glob("units"), *folder.glob("n?/run"), *folder.glob("head/ledger*")] == []
    assert set(read_extras(slurm).values()) == {""}
    assert "resurge" not in slurm.run("scontrol", "show", "reservation")
