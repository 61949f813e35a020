"""A job gets one successor, even if the controller, Redis or slurmctld fails in its recovery."""

import itertools
import os

import pytest
from processes import those
from services import Redis, kill
from support import PLAIN_USER, needs_root

from resurge.site.run_watcher import wait_until

# Its first start fails once it is told to, and each start leaves a line.
BODY = """
echo $SLURM_JOB_ID >> $SLURM_JOB_NAME.starts
[ $(wc -l < $SLURM_JOB_NAME.starts) -gt 1 ] && exit 0
until [ -e $SLURM_JOB_NAME.fail ]; do sleep 0.1; done
exit 75
"""


class Breakpoints:
    """Wraps Slurm's commands, to halt the controller's child before or after any of them."""

    def __init__(self, cluster):
        self.folder = cluster.top / "breakpoints"
        self.folder.mkdir()
        for name in ("squeue", "sinfo", "sbatch", "scontrol", "scancel"):
            (self.folder / name).write_text(
                f"""#!/bin/sh
grep -qF requeue.controller. /proc/$PPID/cmdline || exec {cluster.slurm.command(name)} "$@"
step() {{
    echo "$1 {name}" >> {self.folder}/steps
    grep -n . {self.folder}/steps | tail -1 | grep -Eq "$(cat {self.folder}/wanted)" || return 0
    echo $PPID > {self.folder}/hit
    while [ -e {self.folder}/hit ]; do sleep 0.05; done
}}
step before; {cluster.slurm.command(name)} "$@"; code=$?; step after; exit $code
"""
            )
            (self.folder / name).chmod(0o755)
        self.config = {"bin_dir": str(self.folder), "timeout": "2m"}
        self.set("never")

    def set(self, pattern):
        """Halt at the steps that match a regex. A step looks like `3:before sbatch`."""
        (self.folder / "wanted").write_text(pattern)
        (self.folder / "steps").write_text("")

    def hit(self):
        return (self.folder / "hit").exists()

    def await_hit(self):
        wait_until(self.hit, "a breakpoint to be hit")
        (self.folder / "wanted").write_text("never")

    def release(self):
        (self.folder / "hit").unlink(missing_ok=True)


def submit(cluster, name, sbatch="resurge sbatch"):
    """Submit a job that is about to be interrupted, and one that waits for its success."""
    job = cluster.submit(BODY, f"-J {name} --comment=resurge", sbatch=sbatch)
    cluster.shell(f"sbatch -d afterok:{job} --wrap 'cp {name}.starts {name}.seen'")
    return job


def interrupt(cluster, name):
    (cluster.work / f"{name}.fail").touch()


def starts(cluster, name, suffix="starts"):
    path = cluster.work / f"{name}.{suffix}"
    return len(path.read_text().split()) if path.exists() else 0


def assert_resumed_once(cluster, *names, duplicates=0):
    cluster.await_all_ended()
    for name in names:
        assert starts(cluster, name) == starts(cluster, name, "seen") == 2
        ends = sorted(job.state for job in cluster.slurm.jobs() if job.name == name)
        assert [end for end in ends if end != "FAILED"] == ["CANCELLED"] * duplicates + [
            "COMPLETED"
        ]
    assert not cluster.events("cancelled", "stopped")


def start_with_lease(site, name, *, leads, **sections):
    controller = site.start_controller(name, **sections)
    site.await_role(name, leads=leads)
    return controller


@pytest.fixture
def redis(site):
    return Redis(site.daemons)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(("sbatch", "min_steps"), [("resurge sbatch", 6), ("sbatch", 9)])
def test_the_leader_is_killed_at_each_step_of_a_recovery(site, redis, sbatch, min_steps):
    cluster, breakpoints = site.cluster, Breakpoints(site.cluster)
    shared = {"slurm": breakpoints.config, "redis": redis.config}
    controllers = [start_with_lease(site, "first", leads=True, **shared)]

    def is_killed_at(step, round_number):
        name = f"step{step}"
        submit(cluster, name, sbatch)
        controllers.append(start_with_lease(site, name, leads=False, **shared))
        breakpoints.set(f"^{step}:")
        interrupt(cluster, name)
        wait_until(
            lambda: breakpoints.hit() or starts(cluster, name, "seen"), "the step, or the end"
        )
        was_hit = breakpoints.hit()
        breakpoints.set("never")
        kill(controllers.pop(0))
        breakpoints.release()
        redis.expire_lease()
        site.await_role(name, leads=True)
        assert_resumed_once(cluster, name)
        kinds = ("resubmitted", "requeued", "slurm_requeued")
        wait_until(lambda: len(cluster.events(*kinds)) == round_number, "one event for it")
        return was_hit

    steps = itertools.chain([1], itertools.count(2, 2))  # before all commands, and after each
    last_round = next(n for n, step in enumerate(steps, 1) if not is_killed_at(step, n))
    assert last_round > min_steps


def test_two_controllers_without_a_lease_share_a_burst(site):
    names = [f"job{number}" for number in range(8)]
    for number, name in enumerate(names):
        submit(site.cluster, name, ["resurge sbatch", "sbatch"][number % 2])
    for name in ("first", "second"):
        site.start_controller(name)
    for name in names:
        interrupt(site.cluster, name)
    assert_resumed_once(site.cluster, *names)


def test_a_paused_leader_that_wakes_up_inside_sbatch_does_no_harm(site, redis):
    cluster, breakpoints = site.cluster, Breakpoints(site.cluster)
    submit(cluster, "a")
    leader = start_with_lease(
        site, "leader", leads=True, slurm=breakpoints.config, redis=redis.config
    )
    start_with_lease(site, "standby", leads=False, redis=redis.config)
    breakpoints.set("before sbatch")
    interrupt(cluster, "a")
    breakpoints.await_hit()
    leader.suspend()
    redis.expire_lease()
    (claim,) = cluster.work.glob(".resurge/*/after-*/claim-0")
    os.utime(claim, (1, 1))  # as if for longer than a claim lasts
    assert_resumed_once(cluster, "a")

    breakpoints.release()
    leader.resume()
    site.await_role("leader", leads=False)
    wait_until(lambda: len(cluster.slurm.jobs()) == 4, "the late sbatch")
    assert_resumed_once(cluster, "a", duplicates=1)
    assert len(cluster.events("resubmitted")) == 1


@pytest.fixture
def pair(site):
    """Start a leader and a standby, and return their breakpoints and their Redis."""
    breakpoints, redis = Breakpoints(site.cluster), Redis(site.daemons, tls=True)
    shared = {"redis": redis.config, "slurm": breakpoints.config}
    start_with_lease(site, "leader", leads=True, **shared)
    start_with_lease(site, "standby", leads=False, **shared)
    return breakpoints, redis


def interrupt_and_halt(cluster, breakpoints, name, step):
    job = submit(cluster, name)
    breakpoints.set(step)
    interrupt(cluster, name)
    breakpoints.await_hit()
    return job


def await_in_both_ledgers(site, job):
    for name in ("leader", "standby"):
        site.await_ledger("resubmitted", name=name, job=job)


def test_redis_restarts_in_the_middle_of_a_recovery(site, pair):
    cluster, (breakpoints, redis) = site.cluster, pair
    interrupt_and_halt(cluster, breakpoints, "a", "after sbatch")
    kill(redis.process)
    for name in ("leader", "standby"):
        site.await_metric(name, "resurge_trouble redis", 1)
    redis.start()
    breakpoints.release()
    assert_resumed_once(cluster, "a")
    for name in ("leader", "standby"):
        site.await_metric(name, "resurge_trouble redis", 0)

    later = submit(cluster, "b")
    interrupt(cluster, "b")
    assert_resumed_once(cluster, "b")
    await_in_both_ledgers(site, later)


@pytest.mark.parametrize("step", ["before sbatch", "after sbatch"])
def test_slurmctld_restarts_in_the_middle_of_a_recovery(site, pair, step):
    cluster, (breakpoints, _) = site.cluster, pair
    job = interrupt_and_halt(cluster, breakpoints, "a", step)
    site.stop_slurmctld()
    breakpoints.release()
    site.start_slurmctld()
    assert_resumed_once(cluster, "a")
    await_in_both_ledgers(site, job)


def test_an_sbatch_that_timed_out_but_succeeded_is_not_repeated(site):
    cluster, breakpoints = site.cluster, Breakpoints(site.cluster)
    submit(cluster, "a")
    site.start_controller(slurm=breakpoints.config | {"timeout": "2s"})
    breakpoints.set("after sbatch")
    interrupt(cluster, "a")
    breakpoints.await_hit()
    assert "sbatch" in site.await_ledger("trouble")[0]["reason"]
    breakpoints.release()
    assert_resumed_once(cluster, "a")


def test_a_restarted_controller_remembers_a_job_that_slurm_has_forgotten(site):
    cluster, breakpoints = site.cluster, Breakpoints(site.cluster)
    site.stop_slurmctld()
    site.start_slurmctld(MinJobAge=2)
    job = cluster.submit(BODY, "-J a")
    controller = site.start_controller(slurm=breakpoints.config)
    breakpoints.set("before squeue")
    interrupt(cluster, "a")
    breakpoints.await_hit()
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

    (hung,) = wait_until(lambda: those(controller.children(), lambda p: p.uids().real), "its child")
    once = "--wrap '[ -e once ] || { touch once; exit 75; }'"
    cluster.shell(f"cd ..; resurge sbatch {once}", as_admin=True)
    site.await_ledger("resubmitted", job=job + 1)
    assert site.ledger(job=job) == []

    (folder / "events.hung.jsonl").unlink()
    hung.kill()
    site.await_ledger("resubmitted", job=job)
