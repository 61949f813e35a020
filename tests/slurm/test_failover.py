"""Whatever befalls the controller, Redis or slurmctld in a recovery, there is one successor."""

import itertools
import os

import pytest
from processes import those
from services import Redis, kill
from support import PLAIN_USER, needs_root

from requeue.ledger.ledger import Ledger
from resurge.site.run_watcher import wait_until

# Its first start fails once it is told to, and each start leaves a line.
BODY = """
echo $SLURM_JOB_ID >> $SLURM_JOB_NAME.starts
[ $(wc -l < $SLURM_JOB_NAME.starts) -gt 1 ] && exit 0
until [ -e $SLURM_JOB_NAME.fail ]; do sleep 0.1; done
exit 75
"""


class Trap:
    """Slurm's commands, with a halt before and after each that an errand runs."""

    def __init__(self, cluster):
        self.folder = cluster.top / "trap"
        self.folder.mkdir()
        for name in ("squeue", "sinfo", "sbatch", "scontrol", "scancel"):
            (self.folder / name).write_text(
                f"""#!/bin/sh
grep -q requeue.controller.reconcile /proc/$PPID/cmdline || exec {cluster.slurm.command(name)} "$@"
step() {{
    echo "$1 {name}" >> {self.folder}/steps
    grep -n . {self.folder}/steps | tail -1 | grep -Eq "$(cat {self.folder}/wanted)" || return 0
    echo $PPID > {self.folder}/caught
    while [ -e {self.folder}/caught ]; do sleep 0.05; done
}}
step before; {cluster.slurm.command(name)} "$@"; code=$?; step after; exit $code
"""
            )
            (self.folder / name).chmod(0o755)
        self.config = {"bin_dir": str(self.folder), "timeout": "2m"}
        self.set("never")

    def set(self, pattern):
        """Steps look like `3:before sbatch`."""
        (self.folder / "wanted").write_text(pattern)
        (self.folder / "steps").write_text("")

    def caught(self):
        return (self.folder / "caught").exists()

    def await_catch(self):
        wait_until(self.caught, "the errand to reach the trap")
        (self.folder / "wanted").write_text("never")

    def open(self):
        (self.folder / "caught").unlink(missing_ok=True)


def submit(cluster, name, sbatch="resurge sbatch"):
    """A job that is about to be interrupted, and one that waits for its success."""
    job = cluster.submit(BODY, f"-J {name} --comment=resurge", sbatch=sbatch)
    cluster.shell(f"sbatch -d afterok:{job} --wrap 'cp {name}.starts {name}.seen'")
    return job


def interrupt(cluster, name):
    (cluster.work / f"{name}.fail").touch()


def starts(cluster, name, suffix="starts"):
    path = cluster.work / f"{name}.{suffix}"
    return len(path.read_text().split()) if path.exists() else 0


def assert_back_once(cluster, *names, strays=0):
    wait_until(lambda: all(job.ended for job in cluster.slurm.jobs()), "all jobs to end")
    for name in names:
        assert starts(cluster, name) == starts(cluster, name, "seen") == 2
        ends = sorted(job.state for job in cluster.slurm.jobs() if job.name == name)
        assert [end for end in ends if end != "FAILED"] == ["CANCELLED"] * strays + ["COMPLETED"]
    assert not cluster.events("cancelled", "stopped")


@pytest.fixture
def redis(site):
    return Redis(site.daemons)


@pytest.mark.long
@pytest.mark.parametrize(("sbatch", "least_steps"), [("resurge sbatch", 6), ("sbatch", 9)])
def test_the_leader_is_killed_at_each_step_of_a_recovery(site, redis, sbatch, least_steps):
    cluster, trap = site.cluster, Trap(site.cluster)
    shared = {"slurm": trap.config, "redis": redis.config}
    controllers = [site.start_controller("first", until="controller leads", **shared)]

    def is_killed_at(step, round_number):
        name = f"step{step}"
        submit(cluster, name, sbatch)
        controllers.append(site.start_controller(name, until="standing by", **shared))
        trap.set(f"^{step}:")
        interrupt(cluster, name)
        wait_until(lambda: trap.caught() or starts(cluster, name, "seen"), "the step, or the end")
        was_caught = trap.caught()
        trap.set("never")
        kill(controllers.pop(0))
        trap.open()
        redis.expire_lease()
        site.daemons.await_log(name, "this controller leads")
        assert_back_once(cluster, name)
        comebacks = ("resubmitted", "requeued", "slurm_requeued")
        wait_until(lambda: len(cluster.events(*comebacks)) == round_number, "one event for it")
        return was_caught

    steps = itertools.chain([1], itertools.count(2, 2))  # before all commands, and after each
    last_round = next(n for n, step in enumerate(steps, 1) if not is_killed_at(step, n))
    assert last_round > least_steps


def test_two_controllers_without_a_lease_share_a_burst(site):
    names = [f"job{number}" for number in range(8)]
    for number, name in enumerate(names):
        submit(site.cluster, name, ["resurge sbatch", "sbatch"][number % 2])
    for name in ("first", "second"):
        site.start_controller(name)
    for name in names:
        interrupt(site.cluster, name)
    assert_back_once(site.cluster, *names)


def test_a_paused_leader_that_wakes_up_inside_sbatch_does_no_harm(site, redis):
    cluster, trap = site.cluster, Trap(site.cluster)
    submit(cluster, "a")
    leader = site.start_controller("leader", until="leads", slurm=trap.config, redis=redis.config)
    site.start_controller("standby", until="standing by", redis=redis.config)
    trap.set("before sbatch")
    interrupt(cluster, "a")
    trap.await_catch()
    leader.suspend()
    redis.expire_lease()
    (claim,) = cluster.work.glob(".resurge/*/after-*/claim-0")
    os.utime(claim, (1, 1))  # as if for longer than a claim lasts
    assert_back_once(cluster, "a")

    trap.open()
    leader.resume()
    site.daemons.await_log("leader", "standing by")
    wait_until(lambda: len(cluster.slurm.jobs()) == 4, "the late sbatch")
    assert_back_once(cluster, "a", strays=1)
    assert len(cluster.events("resubmitted")) == 1


def test_redis_and_slurmctld_restart_in_the_middle(site):
    cluster, trap, redis = site.cluster, Trap(site.cluster), Redis(site.daemons, tls=True)
    shared = {"redis": redis.config, "slurm": trap.config}
    site.start_controller("leader", until="controller leads", **shared)
    site.start_controller("standby", until="standing by", **shared)

    submit(cluster, "a")
    trap.set("after sbatch")
    interrupt(cluster, "a")
    trap.await_catch()
    kill(redis.process)
    for name in ("leader", "standby"):
        site.daemons.await_log(name, "going on without Redis")
    redis.start()
    trap.open()
    assert_back_once(cluster, "a")
    for name in ("leader", "standby"):
        site.daemons.await_log(name, "Redis is back")

    for name, step in (("b", "before sbatch"), ("c", "after sbatch")):
        job = submit(cluster, name)
        trap.set(step)
        interrupt(cluster, name)
        trap.await_catch()
        site.stop_slurmctld()
        trap.open()
        site.start_slurmctld()
        assert_back_once(cluster, name)

    def kinds(name):
        return {e.kind.value for e in Ledger(cluster.top / f"{name}.db").about_run(str(job))}

    wait_until(lambda: "resubmitted" in kinds("leader") & kinds("standby"), "both ledgers")


def test_an_sbatch_that_timed_out_but_succeeded_is_not_repeated(site):
    cluster, trap = site.cluster, Trap(site.cluster)
    submit(cluster, "a")
    site.start_controller(slurm=trap.config | {"timeout": "2s"})
    trap.set("after sbatch")
    interrupt(cluster, "a")
    trap.await_catch()
    site.daemons.await_log("controller", "sbatch got no answer")
    trap.open()
    assert_back_once(cluster, "a")


def test_a_restarted_controller_remembers_a_job_that_slurm_has_forgotten(site):
    cluster, trap = site.cluster, Trap(site.cluster)
    site.stop_slurmctld()
    site.start_slurmctld(MinJobAge=2)
    job = cluster.submit(BODY, "-J a")
    controller = site.start_controller(slurm=trap.config)
    trap.set("before squeue")
    interrupt(cluster, "a")
    trap.await_catch()
    kill(controller)
    wait_until(lambda: not cluster.slurm.job(job), "Slurm to forget")

    site.start_controller()
    assert cluster.await_events("resubmitted")["figures"]["successor"] == job + 1


@needs_root
def test_one_users_hung_files_delay_no_one_else(start_site, wheel_bin):
    site = start_site(user=PLAIN_USER, bin_folder=wheel_bin)
    cluster = site.cluster
    job = cluster.submit("exit 75")
    (folder,) = cluster.work.glob(f".resurge/{job}-*")
    os.mkfifo(folder / "events.hung.jsonl", 0o666)  # reading it blocks, as on a dead mount
    cluster.await_state(job, "FAILED")
    controller = site.start_controller()

    (hung,) = wait_until(lambda: those(controller.children(), lambda p: p.uids().real), "an errand")
    once = "--wrap '[ -e once ] || { touch once; exit 75; }'"
    cluster.shell(f"cd ..; resurge sbatch {once}", as_admin=True)
    site.daemons.await_log("controller", f"job {job + 1}.0: resubmitted")
    assert f"job {job}.0" not in site.daemons.log("controller")

    (folder / "events.hung.jsonl").unlink()
    hung.kill()
    site.daemons.await_log("controller", f"job {job}.0: resubmitted")
