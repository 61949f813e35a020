"""The retry policy: what follows a failure, for the launcher, the job and the controller. Pure.

docs/retries.md has it as a table.
"""

import random
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ckpt.runs.record import COMEBACKS, History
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
}


def class_of(cause: Cause) -> FailureClass:
    return _CLASSES.get(cause, FailureClass.CRASH)


class Failure(NamedTuple):
    """Why the workers, or the job, have ended."""

    cause: Cause
    ran: float = 0  # seconds since they started
    is_permanent: bool = False  # it counts as the script's own, whatever its cause
    signature: str = ""  # tells whether it has happened before, such as a type, line and step
    node: str = ""  # on which it happened
    is_node_unusable: bool = False


class Retry(NamedTuple):
    """An earlier failure, and the new start that followed it."""

    failure: Failure
    step: int = 0  # of the checkpoint that the run went on from
    delay: float = 0
    is_new_job: bool = False

    @classmethod
    def of(cls, event: Event) -> "Retry":
        info, cause = event.payload(RetryInfo), event.cause or Cause.UNKNOWN
        failure = Failure(
            cause, info.ran or 0, signature=info.exception or "", node=info.node or ""
        )
        return cls(failure, info.step or 0, info.delay or 0, event.kind in COMEBACKS)

    @property
    def payload(self) -> RetryInfo:
        """What an event needs for `of` to read it back."""
        return RetryInfo(
            step=self.step,
            ran=round(self.failure.ran, 3) or None,
            delay=round(self.delay, 3) or None,
            exception=self.failure.signature or None,
            node=self.failure.node or None,
        )


class RetryHistory(NamedTuple):
    """As much of a run's history as the policy needs."""

    retries: Sequence[Retry] = ()  # oldest first
    step: int = 0  # of the newest checkpoint
    sees_checkpoints: bool = True  # false for a script that saves for itself, or not at all
    signatures: Collection[str] = ()  # of all earlier failures, whatever progress came after
    has_rolled_back: bool = False
    run: str = ""  # seeds the jitter

    @classmethod
    def of(cls, history: History, limits: RetryConfig) -> "RetryHistory":
        sees_checkpoints = bool(history.last(Kind.SAVED, Kind.RESTORED, Kind.TRAINING))
        retries, signatures = list[Retry](), set[str]()
        for event in history.all(Kind.RESTARTED, *COMEBACKS):
            retry = Retry.of(event)
            if not sees_checkpoints and _ran_long(retry.failure, limits):
                retries = []
            if event.payload(Resubmission).by_hand:  # a person has looked, and wants a new try
                retries, signatures = [], set()
            elif event.kind is not Kind.SLURM_REQUEUED:
                retries.append(retry)
                signatures.add(retry.failure.signature)
        run = next((event.run for event in history.events if event.run), "")
        return cls(retries, history.saved_step or 0, sees_checkpoints, signatures, run=run)

    def stalled(self, *causes: Cause) -> list[Retry]:
        """The retries that went on from what is still the newest checkpoint, for any cause."""
        found = (retry for retry in self.retries if retry.step == self.step)
        return [retry for retry in found if not causes or retry.failure.cause in causes]


class RetryOptions(NamedTuple):
    """What the caller is able to do."""

    can_restart: bool = False  # start the workers again within this allocation
    can_resubmit: bool = False
    can_replace_node: bool = False  # a restart would do without the failure's node
    restarts_left: int | None = None  # None without --max-restarts
    # Given by the job alone, at a restore, since nobody else can roll back.
    checkpoints: int | None = None


class RetryAction(Enum):
    RESTART = auto()
    RESUBMIT = auto()  # leave with 75, also where nobody will bring the job back
    ROLL_BACK = auto()
    STOP = auto()


class RetryDecision(NamedTuple):
    action: RetryAction
    reason: str = ""  # empty where the failure itself is reason enough
    delay: float = 0  # seconds before the new start


def decide_retry(
    past: RetryHistory, failure: Failure, options: RetryOptions, limits: RetryConfig
) -> RetryDecision:
    """Choose what follows a failure. The failure's class sets the response."""
    if not past.sees_checkpoints and _ran_long(failure, limits):
        past = past._replace(retries=())
    if options.checkpoints is not None:
        return _at_restore(past, options.checkpoints, limits)
    match FailureClass.SCRIPT if failure.is_permanent else class_of(failure.cause):
        case FailureClass.SCRIPT:
            return _confirm(past, failure, options, limits)
        case FailureClass.TRANSIENT:
            return _back_off(past, failure, options, limits)
        case FailureClass.NODE:
            return _change_nodes(past, failure, options, limits)
        case FailureClass.PLANNED if not _is_stuck_at_time_limit(past, failure):
            return RetryDecision(
                RetryAction.RESTART if options.can_restart else RetryAction.RESUBMIT
            )
        case _:
            return _within_budget(past, failure, options, limits)


def _ran_long(failure: Failure, limits: RetryConfig) -> bool:
    """Whether an attempt has probably saved, if its script saves at all."""
    if failure.cause is Cause.TIME_LIMIT:
        return failure.ran > 0
    if failure.cause in (Cause.COLLECTIVE_TIMEOUT, Cause.RENDEZVOUS):
        return failure.ran >= limits.long_attempt + _COLLECTIVE_TIMEOUT_SECONDS
    return failure.ran >= limits.long_attempt


def _is_stuck_at_time_limit(past: RetryHistory, failure: Failure) -> bool:
    """A job that is too short to reach a save would come back for ever."""
    return failure.cause is Cause.TIME_LIMIT and past.sees_checkpoints


def _confirm(
    past: RetryHistory, failure: Failure, options: RetryOptions, limits: RetryConfig
) -> RetryDecision:
    """The script's own error gets one more start, if a repeat of it could be recognised."""
    if not options.can_restart:
        return RetryDecision(RetryAction.STOP)
    if failure.signature and failure.signature in past.signatures:
        return RetryDecision(
            RetryAction.STOP, "twice at the same step" if past.sees_checkpoints else "twice"
        )
    if options.restarts_left is not None:
        return RetryDecision(RetryAction.RESTART if options.restarts_left > 0 else RetryAction.STOP)
    if not failure.signature:
        return RetryDecision(RetryAction.STOP)
    return _within_budget(past, failure, options._replace(can_resubmit=False), limits)


def _back_off(
    past: RetryHistory, failure: Failure, options: RetryOptions, limits: RetryConfig
) -> RetryDecision:
    """Wait for an outage to pass: first in place, and then in the queue."""
    stalled = past.stalled()
    job_begins = max((i for i, retry in enumerate(stalled, 1) if retry.is_new_job), default=0)
    lasted, lasted_here = _outage(stalled, failure), _outage(stalled[job_begins:], failure)
    may_restart = options.can_restart and options.restarts_left != 0
    is_idle_too_long = options.can_resubmit and lasted_here >= limits.wait_in_place
    if lasted >= limits.give_up_after and not (may_restart and options.restarts_left):
        return RetryDecision(
            RetryAction.STOP, f"no progress in {format_duration(lasted)} of retries"
        )

    def delay(seconds: float) -> float:
        share = random.Random(f"{past.run}/{len(past.retries)}").uniform(*_JITTER)
        return max(min(seconds, limits.max_delay / _JITTER[1]) * share, limits.first_delay)

    if may_restart and not is_idle_too_long:
        return RetryDecision(RetryAction.RESTART, delay=delay(lasted_here))
    reason = f"no progress in {format_duration(lasted)} of retries" if lasted else ""
    return RetryDecision(RetryAction.RESUBMIT, reason, delay(lasted))


def _outage(stalled: Sequence[Retry], failure: Failure) -> float:
    """Seconds since the first transient failure, without time in the queue or any host's clock."""
    retries = [r for r in stalled if class_of(r.failure.cause) is FailureClass.TRANSIENT]
    failures = [*(retry.failure for retry in retries), failure]
    return sum(retry.delay for retry in retries) + sum(later.ran for later in failures[1:])


def _change_nodes(
    past: RetryHistory, failure: Failure, options: RetryOptions, limits: RetryConfig
) -> RetryDecision:
    """A GPU's first error gets a restart on its node, which takes seconds and often suffices."""
    earlier = [retry.failure.node for retry in past.stalled(failure.cause)]
    must_leave_node = failure.is_node_unusable or (failure.node and failure.node in earlier)
    if must_leave_node and options.can_resubmit and not options.can_replace_node:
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
    stalled = len(past.stalled(failure.cause))
    if stalled >= limits.max_without_progress:
        reason = f"it came back {stalled} times without a checkpoint past step {past.step}"
        return RetryDecision(RetryAction.STOP, reason)
    # The last try is kept for a new job, which may get other nodes.
    is_for_new_job = options.can_resubmit and stalled + 1 == limits.max_without_progress
    may_restart = options.can_restart and options.restarts_left is None and not is_for_new_job
    return RetryDecision(RetryAction.RESTART if may_restart else RetryAction.RESUBMIT)


def _at_restore(past: RetryHistory, checkpoints: int, limits: RetryConfig) -> RetryDecision:
    """A checkpoint can pass every check, and still lead to the same failure each time."""
    failures = len(past.stalled()) + 1
    reason = f"this run has failed {failures} times without getting any further"
    if checkpoints and failures >= limits.max_without_progress + _RETRIES_AFTER_ROLLBACK:
        return RetryDecision(RetryAction.STOP, reason)
    if checkpoints > 1 and failures >= limits.max_without_progress and not past.has_rolled_back:
        return RetryDecision(RetryAction.ROLL_BACK, reason)
    return RetryDecision(RetryAction.RESTART)
