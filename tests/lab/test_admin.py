"""What an admin does, by the steps of docs/admins.md: install, doctor, drill, upgrade and undo."""

import json
import shutil

import pytest
from lab.cluster import HOST_NAMES, NODES
from lab.user import UserRun
from support import assert_no_step_lost

from resurge.sandbox.faults import inject, repair
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.events import Kind
from slurm_hooks.slurm.node_extra import read_extras

pytestmark = pytest.mark.lab

RELEASE = "61d87ba"
NO_ACCOUNTING = {"Slurm AccountingStorageType": "warning"}


def doctors_problems(machine):
    rows = json.loads(machine.run("resurge doctor --json", check=False).stdout)["checks"]
    return {f"{r['subject']} {r['check']}": r["verdict"] for r in rows if r["verdict"] != "healthy"}


def test_the_lab_confines_jobs_as_sites_do(boot):
    lab = boot()
    assert lab.head.run("ps -o user= -C slurmctld").stdout.split()[0] == "slurm"

    def srun(command):
        options = "--nodelist=gpu3 --cpus-per-task=1 --mem=100 --gpus=1"
        return lab.login.run(f"srun {options} {command}", "bob", check=False)

    assert srun("sh -c 'hostname; nproc; id -un'").stdout.split() == ["rack7-u12", "1", "bob"]
    assert "Operation not permitted" in srun("cat /dev/nvidia1").stderr
    assert "Out Of Memory" in srun("python -c 'bytearray(1 << 30)'").stderr
    assert "Permission denied" in srun("ls /shared/alice").stderr


def test_the_doctor_passes_a_new_installation(lab):
    assert doctors_problems(lab.head) == NO_ACCOUNTING
    elsewhere = {"controller daemon": "could_not_check"}
    assert doctors_problems(lab.machine("gpu3")) == NO_ACCOUNTING | elsewhere


def test_a_drill_passes_leaves_no_trace_and_is_no_failure(lab):
    result = json.loads(lab.head.run("cd /shared/ops; resurge drill gpu3 --json").stdout)
    assert 0 < result["drain_seconds"] < result["recovery_seconds"]
    lab.await_idle()
    assert (lab.slurm.node("gpu3").comment, [*(lab.export / "ops").iterdir()]) == ("", [])
    report = json.loads(lab.head.run("resurge report --json").stdout)
    assert (report["failure_rate"]["failures"], report["worst_nodes"]) == (0, [])


def test_an_upgrade_keeps_a_running_job_and_a_drained_node(boot, build, software):
    lab = boot(build(RELEASE)).install()
    inject(lab, "gpu4", "xid:48")
    lab.await_drain("gpu4")
    run = UserRun(lab).submit("srun resurge run train.py")
    run.await_more_steps()

    wheel = shutil.copy(next(software.glob("opt/wheel/*.whl")), lab.scratch).rpartition("/")[2]
    lab.on_each(
        f"/opt/resurge/bin/pip install --no-index --upgrade --no-deps /scratch/{wheel}\n"
        "resurge install --yes\n"
        "systemctl daemon-reload && systemctl try-restart resurge-agent resurge-controller"
    )
    lab.head.run("scontrol reconfigure")
    wait_until(lambda: doctors_problems(lab.head) == NO_ACCOUNTING, "the doctor to pass")
    run.await_more_steps()
    assert not run.history.all(Kind.RESTARTED, Kind.INTERRUPTED)

    repair(lab, "gpu4")  # the new agent returns what the old one has drained
    lab.await_idle("gpu4")
    inject(lab, run.job.hosts[-1], "xid:95")  # and the new controller resubmits the old job
    run.await_event(Kind.TRAINING, run.await_event(Kind.RESUBMITTED).time, timeout=300)
    run.finish()
    assert_no_step_lost(run.steps)


def test_undo_is_refused_while_in_use_and_then_leaves_nothing(lab):
    lab.head.run("cd /shared/ops; resurge drill gpu1")  # so that every part has written its files
    refused = lab.machine("gpu1").run("resurge install --undo --yes", check=False)
    assert refused.returncode == 1
    assert "systemctl disable --now resurge-agent" in refused.stdout + refused.stderr

    lab.on_each(r"sed -i --follow-symlinks '/^\s*include.*resurge.conf/Id' /etc/slurm/slurm.conf")
    lab.head.run("scontrol reconfigure")
    lab.on_each("systemctl disable --now resurge-agent resurge-controller")
    lab.on_each("resurge install --undo --yes")
    left = lab.on_each("rm -r /opt/resurge; find /etc /run /var -name '*resurge*'")
    assert [done.stdout for done in left] == [""] * len(HOST_NAMES)
    assert set(read_extras(lab.slurm).values()) == {""}
    lab.login.run(f"srun --nodes={len(NODES)} true", "bob")
    lab.await_idle()
