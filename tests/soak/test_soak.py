"""Random faults of every kind, some in the middle of a recovery, against the design's promises.

`make soak` runs a long one. The seed fixes the faults and their order, but not what each one meets.
"""

import json
import os
import random
import shutil
import time
from collections import Counter

import psutil
import pytest
from soak.chaos import HARMFUL, HARMLESS, Chaos, job_processes
from soak.site import STEPS, PlainUserRun, SoakSite
from support import PLAIN_USER

from ckpt.runs.record import RESUBMISSIONS
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import ControllerConfig
from slurm_hooks.core.events import Kind

FAULTS = int(os.environ.get("SOAK_FAULTS", 8))
SEED = int(os.environ.get("SOAK_SEED", 0))
TIMEOUT = 300


@pytest.fixture
def site(start_cluster, wheel_bin):
    site = SoakSite(start_cluster(user=PLAIN_USER, bin_folder=wheel_bin))
    yield site
    if folder := os.environ.get("SOAK_LOGS"):
        site.keep_logs(folder)
    site.remove()


@pytest.mark.long
@pytest.mark.slow
def test_every_promise_holds_through_random_faults(site):
    assert_promises_hold(site, FAULTS)


@pytest.mark.long
@pytest.mark.slow
def test_spares_take_over_from_nodes_lost_during_a_copy_and_during_a_recovery(site):
    soak, reference = Soak(site, random.Random(SEED), faults=0), reference_run(site)
    for kind, losses in (("power_off_during_copy", 1), ("power_off_twice", 2)):
        run = soak.train_through_faults(kind, spares=losses, first_fault=kind)
        assert soak.counts[kind] == 1
        assert run.weights == reference.weights
        assert len(run.history.all(Kind.RESTARTED)) == losses
        assert not run.history.all(*RESUBMISSIONS)
        await_idle_nodes(site)


def reference_run(site):
    run = PlainUserRun(site, "reference")
    run.train(step_seconds=0)
    run.await_event(Kind.FINISHED, timeout=TIMEOUT)
    return run


def await_idle_nodes(site):
    wait_until(lambda: all(job.ended for job in site.slurm.jobs()), "all jobs to end")
    wait_until(lambda: all(n.states == {"idle"} for n in site.slurm.nodes().values()), "nodes")


def assert_promises_hold(site, faults):
    """Run the soak on a site: a SoakSite, or the lab's."""
    memory_before, soak = site.shared_memory(), Soak(site, random.Random(SEED), faults)
    reference, runs = reference_run(site), []
    while soak.counts.total() < faults:
        options = {"plain": len(runs) % 3 == 2, "spares": int(len(runs) % 4 == 3)}
        runs.append(run := soak.train_through_faults(f"run-{len(runs)}", **options))
        assert run.weights == reference.weights
        assert_each_attempt_has_one_successor(run, soak.attempts_seen[run.folder])
        assert_every_action_has_a_reason(run)
        assert {path.lstat().st_uid for path in run.folder.rglob("*")} == {site.uid}
        assert_no_partial_checkpoint(run)
        shutil.rmtree(run.folder / "runs")  # the disk is small, so that it is quick to fill

    for run, when, step in soak.chaos.corrupted:
        restored = next(event for event in run.history.all(Kind.RESTORED) if event.time > when)
        assert 0 < restored.attributes["step"] < step
    await_idle_nodes(site)
    for side in soak.chaos.cancelled:
        assert not side.history.all(*RESUBMISSIONS)
    for side in soak.chaos.buggy:
        assert_resubmitted_only_for_a_late_fault(side, soak.chaos.broken)
    wait_until(lambda: not site.has_strays(), "stray processes to end", 30)
    wait_until(lambda: site.shared_memory() <= memory_before, "shared memory to go", 30)
    soak.print_summary(runs)


class Soak:
    """Draws faults and injects them in bursts, and checks the cluster meanwhile."""

    def __init__(self, site, rng, faults):
        self.site, self.rng, self._faults = site, rng, faults
        self.chaos = Chaos(site, random.Random(rng.random()))
        self.counts, self.overlaps, self.attempts_seen = Counter(), 0, {}
        self._deck, self._start, self._last_check = [], time.time(), 0

    def train_through_faults(self, name, *, spares, plain=False, first_fault=None):
        run = self.chaos.run = PlainUserRun(self.site, name, self._check_the_cluster)
        run.train(step_seconds=0.15, plain=plain, spares=spares)
        self._await_progress(run)
        if first_fault:
            self.chaos.forget_healthy_nodes()
            self._deck.append(first_fault)
            self._inject_burst(run, 1)
        while not run.has_finished and self.counts.total() < self._faults:
            self._inject_burst(run, self._faults - self.counts.total())
        run.await_event(Kind.FINISHED, timeout=TIMEOUT)
        run.wait(lambda: self.site.slurm.job(run.history.jobs[-1]).ended, "its job's end")
        return run

    def _inject_burst(self, run, at_most):
        was_stable, began, kinds = self._is_stable(run), time.time(), []
        for _ in range(min(self.rng.choice([1, 1, 1, 2, 2, 3]), at_most)):
            kind, pause = self._draw(), self.rng.uniform(0, 3)
            is_recovering = bool(HARMFUL.keys() & kinds) and not has_progressed(run, began)
            if description := getattr(self.chaos, kind)():
                print(f"{time.time() - self._start:6.0f} s {run.folder.name} {kind}: {description}")
                self.counts[kind] += 1
                self.overlaps += is_recovering
                kinds.append(kind)
                time.sleep(pause)  # no wait for anything: it decides what the next fault meets
        self.chaos.repair_blocking()
        if self.rng.random() < 0.3 or run.spares:  # its next job needs them too
            self.chaos.repair_all()
        self._await_progress(run)
        self.chaos.repair_all()
        self.chaos.forget_healthy_nodes()
        if was_stable and not (HARMFUL.keys() & kinds):
            restarts = run.history.all(Kind.RESTARTED, Kind.INTERRUPTED, Kind.STARTED)
            assert not [event for event in restarts if event.time > began]

    def _is_stable(self, run):
        """A job that has been asked to exit still trains and saves for a moment."""
        job = self.site.slurm.job(run.history.jobs[-1])
        return job.running and not job.preempted and self.chaos.faulty_nodes.isdisjoint(job.hosts)

    def _draw(self):
        if not self._deck:
            self._deck = list(Counter(HARMFUL | HARMLESS).elements())
            self.rng.shuffle(self._deck)
        return self._deck.pop()

    def _await_progress(self, run):
        since = time.time()
        run.wait(lambda: run.has_finished or has_progressed(run, since), "progress", TIMEOUT)

    def _check_the_cluster(self):
        if time.time() < self._last_check + 1:
            return
        self._last_check, run = time.time(), self.chaos.run
        nodes = self.site.slurm.nodes().values()
        assert {node.name for node in nodes if node.drained_by_resurge} <= self.chaos.faulty_nodes
        jobs = [job for job in self.site.slurm.jobs() if job.name == "sums" and job.running]
        assert len(jobs) <= 1
        ours = {job.attempt for job in jobs if job.work_dir == run.work_dir}
        self.attempts_seen.setdefault(run.folder, set()).update(ours)
        for _, worker in job_processes(self.site, "worker-"):
            try:
                assert worker.uids().real == self.site.uid
                assert "ADMIN_SECRET" not in worker.environ()
            except psutil.Error:
                pass

    def print_summary(self, runs):
        events = Counter(event.kind for run in runs for event in run.history.events)
        print(
            f"\nSeed {SEED}: {self.counts.total()} faults in {time.time() - self._start:.0f} s, "
            f"{self.overlaps} of them during a recovery: {dict(self.counts.most_common())}\n"
            f"{len(runs)} runs of {STEPS} steps, with {events[Kind.RESTARTED]} restarts in place "
            f"and {sum(events[kind] for kind in RESUBMISSIONS)} resubmissions"
        )


def has_progressed(run, since):
    """Require three saves by the current workers: one may have begun earlier, and one at exit."""
    history = run.history
    restart = history.last(Kind.STARTED, Kind.RESTARTED, Kind.INTERRUPTED)
    since = max(since, restart.time if restart else 0)
    return sum(event.time > since for event in history.all(Kind.SAVED)) >= 3


def assert_each_attempt_has_one_successor(run, attempts_seen):
    history = run.history
    assert attempts_seen <= set(history.attempts)
    for kinds in ([Kind.STARTED], RESUBMISSIONS):
        assert max(Counter(e.attempt for e in history.all(*kinds)).values(), default=1) == 1


def assert_resubmitted_only_for_a_late_fault(run, broken):
    """A node that fails just after a job's end takes the blame, and here nodes fail often."""
    window = ControllerConfig().late_fault_window
    for resubmission in run.history.all(*RESUBMISSIONS):
        failed_nodes = [node for node, when in broken if 0 < resubmission.time - when < window]
        assert any(f": {node} " in resubmission.reason for node in failed_nodes), (
            resubmission.reason
        )


def assert_every_action_has_a_reason(run):
    why = json.loads(run.command("resurge", "why", run.first_job, "--json"))
    reasons = {event["reason"] for event in why["events"]} - {""}
    assert {event.reason for event in run.history.all(Kind.RESTARTED, *RESUBMISSIONS)} <= reasons


def assert_no_partial_checkpoint(run):
    saves = [path for path in run.folder.glob("runs/sums/step_*") if ".damaged" not in path.name]
    assert len(saves) <= 3
    assert all((path / "manifest.json").exists() for path in saves)
