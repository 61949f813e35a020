"""Failure attribution: pure functions from how each worker ended to one result for all."""

import signal
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ckpt.diagnosis import hangs
from ckpt.diagnosis.classify import classify_text
from ckpt.diagnosis.rules import Classification, Priority
from ckpt.ipc import PREEMPTION_SIGNALS, WorkerActivity
from ckpt.launcher.protocol import AgentStatus, StopRequest, WorkerFailure, WorkerState
from ckpt.runs import retry
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Kind
from slurm_hooks.core.payloads import Detection, Payload, Progress

# These mean that a person wants the run ended, not saved and resubmitted.
STOP_SIGNALS = {signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}.difference(PREEMPTION_SIGNALS)


class Scope(Enum):
    """What would have to be replaced for the run to continue."""

    WORKERS = auto()
    NODES = auto()
    JOB = auto()


class RunResult(NamedTuple):
    """Why a generation of workers has ended, or is asked to end."""

    kind: Kind
    cause: Cause | None
    reason: str
    exit_code: int
    scope: Scope = Scope.JOB
    culprit: AgentStatus | None = None
    signature: str = ""  # of the script's own exception: its type, line and step
    traceback: str = ""
    payloads: Sequence[Payload] = ()  # how far the workers had got
    classification: Classification | None = None
    ran: float = 0  # the seconds for which they had run
    is_node_unusable: bool = False  # the culprit's

    @property
    def is_optional(self) -> bool:
        """Whether the workers could as well have continued."""
        return self.cause in (Cause.RESIZED, Cause.STRAGGLER, Cause.SILENT_CORRUPTION)

    @property
    def is_secondary(self) -> bool:
        """Whether another rank's failure, which may not be reported yet, could have caused it."""
        found = self.classification
        return self.cause is Cause.PEER_DIED or bool(found and found.may_be_secondary)

    @property
    def failure(self) -> retry.Failure:
        """This result as the retry policy takes it."""
        if self.cause is Cause.CANCELLED and self.scope is Scope.NODES:  # for one node alone
            return retry.Failure(Cause.SIGNAL, self.ran)
        return retry.Failure(
            self.cause or Cause.UNKNOWN,
            self.ran,
            is_permanent=self.kind is Kind.FAILED,
            signature=self.signature,
            node=self.culprit.node if self.culprit else "",
            is_node_unusable=self.is_node_unusable,
        )

    def with_decision(self, decision: retry.RetryDecision) -> "RunResult":
        """Return the attempt's final result, once the policy has decided against a restart."""
        reason = f"{decision.reason}: {self.reason}" if decision.reason else self.reason
        if decision.action is retry.RetryAction.STOP and self.kind is Kind.INTERRUPTED:
            return self._replace(kind=Kind.FAILED, reason=reason, exit_code=1)
        return self._replace(reason=reason)


class LauncherExit(Exception):
    """Ends this launcher alone, without a command from the leader."""

    def __init__(self, result: RunResult) -> None:
        self.result = result


def interrupted(
    cause: Cause, reason: str, scope: Scope = Scope.JOB, culprit: AgentStatus | None = None
) -> RunResult:
    """Return a result after which the run may continue."""
    return RunResult(Kind.INTERRUPTED, cause, reason, EXIT_INTERRUPTED, scope, culprit)


def signalled(request: StopRequest, scope: Scope = Scope.JOB) -> RunResult:
    """Return the result of a signal, which either cancels or interrupts the run."""
    if request.signal in STOP_SIGNALS:
        return RunResult(Kind.FAILED, Cause.CANCELLED, request.reason, 128 + request.signal, scope)
    return interrupted(request.cause, request.reason, scope)


def signal_request(number: int) -> StopRequest:
    """Return the request that a received signal stands for."""
    return StopRequest(Cause.SIGNAL, f"received {_signal_name(number)}", number)


def attribute_failure(
    agents: Sequence[AgentStatus],
    lost: Sequence[AgentStatus],
    request: RunResult | None,
    hang: RunResult | None,
    script_saved: int | None = None,
) -> RunResult:
    """Return a generation's result.

    `request` is why it was asked to exit, if it was, and `script_saved` is the step that the script
    has saved by itself since then.
    """
    workers = [worker for agent in agents for worker in agent.workers]
    saved = [worker.step for worker in workers if worker.activity is WorkerActivity.EXITING]
    # A script with a handler of its own, and no Checkpointer, may answer a signal with exit code 0.
    has_own_handler = all(w.activity is WorkerActivity.UNKNOWN and not w.signal for w in workers)
    has_complied = saved or (has_own_handler and request and not request.is_optional)
    if not (lost or has_complied) and all(worker.exit_code == 0 for worker in workers):
        return RunResult(Kind.FINISHED, None, "all ranks finished", 0)
    if request and request.kind is Kind.FAILED:
        return request
    failure = hang or first_failure(agents)  # ending a hang makes the others lose their peers
    if not failure and (spike_step := max((w.spike_step for w in workers), default=0)):
        reason = f"went back before the loss spike at step {spike_step}"
        failure = interrupted(Cause.LOSS_SPIKE, reason, Scope.NODES)
    if lost:
        names = ", ".join(dict.fromkeys(agent.node for agent in lost))
        failure = interrupted(Cause.NODE_FAILURE, f"lost contact with {names}", Scope.NODES)
    # A drain explains whatever else went wrong, and a signal excuses the failures after it.
    if request and not (request.is_optional and failure and not failure.is_secondary):
        unsaved = failure.reason if failure else "exited without a new checkpoint"
        step = saved[0] if saved else script_saved
        outcome = unsaved if step is None else f"saved step {step}"
        return request._replace(reason=f"{request.reason}; {outcome}")
    return failure or interrupted(Cause.UNKNOWN, "the workers were killed", Scope.NODES)


def first_failure(agents: Sequence[AgentStatus]) -> RunResult | None:
    """Return the result of the worker failure that caused the others, if any worker failed."""
    workers = [(agent, worker) for agent in agents for worker in agent.workers]
    failures = [(worker.failure, agent, worker) for agent, worker in workers if worker.failure]
    if not failures:
        return None

    def precedence(failure: WorkerFailure) -> tuple[int, float]:
        # What a rank sees once its peer is gone is never the cause, whatever the clocks say.
        found = _classify(failure)
        highest = Priority.ENDING if found.may_be_secondary else Priority.ERROR
        return -min(found.priority, highest), failure.time

    result = _failure_result(*min(failures, key=lambda entry: precedence(entry[0])))
    for agent, worker in workers:
        if worker.exit_code == 0 and result.cause is Cause.PEER_DIED:
            reason = f"rank {worker.rank} on {agent.node} exited with 0 while others needed it"
            return RunResult(Kind.FAILED, Cause.USER_ERROR, reason, 1, Scope.WORKERS)
    return result


def attribute_hang(
    symptom: str,
    groups: Sequence[hangs.StackGroup],
    culprit: hangs.Culprit | None,
    world_size: int,
    agent_of: Callable[[int], AgentStatus],
) -> RunResult:
    """Name the rank behind a hang, from the stacks and from the flight recorder's culprit."""
    if culprit:
        symptom = f"{culprit.reason}; {symptom}"
        # The flight recorder knows better than the stacks, unless a rank is stopped.
        if not (groups and groups[0].stack.startswith(hangs.STOPPED)):
            stack = next((g.stack for g in groups if culprit.ranks[0] in g.ranks), "")
            groups = [hangs.StackGroup(stack, culprit.ranks)]
    if not groups:
        return interrupted(Cause.HANG, symptom, Scope.WORKERS)
    ranks, frame = groups[0].ranks, groups[0].stack.partition("\n")[0]
    if len(groups) == 1 and 1 < len(ranks) == world_size:
        return interrupted(Cause.HANG, f"{symptom}; all ranks are at {frame}", Scope.WORKERS)
    agent = agent_of(ranks[0])
    others = f", like {len(ranks) - 1} more" if len(ranks) > 1 else ""
    reason = f"rank {ranks[0]} on {agent.node} hangs{others}: {frame}; {symptom}"
    return interrupted(Cause.HANG, reason, Scope.WORKERS, agent)


def blame_cuda_startup(result: RunResult, *, has_worked: bool, may_have_gpus: bool) -> RunResult:
    """Blame the node for CUDA that does not start, unless the job was never set up to use it."""
    if not (result.classification and result.classification.is_cuda_startup and result.culprit):
        return result
    if any(isinstance(p, Progress) for p in result.payloads):  # it has trained, so CUDA did start
        return result
    if has_worked or (may_have_gpus and result.cause is Cause.GPU_FAULT):
        return node_unusable(result.culprit, Cause.GPU_FAULT, result.reason, result)
    return result._replace(kind=Kind.FAILED, cause=Cause.USER_ERROR, exit_code=1)


def node_unusable(culprit: AgentStatus, cause: Cause, reason: str, result: RunResult) -> RunResult:
    """Turn a result into one that says that the culprit's node cannot run workers."""
    return interrupted(cause, reason, result.scope, culprit)._replace(
        traceback=result.traceback, payloads=result.payloads, ran=result.ran, is_node_unusable=True
    )


def final_payloads(
    workers: Sequence[WorkerState], detected_at: float, blamed: AgentStatus | None = None
) -> list[Payload]:
    """Return when a generation's end was detected, and how far it had trained."""
    payloads: list[Payload] = [Detection(detected_at, blamed.node if blamed else None)]
    if trained := [worker for worker in workers if worker.steps]:
        payloads.append(max(trained, key=lambda worker: worker.step).progress)
    return payloads


def _classify(failure: WorkerFailure) -> Classification:
    if failure.error and not failure.classification:
        return classify_text(failure.error)
    return failure.classification or Classification(Cause.UNKNOWN, Priority.ERROR)


def _failure_result(failure: WorkerFailure, agent: AgentStatus, worker: WorkerState) -> RunResult:
    who, code = f"rank {worker.rank} on {agent.node}", worker.exit_code or 1
    classification = _classify(failure)
    cause = classification.cause
    if failure.error:
        reason = f"{who} failed: {failure.error}"
    elif code < 0:
        reason = f"{who} was killed by {_signal_name(-code)}"
    else:
        cause, reason = Cause.USER_ERROR, f"{who} exited with {code}"
    result = interrupted(cause, reason, Scope.WORKERS, agent)
    result = result._replace(traceback=failure.traceback, classification=classification)
    if cause.worth_retrying and not (failure.is_final or classification.is_permanent):
        return result
    step = worker.step if worker.activity else 0  # an observed one is too unsure to compare
    signature = f"{failure.origin} in step {step + 1}" if failure.origin else ""
    # Without a Checkpointer there is no step to compare, and a retry might repeat days of work.
    # An OOM kill gets one all the same: its cause may have been another process's peak.
    if worker.activity is WorkerActivity.UNKNOWN and failure.traceback:
        signature = ""
    return result._replace(
        kind=Kind.FAILED,
        exit_code=code if code > 0 else 1,
        scope=Scope.JOB if failure.is_final else Scope.WORKERS,
        signature=signature,
    )


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
