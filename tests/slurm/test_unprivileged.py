"""Who runs what: a plain user alone, and a plain user under root's controller."""

import json
import re
import stat

import pytest
from support import PLAIN_USER, assert_no_step_lost, needs_root

from resurge.site.run_watcher import wait_until


@pytest.fixture
def alone(start_cluster, wheel_bin):
    """Return a plain user's own Slurm, with no hooks, no agents and no controller."""
    return start_cluster(bare=True, admin=PLAIN_USER, bin_folder=wheel_bin)


def test_a_plain_user_alone_survives_preemption_and_the_time_limit(alone):
    alone.submit_training("--time=10")
    alone.await_events("training")
    alone.preempt()
    second = alone.await_events("resubmitted")["figures"]["successor"]
    alone.await_events("training", 2)
    alone.shell(f"scontrol update JobId={second} TimeLimit=2")
    alone.await_events("resubmitted", 2)

    assert_no_step_lost(alone.finish())
    assert [event["cause"] for event in alone.events("resubmitted")] == ["preempted", "time_limit"]
    assert len(alone.events("started")) == 3
    assert {job.uid for job in alone.slurm.jobs()} == {PLAIN_USER.pw_uid}


@pytest.mark.parametrize("sbatch", ["resurge sbatch --signal=USR1@0", "sbatch"])
def test_alone_a_job_that_gets_no_warning_survives_the_time_limit(alone, sbatch):
    job = alone.submit_training("--time=10", sbatch=sbatch)
    alone.await_events("training")
    alone.shell(f"scontrol update JobId={job} EndTime=now+1")
    wait_until(lambda: alone.events("resubmitted", "requeued"), "the job to resubmit itself")

    if sbatch == "sbatch":  # spare the test Slurm's two minutes
        assert "requeued already" in alone.shell(f"resurge resume {job}").stdout
    assert_no_step_lost(alone.finish())
    assert len(alone.events("started")) == 2


@pytest.mark.long
def test_alone_a_job_that_outstays_its_preemption_is_not_doubled(alone):
    job = alone.submit_training(then="[ -e finish ] || sleep 600")
    alone.await_events("training")
    alone.preempt()
    alone.await_events("resubmitted")

    assert alone.await_state(job, "PREEMPTED", "PENDING").restarts == 0
    assert_no_step_lost(alone.finish())


def test_alone_a_job_survives_a_preemption_that_cancels_without_grace(alone):
    alone.shell("scontrol update PartitionName=main PreemptMode=CANCEL GraceTime=0")
    job = alone.submit_training()
    alone.await_events("training")
    alone.preempt()

    assert alone.await_events("resubmitted")["cause"] == "preempted"
    assert_no_step_lost(alone.finish())
    assert alone.slurm.job(job).state == "PREEMPTED"


def test_alone_scancel_stays_final(alone):
    job = alone.submit_training()
    alone.await_events("training")
    alone.shell(f"scancel {job}")
    alone.await_state(job, "CANCELLED")

    assert len(alone.events("interrupted")) == 1
    assert len(alone.slurm.jobs()) == 1


def test_alone_scancel_stays_final_even_after_the_job_has_resubmitted_itself(alone):
    job = alone.submit_training(then="[ $SLURM_JOB_ID != 1 ] || sleep 600")
    alone.await_events("training")
    alone.shell(f"scancel --signal=USR1 {job}")
    successor = alone.await_events("resubmitted")["figures"]["successor"]
    alone.shell(f"scancel {job}")

    alone.await_state(successor, "COMPLETED", "FAILED")
    assert re.search(rf"not starting: job {job}\b.*cancelled", alone.output())
    assert len(alone.events("started")) == 1


REPORT = """
python - "$@" <<'END' > "seen-$SLURM_JOB_ID.json"
import json, os, resource, sys
print(json.dumps({
    "ids": [os.getuid(), os.getgid(), os.getgroups()],
    "arguments": sys.argv[1:], "cwd": os.getcwd(),
    "umask": os.umask(0), "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "environment": dict(os.environ),
}))
END
[ -e once ] || { touch once; exit 75; }
"""


@needs_root
def test_under_roots_controller_the_successor_inherits_only_from_its_owner(
    start_cluster, wheel_bin
):
    cluster = start_cluster(user=PLAIN_USER, bin_folder=wheel_bin)
    (cluster.work / "job.sh").write_text(f"#!/bin/bash{REPORT}")
    cluster.shell(
        r"""umask 027; ulimit -Sn 777; export TOKEN=$'two\nlines \xff'
        resurge sbatch -J 'my job' --comment='a|b' -t 7 -c2 job.sh 'a b' '$(id)' --time=1 ''"""
    )
    successor = cluster.await_events("resubmitted")["figures"]["successor"]
    cluster.await_state(successor, "COMPLETED")

    first, second = (
        json.loads((cluster.work / f"seen-{job}.json").read_text()) for job in (1, successor)
    )
    before, after = first.pop("environment"), second.pop("environment")
    assert second == first
    assert second["ids"][0] == PLAIN_USER.pw_uid
    assert (second["umask"], second["files"]) == (0o027, 777)
    assert second["arguments"] == ["a b", "$(id)", "--time=1", ""]
    assert after["TOKEN"] == "two\nlines \udcff"
    assert "ADMIN_SECRET" not in after
    keys = {before.pop("RESURGE_JOB_KEY"), after.pop("RESURGE_JOB_KEY")}
    assert [len(key) for key in keys] == [64, 64]
    of_the_user = lambda env: {k: v for k, v in env.items() if not k.startswith("SLURM")}  # noqa: E731
    assert of_the_user(after) == of_the_user(before)
    shown = cluster.shell("squeue -h -t all -o '%j %k %l %c %u'").stdout.splitlines()
    assert shown == [f"my job a|b 7:00 2 {PLAIN_USER.pw_name}"] * 2

    record = list((cluster.work / ".resurge").rglob("*"))
    assert {path.lstat().st_uid for path in record} == {PLAIN_USER.pw_uid}
    (submission,) = [path for path in record if path.name == "submission.json"]
    assert not any(key in submission.read_text() for key in keys)
    assert stat.S_IMODE(submission.stat().st_mode) == 0o600

    # Root answers from the ledger, and acts through a child that is the owner.
    cluster.await_controller()
    kinds = [event["kind"] for event in cluster.why(successor, as_admin=True)["events"]]
    assert kinds == ["submitted", "resubmitted"]
    waiting = cluster.submit("true", "--hold")
    assert f"job {waiting}" in cluster.shell(f"resurge cancel {waiting}", as_admin=True).stdout
    assert cluster.slurm.job(waiting).state == "CANCELLED"
    assert {path.lstat().st_uid for path in (cluster.work / ".resurge").rglob("*")} == {
        PLAIN_USER.pw_uid
    }


def test_a_second_job_is_kept_out_of_a_preempted_runs_directory(alone):
    body = "srun resurge run --nproc-per-node=1 train.py"
    alone.submit(body, "--nodelist=n1 --open-mode=append")
    alone.await_events("training")
    urgent = alone.submit("sleep 600", "-p urgent -w n1 --exclusive", sbatch="sbatch")
    successor = alone.await_events("resubmitted")["figures"]["successor"]
    alone.await_state(urgent, "RUNNING")

    alone.submit(body, "--nodelist=n2 --output=second.log")
    assert f"job {successor} (pending)" in alone.await_events("failed")["reason"]
    alone.shell(f"scancel {urgent}")
    alone.await_events("training", 2)
    assert_no_step_lost(alone.finish())
    assert not list(alone.work.rglob("owner.json"))
