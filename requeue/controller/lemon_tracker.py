"""Feeds the lemon scores with the jobs that the controller sees, Resurge's or not. No I/O."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from ckpt.runs.record import RESULTS
from requeue.controller.policy import ClusterSnapshot
from requeue.fleet.lemons import LemonScores, Symptom, Workload
from requeue.ledger.drills import is_drill
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Attempt, Event, Kind
from slurm_hooks.core.payloads import Detection
from slurm_hooks.slurm.model import Job

_MAX_SYMPTOMS = 10  # of one job between two updates; its owner can write any number
# What a node can do to a job. The rest is the script's, the scheduler's or a service's doing.
_CAUSES = {
    *(Cause.GPU_FAULT, Cause.NODE_FAILURE, Cause.NETWORK, Cause.COLLECTIVE_TIMEOUT, Cause.HANG),
    *(Cause.PEER_DIED, Cause.RENDEZVOUS, Cause.NUMERICS, Cause.UNKNOWN),
}
_WARNINGS = Cause.STRAGGLER, Cause.SILENT_CORRUPTION


@dataclass(slots=True)
class _Tracked:
    job: Job  # as Slurm last showed it
    seen_at: float
    newest_event: float
    symptoms: list[Symptom] = field(default_factory=list)  # not scored yet
    has_result: bool = False  # from its launcher, which knows better than Slurm's state

    @property
    def end(self) -> float:
        return self.job.end_time if self.job.ended else self.seen_at


class LemonTracker:
    """Scores each event after `late_fault_window`, by when a drain may have explained it."""

    def __init__(self, scores: LemonScores, late_fault_window: float, now: float) -> None:
        self.scores, self._window = scores, late_fault_window
        # What happened while no controller ran is known only in part, so it is left out.
        self._known_since = scores.scored_until = max(scores.scored_until, now - late_fault_window)
        self._jobs: dict[Attempt, _Tracked] = {}

    def see_jobs(self, jobs: Iterable[Job], now: float) -> None:
        """Take the jobs of one pass."""
        for job in jobs:
            if not job.nodes or job.pending:
                continue
            if tracked := self._jobs.get(job.attempt):
                tracked.job, tracked.seen_at = job, now
            elif not job.ended or job.end_time > self.scores.scored_until:
                self._jobs[job.attempt] = _Tracked(job, now, self._known_since)

    def see_events(self, events: Iterable[Event]) -> None:
        """Take events from run records, in order. They may repeat."""
        for event in events:
            if not (event.attempt and (tracked := self._jobs.get(event.attempt))):
                continue
            tracked.has_result |= event.kind in RESULTS
            if event.time > tracked.newest_event and (symptom := _symptom_in(event)):
                tracked.newest_event = event.time
                tracked.symptoms = [*tracked.symptoms, symptom][:_MAX_SYMPTOMS]

    def update(self, cluster: ClusterSnapshot, now: float) -> list[Event]:
        """Bring the scores up to date, and return an event for each new lemon."""
        scores, named = self.scores, list[str]()
        since, until = scores.scored_until, max(now - self._window, scores.scored_until)
        for attempt, tracked in sorted(self._jobs.items(), key=lambda item: item[1].end):
            job, hosts = tracked.job, tracked.job.hosts
            workload = _workload_of(job)
            if (seconds := min(tracked.end, until) - max(job.start_time, since)) > 0:
                scores.add_work(workload, hosts, seconds / 3600, now)
            due = [symptom for symptom in tracked.symptoms if symptom.time <= until]
            tracked.symptoms = tracked.symptoms[len(due) :]
            if tracked.end < until:
                del self._jobs[attempt]
                if _has_failed(job) and not tracked.has_result:
                    due.append(Symptom(job.end_time, job.id, Cause.UNKNOWN))
            for symptom in due:
                if not cluster.fault_behind(hosts, attempt, symptom.time):
                    named += scores.add_symptom(workload, hosts, symptom)
        scores.scored_until = until
        scores.forget(cluster.faulty_nodes, now)
        return [
            Event(node=name, kind=Kind.TROUBLE, reason=f"a lemon: {scores.nodes[name].reason}")
            for name in named
            if name in scores.nodes
        ]


def _symptom_in(event: Event) -> Symptom | None:
    culprit = event.payload(Detection).node or ""
    if event.kind is Kind.TROUBLE:
        counts = event.cause in _WARNINGS and bool(culprit)
    elif event.kind is Kind.INTERRUPTED and event.cause is Cause.UNKNOWN:
        counts = False  # the script has asked for it, by its exit code
    else:
        counts = event.kind in (Kind.RESTARTED, *RESULTS) and event.cause in _CAUSES
    if counts and event.cause and event.attempt and not is_drill(event):
        return Symptom(event.time, event.attempt.job, event.cause, culprit)
    return None


def _has_failed(job: Job) -> bool:
    is_explained = job.exit_code == EXIT_INTERRUPTED or job.current_notice
    return job.state in ("FAILED", "NODE_FAIL") and not is_explained


def _workload_of(job: Job) -> Workload:
    """Leave out digits, since the jobs of a sweep often differ in a number alone."""
    text = re.sub("[0-9]", "", ascii((job.work_dir, job.name)))
    return Workload(job.uid, f"{zlib.crc32(text.encode()):08x}")
