"""From how each worker ended to one verdict on them all. Pure."""

import signal
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ckpt.diagnosis.classify import classify_text
from ckpt.diagnosis.rules import Classification, Priority
from ckpt.ipc import PREEMPTION_SIGNALS, WorkerPhase
from ckpt.launcher.protocol import AgentStatus, StopRequest, WorkerFailure, WorkerState
from ckpt.runs import retry
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Kind
from slurm_hooks.core.payloads import Payload, Progress

# These mean that a person wants the run ended, not saved and brought back.
STOP_SIGNALS = {signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}.difference(PREEMPTION_SIGNALS)


class Scope(Enum):
    """What would have to change for the run to go on."""

    WORKERS = auto()
    NODES = auto()
    JOB = auto()


class RunResult(NamedTuple):
    kind: Kind
    cause: Cause | None
    reason: str
    exit_code: int
    scope: Scope = Scope.JOB
    culprit: AgentStatus | None = None
    exception: str = ""  # the script's own, by type, line and step
    traceback: str = ""
    payloads: Sequence[Payload] = ()  # how far the workers had got
    classification: Classification | None = None
    ran: float = 0  # the seconds for which they had run
    is_node_unusable: bool = False  # the culprit's

    @property
    def is_optional(self) -> bool:
        """The workers could as well have gone on."""
        return self.cause in (Cause.RESIZED, Cause.STRAGGLER)

    @property
    def is_secondary(self) -> bool:
        """Whether another rank's failure, which may have yet to show, could have caused it."""
        return self.cause is Cause.PEER_DIED or bool(
            self.classification and self.classification.may_be_secondary
        )

    @property
    def failure(self) -> retry.Failure:
        if self.cause is Cause.CANCELLED and self.scope is Scope.NODES:  # for one node alone
            return retry.Failure(Cause.SIGNAL, self.ran)
        return retry.Failure(
            self.cause or Cause.UNKNOWN,
            self.ran,
            is_permanent=self.kind is Kind.FAILED,
            signature=self.exception,
            node=self.culprit.node if self.culprit else "",
            is_node_unusable=self.is_node_unusable,
        )

    def with_decision(self, decision: retry.RetryDecision) -> "RunResult":
        """The attempt's last word, once the policy has decided against a restart."""
        reason = f"{decision.reason}: {self.reason}" if decision.reason else self.reason
        if decision.action is retry.RetryAction.STOP and self.kind is Kind.INTERRUPTED:
            return self._replace(kind=Kind.FAILED, reason=reason, exit_code=1)
        return self._replace(reason=reason)


class LauncherExit(Exception):
    """The launcher can go no further."""

    def __init__(self, verdict: RunResult) -> None:
        self.verdict = verdict


def interrupted(
    cause: Cause, reason: str, scope: Scope = Scope.JOB, culprit: AgentStatus | None = None
) -> RunResult:
    return RunResult(Kind.INTERRUPTED, cause, reason, EXIT_INTERRUPTED, scope, culprit)


def signalled(request: StopRequest, scope: Scope = Scope.JOB) -> RunResult:
    if request.signal in STOP_SIGNALS:
        return RunResult(Kind.FAILED, Cause.CANCELLED, request.reason, 128 + request.signal, scope)
    return interrupted(request.cause, request.reason, scope)


def signal_request(number: int) -> StopRequest:
    return StopRequest(Cause.SIGNAL, f"received {_signal_name(number)}", number)


def attribute_failure(
    seated: Sequence[AgentStatus],
    lost: Sequence[AgentStatus],
    asked: RunResult | None,
    hang: RunResult | None,
) -> RunResult:
    """`asked` is why the workers were asked to leave, if they were."""
    workers = [worker for status in seated for worker in status.workers]
    saved = [worker.step for worker in workers if worker.activity is WorkerPhase.LEFT]
    # A script with a handler of its own, and no Checkpointer, may answer a signal with exit code 0.
    has_answered = asked and all(
        w.activity is WorkerPhase.UNKNOWN and not w.signal for w in workers
    )
    has_left = saved or (has_answered and asked and not asked.is_optional)
    if not (lost or has_left) and all(worker.exit_code == 0 for worker in workers):
        return RunResult(Kind.FINISHED, None, "all ranks finished", 0)
    if asked and asked.kind is Kind.FAILED:
        return asked
    failure = hang or first_failure(seated)  # ending a hang makes the others lose their peers
    if lost:
        names = ", ".join(dict.fromkeys(status.node for status in lost))
        failure = interrupted(Cause.NODE_FAILURE, f"lost contact with {names}", Scope.NODES)
    # A drain explains whatever else went wrong, and a signal excuses the failures after it.
    if asked and not (asked.is_optional and failure and not failure.is_secondary):
        unsaved = failure.reason if failure else "left without a new checkpoint"
        outcome = f"saved step {saved[0]}" if saved else unsaved
        return asked._replace(reason=f"{asked.reason}; {outcome}")
    return failure or interrupted(Cause.UNKNOWN, "the workers were ended", Scope.NODES)


def first_failure(seated: Sequence[AgentStatus]) -> RunResult | None:
    pairs = [(status, worker) for status in seated for worker in status.workers]
    failures = [(worker.failure, status, worker) for status, worker in pairs if worker.failure]
    if not failures:
        return None

    def precedence(failure: WorkerFailure) -> tuple[int, float]:
        # What a rank sees once its peer is gone is never the cause, whatever the clocks say.
        clue = _classification(failure)
        return -min(
            clue.priority, Priority.ENDING if clue.may_be_secondary else Priority.ERROR
        ), failure.time

    verdict = _failure_result(*min(failures, key=lambda found: precedence(found[0])))
    early = next(((status, worker) for status, worker in pairs if worker.exit_code == 0), None)
    if early and verdict.cause is Cause.PEER_DIED:
        reason = f"rank {early[1].rank} on {early[0].node} exited with 0 while others needed it"
        return RunResult(Kind.FAILED, Cause.USER_ERROR, reason, 1, Scope.WORKERS)
    return verdict


def blame_cuda_startup(verdict: RunResult, *, has_worked: bool, may_have_gpus: bool) -> RunResult:
    """CUDA that does not start is the node's fault, unless the job was never set up to use it."""
    if not (verdict.classification and verdict.classification.is_cuda_startup and verdict.culprit):
        return verdict
    if any(isinstance(p, Progress) for p in verdict.payloads):  # it has trained, so CUDA did start
        return verdict
    if has_worked or (may_have_gpus and verdict.cause is Cause.GPU_FAULT):
        return node_unusable(verdict.culprit, Cause.GPU_FAULT, verdict.reason, verdict)
    return verdict._replace(kind=Kind.FAILED, cause=Cause.USER_ERROR, exit_code=1)


def node_unusable(culprit: AgentStatus, cause: Cause, reason: str, before: RunResult) -> RunResult:
    """`before` is what the workers' end had seemed to mean."""
    return interrupted(cause, reason, before.scope, culprit)._replace(
        traceback=before.traceback, payloads=before.payloads, ran=before.ran, is_node_unusable=True
    )


def _classification(failure: WorkerFailure) -> Classification:
    if failure.classification:
        return failure.classification
    return (
        classify_text(failure.error)
        if failure.error
        else Classification(Cause.UNKNOWN, Priority.ERROR)
    )


def _failure_result(failure: WorkerFailure, status: AgentStatus, worker: WorkerState) -> RunResult:
    who, code = f"rank {worker.rank} on {status.node}", worker.exit_code or 1
    clue = _classification(failure)
    cause = clue.cause
    if failure.error:
        reason = f"{who} failed: {failure.error}"
    elif code < 0:
        reason = f"{who} was killed by {_signal_name(-code)}"
    else:
        cause, reason = Cause.USER_ERROR, f"{who} exited with {code}"
    verdict = interrupted(cause, reason, Scope.WORKERS, status)
    verdict = verdict._replace(traceback=failure.traceback, classification=clue)
    if cause.worth_retrying and not (failure.is_final or clue.is_permanent):
        return verdict
    signature = f"{failure.origin} in step {worker.step + 1}" if failure.origin else ""
    # Without a Checkpointer there is no step to compare, and a retry might repeat days of work.
    # An OOM kill gets one all the same: its cause may have been another process's peak.
    if worker.activity is WorkerPhase.UNKNOWN and failure.traceback:
        signature = ""
    return verdict._replace(
        kind=Kind.FAILED,
        exit_code=code if code > 0 else 1,
        scope=Scope.JOB if failure.is_final else Scope.WORKERS,
        exception=signature,
    )


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
