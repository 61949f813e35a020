"""Random faults of every kind, some in the middle of a recovery, against the design's promises.

`make soak` runs a long one. The seed fixes the faults and their order, but not what each one meets.
"""

import json
import os
import random
import shutil
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from soak.chaos import HARMFUL, HARMLESS, Mischief
from soak.site import STEPS, Stage, UsersRun
from support import PLAIN_USER
from support import run as run_program

from ckpt.runs.record import COMEBACKS
from resurge.sandbox.layout import NODES
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import ControllerConfig
from slurm_hooks.core.events import Kind

FAULTS = int(os.environ.get("SOAK_FAULTS", 8))
SEED = int(os.environ.get("SOAK_SEED", 0))
PATIENCE = 300


@pytest.fixture
def stage(start_cluster, wheel_bin):
    stage = Stage(start_cluster(user=PLAIN_USER, bin_folder=wheel_bin))
    yield stage
    if folder := os.environ.get("SOAK_LOGS"):
        stage.keep_logs(folder)
    stage.remove()


@pytest.mark.long
def test_every_promise_holds_through_random_faults(stage):
    memory_before, soak = shared_memory(), Soak(stage, random.Random(SEED))
    reference = UsersRun(stage, "reference")
    reference.train(step_seconds=0)
    reference.await_event(Kind.FINISHED, timeout=PATIENCE)

    runs = []
    while soak.tally.total() < FAULTS:
        runs.append(run := soak.play_a_run(f"run-{len(runs)}", plain=len(runs) % 3 == 2))
        assert run.weights == reference.weights
        assert_came_back_once_each_time(run, soak.attempts_seen[run.folder])
        assert_every_action_has_a_reason(run)
        assert {path.lstat().st_uid for path in run.folder.rglob("*")} == {PLAIN_USER.pw_uid}
        assert_no_save_left_litter(run)
        shutil.rmtree(run.folder / "runs")  # the disk is small, so that it is quick to fill

    for run, when, step in soak.mischief.damaged:
        restored = next(event for event in run.history.all(Kind.RESTORED) if event.time > when)
        assert 0 < restored.figures["step"] < step
    wait_until(lambda: all(job.ended for job in stage.slurm.jobs()), "all jobs to end")
    wait_until(lambda: all(n.states == {"idle"} for n in stage.slurm.nodes().values()), "nodes")
    for side in soak.mischief.cancelled:
        assert not side.history.all(*COMEBACKS)
    for side in soak.mischief.buggy:
        assert_only_a_late_fault_brought_it_back(side, soak.mischief.broken)
    wait_until(lambda: not strays(stage), "stray processes to end", 30)
    wait_until(lambda: shared_memory() <= memory_before, "shared memory to go", 30)
    soak.print_summary(runs)


class Soak:
    def __init__(self, stage, dice):
        self.stage, self.dice = stage, dice
        self.mischief = Mischief(stage, random.Random(dice.random()))
        self.tally, self.overlaps, self.attempts_seen = Counter(), 0, {}
        self._deck, self._start, self._looked = [], time.time(), 0

    def play_a_run(self, name, plain):
        run = self.mischief.run = UsersRun(self.stage, name, self._check_the_cluster)
        run.train(step_seconds=0.15, plain=plain)
        self._await_progress(run)
        while not run.has_finished and self.tally.total() < FAULTS:
            self._play_a_burst(run)
        run.await_event(Kind.FINISHED, timeout=PATIENCE)
        run.wait(lambda: self.stage.slurm.job(run.history.jobs[-1]).ended, "its job's end")
        return run

    def _play_a_burst(self, run):
        was_at_peace, began, kinds = self._is_at_peace(run), time.time(), []
        for _ in range(min(self.dice.choice([1, 1, 1, 2, 2, 3]), FAULTS - self.tally.total())):
            kind, pause = self._draw(), self.dice.uniform(0, 3)
            is_recovering = bool(HARMFUL.keys() & kinds) and not has_progressed(run, began)
            if said := getattr(self.mischief, kind)():
                print(f"{time.time() - self._start:6.0f} s {run.folder.name} {kind}: {said}")
                self.tally[kind] += 1
                self.overlaps += is_recovering
                kinds.append(kind)
                time.sleep(pause)  # no wait for anything: it decides what the next fault meets
        self.mischief.mend_what_blocks()
        if self.dice.random() < 0.3:
            self.mischief.mend_all()
        self._await_progress(run)
        self.mischief.mend_all()
        self.mischief.forget_the_healed()
        if was_at_peace and not (HARMFUL.keys() & kinds):
            upsets = run.history.all(Kind.RESTARTED, Kind.INTERRUPTED, Kind.STARTED)
            assert not [event for event in upsets if event.time > began]

    def _is_at_peace(self, run):
        """A job that has been told to leave still trains and saves for a moment."""
        job = self.stage.slurm.job(run.history.jobs[-1])
        return job.running and not job.preempted and self.mischief.sick.isdisjoint(job.hosts)

    def _draw(self):
        if not self._deck:
            self._deck = list(Counter(HARMFUL | HARMLESS).elements())
            self.dice.shuffle(self._deck)
        return self._deck.pop()

    def _await_progress(self, run):
        since = time.time()
        run.wait(lambda: run.has_finished or has_progressed(run, since), "progress", PATIENCE)

    def _check_the_cluster(self):
        if time.time() < self._looked + 1:
            return
        self._looked, run = time.time(), self.mischief.run
        nodes = self.stage.slurm.nodes().values()
        assert {node.name for node in nodes if node.drained_by_resurge} <= self.mischief.sick
        jobs = [job for job in self.stage.slurm.jobs() if job.name == "sums" and job.running]
        assert len(jobs) <= 1
        ours = {job.attempt for job in jobs if Path(job.work_dir) == run.folder}
        self.attempts_seen.setdefault(run.folder, set()).update(ours)
        for _, worker in self.stage.job_processes("worker-"):
            try:
                assert worker.uids().real == PLAIN_USER.pw_uid
                assert "ADMIN_SECRET" not in worker.environ()
            except psutil.Error:
                pass

    def print_summary(self, runs):
        events = Counter(event.kind for run in runs for event in run.history.events)
        print(
            f"\nSeed {SEED}: {self.tally.total()} faults in {time.time() - self._start:.0f} s, "
            f"{self.overlaps} of them during a recovery: {dict(self.tally.most_common())}\n"
            f"{len(runs)} runs of {STEPS} steps, with {events[Kind.RESTARTED]} restarts in place "
            f"and {sum(events[kind] for kind in COMEBACKS)} comebacks"
        )


def has_progressed(run, since):
    """Three saves by the workers that run now: one may have been under way, and one a farewell."""
    history = run.history
    upset = history.last(Kind.STARTED, Kind.RESTARTED, Kind.INTERRUPTED)
    since = max(since, upset.time if upset else 0)
    return sum(event.time > since for event in history.all(Kind.SAVED)) >= 3


def assert_came_back_once_each_time(run, attempts_seen):
    history = run.history
    assert attempts_seen <= set(history.attempts)
    for kinds in ([Kind.STARTED], COMEBACKS):
        assert max(Counter(e.attempt for e in history.all(*kinds)).values(), default=1) == 1


def assert_only_a_late_fault_brought_it_back(run, broken):
    """A node that fails just after a job's end takes the blame, and here nodes fail often."""
    window = ControllerConfig().late_fault_window
    for comeback in run.history.all(*COMEBACKS):
        excuses = [node for node, when in broken if 0 < comeback.time - when < window]
        assert any(f": {node} " in comeback.reason for node in excuses), comeback.reason


def assert_every_action_has_a_reason(run):
    story = json.loads(run.command("resurge", "why", run.first_job, "--json"))
    told = {event["reason"] for event in story["events"]} - {""}
    assert {event.reason for event in run.history.all(Kind.RESTARTED, *COMEBACKS)} <= told


def assert_no_save_left_litter(run):
    saves = [path for path in run.folder.glob("runs/sums/step_*") if ".damaged" not in path.name]
    assert len(saves) <= 3
    assert all((path / "manifest.json").exists() for path in saves)


def strays(stage):
    """Whatever lives on a node besides its slurmd and its agent. Orphans stay on their node."""
    return any(len(stage.sandbox.machine(node).processes()) != 2 for node in NODES)


def shared_memory():
    """That of the jobs' owner, since other tests run meanwhile."""
    uid = PLAIN_USER.pw_uid
    files = run_program("find", "/dev/shm", "-uid", uid, check=False).stdout.splitlines()
    segments = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines()[1:])
    return {*files, *(segment[1] for segment in segments if segment[7] == str(uid))}
