"""Preemption, time limits and signals: what a signal means, and the shutdown that follows it.

This module imports no torch, so the launcher can install its handlers from the start.
"""

import math
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import msgspec

from ckpt.diagnosis.hangs import format_ranks
from ckpt.ipc import PREEMPTION_SIGNALS, WARNING_SIGNAL, WorkerActivity
from ckpt.launcher import attribution
from ckpt.launcher.attribution import STOP_SIGNALS, RunResult, Scope, interrupted, signalled
from ckpt.launcher.coordination.membership import Membership
from ckpt.launcher.protocol import AgentStatus, SaveAndExit, StopRequest, WorkerState
from ckpt.runs.job_context import CurrentRun
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Attempt, Kind
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import SlurmError
from slurm_hooks.slurm.model import Job, SlurmSettings

_DEFAULT_SHUTDOWN_SECONDS = 300
_DEFAULT_KILL_WAIT = 30  # Slurm's
# Of the grace time. The launcher needs the rest to flush the last snapshot and record the result.
_WORKERS_SHARE = 0.8
# A warning signal this close to the time limit is taken for Slurm's --signal.
_NEAR_TIME_LIMIT_SECONDS = 15 * 60
_MIN_WARNING_SECONDS = 120
_QUERY_INTERVAL_SECONDS = 300
# For how long a slow slurmctld may hold up the monitoring of running workers
_QUERY_TIMEOUT_SECONDS = 1

original_handlers: dict[int, Any] = {}  # which the workers get back
_received: list[tuple[int, float]] = []  # each signal, and when it arrived


def install_handlers() -> None:
    """Make the launcher record signals instead of dying of them."""
    for number in (*PREEMPTION_SIGNALS, *STOP_SIGNALS):
        is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as by nohup
        if number in PREEMPTION_SIGNALS or not is_ignored:
            original_handlers[number] = signal.signal(number, _on_signal)


def _on_signal(number: int, _frame: object) -> None:
    _received.append((number, time.monotonic()))


def received_signal() -> StopRequest | None:
    """Return the latest signal. One that cancels the run outranks any that asks for a save."""
    numbers = [number for number, _ in _received]
    numbers = [number for number in numbers if number in STOP_SIGNALS] or numbers
    return attribution.signal_request(numbers[-1]) if numbers else None


def is_near_time_limit(job: Job, now: float) -> bool:
    """Return whether a warning signal that arrives now is probably about the time limit."""
    return bool(job.running and job.end_time and job.end_time - now < _NEAR_TIME_LIMIT_SECONDS)


def explain_signal(request: RunResult, attempt: Attempt, job: Job, now: float) -> RunResult:
    """Give a signal the cause that the job's state shows, since the signal itself shows none."""
    if job.preempted:
        cause, reason = Cause.PREEMPTED, "preempted"
    elif job.reason == "TimeLimit":
        cause, reason = Cause.TIME_LIMIT, "the time limit was reached"
    elif job.restarts > attempt.restarts:
        cause, reason = Cause.SIGNAL, "Slurm requeued the job"
    elif is_near_time_limit(job, now):
        cause, reason = Cause.TIME_LIMIT, f"{max(job.end_time - now, 0):.0f} s from the time limit"
    else:
        return request
    return request._replace(cause=cause, reason=f"{reason} ({request.reason})")


def seconds_to_exit(job: Job | None, kill_wait: float, now: float, timeout: float | None) -> float:
    """Return how long the workers get to save and exit, after a signal at `now`."""
    until_killed, is_announced = math.inf, False
    if job and not job.running:
        until_killed, is_announced = kill_wait, True
    elif job and job.end_time:  # a preemption moves it to the end of the grace time
        until_killed = max(job.end_time - now, 0) + kill_wait
        is_announced = job.preempted or is_near_time_limit(job, now)
    if timeout is None:
        timeout = math.inf if is_announced else _DEFAULT_SHUTDOWN_SECONDS
    return min(timeout, until_killed * _WORKERS_SHARE)


def time_to_save(job: Job | None, longest_step: float) -> float:
    """Return when to save and exit without any signal, so as to be ahead of the time limit."""
    if not (job and job.end_time):
        return math.inf
    warning = _MIN_WARNING_SECONDS + 2 * longest_step
    return job.end_time - min(warning, (job.end_time - job.start_time) / 4)


class JobMonitor:
    """Caches the job's state for the leader. A thread of its own asks a possibly slow slurmctld."""

    def __init__(self, run: CurrentRun) -> None:
        self._run, self._job, self._kill_wait = run, run.job, _DEFAULT_KILL_WAIT
        self._queried_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "resurge-slurm")
        self._query: Future[None] | None = None

    @property
    def has_answer(self) -> bool:
        """Whether slurmctld has answered the last query."""
        return not self._query or self._query.done()

    def read_settings(self, on_answer: Callable[[SlurmSettings], None]) -> None:
        """Read KillWait in the background, since a wave of preemptions leaves no time for it."""

        def read() -> None:
            with suppress(SlurmError):
                settings = self._run.slurm.settings()
                if (seconds := settings.number("KillWait")) is not None:
                    self._kill_wait = seconds
                on_answer(settings)

        self._thread.submit(read)

    def start_query(self) -> None:
        """Have the job's state looked up, without waiting for the answer."""
        if self._run.attempt:
            self._query = self._thread.submit(self._look_up, self._run.attempt.job)

    def time_limit_request(self, longest_step: float) -> RunResult | None:
        """Return a request to exit if the limit is near. An admin can move it, so ask again."""
        is_due = time.time() > time_to_save(self._job, longest_step)
        max_age = 1 if is_due else _QUERY_INTERVAL_SECONDS
        if time.monotonic() - self._queried_at < max_age:
            return None
        if self.has_answer:  # or else slurmctld is slow, and the last answer must do
            self.start_query()
            self._wait(_QUERY_TIMEOUT_SECONDS)
        if (job := self._job) and time.time() > time_to_save(job, longest_step):
            left = max(job.end_time - time.time(), 0)
            return interrupted(Cause.TIME_LIMIT, f"{left:.0f} s from the time limit")
        return None

    def seconds_to_exit(self, number: int, age: float, timeout: float | None) -> float:
        """Return how long the workers get, counted from a signal that came `age` seconds ago."""
        job = self._job
        # Until Slurm has answered, a TERM may be the start of KillWait.
        if job and number == signal.SIGTERM and not self.has_answer:
            job = msgspec.structs.replace(job, state="COMPLETING")
        return seconds_to_exit(job, self._kill_wait, time.time() - age, timeout)

    def explain(self, request: RunResult) -> RunResult:
        """If the request is a signal, wait for Slurm to say why it was sent."""
        if not (request.cause is Cause.SIGNAL and (attempt := self._run.attempt)):
            return request
        if self.has_answer:
            self.start_query()
        self._wait(None)
        return explain_signal(request, attempt, self._job, time.time()) if self._job else request

    def _wait(self, timeout: float | None) -> None:
        if self._query:
            wait([self._query], timeout)

    def _look_up(self, job_id: int) -> None:
        self._job = self._run.query_job(job_id) or self._job
        self._queried_at = time.monotonic()


class GracefulShutdown:
    """Asks one generation to save and exit, and keeps its deadline. The leader's thread owns it."""

    def __init__(
        self,
        members: Membership,
        monitor: JobMonitor,
        timeout: float | None,
        script_signal: int | None = None,  # the only one on which the script saves
    ) -> None:
        self.pending: RunResult | None = None  # a request of the leader's own, as for a resize
        self._members, self._monitor, self._timeout = members, monitor, timeout
        self._script_signal, self._sent_signal = script_signal, 0
        self._forwarded_signal = 0  # that one, if it came from us alone
        self._timed_signal = 0  # the one that the deadline is counted from
        self._signal_time: float | None = None  # when that arrived, until Slurm has answered
        self._deadline = self._seconds = math.inf
        self._has_warned = bool(script_signal)

    def find_request(self, agents: Sequence[AgentStatus], scope: Scope) -> RunResult | None:
        """Return the highest-priority reason to stop. `scope` is that of a launcher's signal."""
        receivers = self._members.alive.values() if scope is Scope.JOB else agents
        signals = [signalled(agent.signalled, scope) for agent in receivers if agent.signalled]
        for worker in [] if signals else (w for agent in agents for w in agent.workers):
            if worker.signal and worker.signal != self._forwarded_signal:
                signals.append(signalled(attribution.signal_request(worker.signal)))
            elif worker.exit_code == EXIT_INTERRUPTED and not (
                self._sent_signal or worker.spike_step
            ):
                reason = f"rank {worker.rank} exited with {EXIT_INTERRUPTED}"
                self.pending = interrupted(Cause.UNKNOWN, reason)
        cancellation = next((result for result in signals if result.kind is Kind.FAILED), None)
        request = next(iter(signals), self.pending)
        if drain := next((agent.drained for agent in agents if agent.drained), None):
            scope = request.scope if request else Scope.NODES
            request = interrupted(drain.cause, drain.reason, scope)
        return cancellation or request

    def request_exit(self, request: RunResult, workers: Sequence[WorkerState]) -> bool:
        """Ask the workers to save and exit, and return whether their time has run out."""
        number = self._send_signal(request, workers)
        # A resize can wait for a long phase, but not for a rank that is stuck in its exit.
        if request.is_optional and not any(w.activity is WorkerActivity.EXITING for w in workers):
            return False
        deadline, seconds = self._update_deadline(number)
        if self._members.clock() <= deadline:
            self._warn_if_unhandled(workers, deadline)
            return False
        late = [worker for worker in workers if worker.exit_code is None]
        phase = next((worker.phase for worker in late if worker.phase), "")
        log.error(
            "%s did not save and exit within %.0f s%s",
            format_ranks([worker.rank for worker in late]),
            seconds,
            phase and f"; end the phase {phase!r} once checkpointer.is_asked_to_leave",
        )
        return True

    def _send_signal(self, request: RunResult, workers: Sequence[WorkerState]) -> int:
        """Publish `SaveAndExit` once, and again if a TERM follows. Return its signal."""
        received = [a.signalled.signal for a in self._members.alive.values() if a.signalled]
        received += [worker.signal for worker in workers]
        first = next((n for n in received if n in PREEMPTION_SIGNALS), WARNING_SIGNAL)
        number = signal.SIGTERM if signal.SIGTERM in received else self._sent_signal or first
        if not self._sent_signal:
            log.info("%s; asking all ranks to save and exit", request.reason)
        if number != self._sent_signal:
            self._sent_signal = number
            # A script without a Checkpointer is about to get it from us.
            sent = self._script_signal or number
            self._forwarded_signal = 0 if sent in received else sent
            self._members.publish(SaveAndExit(sent))
        return number

    def _update_deadline(self, number: int) -> tuple[float, float]:
        """Return the deadline, and the seconds that it gives from the signal on."""
        now = self._members.clock()
        if number != self._timed_signal:  # TERM after USR1 leaves less
            age = min((time.monotonic() - at for n, at in _received if n == number), default=0)
            self._timed_signal, self._signal_time = number, now - age
            self._monitor.start_query()
        if (since := self._signal_time) is None:
            return self._deadline, self._seconds
        is_final = self._monitor.has_answer
        seconds = self._monitor.seconds_to_exit(number, now - since, self._timeout)
        earliest = min((self._deadline, self._seconds), (since + seconds, seconds))
        if is_final:
            self._signal_time = None
            self._deadline, self._seconds = earliest
        return earliest

    def _warn_if_unhandled(self, workers: Sequence[WorkerState], deadline: float) -> None:
        """Warn once if the signal reached our default handler, since the script then has none."""
        unhandled = [
            w
            for w in workers
            if w.signal and w.activity is WorkerActivity.UNKNOWN and not w.exit_code
        ]
        if unhandled and not self._has_warned and deadline < math.inf:
            self._has_warned = True
            log.warning(
                "the script has no Checkpointer or Monitor yet and no handler for %s, so it will "
                "not save, and %s will be killed within %.0f s; add a Monitor, or handle that "
                "signal: save, and exit with 75",
                signal.Signals(unhandled[0].signal).name,
                format_ranks([worker.rank for worker in unhandled]),
                deadline - self._members.clock(),
            )


def has_nothing_to_save(
    request: RunResult, workers: Sequence[WorkerState], *, has_seen_a_step: bool
) -> bool:
    """Return whether the workers may as well be killed at once."""
    without_checkpointer = [w for w in workers if w.activity is WorkerActivity.UNKNOWN]
    return (
        # TERM reached our handler, not one of the script's own, before any Checkpointer.
        any(worker.signal == signal.SIGTERM for worker in without_checkpointer)
        or (has_seen_a_step and not any(worker.steps for worker in workers))
        or (request.is_optional and len(without_checkpointer) == len(workers))
    )
