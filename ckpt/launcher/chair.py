"""The launcher that decides for all: gather, start, watch, halt, and start again or end."""

from collections.abc import Sequence
from pathlib import Path

from ckpt.launcher.clerk import announce
from ckpt.launcher.figures import gpus
from ckpt.launcher.messages import (
    Exit,
    KillWorkers,
    RankAssignment,
    ReleaseWorkers,
    RequestHealthCheck,
    ShardInfo,
    StartWorkers,
)
from ckpt.launcher.office import Office
from ckpt.launcher.rescue import flush_snapshot
from ckpt.launcher.round import Generation
from ckpt.launcher.seating import whole_nodes
from ckpt.launcher.verdict import (
    LauncherExit,
    RunResult,
    Scope,
    blame_cuda_startup,
    interrupted,
    signalled,
    unusable,
)
from ckpt.runs import retry
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.durations import format_duration
from slurm_hooks.core.events import Figures, Kind, one_line
from slurm_hooks.core.log import log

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
        living = self._roster.living
        for order in self._roster.earlier_orders():
            if isinstance(order, ReleaseWorkers | StartWorkers):
                self._must_resume |= order.must_resume
            if isinstance(order, StartWorkers):
                if not any(seat.launcher in living for seat in order.seats):
                    self._must_resume = False
                    return None
                self._variables, self._restarts = order.variables, order.restarts
                self._failures = order.failures
                if ReleaseWorkers not in since:
                    self._roster.command(ReleaseWorkers(must_resume=self._must_resume))
                return Generation(self._office, order.seats, is_halted=KillWorkers in since)
            since.add(type(order))
        return None

    def _open(self) -> Generation:
        seats = self._gather()
        if len(whole_nodes(self._roster.known.values())) >= self._office.place.nodes:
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
            heard = roster.living.values() if place.step else [roster.known[roster.chair]]
            if request := next((status.signalled for status in heard if status.signalled), None):
                raise LauncherExit(self._clerk.explain(signalled(request)) or signalled(request))
            nodes, now = len(whole_nodes(roster.living.values())), roster.clock()
            if nodes > arrived:
                arrived, last_arrival = nodes, now
            if nodes >= place.nodes or now > last_arrival + wish.last_call_timeout:
                if seats := self._office.seat([]):
                    return seats
                drains = (status.drained for status in roster.living.values() if status.drained)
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
        self._offers = {i: reply.shares for i, reply in roster.command(KillWorkers()).items()}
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
        raise LauncherExit(verdict.ending_by(decision) if verdict.kind is Kind.FAILED else verdict)

    def _judge(self, current: Generation) -> RunResult:
        verdict = current.verdict()
        if not (verdict.clue and verdict.clue.is_cuda_startup and verdict.culprit):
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
        past, seats = self._clerk.past(), office.seat(current.seats)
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
        deadline = self._roster.clock() + _NOTICE_SECONDS * bool(reply and reply.has_agent)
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
                Kind.WAITING, f"{waiting}: {verdict.reason}", verdict.cause, delay=delay
            )
        has_announced = False
        while True:
            seats = self._office.seat(current.seats)
            if current.request_to_end() or not seats:
                return current.verdict()._replace(ran=0)
            waited, launchers = roster.clock() - began, (roster.known[s.launcher] for s in seats)
            blocked = next((status for status in launchers if status.leftovers), None)
            if not (blocked and (held := blocked.leftovers)):
                if waited >= delay:
                    return None
            elif waited >= max(delay, _RELEASE_SECONDS):
                reason = f"on {blocked.node}, {held.reason} after {waited:.0f} s; {verdict.reason}"
                return unusable(blocked, held.cause, reason, verdict)
            elif waited >= max(delay, 1) and not has_announced:
                log.info("waiting to restart, since on %s %s", blocked.node, held.reason)
                has_announced = True
            current.mind_time_limit()
            roster.pause()

    def _restart(self, verdict: RunResult, current: Generation, delay: float) -> Generation:
        seats = self._office.seat(current.seats)
        self._restarts += 1
        self._failures += verdict.scope is Scope.WORKERS
        where = "in place" if seats == current.seats else f"with {self._describe(seats)}"
        announce(f"restart {self._restarts}, {one_line(where)}", verdict)
        # The snapshot is written while the new workers start. Their Checkpointer waits for it.
        self._start(seats)
        self._rescue()
        this = retry.Retry(verdict.failure, self._clerk.history().saved_step or 0, delay)
        if verdict.culprit:
            self._roster.post(RequestHealthCheck(verdict.culprit.id))
        figures = this.figures | self._size(seats) | (verdict.figures or {})
        self._clerk.note(
            Kind.RESTARTED, f"restarted {where}: {verdict.reason}", verdict.cause, **figures
        )
        past = self._clerk.past()  # which has that event written before their first step can be
        self._roster.command(ReleaseWorkers(must_resume=self._must_resume))
        self._office.hang_watch.start(len(past.stalled(Cause.HANG)))
        return Generation(self._office, seats)

    def _start(self, seats: list[RankAssignment]) -> None:
        roster = self._roster
        own = roster.known[roster.chair].unit
        others = (status.id for status in roster.living.values() if status.unit != own)
        order = StartWorkers(
            restarts=self._restarts,
            seats=seats,
            world_size=self._world_size(seats),
            venue=roster.known[seats[0].launcher].venue,
            deputy=next(others, None),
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
            self._clerk.note(Kind.SAVED, reason, step=step, directory=one_line(directory))
            self._must_resume = True

    def _adjourn(self, code: int) -> None:
        """Last of all, because `srun --kill-on-bad-exit` kills every launcher when one exits."""
        roster = self._roster
        self._withdraw_address()
        roster.post(Exit(code))
        while roster.living:  # the store may go when we do
            roster.pause()
        self._office.revival.close()
        roster.board.clear()

    def _withdraw_address(self) -> None:
        if self._address_file:
            self._address_file.unlink(missing_ok=True)

    def _world_size(self, seats: Sequence[RankAssignment]) -> int:
        return seats[-1].first_rank + self._roster.known[seats[-1].launcher].capacity

    def _size(self, seats: Sequence[RankAssignment]) -> Figures:
        return {"ranks": self._world_size(seats)} | gpus(self._roster.living.values(), seats)

    def _describe(self, seats: Sequence[RankAssignment]) -> str:
        ranks = self._world_size(seats)
        nodes = {seat.unit: self._roster.known[seat.launcher].node for seat in seats}
        return f"{ranks} rank{'s' * (ranks > 1)} on {', '.join(nodes.values())}"
