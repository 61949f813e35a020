"""Decides whether a failure is retried, for the launcher, the Checkpointer and the controller.

It does no I/O. docs/retries.md has the policy as a table.
"""

import random
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ckpt.runs.record import RESUBMISSIONS, History
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import RetryConfig
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.payloads import Resubmission, RetryInfo
from slurm_hooks.core.units import format_duration

# Each delay is this share of the time that the outage has lasted, drawn anew so that jobs spread.
_JITTER = (0.25, 0.5)
# A collective that timed out has waited for up to this long, gloo's default, without any work.
_COLLECTIVE_TIMEOUT_SECONDS = 30 * 60
_RETRIES_AFTER_ROLLBACK = 2


class FailureClass(Enum):
    """Groups the causes that get the same response."""

    SCRIPT = auto()  # the same job would fail again
    TRANSIENT = auto()  # an outage, which passes
    NODE = auto()
    CRASH = auto()  # may be any of those
    PLANNED = auto()


_CLASSES = {
    **{cause: FailureClass.SCRIPT for cause in Cause if not cause.worth_retrying},
    **dict.fromkeys((Cause.NETWORK, Cause.STORAGE, Cause.RENDEZVOUS), FailureClass.TRANSIENT),
    **dict.fromkeys((Cause.GPU_FAULT, Cause.NODE_FAILURE), FailureClass.NODE),
    **dict.fromkeys(
        (Cause.PREEMPTED, Cause.TIME_LIMIT, Cause.RESIZED, Cause.STRAGGLER), FailureClass.PLANNED
    ),
    Cause.EVACUATED: FailureClass.PLANNED,
    # The workers' own budget limits these.
    **dict.fromkeys((Cause.LOSS_SPIKE, Cause.SILENT_CORRUPTION), FailureClass.PLANNED),
}


def class_of(cause: Cause) -> FailureClass:
    """Return the class of a cause."""
    return _CLASSES.get(cause, FailureClass.CRASH)


class Failure(NamedTuple):
    """Says why the workers, or the job, have ended."""

    cause: Cause
    ran: float = 0  # seconds since they started
    is_permanent: bool = False  # it counts as the script's own, whatever its cause
    signature: str = ""  # tells whether it has happened before, such as a type, line and step
    node: str = ""  # on which it happened
    is_node_unusable: bool = False


class Retry(NamedTuple):
    """Describes an earlier failure, and the new start that followed it."""

    failure: Failure
    step: int = 0  # of the checkpoint that the run resumed from
    delay: float = 0
    is_new_job: bool = False

    @classmethod
    def of(cls, event: Event) -> "Retry":
        """Read a retry back from its event."""
        info, cause = event.payload(RetryInfo), event.cause or Cause.UNKNOWN
        signature, node = info.exception or "", info.node or ""
        failure = Failure(cause, info.ran or 0, signature=signature, node=node)
        return cls(failure, info.step or 0, info.delay or 0, event.kind in RESUBMISSIONS)

    @property
    def payload(self) -> RetryInfo:
        """Return what an event needs for `of` to read it back."""
        return RetryInfo(
            step=self.step,
            ran=round(self.failure.ran, 3) or None,
            delay=round(self.delay, 3) or None,
            exception=self.failure.signature or None,
            node=self.failure.node or None,
        )


class RetryHistory(NamedTuple):
    """Holds as much of a run's history as the policy needs."""

    retries: Sequence[Retry] = ()  # oldest first
    step: int = 0  # of the newest checkpoint
    sees_checkpoints: bool = True  # false for a script that saves for itself, or not at all
    signatures: Collection[str] = ()  # of all earlier failures, whatever progress came after
    has_rolled_back: bool = False
    run: str = ""  # seeds the jitter

    @classmethod
    def of(cls, history: History, limits: RetryConfig) -> "RetryHistory":
        """Extract it from a run's events."""
        sees_checkpoints = bool(history.last(Kind.SAVED, Kind.RESTORED, Kind.TRAINING))
        retries, signatures = list[Retry](), set[str]()
        for event in history.all(Kind.RESTARTED, Kind.RESTORED, *RESUBMISSIONS):
            retry = Retry.of(event)
            if not sees_checkpoints and _ran_long(retry.failure, limits):
                retries = []
            if event.payload(Resubmission).by_hand:  # a resume or a rollback resets the budget
                retries, signatures = [], set()
            elif event.kind not in (Kind.SLURM_REQUEUED, Kind.RESTORED):
                retries.append(retry)
                signatures.add(retry.failure.signature)
        run = next((event.run for event in history.events if event.run), "")
        return cls(retries, history.saved_step or 0, sees_checkpoints, signatures, run=run)

    def since_checkpoint(self, *causes: Cause) -> list[Retry]:
        """Return the retries since the newest checkpoint, for the given causes or for all."""
        found = (retry for retry in self.retries if retry.step == self.step)
        return [retry for retry in found if not causes or retry.failure.cause in causes]


class RetryOptions(NamedTuple):
    """Says what the caller is able to do."""

    can_restart: bool = False  # start the workers again within this allocation
    can_resubmit: bool = False
    can_replace_node: bool = False  # a restart would do without the failure's node
    restarts_left: int | None = None  # None without --max-restarts
    # How many checkpoints exist. Only a restore gives it, since nobody else can roll back. The
    # failure's cause is then ignored, and the decision is to go on, roll back or stop.
    checkpoints: int | None = None


class RetryAction(Enum):
    """Says what follows a failure."""

    RESTART = auto()
    RESUBMIT = auto()  # ask for a new job; a launcher exits with 75 even if nobody resubmits
    ROLL_BACK = auto()
    STOP = auto()


class RetryDecision(NamedTuple):
    """Holds an action, its reason and its delay."""

    action: RetryAction
    reason: str = ""  # empty where the failure itself is reason enough
    delay: float = 0  # seconds before the new start


def decide_retry(
    past: RetryHistory, failure: Failure, options: RetryOptions, limits: RetryConfig
) -> RetryDecision:
    """Choose what follows a failure: by its class or, at a restore, by the count of failures."""
    if not past.sees_checkpoints and _ran_long(failure, limits):
        past = past._replace(retries=())
    if options.checkpoints is not None:
        return _at_restore(past, options.checkpoints, limits)
    match FailureClass.SCRIPT if failure.is_permanent else class_of(failure.cause):
        case FailureClass.SCRIPT:
            return _retry_script_error(past, failure, options, limits)
        case FailureClass.TRANSIENT:
            return _back_off(past, failure, options, limits)
        case FailureClass.NODE:
            return _retry_node_fault(past, failure, options, limits)
        case FailureClass.PLANNED if not _counts_against_budget(past, failure):
            return RetryDecision(
                RetryAction.RESTART if options.can_restart else RetryAction.RESUBMIT
            )
        case _:
            return _within_budget(past, failure, options, limits)


def _ran_long(failure: Failure, limits: RetryConfig) -> bool:
    """Return whether an attempt has probably saved, if its script saves at all."""
    if failure.cause is Cause.TIME_LIMIT:
        return failure.ran > 0
    if failure.cause in (Cause.COLLECTIVE_TIMEOUT, Cause.RENDEZVOUS):
        return failure.ran >= limits.long_attempt + _COLLECTIVE_TIMEOUT_SECONDS
    return failure.ran >= limits.long_attempt


def _counts_against_budget(past: RetryHistory, failure: Failure) -> bool:
    """Return whether a planned end uses up a retry: a time limit does, where saves are visible."""
    # Otherwise a job that is too short to reach a save would be retried for ever.
    return failure.cause is Cause.TIME_LIMIT and past.sees_checkpoints


def _retry_script_error(
    past: RetryHistory, failure: Failure, options: RetryOptions, limits: RetryConfig
) -> RetryDecision:
    """Give the script's own error one more start, if a repeat of it could be recognised."""
    if not options.can_restart:
        return RetryDecision(RetryAction.STOP)
    if failure.signature and failure.signature in past.signatures:
        where = " at the same step" if past.sees_checkpoints else ""
        return RetryDecision(RetryAction.STOP, f"the same error twice{where}")
    if options.restarts_left is not None:
        return RetryDecision(RetryAction.RESTART if options.restarts_left > 0 else RetryAction.STOP)
    if not failure.signature:
        return RetryDecision(RetryAction.STOP)
    return _within_budget(past, failure, options._replace(can_resubmit=False), limits)


def _back_off(
    past: RetryHistory, failure: Failure, options: RetryOptions, limits: RetryConfig
) -> RetryDecision:
    """Wait for an outage to pass: first in place, and then in the queue."""
    stalled = past.since_checkpoint()
    job_begins = max((i for i, retry in enumerate(stalled, 1) if retry.is_new_job), default=0)
    lasted, lasted_here = _outage(stalled, failure), _outage(stalled[job_begins:], failure)
    may_restart = options.can_restart and options.restarts_left != 0
    is_idle_too_long = options.can_resubmit and lasted_here >= limits.wait_in_place
    reason = f"no progress in {format_duration(lasted)} of retries"
    if lasted >= limits.give_up_after and not (may_restart and options.restarts_left):
        return RetryDecision(RetryAction.STOP, reason)

    def delay(seconds: float) -> float:
        share = random.Random(f"{past.run}/{len(past.retries)}").uniform(*_JITTER)
        return max(min(seconds, limits.max_delay / _JITTER[1]) * share, limits.first_delay)

    if may_restart and not is_idle_too_long:
        return RetryDecision(RetryAction.RESTART, delay=delay(lasted_here))
    return RetryDecision(RetryAction.RESUBMIT, reason if lasted else "", delay(lasted))


def _outage(stalled: Sequence[Retry], failure: Failure) -> float:
    """Return the seconds since the first transient failure, not counting time in the queue.

    It adds up durations, so that no host's clock matters.
    """
    retries = [r for r in stalled if class_of(r.failure.cause) is FailureClass.TRANSIENT]
    failures = [*(retry.failure for retry in retries), failure]
    return sum(retry.delay for retry in retries) + sum(later.ran for later in failures[1:])


def _retry_node_fault(
    past: RetryHistory, failure: Failure, options: RetryOptions, limits: RetryConfig
) -> RetryDecision:
    """Restart on the same node after a GPU's first error, which is quick and often suffices."""
    earlier = [retry.failure.node for retry in past.since_checkpoint(failure.cause)]
    needs_other_node = failure.is_node_unusable or (failure.node and failure.node in earlier)
    if needs_other_node and options.can_resubmit and not options.can_replace_node:
        options = options._replace(can_restart=False)
    decision = _within_budget(past, failure, options, limits)
    if decision.action is RetryAction.STOP and not options.can_resubmit:
        return RetryDecision(RetryAction.RESUBMIT, "it needs other nodes")  # which were never tried
    return decision


def _within_budget(
    past: RetryHistory, failure: Failure, options: RetryOptions, limits: RetryConfig
) -> RetryDecision:
    """Start again at once, a few times for each cause and checkpoint."""
    if options.can_restart and options.restarts_left:
        return RetryDecision(RetryAction.RESTART)
    stalled = len(past.since_checkpoint(failure.cause))
    if stalled >= limits.max_without_progress:
        reason = (
            f"retry limit reached: {stalled} restarts without a checkpoint past step {past.step}"
        )
        return RetryDecision(RetryAction.STOP, reason)
    # The last try is kept for a new job, which may get other nodes.
    is_for_new_job = options.can_resubmit and stalled + 1 == limits.max_without_progress
    may_restart = options.can_restart and options.restarts_left is None and not is_for_new_job
    return RetryDecision(RetryAction.RESTART if may_restart else RetryAction.RESUBMIT)


def _at_restore(past: RetryHistory, checkpoints: int, limits: RetryConfig) -> RetryDecision:
    """Roll back, then stop: a checkpoint can be valid, and still lead to the same failure."""
    failures = len(past.since_checkpoint()) + 1
    reason = f"this run has failed {failures} times without getting any further"
    if checkpoints and failures >= limits.max_without_progress + _RETRIES_AFTER_ROLLBACK:
        return RetryDecision(RetryAction.STOP, reason)
    if checkpoints > 1 and failures >= limits.max_without_progress and not past.has_rolled_back:
        return RetryDecision(RetryAction.ROLL_BACK, reason)
    return RetryDecision(RetryAction.RESTART)
