"""Membership: heartbeats, leader election, rank assignment, and replacing lost launchers.

`StoreClient` is each agent's end of the coordination store, and `Membership` is the leader's.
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

from ckpt.launcher import protocol
from ckpt.launcher.options import Endpoint, NodeRange
from ckpt.launcher.protocol import AgentStatus, AnyCommand, CoordinationStore, RankAssignment
from ckpt.launcher.topology import TOPOLOGY_VARIABLE, Topology
from ckpt.runs.job_context import CurrentRun
from ckpt.runs.job_key import KEY_VARIABLE, JobKey
from ckpt.transfer import Connection, Hold
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import SlurmError

_HEARTBEAT_SECONDS = 1.0
_POLL_SECONDS = 0.25
# Reading a status takes a hundredth of this, which bounds the leader's share of a core.
_POLL_SECONDS_PER_AGENT = 0.0002
# A leader that takes over gives the other agents this long to show a heartbeat.
_TAKEOVER_SECONDS = 3

_FIRST_RESPAWN_DELAY, _MAX_RESPAWN_DELAY = 5, 600
_SRUN_EXIT_SECONDS = 5
# These describe the leader's own task, and a new srun would take them for options.
_TASK_VARIABLES = ("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_NTASKS_PER")


class StoreClient:
    """Sends an agent's heartbeats, receives commands, and claims leadership when it is vacant.

    Two threads of its own do so, each with its own connection, since a call to a store can hang.
    """

    def __init__(
        self,
        connect: Callable[[], CoordinationStore],
        status: AgentStatus,
        peer_timeout: float,
        *,
        is_server: bool,
        is_etcd: bool,
    ) -> None:
        self.commands: queue.SimpleQueue[tuple[int, AnyCommand]] = queue.SimpleQueue()
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK)  # readable after each command
        self.urgent_sent = threading.Event()  # spares a leader in this process its polling
        self.is_closed = threading.Event()
        self.last_sent: AgentStatus | None = None
        self.failure: Exception | None = None
        self._connect, self._status, self._peer_timeout = connect, status, peer_timeout
        self._is_server, self._is_etcd = is_server, is_etcd
        self._is_urgent, self._has_caught_up = threading.Event(), threading.Event()
        self._is_urgent.set()
        self._latest: tuple[int, AnyCommand] | None = None
        for loop in (self._heartbeat_loop, self._command_loop):
            threading.Thread(target=self._run, args=[loop], daemon=True).start()

    def publish(self, status: AgentStatus, *, is_urgent: bool) -> None:
        """Send a status: at once if it is urgent, or else with the next heartbeat."""
        self._status = status
        if is_urgent:
            self._is_urgent.set()

    def _run(self, loop: Callable[[CoordinationStore], None]) -> None:
        try:
            loop(self._connect())
        except Exception as error:
            self.failure = error
        os.eventfd_write(self.wakeup_fd, 1)

    def _heartbeat_loop(self, store: CoordinationStore) -> None:
        clock, leader_silence = protocol.SuspendAwareClock(), protocol.StalenessTimer()
        self._has_caught_up.wait()  # or it might get ranks from a command that it then skips
        for heartbeat in itertools.count():
            if is_urgent := self._is_urgent.wait(_HEARTBEAT_SECONDS):
                self._is_urgent.clear()
            status = msgspec.structs.replace(self._status, heartbeat=heartbeat)
            store.put_status(status.id, msgspec.json.encode(status), is_urgent=is_urgent)
            self.last_sent = status
            if is_urgent:
                self.urgent_sent.set()
            if status.has_exited:
                self.is_closed.set()
                return
            if self._latest and self._is_etcd:  # a TCPStore is lost along with its leader
                number, command = self._latest
                text = store.get_status(command.leader)
                seen = command.leader, protocol.decode_status(text).heartbeat if text else None
                if leader_silence.seconds(seen, clock()) > self._peer_timeout:
                    self._claim_leadership(store, number + 1)

    def _command_loop(self, store: CoordinationStore) -> None:
        # A late agent starts from the last command. In etcd that may be the end of an earlier job.
        last, command = 0, None
        while text := store.get_command(last + 1):
            last, command = last + 1, protocol.decode_command(text)
        self._has_caught_up.set()
        is_vacant = command is None or (isinstance(command, protocol.Exit) and self._is_etcd)
        if is_vacant and (self._is_server or self._is_etcd):
            self._claim_leadership(store, last + 1)
        for number in itertools.count(last + 1 if is_vacant else last):
            command = protocol.decode_command(store.wait_for_command(number))
            self._latest = number, command
            self.commands.put(self._latest)
            os.eventfd_write(self.wakeup_fd, 1)
            if isinstance(command, protocol.Exit):
                return

    def _claim_leadership(self, store: CoordinationStore, number: int) -> None:
        claim = protocol.ClaimLeadership(leader=self._status.id)
        store.put_command(number, msgspec.json.encode(claim))


class LeadershipLost(Exception):
    """Another agent has become the leader."""


@dataclass
class Membership:
    """Tracks which agents are alive, and sends them commands. The leader's thread owns it."""

    store: CoordinationStore
    leader_id: int
    last_command: int  # at first, the number of this leader's ClaimLeadership
    peer_timeout: float
    command_timeout: float
    wakeup: threading.Event  # set when the leader's own agent has sent an urgent status
    on_loss: Callable[[AgentStatus], None]
    clock: Callable[[], float]  # starts at 0
    await_exit: Callable[[Endpoint], bool]  # blocks, as the function of that name does

    def __post_init__(self) -> None:
        self.known: dict[int, AgentStatus] = {}
        self.alive: dict[int, AgentStatus] = {}
        self._watched: set[int] = set()
        self._ended: set[int] = set()  # those whose process is known to be gone
        self._stuck: dict[int, int] = {}  # as on a dead mount, with the command that each owes
        self._silence = defaultdict[int, protocol.StalenessTimer](protocol.StalenessTimer)
        self._revision, self._read_at = object(), 0.0
        self._delays = protocol.backoff(_POLL_SECONDS, _POLL_SECONDS)
        self._refresh()
        if self.last_command > 1:  # some of those in the store have died, perhaps long ago
            for agent in self.known.values():
                timer = self._silence[agent.id] = protocol.StalenessTimer()
                timer.seconds(agent.heartbeat, _TAKEOVER_SECONDS - self.peer_timeout)
            while self.clock() < _TAKEOVER_SECONDS + _HEARTBEAT_SECONDS:
                self.wait_for_update()

    @property
    def has_lost_any(self) -> bool:
        """Whether an agent has gone silent without exiting."""
        return any(not a.has_exited and a.id not in self.alive for a in self.known.values())

    def earlier_commands(self) -> Iterator[AnyCommand]:
        """Yield this job's commands, the newest first."""
        for number in range(self.last_command, 0, -1):
            text = self.store.get_command(number)
            if not text or isinstance(command := protocol.decode_command(text), protocol.Exit):
                return
            yield command

    def publish(self, command: AnyCommand) -> None:
        """Append a command to the log, or raise `LeadershipLost`."""
        text = msgspec.json.encode(msgspec.structs.replace(command, leader=self.leader_id))
        if not self.store.put_command(self.last_command + 1, text):
            raise LeadershipLost
        self.last_command += 1
        self._delays = protocol.backoff(0.001, _POLL_SECONDS)

    def publish_and_wait(self, command: AnyCommand) -> dict[int, protocol.CommandReply]:
        """Publish a command, and return the replies once every agent has applied it or is lost."""
        self.publish(command)
        deadline = self.clock() + self.command_timeout
        while late := [a.id for a in self.alive.values() if a.last_applied < self.last_command]:
            if self.clock() > deadline:
                self._stuck |= dict.fromkeys(late, self.last_command)
            self.wait_for_update()
        return {agent.id: agent.reply for agent in self.alive.values()}

    def wait_for_update(self) -> None:
        """Wait for an urgent status, or for one heartbeat's time, and read all statuses."""
        while True:
            seconds = max(next(self._delays), _POLL_SECONDS_PER_AGENT * len(self.known))
            if seconds == _POLL_SECONDS and len(self.known) == 1:  # our own agent wakes us
                seconds = _HEARTBEAT_SECONDS
            if self.wakeup.wait(seconds):
                self.wakeup.clear()
            if self._refresh():
                return

    def _refresh(self) -> bool:
        """Read the statuses if any may have changed, and return whether they were read."""
        revision, now = self.store.revision(), self.clock()
        is_recent = now < self._read_at + _HEARTBEAT_SECONDS - _POLL_SECONDS / 2
        ended = set(self._ended)  # before the statuses, which show whether they exited on purpose
        if revision == self._revision and is_recent and ended.isdisjoint(self.alive):
            return False
        self._revision, self._read_at = revision, now
        self.known = {a.id: a for a in map(protocol.decode_status, self.store.statuses())}
        were_alive = self.alive
        self.alive = {
            agent.id: agent
            for agent in self.known.values()
            if self._silence[agent.id].seconds(agent.heartbeat, now) <= self.peer_timeout
            and agent.last_applied >= self._stuck.get(agent.id, 0)
            and not (agent.has_exited or agent.id in ended)
        }
        for agent_id in self.alive.keys() - self._watched - {self.leader_id}:
            self._watched.add(agent_id)
            threading.Thread(target=self._watch, args=[self.alive[agent_id]], daemon=True).start()
        for agent_id in were_alive.keys() - self.alive.keys():
            if (agent := self.known.get(agent_id)) and not agent.has_exited:
                self.on_loss(agent)
        return True

    def _watch(self, agent: AgentStatus) -> None:
        if agent.snapshot_endpoint and self.await_exit(agent.snapshot_endpoint):
            self._ended.add(agent.id)
            self.wakeup.set()


def await_exit(secret: str, launcher: Endpoint) -> bool:
    """Block until a launcher's process has ended. Return False if that cannot be seen from here.

    The kernel closes a dead process's connections at once. A node that loses its power or its
    network closes nothing, and is noticed by its heartbeat.
    """
    has_connected = False
    while True:
        try:
            connection = Connection.to(launcher, secret)
        except OSError as error:
            return has_connected and isinstance(error, ConnectionError)
        with connection, suppress(OSError):
            connection.call(Hold())
            has_connected = True
            connection.stream.settimeout(None)
            connection.stream.recv(1)
        if not has_connected:
            return False


def complete_nodes(agents: Iterable[AgentStatus]) -> dict[str, list[AgentStatus]]:
    """Group agents by node, in their requested order, without nodes that lack some of theirs."""
    nodes = defaultdict(list)
    for agent in sorted(agents, key=_requested_order):
        nodes[agent.node_id].append(agent)
    return {
        node_id: tasks[: tasks[0].tasks_per_node]
        for node_id, tasks in nodes.items()
        if len(tasks) >= tasks[0].tasks_per_node
    }


def _requested_order(agent: AgentStatus) -> float:
    return math.inf if agent.requested_rank is None else agent.requested_rank


def assign_ranks(
    agents: Iterable[AgentStatus],
    previous: Sequence[RankAssignment],
    size: NodeRange,
    suspects: Collection[str] = (),
) -> list[RankAssignment]:
    """Choose the nodes that train, and their ranks. Return nothing if too few nodes are left.

    A node keeps its previous ranks, whose state is in its memory. A suspect yields to a spare.
    """
    nodes = complete_nodes(agent for agent in agents if not (agent.drained or agent.signalled))
    in_use = dict.fromkeys(assignment.node_id for assignment in previous)
    free = sorted((node for node in nodes if node not in in_use), key=suspects.__contains__)
    chosen = []
    for node in in_use:
        has_better = node in suspects and free and free[0] not in suspects
        if node in nodes and not has_better:
            chosen.append(node)
        elif free:
            chosen.append(free.pop(0))
            if node in nodes:
                free.append(node)
    chosen = (chosen + free)[: size.max_nodes]
    if len(chosen) < size.min_nodes:
        return []
    assignments, rank = [], 0
    for node_rank, node in enumerate(chosen):
        first, local_size = rank, sum(agent.capacity for agent in nodes[node])
        for agent in nodes[node]:
            place = node_rank, rank, rank - first, local_size
            assignments.append(RankAssignment(agent.id, node, *place, nodes[node][0].node_store))
            rank += agent.capacity
    return assignments


@dataclass
class _Respawn:
    due: float
    delay: float = _FIRST_RESPAWN_DELAY
    srun: "subprocess.Popen[bytes] | None" = None


class LauncherRespawner:
    """Starts a new launcher, with srun, on a node that has lost its own but is still the job's."""

    def __init__(
        self, topology: Topology, store: Endpoint | None, key: JobKey, run: CurrentRun
    ) -> None:
        self.respawns: dict[str, _Respawn] = {}  # by node name
        self._topology = msgspec.structs.replace(topology, requested_rank=None, store=store)
        self._key, self._run = key, run

    def poll(self, members: Membership, now: float) -> None:
        """Start the launchers that are due, with a growing delay for each node."""
        if not self._topology.srun_step or len(members.known) == len(members.alive):
            return
        gpus = {a.node: a.gpus for a in members.known.values() if a.tasks_per_node == 1}
        for node in gpus.keys() - {agent.node for agent in members.alive.values()}:
            respawn = self.respawns.setdefault(node, _Respawn(now + _FIRST_RESPAWN_DELAY))
            if now < respawn.due or (respawn.srun and respawn.srun.poll() is None):
                continue
            respawn.delay = min(respawn.delay * 2, _MAX_RESPAWN_DELAY)
            respawn.due = now + respawn.delay
            with suppress(SlurmError, OSError):
                respawn.srun = self._start_launcher(node, gpus[node])

    def close(self) -> None:
        """Give each srun a moment to exit."""
        for respawn in self.respawns.values():
            with suppress(subprocess.TimeoutExpired):
                if respawn.srun:
                    respawn.srun.wait(_SRUN_EXIT_SECONDS)

    def _start_launcher(self, node: str, gpus: int) -> "subprocess.Popen[bytes] | None":
        slurm = self._run.slurm
        job = slurm.job(self._run.attempt.job) if self._run.attempt else None
        if not (job and job.running and node in job.hosts):
            return None
        log.info("starting a new launcher on %s", node)
        options = ["--overlap", "--no-kill", "--quiet", "--nodes=1", "--ntasks=1", "--export=ALL"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_TASK_VARIABLES)}
        environment[TOPOLOGY_VARIABLE] = msgspec.json.encode(self._topology).decode()
        environment[KEY_VARIABLE] = self._key.secret
        if environment.pop("SLURM_GPUS", None):  # the job's total, which no one node has
            options.append(f"--gpus={gpus}")
        launcher = [sys.executable, *sys.orig_argv[1:]]
        return subprocess.Popen(
            [slurm.command("srun"), *options, f"--nodelist={node}", *launcher],
            env=slurm.environment(environment),
            stdin=subprocess.DEVNULL,
            stderr=sys.stderr,
        )
