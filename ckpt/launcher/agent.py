"""What every launcher does: carry out the chair's orders, and report how its workers are."""

import os
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ckpt.launcher import preemption
from ckpt.launcher.attribution import LauncherExit, interrupted, signalled
from ckpt.launcher.clock import StalenessTimer, SuspendAwareClock
from ckpt.launcher.coordination.membership import (
    LauncherRespawner,
    LeadershipLost,
    Membership,
    StoreClient,
)
from ckpt.launcher.coordination.rendezvous import RendezvousInfo
from ckpt.launcher.coordination.store import serve
from ckpt.launcher.detectors import HangDetector
from ckpt.launcher.leader import Leader, Office
from ckpt.launcher.options import Options
from ckpt.launcher.protocol import (
    AgentStatus,
    AnyCommand,
    ClaimLeadership,
    CommandReply,
    DumpStacks,
    Exit,
    FlushSnapshot,
    KillWorkers,
    ReleaseWorkers,
    RequestHealthCheck,
    SaveAndExit,
    StartWorkers,
    StopRequest,
    ending,
)
from ckpt.launcher.reporter import JobReporter, Resubmitter
from ckpt.launcher.snapshot_flush import NodeSnapshots
from ckpt.launcher.topology import Topology, gpus_on_node
from ckpt.launcher.workers.group import WorkerGroup
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.node.job_channel import ask_for_check, read_eviction
from slurm_hooks.slurm.model import current_attempt

_TICK_MILLISECONDS = 500
# So that the chair, if it is alive, has given up on us before we give up on it.
_TIMES_THE_CHAIRS_PATIENCE = 1.5


@dataclass(frozen=True)
class Launch:
    options: Options
    place: Topology
    config: Config
    resubmitter: Resubmitter


class LauncherAgent:
    def __init__(self, launch: Launch, meeting: RendezvousInfo, workers: WorkerGroup) -> None:
        self._launch, self._meeting, self._workers = launch, meeting, workers
        self._memory = NodeSnapshots(workers.buffers)
        self._clock, self._silence = SuspendAwareClock(), StalenessTimer()
        self._attempt = current_attempt()
        self._start: StartWorkers | None = None
        self._started_at = 0.0
        self._is_needed = False  # it has workers, or holds their snapshot
        self._workers_store: object = None
        self._chairing: Future[None] | None = None
        self._exit_code: int | None = None
        self._cancel_step: Callable[[], None] | None = None
        self._gist: object = None
        place, node, own = launch.place, launch.config.node.slurm_name, _random_id()
        venue, self._listener = meeting.address.listen()
        # As under torchrun, the first workers find their store where the flags have said.
        wish = launch.options.rendezvous
        is_given = meeting.server and wish.endpoints and wish.backend == "static"
        self._venue = venue
        self._status = AgentStatus(
            id=own,
            node=node,
            unit=node if place.step else str(own),
            tasks_per_node=place.tasks_per_node,
            position=-1 if meeting.server and place.position is None else place.position,
            capacity=len(workers.status_blocks),
            gpus=gpus_on_node() or 0,
            venue=meeting.store if is_given and meeting.store else venue,
        )
        self._link = StoreClient(meeting, self._status, launch.options.peer_timeout)

    def run(self) -> int:
        """Return the exit code, which is the same on every node that stays to the end."""
        bells = select.poll()
        for bell in (self._link.wakeup_fd, self._workers.wakeup_fd):
            bells.register(bell, select.POLLIN)
        try:
            while self._exit_code is None:
                for bell, _ in bells.poll(_TICK_MILLISECONDS):
                    os.read(bell, 8)
                while not self._link.orders.empty():
                    number, order = self._link.orders.get()
                    self._report(
                        last_applied=number, reply=self._obey(number, order) or CommandReply()
                    )
                self._report()
                self._check_lines()
        finally:
            self._workers.kill()
        self._say_goodbye()
        if self._chairing and not self._is_cut_off():
            with suppress(Exception):  # the verdict is in; all that is left is tidying up
                self._chairing.result(2 * self._launch.options.peer_timeout)
        if self._cancel_step and self._exit_code == EXIT_INTERRUPTED:
            self._workers.close()
            self._cancel_step()
        return self._exit_code

    def _obey(self, number: int, order: AnyCommand) -> CommandReply | None:
        match order:
            case ClaimLeadership() if order.leader == self._status.id:
                self._chairing = _in_background(lambda: self._preside(number), self._link.wakeup_fd)
            case StartWorkers():
                self._begin(order)
            case FlushSnapshot():
                return self._memory.write(order)
            case ReleaseWorkers():
                self._is_needed = self._workers.are_running
                self._memory.settle(keep=self._is_needed and not self._workers.is_short_of_memory)
                self._workers.release(must_resume=order.must_resume)
            case SaveAndExit():
                self._workers.request_exit(order.signal)
            case DumpStacks():
                return CommandReply(
                    stacks=self._workers.stacks(), collectives=self._workers.collectives()
                )
            case KillWorkers():
                self._workers.kill()
                self._workers_store = None
                return CommandReply(shards=self._memory.offer())
            case RequestHealthCheck() if order.launcher == self._status.id:
                return CommandReply(has_node_agent=ask_for_check(self._launch.config.node))
            case Exit():
                self._exit_code = order.code
        return None

    def _begin(self, start: StartWorkers) -> None:
        self._start, self._started_at = start, self._clock()
        seat = next((seat for seat in start.assignments if seat.launcher == self._status.id), None)
        self._is_needed |= seat is not None
        if start.venue == self._venue:
            self._workers_store = serve(self._venue, self._listener.detach())
            self._venue, self._listener = self._meeting.address.listen()
        self._status = msgspec.structs.replace(self._status, venue=self._venue)
        self._workers.start(start, seat)

    def _preside(self, number: int) -> None:
        launch, meeting = self._launch, self._meeting
        options, clerk = launch.options, JobReporter(launch.config, launch.resubmitter)
        while not self._link.reported:
            self._link.has_reported.wait()
        board, nudge = meeting.connect(), self._link.has_reported
        roster = Membership(board, self._status.id, number, options, nudge, clerk.note_loss)
        latecomer = msgspec.structs.replace(launch.place, position=None, store=meeting.store)
        revival = LauncherRespawner(latecomer, roster, clerk.run)
        office = Office(
            options,
            launch.place,
            roster,
            clerk,
            HangDetector(options),
            revival,
            bool(meeting.server),
        )
        with suppress(LeadershipLost):
            Leader(office, meeting.address_file).preside()
            if launch.place.step and roster.has_lost_any:
                self._cancel_step = clerk.cancel_step

    def _report(self, **changes: object) -> None:
        node = self._launch.config.node
        notice = read_eviction(node, self._attempt) if self._attempt else None
        self._status = status = msgspec.structs.replace(
            self._status,
            workers=self._workers.poll(self._clock()),
            signalled=preemption.received_signal(),
            drained=notice and StopRequest(notice.cause or Cause.UNKNOWN, notice.reason),
            leftovers=self._workers.leftovers(),
            **changes,
        )
        workers = [(w.exit_code, w.failure, w.signal) for w in status.workers]
        gist = status.last_applied, status.signalled, status.drained, status.has_exited, workers
        self._link.publish(status, is_news=gist != self._gist)
        self._gist = gist

    def _check_lines(self) -> None:
        if self._exit_code is not None:
            return
        if self._is_cut_off():
            self._workers.kill()
            self._exit_code = self._give_up()
        elif self._chairing and self._chairing.done():
            self._chairing.result()
            self._chairing = None
        elif (request := self._status.signalled) and self._may_go():
            self._say_goodbye()
            raise LauncherExit(signalled(request))
        elif not self._status.last_applied and self._clock() > self._join_timeout:
            raise ResurgeError(
                f"nobody at {self._meeting.store} has answered in {self._join_timeout:g} s; "
                "give every node the same --rdzv-id"
            )

    @property
    def _join_timeout(self) -> float:
        return self._launch.options.rendezvous.join_timeout

    def _may_go(self) -> bool:
        """Outside Slurm a signal is for this node, which leaves once it is not needed."""
        is_bound = self._meeting.server or (self._launch.place.step and self._status.last_applied)
        return not (self._is_needed or is_bound or (self._chairing and not self._start))

    def _is_cut_off(self) -> bool:
        patience = self._launch.options.peer_timeout * _TIMES_THE_CHAIRS_PATIENCE
        beat = self._link.reported and self._link.reported.heartbeat
        return bool(self._link.failure) or self._silence.seconds(beat, self._clock()) > patience

    def _give_up(self) -> int:
        """Nobody knows who else is left, so the deputy alone speaks for the attempt."""
        store = "the job's first node" if self._meeting.store else "etcd"
        verdict = interrupted(Cause.NODE_FAILURE, f"lost contact with {store}")
        if not self._start:
            problem = str(self._link.failure or "no answer").partition("\n")[0]
            raise LauncherExit(interrupted(Cause.RENDEZVOUS, f"cannot join {store}: {problem}"))
        if self._start.fallback_reporter == self._status.id:
            noticed = time.time()
            clerk = JobReporter(self._launch.config, self._launch.resubmitter)
            if not clerk.has_given_up_on(self._status.id):
                payloads = ending(self._status.workers, noticed)
                ran = self._clock() - self._started_at
                return clerk.conclude(verdict._replace(payloads=payloads, ran=ran))
        raise LauncherExit(verdict)

    def _say_goodbye(self) -> None:
        self._report(has_exited=True)
        while not (self._link.is_closed.wait(0.1) or self._is_cut_off()):
            pass


def _random_id() -> int:
    return int.from_bytes(os.urandom(6), "big") + 1


def _in_background(work: Callable[[], None], doorbell: int) -> "Future[None]":
    """In a thread that does not hold up the exit, as an executor's would."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)
        os.eventfd_write(doorbell, 1)

    threading.Thread(target=run, name="resurge-chair", daemon=True).start()
    return future
