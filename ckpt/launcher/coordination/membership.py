"""Starting a new launcher on a node that has lost its own, but is still the job's.

Which launchers get workers, and which ranks. Pure.

The chair's end of the store: who is there, what they report, and the giving of orders.

A launcher's line to the others. Threads keep it up, since any call to a store can hang.
"""

import itertools
import math
import os
import queue
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ckpt.diagnosis.hangs import TrainingStage
from ckpt.launcher import topology as places
from ckpt.launcher.clock import StalenessTimer, SuspendAwareClock, backoff
from ckpt.launcher.coordination.rendezvous import RendezvousInfo
from ckpt.launcher.coordination.store import CoordinationStore
from ckpt.launcher.options import Options, Size
from ckpt.launcher.protocol import (
    AgentStatus,
    AnyCommand,
    ClaimLeadership,
    CommandReply,
    Exit,
    RankAssignment,
    decode_command,
    decode_status,
)
from ckpt.launcher.topology import Topology
from ckpt.runs.job_context import CurrentRun
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import SlurmError

HEARTBEAT_SECONDS = 1.0


class StoreClient:
    def __init__(self, meeting: RendezvousInfo, status: AgentStatus, peer_timeout: float) -> None:
        self.orders: queue.SimpleQueue[tuple[int, AnyCommand]] = queue.SimpleQueue()
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK)  # rings for each order
        self.has_reported = threading.Event()  # spares a chair in this process its polling
        self.is_closed = threading.Event()
        self.reported: AgentStatus | None = None
        self.failure: Exception | None = None
        self._meeting, self._status, self._peer_timeout = meeting, status, peer_timeout
        self._has_news, self._has_caught_up = threading.Event(), threading.Event()
        self._has_news.set()
        self._latest: tuple[int, AnyCommand] | None = None
        for work in (self._beat, self._listen):
            threading.Thread(target=self._run, args=[work], daemon=True).start()

    def publish(self, status: AgentStatus, *, is_news: bool) -> None:
        """News goes out at once, and anything else with the next beat."""
        self._status = status
        if is_news:
            self._has_news.set()

    def _run(self, work: Callable[[CoordinationStore], None]) -> None:
        try:
            work(self._meeting.connect())
        except Exception as error:
            self.failure = error
        os.eventfd_write(self.wakeup_fd, 1)

    def _beat(self, board: CoordinationStore) -> None:
        clock, stillness = SuspendAwareClock(), StalenessTimer()
        self._has_caught_up.wait()  # or it might be given a seat by an order that it then skips
        for beat in itertools.count():
            if is_news := self._has_news.wait(HEARTBEAT_SECONDS):
                self._has_news.clear()
            status = msgspec.structs.replace(self._status, heartbeat=beat)
            board.report(status.id, msgspec.json.encode(status), is_news=is_news)
            self.reported = status
            if is_news:
                self.has_reported.set()
            if status.has_exited:
                self.is_closed.set()
                return
            if self._latest and not self._meeting.store:
                number, order = self._latest
                text = board.status(order.leader)
                chair_beat = decode_status(text).heartbeat if text else None
                if stillness.seconds((order.leader, chair_beat), clock()) > self._peer_timeout:
                    self._convene(board, number + 1)

    def _listen(self, board: CoordinationStore) -> None:
        # A latecomer starts from the last order. In etcd that may be the end of an earlier job.
        number, order = 0, None
        while text := board.order(number + 1):
            number, order = number + 1, decode_command(text)
        self._has_caught_up.set()
        is_over = order is None or (isinstance(order, Exit) and not self._meeting.store)
        if is_over and (self._meeting.server or not self._meeting.store):
            self._convene(board, number + 1)
        for number in itertools.count(number + is_over):  # noqa: B020
            self._latest = _, order = number, decode_command(board.await_order(number))
            self.orders.put(self._latest)
            os.eventfd_write(self.wakeup_fd, 1)
            if isinstance(order, Exit):
                return

    def _convene(self, board: CoordinationStore, number: int) -> None:
        board.post(number, msgspec.json.encode(ClaimLeadership(leader=self._status.id)))


_TICK = 0.25
_ROLL_CALL_SECONDS = 3
_LEAST_ORDER_SECONDS = 600
# Reading a status takes a hundredth of this, which bounds the chair's share of a core.
_PAUSE_FOR_EACH_LAUNCHER = 0.0002


class LeadershipLost(Exception):
    """Another launcher has taken the chair."""


class Membership:
    def __init__(
        self,
        board: CoordinationStore,
        chair: int,
        number: int,
        options: Options,
        nudge: threading.Event,
        on_loss: Callable[[AgentStatus], None],
    ) -> None:
        self.board, self.leader, self.number = board, chair, number
        self.clock = SuspendAwareClock()
        self.known: dict[int, AgentStatus] = {}
        self.alive: dict[int, AgentStatus] = {}
        self._peer_timeout, self._nudge, self._on_loss = options.peer_timeout, nudge, on_loss
        self._order_timeout = max(options.hang_timeout * TrainingStage.SAVE, _LEAST_ORDER_SECONDS)
        self._stuck: dict[int, int] = {}  # as on a dead mount, with the order that each owes
        self._silence: dict[int, StalenessTimer] = defaultdict(StalenessTimer)
        self._news, self._read_at = object(), 0.0
        self._pauses = backoff(_TICK, _TICK)
        self._look()
        if number > 1:  # some of those in the store have died, perhaps long ago
            for launcher, status in self.known.items():
                self._silence[launcher] = StalenessTimer()
                self._silence[launcher].seconds(
                    status.heartbeat, _ROLL_CALL_SECONDS - self._peer_timeout
                )
            while self.clock() < _ROLL_CALL_SECONDS + HEARTBEAT_SECONDS:
                self.pause()

    @property
    def has_lost_any(self) -> bool:
        return any(not s.has_exited and s.id not in self.alive for s in self.known.values())

    def earlier_orders(self) -> Iterator[AnyCommand]:
        """Those of this job, from the last to the first."""
        for number in range(self.number, 0, -1):
            if not (text := self.board.order(number)):
                return
            if isinstance(order := decode_command(text), Exit):
                return
            yield order

    def post(self, order: AnyCommand) -> None:
        text = msgspec.json.encode(msgspec.structs.replace(order, leader=self.leader))
        if not self.board.post(self.number + 1, text):
            raise LeadershipLost
        self.number += 1
        self._pauses = backoff(0.001, _TICK)

    def command(self, order: AnyCommand) -> dict[int, CommandReply]:
        """Return once every launcher has obeyed, or is lost."""
        self.post(order)
        deadline = self.clock() + self._order_timeout
        while late := [
            status.id for status in self.alive.values() if status.last_applied < self.number
        ]:
            if self.clock() > deadline:
                self._stuck |= dict.fromkeys(late, self.number)
            self.pause()
        return {launcher: status.reply for launcher, status in self.alive.items()}

    def pause(self) -> None:
        """Until there is news, or a beat has passed."""
        while True:
            seconds = max(next(self._pauses), _PAUSE_FOR_EACH_LAUNCHER * len(self.known))
            if seconds == _TICK and len(self.known) == 1:  # our own launcher's news wakes us
                seconds = HEARTBEAT_SECONDS
            if self._nudge.wait(seconds):
                self._nudge.clear()
            if self._look():
                return

    def _look(self) -> bool:
        news, now = self.board.news(), self.clock()
        if news == self._news and now < self._read_at + HEARTBEAT_SECONDS - _TICK / 2:
            return False
        self._news, self._read_at = news, now
        self.known = {status.id: status for status in map(decode_status, self.board.statuses())}
        before = self.alive
        self.alive = {
            launcher: status
            for launcher, status in self.known.items()
            if self._silence[launcher].seconds(status.heartbeat, now) <= self._peer_timeout
            and status.last_applied >= self._stuck.get(launcher, 0)
            and not status.has_exited
        }
        for launcher in before.keys() - self.alive.keys():
            if launcher in self.known and not self.known[launcher].has_exited:
                self._on_loss(self.known[launcher])
        return True


def complete_nodes(launchers: Iterable[AgentStatus]) -> dict[str, list[AgentStatus]]:
    """Those whose launchers are all there, in the order that they have asked for."""
    nodes = defaultdict(list)
    for status in sorted(launchers, key=lambda s: math.inf if s.position is None else s.position):
        nodes[status.unit].append(status)
    return {
        unit: found[: found[0].tasks_per_node]
        for unit, found in nodes.items()
        if len(found) >= found[0].tasks_per_node
    }


def assign_ranks(
    launchers: Iterable[AgentStatus],
    before: Sequence[RankAssignment],
    size: Size,
    suspects: Collection[str] = (),
) -> list[RankAssignment]:
    """Empty if too few nodes are left. A node keeps its ranks, whose state is in its memory."""
    nodes = complete_nodes(
        status for status in launchers if not (status.drained or status.signalled)
    )
    seated = dict.fromkeys(seat.unit for seat in before)
    free = sorted((unit for unit in nodes if unit not in seated), key=suspects.__contains__)
    chosen = []
    for unit in seated:
        has_better = unit in suspects and free and free[0] not in suspects
        if unit in nodes and not has_better:
            chosen.append(unit)
        elif free:
            chosen.append(free.pop(0))
            free += [unit] * (unit in nodes)
    chosen = (chosen + free)[: size.most]
    if len(chosen) < size.least:
        return []
    seats, rank = [], 0
    for node_rank, unit in enumerate(chosen):
        first, local_size = rank, sum(status.capacity for status in nodes[unit])
        for status in nodes[unit]:
            seats.append(RankAssignment(status.id, unit, node_rank, rank, rank - first, local_size))
            rank += status.capacity
    return seats


_FIRST_PAUSE, _LONGEST_PAUSE = 5, 600
_PARTING_SECONDS = 5
# These describe the chair's own task, and srun would take them for wishes.
_OF_THIS_TASK = ("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_NTASKS_PER")


@dataclass
class _Invitation:
    due: float
    pause: float = _FIRST_PAUSE
    srun: "subprocess.Popen[bytes] | None" = None


class LauncherRespawner:
    def __init__(self, place: Topology, roster: Membership, run: CurrentRun) -> None:
        """`place` is that of a latecomer."""
        self._place, self._roster, self._run = place, roster, run
        self._invitations: dict[str, _Invitation] = {}

    @property
    def has_run(self) -> bool:
        """Whether any launcher has had to be replaced."""
        return bool(self._invitations)

    def poll(self, now: float) -> None:
        roster = self._roster
        if not self._place.step or len(roster.known) == len(roster.alive):
            return
        known = {status.node for status in roster.known.values() if status.tasks_per_node == 1}
        for node in known - {status.node for status in roster.alive.values()}:
            invitation = self._invitations.setdefault(node, _Invitation(now + _FIRST_PAUSE))
            if now < invitation.due or (invitation.srun and invitation.srun.poll() is None):
                continue
            invitation.pause = min(invitation.pause * 2, _LONGEST_PAUSE)
            invitation.due = now + invitation.pause
            with suppress(SlurmError, OSError):
                invitation.srun = self._invite(node)

    def close(self) -> None:
        for invitation in self._invitations.values():
            with suppress(subprocess.TimeoutExpired):
                if invitation.srun:
                    invitation.srun.wait(_PARTING_SECONDS)

    def _invite(self, node: str) -> "subprocess.Popen[bytes] | None":
        slurm = self._run.slurm
        job = slurm.job(self._run.attempt.job) if self._run.attempt else None
        if not (job and job.running and node in job.hosts):
            return None
        log.info("starting a new launcher on %s", node)
        options = ["--overlap", "--no-kill", "--quiet", "--nodes=1", "--ntasks=1", "--export=ALL"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_OF_THIS_TASK)}
        environment[places.TOPOLOGY_VARIABLE] = msgspec.json.encode(self._place).decode()
        launcher = [sys.executable, *sys.orig_argv[1:]]
        return subprocess.Popen(
            [slurm.command("srun"), *options, f"--nodelist={node}", *launcher],
            env=slurm.environment(environment),
            stdin=subprocess.DEVNULL,
            stderr=sys.stderr,
        )
