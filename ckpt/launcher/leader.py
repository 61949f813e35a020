"""The launcher that decides for all: gather, start, watch, halt, and start again or end.

One start of the workers, as the chair sees it: from their first instant to a verdict.

Why the workers of a round are to save and leave, and how long they get.

What the chair keeps from one round to the next.
"""

import math
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckpt.diagnosis.hangs import (
    STOPPED,
    StackGroup,
    find_culprit,
    format_ranks,
    group_stacks,
    is_in_debugger,
)
from ckpt.diagnosis.stragglers import Straggler
from ckpt.ipc import PREEMPTION_SIGNALS, WARNING_SIGNAL, WorkerPhase
from ckpt.launcher import preemption as launcher_signals
from ckpt.launcher.attribution import (
    LauncherExit,
    RunResult,
    Scope,
    attribute_failure,
    blame_cuda_startup,
    first_failure,
    interrupted,
    node_unusable,
    signal_request,
    signalled,
)
from ckpt.launcher.coordination.membership import (
    LauncherRespawner,
    Membership,
    assign_ranks,
    complete_nodes,
)
from ckpt.launcher.detectors import HangDetector, StragglerDetector, show_stacks
from ckpt.launcher.options import Options
from ckpt.launcher.protocol import (
    AgentStatus,
    DumpStacks,
    Exit,
    KillWorkers,
    RankAssignment,
    ReleaseWorkers,
    ReportProgress,
    RequestHealthCheck,
    SaveAndExit,
    ShardInfo,
    StartWorkers,
    WorkerState,
    ending,
    resources,
)
from ckpt.launcher.reporter import JobReporter, announce
from ckpt.launcher.snapshot_flush import flush_snapshot
from ckpt.launcher.topology import Topology
from ckpt.runs import retry
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import CheckpointInfo, Resources, RetryInfo, SlowRank
from slurm_hooks.core.units import format_duration


@dataclass
class Office:
    options: Options
    place: Topology
    roster: Membership
    clerk: JobReporter
    hang_watch: HangDetector
    revival: LauncherRespawner
    serves_store: bool
    suspects: set[str] = field(default_factory=set)  # nodes to do without, if we can
    unusable: set[str] = field(default_factory=set)  # and those to shrink for, if we may
    moved_ranks: set[int] = field(default_factory=set)

    def seat(self, before: Sequence[RankAssignment], *also_suspect: str) -> list[RankAssignment]:
        suspects = self.suspects.union(also_suspect)
        launchers, size = self.roster.alive.values(), self.place.size
        usable = (status for status in launchers if status.unit not in self.unusable)
        return assign_ranks(usable, before, size, suspects) or assign_ranks(
            launchers, before, size, suspects
        )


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
        office, chair = self._office, self._roster.known[self._roster.leader]
        # Slurm's signals are meant for the job. Elsewhere, one node may be told to go.
        heard, scope = seated, Scope.NODES
        if office.place.step or (chair.signalled and office.serves_store):
            heard, scope = list(self._roster.alive.values()), Scope.JOB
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
        received = [s.signalled.signal for s in self._roster.alive.values() if s.signalled]
        received += [worker.signal for worker in workers]
        others = (number for number in received if number in PREEMPTION_SIGNALS)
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
            format_ranks([worker.rank for worker in late]),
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
                format_ranks([worker.rank for worker in deaf]),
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


# How long a rank that has only lost its peer waits for that peer's own error.
_SECONDS_FOR_THE_CAUSE = 2


class Generation:
    def __init__(
        self, office: Office, seats: Sequence[RankAssignment], *, is_halted: bool = False
    ) -> None:
        self.assignments, self._is_halted = seats, is_halted
        self._office, self._roster = office, office.roster
        self._pace = StragglerDetector(office.options.peak_tflops)
        self._departure = GracefulShutdown(office)
        self._hang: RunResult | None = None
        self._failed_at = math.inf
        self._noticed = 0.0  # that the round must end
        self._began, self._ran = self._roster.clock(), 0.0
        self._has_met_debugger = False
        self._warned: set[tuple[int, bool]] = set()

    @property
    def workers(self) -> list[WorkerState]:
        return [worker for status in self._seated() for worker in status.workers]

    def watch(self) -> None:
        """Return when the workers have exited, or should be killed."""
        while not (self._is_halted or self._is_over()):
            self._roster.pause()
        self._notice()
        self._ran = self._roster.clock() - self._began

    def verdict(self) -> RunResult:
        """Once the workers are halted."""
        self._report_pace(is_last=True)
        asked = self._office.clerk.explain(self._departure.reason(self._seated()))
        verdict = attribute_failure(self._seated(), self._lost(), asked, self._hang)
        drained = (status for status in self._seated() if status.drained)
        blamed = next(iter([*drained, *self._lost()]), verdict.culprit)
        return verdict._replace(payloads=ending(self.workers, self._noticed, blamed), ran=self._ran)

    def request_to_end(self) -> RunResult | None:
        """A signal or the time limit, if one has asked the whole job to leave."""
        asked = self._departure.reason(self._seated())
        return asked if asked and asked.scope is Scope.JOB else None

    def mind_time_limit(self) -> None:
        """For a wait between two rounds."""
        self._departure.wish = self._time_limit() or self._departure.wish

    def _notice(self) -> None:
        self._noticed = self._noticed or time.time()

    def _seated(self) -> list[AgentStatus]:
        living = self._roster.alive
        return [living[seat.launcher] for seat in self.assignments if seat.launcher in living]

    def _lost(self) -> list[AgentStatus]:
        roster = self._roster
        return [
            roster.known[s.launcher] for s in self.assignments if s.launcher not in roster.alive
        ]

    def _is_over(self) -> bool:
        workers, now = self.workers, self._roster.clock()
        if self._lost() or all(worker.exit_code is not None for worker in workers):
            return True
        if any(worker.has_failed for worker in workers):
            self._notice()
            self._failed_at = min(self._failed_at, now)
            failure = first_failure(self._seated())
            return (
                not (failure and failure.is_secondary)
                or now > self._failed_at + _SECONDS_FOR_THE_CAUSE
            )
        if how := self._office.hang_watch.poll(workers):
            noticed, self._hang = time.time(), self._diagnose_hang(how)
            if self._hang:
                self._noticed = self._noticed or noticed
                return True
        self._report_pace(is_last=False)
        self._office.revival.poll(now)
        departure = self._departure
        if not departure.wish or departure.wish.is_optional:
            time_limit = self._time_limit() if any(w.activity.is_open for w in workers) else None
            departure.wish = time_limit or departure.wish or self._move(workers)
        asked = departure.reason(self._seated())
        if asked:
            self._notice()
        return bool(asked and departure.press(asked, lambda: self.workers))

    def _time_limit(self) -> RunResult | None:
        left = self._office.clerk.seconds_until_time_limit(self._office.hang_watch.longest_step)
        if left is None:
            return None
        return interrupted(Cause.TIME_LIMIT, f"{max(left, 0):.0f} s from the time limit")

    def _move(self, workers: Sequence[WorkerState]) -> RunResult | None:
        """To more nodes, or to quicker ones."""
        office = self._office
        if any(worker.activity > WorkerPhase.PHASE for worker in workers):
            return None  # they are finishing
        has_room = self.assignments[-1].node_rank + 1 < office.place.size.most
        if has_room and len(seats := office.seat(self.assignments)) > len(self.assignments):
            reason = f"growing to {seats[-1].node_rank + 1} nodes"
            return interrupted(Cause.RESIZED, reason, Scope.NODES)
        straggler = self._pace.straggler(workers)
        return self._deal_with(straggler) if straggler else None

    def _deal_with(self, straggler: Straggler) -> RunResult | None:
        office, (rank, ratio, should_move) = self._office, straggler
        status = self._host_of(rank)
        reason = f"rank {rank} on {status.node} takes {ratio:.1f} times the median for its own work"
        if (rank, should_move) not in self._warned:
            self._warned.add((rank, should_move))
            warning = reason + "; asking for a check of the node" * should_move
            log.warning("%s", warning)
            office.clerk.note(Kind.TROUBLE, warning, Cause.STRAGGLER, [SlowRank(rank, ratio)])
            if should_move:
                self._roster.post(RequestHealthCheck(status.id))
        # A rank that is slow on a second node too has more to do, as a pipeline's stage may.
        if not should_move or rank in office.moved_ranks:
            return None
        if any(seat.unit == status.unit for seat in office.seat(self.assignments, status.unit)):
            return None
        office.moved_ranks.add(rank)
        return interrupted(Cause.STRAGGLER, reason, Scope.NODES, status)

    def _diagnose_hang(self, how: str) -> RunResult | None:
        """None if it is no hang after all."""
        replies = self._roster.command(DumpStacks()).values()
        groups = group_stacks(reply.stacks for reply in replies)
        if debugged := next((group for group in groups if is_in_debugger(group.stack)), None):
            if not self._has_met_debugger:
                log.info("%s: in a debugger, which is no hang", format_ranks(debugged.ranks))
            self._has_met_debugger = True
            self._office.hang_watch.excuse(self.workers)
            return None
        show_stacks(groups)
        culprit = find_culprit({r: calls for x in replies for r, calls in x.collectives.items()})
        if culprit:
            how = f"{culprit.reason}; {how}"
            if not groups[0].stack.startswith(STOPPED):  # it knows better than the stacks do
                rank = culprit.ranks[0]
                stack = next((group.stack for group in groups if rank in group.ranks), "")
                groups = [StackGroup(stack, culprit.ranks)]
        if not groups:
            return interrupted(Cause.HANG, how, Scope.WORKERS)
        odd, place = groups[0], groups[0].stack.partition("\n")[0]
        if len(groups) == 1 and 1 < len(odd.ranks) == len(self.workers):
            return interrupted(Cause.HANG, f"{how}; all ranks are at {place}", Scope.WORKERS)
        status = self._host_of(odd.ranks[0])
        others = f", like {len(odd.ranks) - 1} more" if len(odd.ranks) > 1 else ""
        reason = f"rank {odd.ranks[0]} on {status.node} hangs{others}: {place}; {how}"
        return interrupted(Cause.HANG, reason, Scope.WORKERS, status)

    def _host_of(self, rank: int) -> AgentStatus:
        seat = next(seat for seat in reversed(self.assignments) if seat.first_rank <= rank)
        return self._roster.known[seat.launcher]

    def _report_pace(self, *, is_last: bool) -> None:
        workers = self.workers
        if report := workers and self._pace.report(workers[0], len(workers), is_last=is_last):
            sentence, payloads = report
            log.info("%s", sentence)
            self._office.clerk.note(Kind.PACE, sentence, payloads=payloads)


# A failing GPU kills its worker a moment before the agent has drained the node.
_NOTICE_SECONDS = 1
# The driver can take this long to free the memory of a process that has gone.
_RELEASE_SECONDS = 50
# Workers that ran for so long had got past the start of CUDA.
_START_UP_SECONDS = 300


class Leader:
    def __init__(self, office: Office, address_file: Path | None) -> None:
        self._office, self._roster, self._clerk = office, office.roster, office.clerk
        self._address_file = address_file
        self._variables = office.clerk.variables(office.options.rendezvous.id)
        self._restarts = self._failures = 0
        self._must_resume = self._has_had_oom_kill = False
        self._offers: dict[int, list[ShardInfo]] = {}

    def preside(self) -> None:
        try:
            self._office.hang_watch.start(len(self._clerk.past().stalled(Cause.HANG)))
            current = self._take_over() or self._open()
            while True:
                current = self._follow(current)
        except LauncherExit as ended:
            verdict = ended.verdict
        is_buried = bool(self._restarts or any(self._office.options.logs.redirects.values()))
        if verdict.kind is Kind.STOPPED:
            log.error("not starting: %s", verdict.reason)
            self._adjourn(verdict.exit_code)
        else:
            is_upset = (
                self._has_had_oom_kill or self._roster.has_lost_any or self._office.revival.has_run
            )
            self._adjourn(
                self._clerk.conclude(verdict, show_traceback=is_buried, may_upset_srun=is_upset)
            )

    def _take_over(self) -> Generation | None:
        """The round that a lost chair has left, unless all of its launchers are gone too."""
        since: set[type] = set()
        living = self._roster.alive
        for order in self._roster.earlier_orders():
            if isinstance(order, ReleaseWorkers | StartWorkers):
                self._must_resume |= order.must_resume
            if isinstance(order, StartWorkers):
                if not any(seat.launcher in living for seat in order.assignments):
                    self._must_resume = False
                    return None
                self._variables, self._restarts = order.variables, order.restarts
                self._failures = order.failures
                if ReleaseWorkers not in since:
                    self._roster.command(ReleaseWorkers(must_resume=self._must_resume))
                return Generation(self._office, order.assignments, is_halted=KillWorkers in since)
            since.add(type(order))
        return None

    def _open(self) -> Generation:
        seats = self._gather()
        if len(complete_nodes(self._roster.known.values())) >= self._office.place.nodes:
            self._withdraw_address()
        if objection := self._clerk.objection_to_starting():
            raise LauncherExit(RunResult(Kind.STOPPED, None, objection, 1))
        self._clerk.note_start(self._describe(seats), self._size(seats))
        self._start(seats)
        self._roster.command(ReleaseWorkers())
        return Generation(self._office, seats)

    def _gather(self) -> list[RankAssignment]:
        roster, place, wish = self._roster, self._office.place, self._office.options.rendezvous
        arrived, last_arrival = 0, 0.0
        while True:
            heard = roster.alive.values() if place.step else [roster.known[roster.leader]]
            if request := next((status.signalled for status in heard if status.signalled), None):
                raise LauncherExit(self._clerk.explain(signalled(request)) or signalled(request))
            nodes, now = len(complete_nodes(roster.alive.values())), roster.clock()
            if nodes > arrived:
                arrived, last_arrival = nodes, now
            if nodes >= place.nodes or now > last_arrival + wish.last_call_timeout:
                if seats := self._office.seat([]):
                    return seats
                drains = (status.drained for status in roster.alive.values() if status.drained)
                if drain := next(drains, None):
                    raise LauncherExit(interrupted(drain.cause, drain.reason))
            if now > wish.join_timeout:
                reason = (
                    f"only {nodes} of {place.size.least} nodes arrived in {wish.join_timeout:g} s; "
                    "check that all are started alike, and reach this one"
                )
                raise LauncherExit(interrupted(Cause.RENDEZVOUS, reason)._replace(ran=now))
            roster.pause()

    def _follow(self, current: Generation) -> Generation:
        """See a round to its end, and return the next."""
        roster, office = self._roster, self._office
        current.watch()
        self._offers = {i: reply.shards for i, reply in roster.command(KillWorkers()).items()}
        saved_step = max((worker.saved_step for worker in current.workers), default=-1)
        self._clerk.note_progress(saved_step, has_trained=office.hang_watch.has_seen_a_step)
        self._must_resume |= saved_step >= 0
        if current.request_to_end():  # before slurmctld is asked why, which can take the grace time
            self._rescue()
        verdict = self._judge(current)
        if verdict.kind is Kind.FINISHED:
            self._rescue()
            raise LauncherExit(verdict)
        decision = self._decide(verdict, current)
        self._has_had_oom_kill |= verdict.cause is Cause.HOST_OOM
        if (
            decision != retry.RetryDecision(retry.RetryAction.RESTART)
            or verdict.cause is Cause.HOST_OOM
        ):
            # Only now is it worth waiting: for the snapshot, which is progress, and for a drain.
            self._rescue()
            self._await_drain(verdict)
            verdict = self._judge(current)
            decision = self._decide(verdict, current)
        if decision.action is retry.RetryAction.RESTART and (
            news := self._wait(current, verdict, decision.delay)
        ):
            self._rescue()
            verdict, decision = news, self._decide(news, current)._replace(delay=0)
        if decision.action is retry.RetryAction.RESTART:
            return self._restart(verdict, current, decision.delay)
        # For an interruption the clerk asks the policy again, as it does wherever one ends.
        raise LauncherExit(
            verdict.with_decision(decision) if verdict.kind is Kind.FAILED else verdict
        )

    def _judge(self, current: Generation) -> RunResult:
        verdict = current.verdict()
        if not (
            verdict.classification and verdict.classification.is_cuda_startup and verdict.culprit
        ):
            return verdict
        past = self._clerk.past()
        failures = (earlier.failure for earlier in past.retries)
        has_run = any(f.cause is Cause.GPU_FAULT or f.ran > _START_UP_SECONDS for f in failures)
        return blame_cuda_startup(
            verdict,
            has_worked=past.sees_checkpoints or has_run,
            may_have_gpus=bool(verdict.culprit.gpus or not self._clerk.run.job),
        )

    def _decide(self, verdict: RunResult, current: Generation) -> retry.RetryDecision:
        office, culprit, allowed = self._office, verdict.culprit, self._office.options.max_restarts
        if culprit and verdict.cause in (Cause.GPU_FAULT, Cause.NODE_FAILURE, Cause.STRAGGLER):
            office.suspects.add(culprit.unit)
            if verdict.is_node_unusable:
                office.unusable.add(culprit.unit)
        past, seats = self._clerk.past(), office.seat(current.assignments)
        is_counted = allowed is not None and verdict.scope is Scope.WORKERS
        means = retry.RetryOptions(
            can_restart=bool(seats) and verdict.scope is not Scope.JOB,
            can_resubmit=self._clerk.can_come_back,
            can_replace_node=bool(culprit and all(seat.unit != culprit.unit for seat in seats)),
            restarts_left=max((allowed or 0) - self._failures, 0) if is_counted else None,
        )
        return retry.decide_retry(past, verdict.failure, means, self._clerk.limits)

    def _await_drain(self, verdict: RunResult) -> None:
        if not (culprit := verdict.culprit):
            return
        reply = self._roster.command(RequestHealthCheck(culprit.id)).get(culprit.id)
        deadline = self._roster.clock() + _NOTICE_SECONDS * bool(reply and reply.has_node_agent)
        while self._roster.clock() < deadline and not self._roster.known[culprit.id].drained:
            self._roster.pause()

    def _wait(self, current: Generation, verdict: RunResult, delay: float) -> RunResult | None:
        """Sit out the backoff, and wait for the old workers' GPU memory to be freed.

        Return the new verdict, if something stands in the way of the restart.
        """
        roster, began = self._roster, self._roster.clock()
        if delay:
            waiting = f"waiting {format_duration(delay)} before restart {self._restarts + 1}"
            announce(waiting, verdict)
            self._clerk.note(
                Kind.WAITING,
                f"{waiting}: {verdict.reason}",
                verdict.cause,
                [RetryInfo(delay=delay)],
            )
        has_announced = False
        while True:
            seats = self._office.seat(current.assignments)
            if current.request_to_end() or not seats:
                return current.verdict()._replace(ran=0)
            waited, launchers = roster.clock() - began, (roster.known[s.launcher] for s in seats)
            blocked = next((status for status in launchers if status.leftovers), None)
            if not (blocked and (held := blocked.leftovers)):
                if waited >= delay:
                    return None
            elif waited >= max(delay, _RELEASE_SECONDS):
                reason = f"on {blocked.node}, {held.reason} after {waited:.0f} s; {verdict.reason}"
                return node_unusable(blocked, held.cause, reason, verdict)
            elif waited >= max(delay, 1) and not has_announced:
                log.info("waiting to restart, since on %s %s", blocked.node, held.reason)
                has_announced = True
            current.mind_time_limit()
            roster.pause()

    def _restart(self, verdict: RunResult, current: Generation, delay: float) -> Generation:
        seats = self._office.seat(current.assignments)
        self._restarts += 1
        self._failures += verdict.scope is Scope.WORKERS
        where = "in place" if seats == current.assignments else f"with {self._describe(seats)}"
        announce(f"restart {self._restarts}, {one_line(where)}", verdict)
        # The snapshot is written while the new workers start. Their Checkpointer waits for it.
        self._start(seats)
        self._rescue()
        this = retry.Retry(verdict.failure, self._clerk.history().saved_step or 0, delay)
        if verdict.culprit:
            self._roster.post(RequestHealthCheck(verdict.culprit.id))
        payloads = [this.payload, self._size(seats), *verdict.payloads]
        self._clerk.note(
            Kind.RESTARTED, f"restarted {where}: {verdict.reason}", verdict.cause, payloads
        )
        past = self._clerk.past()  # which has that event written before their first step can be
        self._roster.command(ReleaseWorkers(must_resume=self._must_resume))
        self._office.hang_watch.start(len(past.stalled(Cause.HANG)))
        return Generation(self._office, seats)

    def _start(self, seats: list[RankAssignment]) -> None:
        roster = self._roster
        own = roster.known[roster.leader].unit
        others = (status.id for status in roster.alive.values() if status.unit != own)
        order = StartWorkers(
            restarts=self._restarts,
            assignments=seats,
            world_size=self._world_size(seats),
            venue=roster.known[seats[0].launcher].venue,
            fallback_reporter=next(others, None),
            variables=self._variables,
            failures=self._failures,
            must_resume=self._must_resume,
        )
        roster.post(order)

    def _rescue(self) -> None:
        offers, self._offers = self._offers, {}
        if rescued := flush_snapshot(self._roster, offers):
            step, directory = rescued
            reason = f"saved step {step} from the workers' memory"
            log.info("%s", reason)
            self._clerk.note(
                Kind.SAVED, reason, payloads=[CheckpointInfo(step, one_line(directory))]
            )
            self._must_resume = True

    def _adjourn(self, code: int) -> None:
        """Last of all, because `srun --kill-on-bad-exit` kills every launcher when one exits."""
        roster = self._roster
        self._withdraw_address()
        roster.post(Exit(code))
        while roster.alive:  # the store may go when we do
            roster.pause()
        self._office.revival.close()
        roster.board.clear()

    def _withdraw_address(self) -> None:
        if self._address_file:
            self._address_file.unlink(missing_ok=True)

    def _world_size(self, seats: Sequence[RankAssignment]) -> int:
        return seats[-1].first_rank + self._roster.known[seats[-1].launcher].capacity

    def _size(self, seats: Sequence[RankAssignment]) -> Resources:
        return resources(self._world_size(seats), self._roster.alive.values(), seats)

    def _describe(self, seats: Sequence[RankAssignment]) -> str:
        ranks = self._world_size(seats)
        nodes = {seat.unit: self._roster.known[seat.launcher].node for seat in seats}
        return f"{ranks} rank{'s' * (ranks > 1)} on {', '.join(nodes.values())}"
