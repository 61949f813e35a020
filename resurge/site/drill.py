"""`resurge drill`: injects a harmless fault on one node of a real cluster, under a test job."""

import math
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from ckpt.runs.record import RESUBMISSIONS
from requeue.resubmit.lookup import cancel_run
from resurge.site.run_watcher import Milestone, Timeline, WatchedRun, wait_until
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.node.breaker import breaker_refusal
from slurm_hooks.node.drill import DRILL
from slurm_hooks.slurm.client import Slurm, SlurmError, is_paused
from slurm_hooks.slurm.model import DrainRecord, Job, Node, is_json_object
from slurm_hooks.slurm.settings import partitions_by_tier

_LONG_AGO = 1  # a `drill_until` that ends the drill at once


class DrillResult(msgspec.Struct):
    """What `resurge drill --json` prints."""

    node: str
    jobs: list[int]
    drain_seconds: float
    recovery_seconds: float
    timeline: list[Milestone]


def drill_refusal(
    name: str, partition: str, nodes: Collection[Node], config: Config, now: float
) -> str | None:
    """Return why a drill on this node would be unsafe or could not pass, or None. Pure."""
    node = next(node for node in nodes if node.name == name)
    idle = [n.name for n in nodes if n.states == {"idle"} and partition in n.partitions]
    if name not in idle:
        others = f", such as {idle[0]}" if idle else ""
        return f"{name} is {'+'.join(sorted(node.states))}; choose an idle node{others}"
    if len(idle) < 2:
        return f"the job needs a second idle node in {partition} to restart on; try later"
    if node.is_on_probation(now):
        return f"{name} is on probation after a real fault; choose another node"
    if is_json_object(node.comment):
        return f"another program keeps JSON in the Comment of {name}, which the drill must mark"
    refusal = breaker_refusal(node, nodes, config.breaker, now)
    return refusal and f"the breaker would refuse the drain, since {refusal}; try later"


class Drill:
    """Submits the test job, marks its node as faulty, and times the drain and the recovery."""

    def __init__(
        self, config: Config, node: str, timeout: float, show: Callable[[Milestone], None]
    ) -> None:
        self._config, self._slurm, self._name = config, Slurm(config.slurm), node
        self._timeout, self._timeline = timeout, Timeline(show)

    def run(self, sbatch_options: Sequence[str]) -> DrillResult:
        """Run the drill. However it ends, its jobs, drain and directory are gone afterwards."""
        if not os.access(".", os.W_OK):
            raise ResurgeError("cannot write here; run the drill from a directory that nodes share")
        partition = self._choose_partition()
        with ExitStack() as cleanup:
            directory = Path(tempfile.mkdtemp(prefix="resurge-drill-", dir=Path.cwd()))
            cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
            cleanup.callback(self._clear_node)
            self._run = WatchedRun(directory, os.environ, self._poll)
            cleanup.callback(self._end_jobs)
            self._start_job([f"--partition={partition}", *sbatch_options])
            drain, recovery = self._inject_fault()
            jobs = self._run.history.jobs
        return DrillResult(self._name, jobs, drain, recovery, self._timeline.milestones)

    def _choose_partition(self) -> str:
        """Return the node's partition whose jobs are least able to preempt others."""
        nodes = self._slurm.nodes()
        if self._name not in nodes:
            raise ResurgeError(f"Slurm has no node {self._name!r}; `sinfo -t idle` lists some")
        if is_paused(self._slurm):
            raise ResurgeError("Resurge is paused; first run `resurge unpause`")
        own = nodes[self._name].partitions
        if not (partition := next((p for p in partitions_by_tier(self._slurm) if p in own), "")):
            raise ResurgeError(f"no partition of {self._name} is up; choose another node")
        refusal = drill_refusal(self._name, partition, nodes.values(), self._config, time.time())
        if refusal:
            raise ResurgeError(refusal)
        return partition

    def _start_job(self, options: Sequence[str]) -> None:
        program = shlex.join([sys.executable, "-I", "-m", f"{__package__}.drill_job", self._name])
        minutes = math.ceil(2 * self._timeout / 60) + 3  # the warning comes two before the end
        resources = ["--job-name=resurge-drill", "--nodes=1", "--exclusive", f"--time={minutes}"]
        self._run.sbatch(*resources, *options, "--hold", f"--wrap=exec {program}")
        # Not --nodelist, which its successor would inherit.
        self._slurm.update_job(self._job(), ReqNodeList=self._name)
        self._slurm.release(self._job())
        self._run.await_event(Kind.STARTED, timeout=self._timeout)

    def _inject_fault(self) -> tuple[float, float]:
        """Return the seconds until the drain, and until the job runs again."""
        run, name, start = self._run, self._name, time.time()
        self._set_drain_record(DrainRecord(drill_until=math.ceil(start + 4 * self._timeout)))
        self._timeline.add(f"FAULT: {name} is marked as faulty, for the drill")
        log = f"its agent's log (`journalctl -u resurge-agent` on {name})"
        run.wait(lambda: self._node().drained_by_resurge, f"the drain; see {log}", self._timeout)
        drained = time.time()
        self._timeline.add(f'{name} is drained, with the reason "{self._node().reason}"')
        run.await_event(Kind.INTERRUPTED, timeout=self._timeout)
        remedy = "is the controller running, and does it see this directory?"
        run.wait(
            lambda: run.history.last(*RESUBMISSIONS),
            f"the job's resubmission; {remedy}",
            self._timeout,
        )
        # By our own clock, since the hosts' clocks differ.
        run.wait(lambda: run.history.all(Kind.STARTED)[1:], "the new job's start", self._timeout)
        recovered = time.time()
        run.await_event(Kind.FINISHED, timeout=self._timeout)
        run.wait(lambda: self._job().ended, "the new job's end", self._timeout)
        return round(drained - start, 2), round(recovered - start, 2)

    def _poll(self) -> None:
        """Show the run's new events, and fail if its job has ended without a result."""
        self._timeline.follow(self._run.history)
        job = self._job()
        if job.ended and not self._run.history.result(job.attempt):
            logs = sorted(self._run.folder.glob(f"*-{job.id}.out"))
            log_tail = one_line(logs[0].read_text(errors="replace")[-400:]) if logs else ""
            no_log = "it wrote no log; run the drill from a directory that the nodes can write to"
            raise ResurgeError(f"job {job.id} ended as {job.state}: {log_tail or no_log}")

    def _end_jobs(self) -> None:
        def have_ended() -> bool:
            return all(job.ended for job in map(self._slurm.job, run.history.jobs) if job)

        run = self._run
        if run.record and not run.history.last(Kind.FINISHED):
            cancel_run(self._slurm, run.record)
        elif run.first_job and not run.record:
            self._slurm.run("scancel", run.first_job)
        wait_until(have_ended, "the drill's jobs to end; see `squeue`", self._timeout)

    def _clear_node(self) -> None:
        def is_cleared() -> bool:
            node = self._node()
            if node.drain_record.drill_until > _LONG_AGO:
                self._set_drain_record(
                    msgspec.structs.replace(node.drain_record, drill_until=_LONG_AGO)
                )
            return node.fault != DRILL.reason

        if not self._node().drain_record.drill_until:
            return
        by_hand = f"scontrol update NodeName={self._name} State=RESUME"
        wait_until(is_cleared, f"the agent to end the drill; run `{by_hand}`", self._timeout)
        if (node := self._node()).out_of_service:
            self._timeline.add(
                f'{node.name} stays out, for a reason other than the drill: "{node.reason}"'
            )
        else:
            self._set_drain_record(None)
            self._timeline.add(f"{node.name} is in service")

    def _set_drain_record(self, record: DrainRecord | None) -> None:
        try:
            self._slurm.set_drain_record(self._node(), record)
        except SlurmError as error:
            raise ResurgeError(f"{error}; a drill takes root, or one of Slurm's admins") from None

    def _node(self) -> Node:
        return self._slurm.node(self._name)

    def _job(self) -> Job:
        number = next(reversed(self._run.history.jobs), self._run.first_job)
        if job := self._slurm.job(number):
            return job
        raise ResurgeError(f"Slurm has forgotten job {number}; run `resurge doctor`")
