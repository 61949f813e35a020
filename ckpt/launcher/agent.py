"""The agent that every launcher runs: it applies the leader's commands, and reports its workers."""

import os
import select
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import msgspec

from ckpt.launcher import preemption, protocol
from ckpt.launcher.attribution import LauncherExit, final_payloads, interrupted, signalled
from ckpt.launcher.coordination.membership import (
    LeadershipLost,
    Membership,
    StoreClient,
    await_exit,
)
from ckpt.launcher.coordination.rendezvous import RendezvousInfo
from ckpt.launcher.coordination.store import serve
from ckpt.launcher.detectors import TimeoutFactor
from ckpt.launcher.leader import Leader
from ckpt.launcher.options import LaunchOptions
from ckpt.launcher.protocol import CommandReply, StalenessTimer, StopRequest, SuspendAwareClock
from ckpt.launcher.reporter import JobReporter, Resubmitter
from ckpt.launcher.snapshots.node import NodeSnapshots
from ckpt.launcher.snapshots.peers import PeerCopier, SnapshotServer
from ckpt.launcher.topology import Topology, gpus_on_node
from ckpt.launcher.workers.compile_cache import CompileCacheSync
from ckpt.launcher.workers.group import WorkerGroup
from ckpt.runs.job_key import KEY_VARIABLE
from ckpt.transfer import RESUME_VARIABLE, SnapshotOffer
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.node.job_channel import CHECK_SIGNAL, read_eviction, request_check
from slurm_hooks.slurm.model import current_attempt

_POLL_MILLISECONDS = 500
_MIN_COMMAND_TIMEOUT_SECONDS = 600
# So that the leader, if it is alive, has given up on us before we give up on it.
_STORE_TIMEOUT_FACTOR = 1.5


class LauncherAgent:
    """Manages this launcher's workers. The main thread owns it, and only `_lead` runs elsewhere."""

    def __init__(
        self,
        options: LaunchOptions,
        topology: Topology,
        rendezvous: RendezvousInfo,
        workers: WorkerGroup,
        config: Config,
        resubmitter: Resubmitter,
    ) -> None:
        self._options, self._topology, self._rendezvous = options, topology, rendezvous
        self._workers, self._config, self._resubmitter = workers, config, resubmitter
        self._snapshots = NodeSnapshots(workers.buffers, options.peer_copy_rate)
        self._snapshot_endpoint, listener = rendezvous.address.listen()
        self._server = SnapshotServer(listener, rendezvous.transfer_secret, self._snapshots)
        node_store = None
        if topology.nodes > 1 and len(workers.status_blocks) * topology.tasks_per_node > 1:
            node_store, listener = rendezvous.address.listen()
            self._node_store = serve(node_store, listener.detach())
        self._copier: PeerCopier | None = None
        self._compile_cache = CompileCacheSync()
        self._clock, self._store_silence = SuspendAwareClock(), StalenessTimer()
        self._attempt = current_attempt()
        self._start: protocol.StartWorkers | None = None  # of the current generation
        self._started_at = 0.0
        self._is_needed = False  # it has ranks in the current generation
        self._workers_store: object = None
        self._leader: Future[None] | None = None
        self._step_canceller: JobReporter | None = None  # set if srun would not end by itself
        self._exit_code: int | None = None
        self._change_key: object = None
        self._endpoint, self._listener = rendezvous.address.listen()  # for the workers' next store
        # As under torchrun, the first workers find their store where the flags have said.
        is_static = options.rendezvous.endpoints and options.rendezvous.backend == "static"
        given = rendezvous.endpoint if rendezvous.server and is_static else None
        agent_id = int.from_bytes(os.urandom(6), "big") + 1
        rank, node = topology.requested_rank, config.node.slurm_name
        self._status = protocol.AgentStatus(
            id=agent_id,
            node=node,
            node_id=node if topology.srun_step else str(agent_id),
            tasks_per_node=topology.tasks_per_node,
            requested_rank=-1 if rendezvous.server and rank is None else rank,
            capacity=len(workers.status_blocks),
            gpus=gpus_on_node() or 0,
            master_endpoint=given or self._endpoint,
            snapshot_endpoint=self._snapshot_endpoint,
            node_store=node_store,
            switch=os.environ.get("SLURM_TOPOLOGY_ADDR", "").rpartition(".")[0],
        )
        self._client = StoreClient(
            rendezvous.connect,
            self._status,
            options.peer_timeout,
            is_server=bool(rendezvous.server),
            is_etcd=not rendezvous.endpoint,
        )

    def run(self) -> int:
        """Apply commands until the job ends, and return the exit code that all nodes share."""
        signal.signal(CHECK_SIGNAL, lambda *_: request_check(self._config.node))
        wakeups = select.poll()
        wakeups.register(self._client.wakeup_fd, select.POLLIN)
        wakeups.register(self._workers.wakeup_fd, select.POLLIN)
        try:
            while self._exit_code is None:
                for descriptor, _ in wakeups.poll(_POLL_MILLISECONDS):
                    os.eventfd_read(descriptor)
                while not self._client.commands.empty():
                    number, command = self._client.commands.get()
                    reply = self._apply(number, command) or CommandReply()
                    self._report(last_applied=number, reply=reply)
                self._report()
                if self._exit_code is None:
                    self._snapshots.relieve_memory()
                    self._check_for_exit()
        finally:
            self._workers.kill()
        self._deregister()
        self._compile_cache.close(self._exit_code)
        if self._leader and not self._has_lost_store():
            with suppress(Exception):  # the result is recorded; all that is left is cleaning up
                self._leader.result(2 * self._options.peer_timeout)
        if self._step_canceller:
            self._workers.close()
            self._step_canceller.cancel_srun_step()
        return self._exit_code

    def _apply(self, number: int, command: protocol.AnyCommand) -> CommandReply | None:
        workers = self._workers
        match command:
            case protocol.ClaimLeadership() if command.leader == self._status.id:
                self._leader = Future()
                # Not an executor, whose thread would hold up the exit.
                arguments = number, self._leader
                threading.Thread(None, self._lead, "resurge-leader", arguments, daemon=True).start()
            case protocol.StartWorkers():
                self._start_workers(number, command)
            case protocol.FlushSnapshot():
                return self._snapshots.write(command, self._status.id)
            case protocol.ReleaseWorkers():
                if command.drop_snapshot:
                    self._keep_only(None)
                workers.release(must_resume=command.must_resume)
            case protocol.SaveAndExit():
                workers.request_exit(command.signal)
            case protocol.DumpStacks():
                return CommandReply(stacks=workers.stacks(), collectives=workers.collectives())
            case protocol.KillWorkers():
                if self._copier:
                    self._copier.stop()
                workers.kill()
                self._workers_store = None
                return CommandReply(shards=self._snapshots.list_shards())
            case protocol.RequestHealthCheck() if command.agent_id == self._status.id:
                return CommandReply(has_node_agent=request_check(self._config.node))
            case protocol.Exit():
                self._exit_code = command.code
        return None

    def _start_workers(self, number: int, start: protocol.StartWorkers) -> None:
        earlier = self._start.assignments if self._start else []
        self._start, self._started_at = start, self._clock()
        self._attempt = start.attempt or self._attempt
        assignment = next((a for a in start.assignments if a.agent_id == self._status.id), None)
        self._is_needed = assignment is not None
        self._keep_only(start.snapshot, has_moved=earlier != start.assignments)
        if start.master_endpoint == self._endpoint:
            self._workers_store = serve(self._endpoint, self._listener.detach())
            self._endpoint, self._listener = self._rendezvous.address.listen()
        self._status = msgspec.structs.replace(self._status, master_endpoint=self._endpoint)
        # With a key for each generation, no message of the last one is valid.
        variables = {KEY_VARIABLE: self._rendezvous.key.for_workers(number)}
        secret = self._rendezvous.transfer_secret
        if start.snapshot:
            offer = SnapshotOffer(start.snapshot.snapshot_id, self._snapshot_endpoint, secret)
            variables[RESUME_VARIABLE] = msgspec.json.encode(offer).decode()
        self._compile_cache.start(start, assignment)
        self._workers.start(start, assignment, variables)
        if partner := start.partners.get(self._status.id):
            blocks, buffers = self._workers.status_blocks, self._workers.buffers
            self._copier = PeerCopier(blocks, buffers, self._status, partner, secret)

    def _keep_only(
        self, source: protocol.SnapshotSource | None, *, has_moved: bool = False
    ) -> None:
        """Discard every snapshot but the one that the workers resume from."""
        self._server.source = source
        self._snapshots.keep_only(
            source.snapshot_id if source else None,
            frees_own=not self._is_needed or self._workers.is_short_of_memory,
            frees_copies=has_moved or self._workers.is_short_of_memory,
        )

    def _lead(self, claim_number: int, outcome: "Future[None]") -> None:
        """Run the leader, in its own thread, and wake the main thread when it ends."""
        options = self._options
        save_timeout = options.hang_timeout * TimeoutFactor.SAVE
        try:
            reporter = JobReporter(self._config, self._resubmitter)
            while not self._client.last_sent:
                self._client.urgent_sent.wait()
            members = Membership(
                store=self._rendezvous.connect(),
                leader_id=self._status.id,
                last_command=claim_number,
                peer_timeout=options.peer_timeout,
                command_timeout=max(save_timeout, _MIN_COMMAND_TIMEOUT_SECONDS),
                wakeup=self._client.urgent_sent,
                on_loss=reporter.recorder.emit_loss,
                clock=SuspendAwareClock(),
                await_exit=partial(await_exit, self._rendezvous.transfer_secret),
            )
            with suppress(LeadershipLost):
                Leader(options, self._topology, self._rendezvous, members, reporter).run()
                if self._topology.srun_step and members.has_lost_any:
                    self._step_canceller = reporter
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)
        os.eventfd_write(self._client.wakeup_fd, 1)

    def _report(self, **changes: object) -> None:
        """Update this agent's status, and send it at once if the leader may have to act on it."""
        eviction = read_eviction(self._config.node, self._attempt) if self._attempt else None
        self._status = status = msgspec.structs.replace(
            self._status,
            workers=self._workers.poll(self._clock()),
            signalled=preemption.received_signal(),
            drained=eviction and StopRequest(eviction.cause or Cause.UNKNOWN, eviction.reason),
            leftovers=self._workers.leftovers(),
            **changes,
        )
        workers = [
            (w.exit_code, w.failure, w.signal, w.needs_flush, w.is_suspect) for w in status.workers
        ]
        key = status.last_applied, status.signalled, status.drained, status.has_exited, workers
        self._client.publish(status, is_urgent=key != self._change_key)
        self._change_key = key

    def _check_for_exit(self) -> None:
        """Exit without the leader's command: on a lost store, a local signal or a join timeout."""
        join_timeout = self._options.rendezvous.join_timeout
        if self._has_lost_store():
            self._workers.kill()
            self._exit_code = self._report_lost_store()
        elif self._leader and self._leader.done():
            self._leader.result()  # raises its error
            self._leader = None
        elif (request := self._status.signalled) and self._may_exit_alone():
            self._deregister()
            raise LauncherExit(signalled(request))
        elif not self._status.last_applied and self._clock() > join_timeout:
            raise ResurgeError(
                f"no leader at {self._rendezvous.endpoint} has answered in {join_timeout:g} s; "
                f"give every node the same --rdzv-id and {KEY_VARIABLE}"
            )

    def _may_exit_alone(self) -> bool:
        """Outside Slurm a signal is for this node, which exits once the job does not need it."""
        has_joined_step = self._topology.srun_step and self._status.last_applied
        is_gathering = self._leader and not self._start
        return not (self._is_needed or self._rendezvous.server or has_joined_step or is_gathering)

    def _has_lost_store(self) -> bool:
        client, timeout = self._client, self._options.peer_timeout * _STORE_TIMEOUT_FACTOR
        sent = client.last_sent and client.last_sent.heartbeat
        return bool(client.failure) or self._store_silence.seconds(sent, self._clock()) > timeout

    def _report_lost_store(self) -> int:
        """Nobody knows who else is left, so only the fallback reporter records the result."""
        store = "the job's first node" if self._rendezvous.endpoint else "etcd"
        if not self._start:
            problem = str(self._client.failure or "no answer").partition("\n")[0]
            raise LauncherExit(interrupted(Cause.RENDEZVOUS, f"cannot join {store}: {problem}"))
        result = interrupted(Cause.NODE_FAILURE, f"lost contact with {store}")
        if self._start.fallback_reporter == self._status.id:
            payloads = final_payloads(self._status.workers, time.time())
            reporter = JobReporter(self._config, self._resubmitter)
            if not reporter.recorder.has_loss_of(self._status.id):
                ran = self._clock() - self._started_at
                return reporter.report_end(result._replace(payloads=payloads, ran=ran))
        raise LauncherExit(result)

    def _deregister(self) -> None:
        """Tell the leader that this agent is exiting, so that it is not taken for lost."""
        self._report(has_exited=True)
        while not (self._client.is_closed.wait(0.1) or self._has_lost_store()):
            pass
