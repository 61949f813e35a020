"""Folds one run's events into where its time went and what each failure cost. It does no I/O."""

from collections.abc import Callable
from enum import Enum

import msgspec
from msgspec.structs import replace

from ckpt.runs.record import NO_JOB
from requeue.ledger.drills import is_drill
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Event, Kind
from slurm_hooks.core.payloads import (
    CheckpointInfo,
    Detection,
    JobInfo,
    Progress,
    Resources,
    Resubmission,
    StepTime,
)


class TimeCategory(str, Enum):
    """Says what a run's time was spent on."""

    TRAINING = "training"
    SAVING = "saving"
    START_AND_END = "start_and_end"
    SPARE = "spare"
    DETECTION = "detection"
    RESTART = "restart"
    LOST_WORK = "lost_work"
    UNKNOWN = "unknown"
    QUEUE = "queue"  # which holds no GPUs

    __hash__ = str.__hash__  # Enum's own is slow


class TimeSpan(msgspec.Struct, gc=False):
    """Describes a stretch of a run's time that falls into one category."""

    start: float
    end: float
    category: TimeCategory
    gpus: float
    spare_gpus: float
    # While training
    after_step: float = 0
    last_step: float = 0
    saving_share: float = 0


class StepTimeSample(msgspec.Struct, gc=False):
    """Holds one report of a run's step time."""

    time: float
    seconds: float  # of a step
    ranks: float
    mfu: float | None
    covers: float  # the seconds of training since the one before


class FailureCost(msgspec.Struct, gc=False):
    """Holds the seconds from the last step before an interruption to the first after it."""

    time: float
    cause: Cause
    reason: str
    node: str | None
    gpus: float
    # None means not measured
    detection: float | None = None
    queue: float = 0
    restart: float | None = 0
    lost_work: float | None = None
    recovered: bool = False
    by_hand: bool = False

    @property
    def seconds(self) -> float | None:
        """Return the time to recover, or None if a part of it was not measured."""
        if self.detection is None or self.restart is None or self.lost_work is None:
            return None
        return self.detection + self.queue + self.restart + self.lost_work


class RunTimeline:
    """Builds a run's timeline. It accepts any series of events, since users write their own."""

    def __init__(self, run: str, owner: int | None) -> None:
        self.run, self.owner, self.name = run, owner, ""
        self.state = "queued"  # or running, recovering, finished, failed, cancelled
        self.jobs: list[int] = []
        self.spans: list[TimeSpan] = []
        self.failures: list[FailureCost] = []
        self.samples: list[StepTimeSample] = []
        self.gpus = self.last_event_time = 0.0
        self.has_launcher = self.is_drill = False
        self.safe_since: float | None = None  # the last save, or else the first step
        self.save_cost: float | None = None
        self._spare_gpus = self._ranks = self._saving = self._saved_step = 0.0
        self._attempt: Attempt | None = None  # the one that holds GPUs
        self._accounted_until: float | None = None
        self._step: float | None = None  # while it is training
        self._last_sample = 0.0
        self._failure: FailureCost | None = None  # from which it has yet to recover
        self._could_be_lost: list[TimeSpan] = []
        self._cancellation: Event | None = None  # the launcher's result may follow it

    def add(self, event: Event) -> None:
        """Take the run's next event, in order of time."""
        self.last_event_time = event.time
        if event.attempt and event.attempt.job not in self.jobs and event.attempt.job != NO_JOB:
            self.jobs.append(event.attempt.job)
        if handler := _HANDLERS.get(event.kind):
            handler(self, event)

    def close(self) -> None:
        """Finish after the last event: a failed run has lost the steps since its last save."""
        if self._cancellation:
            self._cancelled(self._cancellation)
        if self.state == "failed":
            self._lose_after(self._saved_step)

    def _submitted(self, event: Event) -> None:
        self._accounted_until = self._accounted_until or event.time

    def _started(self, event: Event) -> None:
        if self._attempt and self._attempt != event.attempt:
            self._died(event, self._accounted_until or event.time)
        if self._failure and event.attempt and event.attempt.job == NO_JOB:
            self._failure.by_hand = True  # outside Slurm, nothing else starts a launcher again
        job = event.payload(JobInfo)
        since = min(job.since or event.time, event.time)
        self._accounted_until = self._accounted_until or since
        self._advance(since, TimeCategory.QUEUE)
        self._attempt, self.name = event.attempt, job.name
        self.has_launcher = True
        self._begin_generation(event)

    def _begin_generation(self, event: Event) -> None:
        size = event.payload(Resources)
        self.gpus, self._spare_gpus, self._ranks = size.gpus, size.spare_gpus, size.ranks
        self.state, self._step = "running", None
        # For a run that reports no steps, a start counts as a recovery.
        if self._failure and self.safe_since is None:
            self._failure.recovered, self._failure.restart, self._failure = True, None, None

    def _training(self, event: Event) -> None:
        step, failure = event.payload(CheckpointInfo).step, self._failure
        self._advance(event.time, self._waiting_category(has_stepped=True))
        if failure:
            lost = self._lose_after(step - 1)
            failure.lost_work = None if failure.detection is None else lost
            failure.recovered, self._failure = True, None
        else:  # the first step of the run, or of a stage that counts its steps anew
            self._could_be_lost = []
        self.state, self._step, self._saving = "running", step, 0.0
        self.safe_since = self._last_sample = event.time

    def _saved(self, event: Event) -> None:
        self.safe_since, self._saved_step = event.time, event.payload(CheckpointInfo).step

    def _restored(self, event: Event) -> None:
        self._saved_step = event.payload(CheckpointInfo).step

    def _step_timed(self, event: Event) -> None:
        self._progress(event)
        speed, covers = event.payload(StepTime), event.time - self._last_sample
        if speed.save_cost is not None:
            self.save_cost = speed.save_cost
        if self._step is not None and speed.seconds:
            self.samples.append(
                StepTimeSample(event.time, speed.seconds, self._ranks, speed.mfu, covers)
            )
            self._last_sample = event.time

    def _restarted(self, event: Event) -> None:
        self._interrupt(event)
        self._begin_generation(event)

    def _finished(self, event: Event) -> None:
        self._progress(event)
        self._wind_down(event, is_measured=True)
        if self._failure:  # with no step left to make
            self._failure.recovered, self._failure.restart = True, None
        self.state, self._could_be_lost = "finished", []
        self._attempt = self._step = self._failure = None

    def _ended(self, event: Event) -> None:
        self.is_drill |= is_drill(event)
        if event.cause is Cause.CANCELLED or self._cancellation:
            self._cancelled(event)
            return
        self._interrupt(event)
        self._advance(event.time, TimeCategory.RESTART)
        self.state = "recovering" if event.kind is Kind.INTERRUPTED else "failed"
        self._attempt = None

    def _decided(self, event: Event) -> None:
        """Apply a resubmission or a stop. It can be logged late, and can correct the cause."""
        if self._cancellation:
            return
        by_hand = bool(event.payload(Resubmission).by_hand)
        is_late = self._attempt not in (None, event.attempt)
        if not is_late and (self._attempt or not self._failure):
            # Nobody knows for how long it had been dead when a person came.
            self._died(event, self._accounted_until or event.time if by_hand else event.time)
        if not is_late:
            self.state = "failed" if event.kind is Kind.STOPPED else "recovering"
        if self.failures:
            failure = self.failures[-1]
            failure.by_hand |= by_hand
            if event.cause in (Cause.GPU_FAULT, Cause.NODE_FAILURE):
                failure.cause = event.cause

    def _cancelling(self, event: Event) -> None:
        self._cancellation = self._cancellation or event

    def _cancelled(self, event: Event) -> None:
        self._progress(event)
        if self._attempt:
            self._wind_down(event, is_measured=event.payload(Detection).noticed is not None)
        if self._failure and self._failure.cause is Cause.SIGNAL:  # that was scancel's
            self.failures.pop()
        self.state = "cancelled"
        self._attempt = self._step = self._failure = None

    def _wind_down(self, event: Event, *, is_measured: bool) -> None:
        """Account for the time from the last step to the end of the run."""
        is_known = is_measured and self.safe_since is not None
        self._advance(event.time, TimeCategory.START_AND_END if is_known else TimeCategory.UNKNOWN)

    def _interrupt(self, event: Event) -> None:
        self._progress(event)
        noticed = min(event.payload(Detection).noticed or event.time, event.time)
        if self._step is None or event.payload(Progress).reached is None:
            self._advance(noticed, self._waiting_category(has_stepped=self.safe_since is not None))
            self._fail(event, None)
        else:
            self._fail(event, self._advance(noticed, TimeCategory.DETECTION))

    def _died(self, event: Event, held_until: float) -> None:
        """End an attempt whose launcher recorded no result."""
        if self._attempt:
            self._advance(held_until, TimeCategory.UNKNOWN)
        if event.kind is Kind.STARTED:  # of the next attempt
            event = replace(event, reason="the job ended without recording a result")
        self._fail(event, None)
        self._attempt, self._accounted_until = None, self._accounted_until or event.time
        self.failures[-1].restart = None

    def _fail(self, event: Event, detection: float | None) -> None:
        """Open a failure. One in the middle of a recovery only makes that recovery longer."""
        cause, node = event.cause or Cause.UNKNOWN, event.payload(Detection).node or None
        if not (failure := self._failure):
            self._failure = FailureCost(event.time, cause, event.reason, node, self.gpus, detection)
            self.failures.append(self._failure)
        elif failure.cause in (Cause.UNKNOWN, Cause.PEER_DIED) or cause is Cause.GPU_FAULT:
            failure.cause, failure.reason, failure.node = cause, event.reason, node or failure.node
        self._step = None

    def _waiting_category(self, *, has_stepped: bool) -> TimeCategory:
        """Return the category of the time before a first step."""
        if self._step is not None or not (has_stepped and self._attempt):
            return TimeCategory.UNKNOWN
        return TimeCategory.RESTART if self._failure else TimeCategory.START_AND_END

    def _progress(self, event: Event) -> None:
        progress, step = event.payload(Progress), self._step
        if step is None or (reached := progress.reached or 0) <= step:
            return
        stepped, saving = min(progress.stepped, event.time), progress.saving
        if seconds := self._advance(stepped, TimeCategory.TRAINING):
            span = self.spans[-1]
            span.after_step, span.last_step = step, reached
            span.saving_share = min(max((saving - self._saving) / seconds, 0), 1)
            self._could_be_lost.append(span)
        self._step, self._saving = reached, saving

    def _advance(self, end: float, category: TimeCategory) -> float:
        """Account for the time up to `end`, and return its length."""
        start = self._accounted_until or end
        if end <= start:
            self._accounted_until = start
            return 0
        self._accounted_until = end
        self.spans.append(TimeSpan(start, end, category, self.gpus, self._spare_gpus))
        if failure := self._failure:
            if category is TimeCategory.QUEUE:
                failure.queue += end - start
            elif failure.restart is not None:
                failure.restart += end - start
        return end - start

    def _lose_after(self, step: float) -> float:
        """Count the steps after `step` as lost work, and return the seconds that they took."""
        lost = 0.0
        while self._could_be_lost and (span := self._could_be_lost[-1]).last_step > step:
            if span.after_step < step:
                share = (step - span.after_step) / (span.last_step - span.after_step)
                kept, cut = span, span.start + share * (span.end - span.start)
                span = replace(kept, start=cut)
                kept.end, kept.last_step = cut, step
                self.spans.append(span)
            else:
                self._could_be_lost.pop()
            span.category, span.saving_share = TimeCategory.LOST_WORK, 0
            lost += span.end - span.start
        return lost


_HANDLERS: dict[Kind, Callable[[RunTimeline, Event], None]] = {
    Kind.SUBMITTED: RunTimeline._submitted,
    Kind.STARTED: RunTimeline._started,
    Kind.RESTORED: RunTimeline._restored,
    Kind.TRAINING: RunTimeline._training,
    Kind.SAVED: RunTimeline._saved,
    Kind.PACE: RunTimeline._step_timed,
    Kind.RESTARTED: RunTimeline._restarted,
    Kind.FINISHED: RunTimeline._finished,
    Kind.INTERRUPTED: RunTimeline._ended,
    Kind.FAILED: RunTimeline._ended,
    Kind.RESUBMITTED: RunTimeline._decided,
    Kind.REQUEUED: RunTimeline._decided,
    Kind.SLURM_REQUEUED: RunTimeline._decided,
    Kind.STOPPED: RunTimeline._decided,
    Kind.CANCELLED: RunTimeline._cancelling,
}
