"""One start of the workers, as the chair sees it: from their first instant to a verdict."""

import math
import time
from collections.abc import Sequence

from ckpt.diagnosis.flight_recorder import find_culprit
from ckpt.diagnosis.hangs import STOPPED, Group, group_stacks, is_in_debugger, name_ranks
from ckpt.diagnosis.pace import Straggler
from ckpt.launcher.departure import GracefulShutdown
from ckpt.launcher.figures import ending
from ckpt.launcher.messages import (
    AgentStatus,
    DumpStacks,
    RankAssignment,
    RequestHealthCheck,
    WorkerState,
)
from ckpt.launcher.office import Office
from ckpt.launcher.verdict import RunResult, Scope, attribute_failure, first_failure, interrupted
from ckpt.launcher.watch import StragglerDetector, show_stacks
from ckpt.training.slot import WorkerPhase
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Kind
from slurm_hooks.core.log import log

# How long a rank that has only lost its peer waits for that peer's own error.
_SECONDS_FOR_THE_CAUSE = 2


class Generation:
    def __init__(
        self, office: Office, seats: Sequence[RankAssignment], *, is_halted: bool = False
    ) -> None:
        self.seats, self._is_halted = seats, is_halted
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
        return verdict._replace(figures=ending(self.workers, self._noticed, blamed), ran=self._ran)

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
        living = self._roster.living
        return [living[seat.launcher] for seat in self.seats if seat.launcher in living]

    def _lost(self) -> list[AgentStatus]:
        roster = self._roster
        return [roster.known[s.launcher] for s in self.seats if s.launcher not in roster.living]

    def _is_over(self) -> bool:
        workers, now = self.workers, self._roster.clock()
        if self._lost() or all(worker.exit_code is not None for worker in workers):
            return True
        if any(worker.has_failed for worker in workers):
            self._notice()
            self._failed_at = min(self._failed_at, now)
            failure = first_failure(self._seated())
            return (
                not (failure and failure.is_echo) or now > self._failed_at + _SECONDS_FOR_THE_CAUSE
            )
        if how := self._office.hang_watch.look(workers):
            noticed, self._hang = time.time(), self._diagnose_hang(how)
            if self._hang:
                self._noticed = self._noticed or noticed
                return True
        self._report_pace(is_last=False)
        self._office.revival.look(now)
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
        has_room = self.seats[-1].node_rank + 1 < office.place.size.most
        if has_room and len(seats := office.seat(self.seats)) > len(self.seats):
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
            office.clerk.note(Kind.TROUBLE, warning, Cause.STRAGGLER, rank=rank, ratio=ratio)
            if should_move:
                self._roster.post(RequestHealthCheck(status.id))
        # A rank that is slow on a second node too has more to do, as a pipeline's stage may.
        if not should_move or rank in office.moved_ranks:
            return None
        if any(seat.unit == status.unit for seat in office.seat(self.seats, status.unit)):
            return None
        office.moved_ranks.add(rank)
        return interrupted(Cause.STRAGGLER, reason, Scope.NODES, status)

    def _diagnose_hang(self, how: str) -> RunResult | None:
        """None if it is no hang after all."""
        replies = self._roster.command(DumpStacks()).values()
        groups = group_stacks(reply.stacks for reply in replies)
        if debugged := next((group for group in groups if is_in_debugger(group.stack)), None):
            if not self._has_met_debugger:
                log.info("%s: in a debugger, which is no hang", name_ranks(debugged.ranks))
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
                groups = [Group(stack, culprit.ranks)]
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
        seat = next(seat for seat in reversed(self.seats) if seat.first_rank <= rank)
        return self._roster.known[seat.launcher]

    def _report_pace(self, *, is_last: bool) -> None:
        workers = self.workers
        if report := workers and self._pace.report(workers[0], len(workers), is_last=is_last):
            sentence, figures = report
            log.info("%s", sentence)
            self._office.clerk.note(Kind.PACE, sentence, None, **figures)
