"""Why the workers of a round are to save and leave, and how long they get."""

import math
import signal
from collections.abc import Callable, Sequence

from ckpt.diagnosis.hangs import name_ranks
from ckpt.launcher import signals as launcher_signals
from ckpt.launcher.messages import AgentStatus, ReportProgress, SaveAndExit, WorkerState
from ckpt.launcher.office import Office
from ckpt.launcher.verdict import RunResult, Scope, interrupted, signal_request, signalled
from ckpt.training.leaving import LEAVE_SIGNALS, WARNING_SIGNAL
from ckpt.training.slot import WorkerPhase
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Kind
from slurm_hooks.core.log import log

_TERM = signal.SIGTERM


class GracefulShutdown:
    def __init__(self, office: Office) -> None:
        self.wish: RunResult | None = None  # a reason of the chair's own
        self._office, self._roster = office, office.roster
        self._signal_sent = self._passed_on = self._timed_signal = 0
        self._deadline = self._seconds = math.inf
        self._unanswered_since: float | None = None  # a signal about which Slurm has been asked
        self._has_warned = False

    def reason(self, seated: Sequence[AgentStatus]) -> RunResult | None:
        """The weightiest one."""
        office, chair = self._office, self._roster.known[self._roster.chair]
        # Slurm's signals are meant for the job. Elsewhere, one node may be told to go.
        heard, scope = seated, Scope.NODES
        if office.place.step or (chair.signalled and office.serves_store):
            heard, scope = list(self._roster.living.values()), Scope.JOB
        signals = [signalled(status.signalled, scope) for status in heard if status.signalled]
        for worker in [] if signals else (w for status in seated for w in status.workers):
            if worker.signal and worker.signal != self._passed_on:
                signals.append(signalled(signal_request(worker.signal)))
            elif worker.exit_code == EXIT_INTERRUPTED and not self._signal_sent:
                reason = f"rank {worker.rank} exited with {EXIT_INTERRUPTED}"
                self.wish = interrupted(Cause.UNKNOWN, reason)
        ending = next((verdict for verdict in signals if verdict.kind is Kind.FAILED), None)
        asked = next(iter(signals), self.wish)
        if drain := next((status.drained for status in seated if status.drained), None):
            scope = asked.scope if asked else Scope.NODES
            asked = interrupted(drain.cause, drain.reason, scope)
        return ending or asked

    def press(self, asked: RunResult, look: Callable[[], Sequence[WorkerState]]) -> bool:
        """Ask the workers to leave. Return whether there is no use in waiting any longer."""
        if asked.kind is Kind.FAILED:
            return True
        if self._has_nothing_to_wait_for(asked, look()):
            self._roster.command(
                ReportProgress()
            )  # they may have begun to train since their last status
            if self._has_nothing_to_wait_for(asked, look()):
                return True
        workers = look()
        received = [s.signalled.signal for s in self._roster.living.values() if s.signalled]
        received += [worker.signal for worker in workers]
        others = (number for number in received if number in LEAVE_SIGNALS)
        number = _TERM if _TERM in received else self._signal_sent or next(others, WARNING_SIGNAL)
        if not self._signal_sent:
            log.info("%s; asking all ranks to save and leave", asked.reason)
        if number != self._signal_sent:
            self._signal_sent = number
            # A script without a Checkpointer is about to get it from us.
            self._passed_on = 0 if number in received else number
            self._roster.post(SaveAndExit(number))
        # A resize can wait for a long phase, but not for a rank that is stuck in its exit.
        can_wait = asked.is_optional and not any(w.activity is WorkerPhase.LEFT for w in workers)
        deadline, seconds = (math.inf, math.inf) if can_wait else self._time(number)
        if self._roster.clock() <= deadline:
            self._warn_if_ignored(workers, deadline)
            return False
        late = [worker for worker in workers if worker.exit_code is None]
        phase = next((worker.phase for worker in late if worker.phase), "")
        log.error(
            "%s did not leave within %.0f s%s",
            name_ranks([worker.rank for worker in late]),
            seconds,
            phase and f"; end the phase {phase!r} once checkpointer.is_asked_to_leave",
        )
        return True

    def _time(self, number: int) -> tuple[float, float]:
        """Return the deadline, and the seconds that it gives from the signal on."""
        clerk, now = self._office.clerk, self._roster.clock()
        if number != self._timed_signal:  # TERM after USR1 leaves less
            self._timed_signal = number
            self._unanswered_since = now - launcher_signals.seconds_since(number)
            clerk.ask_about_signal()
        if (since := self._unanswered_since) is None:
            return self._deadline, self._seconds
        is_known, given = clerk.has_answer, self._office.options.shutdown_timeout
        # Until Slurm has answered, a TERM may be the start of KillWait.
        seconds = clerk.seconds_to_leave(given, now - since, may_be_killed=number == _TERM)
        earliest = min((self._deadline, self._seconds), (since + seconds, seconds))
        if is_known:
            self._unanswered_since, (self._deadline, self._seconds) = None, earliest
        return earliest

    def _warn_if_ignored(self, workers: Sequence[WorkerState], deadline: float) -> None:
        """The signal has reached the launcher's own handler, so the script has none."""
        deaf = [
            w for w in workers if w.signal and w.activity is WorkerPhase.UNKNOWN and not w.exit_code
        ]
        if deaf and not self._has_warned and deadline < math.inf:
            self._has_warned = True
            log.warning(
                "the script has no Checkpointer yet and no handler for %s, so it will not save, "
                "and %s will be killed within %.0f s; handle that signal: save, and exit with 75",
                signal.Signals(deaf[0].signal).name,
                name_ranks([worker.rank for worker in deaf]),
                deadline - self._roster.clock(),
            )

    def _has_nothing_to_wait_for(self, asked: RunResult, workers: Sequence[WorkerState]) -> bool:
        unknown = [worker for worker in workers if worker.activity is WorkerPhase.UNKNOWN]
        return (
            # TERM reached our handler, not one of the script's own, before any Checkpointer.
            any(worker.signal == _TERM for worker in unknown)
            or (self._office.hang_watch.has_seen_a_step and not any(w.steps for w in workers))
            or (asked.is_optional and len(unknown) == len(workers))
        )
