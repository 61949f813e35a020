"""The protocol between launchers: their messages, their store, and the clocks for timeouts.

Each agent keeps its `AgentStatus` up to date in the store. The leader appends numbered commands
to a log there, and every agent applies them in order.
"""

import signal
import time
from collections.abc import Iterator
from typing import Protocol

import msgspec

from ckpt.diagnosis.hangs import CollectiveCall
from ckpt.diagnosis.rules import Classification
from ckpt.ipc import WorkerActivity
from ckpt.launcher.options import Endpoint
from ckpt.runs.progress import LossPoint
from ckpt.storage.directory import Checksums
from ckpt.storage.snapshot import Destination, ReplicaDigests, SnapshotId
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Attempt
from slurm_hooks.core.payloads import Progress

# A longer gap between two readings of a clock is taken for a suspension of the process.
_MAX_CLOCK_STEP_SECONDS = 2


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """The base of all that launchers send each other, as JSON."""


class StopRequest(Message, frozen=True):
    """A reason to stop the workers, or to stop using a node."""

    cause: Cause
    reason: str
    signal: int = signal.SIGUSR1.value


class WorkerFailure(Message, frozen=True):
    """When and why a worker failed."""

    time: float
    error: str = ""  # empty if it died without reporting one
    traceback: str = ""
    origin: str = ""  # tells whether it repeats, such as "KeyError at train.py:7"
    is_final: bool = False  # an error of Resurge's own, which no restart would fix
    classification: Classification | None = None  # None if only the error's text is known


class WorkerState(Message, frozen=True):
    """What an agent reports of one worker. `WorkerStatusBlock` explains the fields it shares."""

    rank: int
    exit_code: int | None = None  # negative for a signal; None while it runs, or if we killed it
    failure: WorkerFailure | None = None
    signal: int = 0
    activity: WorkerActivity = WorkerActivity.UNKNOWN
    phase: str = ""
    is_observed: bool = False
    long_call: WorkerActivity = WorkerActivity.UNKNOWN
    has_started_afresh: bool = False
    needs_flush: bool = False
    idle_seconds: float = 0  # since its last heartbeat
    stopped_seconds: float = 0  # for which a signal has kept it stopped
    step: int = 0
    saved_step: int = -1
    steps: int = 0
    seconds: float = 0
    own_seconds: float = 0  # the part of `seconds` that was not spent waiting
    saving: float = 0
    stepped_at: float = 0
    save_cost: float = 0
    total_steps: int = 0
    # Only of the first and the last rank, so that the statuses stay small
    loss: str = ""
    losses: dict[int, LossPoint] = {}  # the latest buckets, by number
    spike_step: int = 0
    is_suspect: bool = False
    flops_per_step: float = 0
    device: str = ""

    @property
    def has_failed(self) -> bool:
        """Whether it exited with an error, other than after the save that it was asked for."""
        is_clean = self.exit_code in (None, 0, EXIT_INTERRUPTED)
        return not is_clean and self.activity is not WorkerActivity.EXITING

    @property
    def progress(self) -> Progress:
        """How far it has trained, as an event's payload."""
        return Progress(reached=self.step, stepped=self.stepped_at, saving=self.saving)


class ShardInfo(Message, frozen=True):
    """Describes one rank's shard of a snapshot."""

    snapshot_id: SnapshotId
    rank: int
    digests: ReplicaDigests  # of the replicated tensors
    destination: Destination | None = None  # only in rank 0's shard
    copied_from: int = 0  # the agent whose worker sealed it, if that is another one


class SnapshotSource(Message, frozen=True):
    """Says where new workers find the snapshot that they may resume from."""

    snapshot_id: SnapshotId
    holders: list[tuple[int, Endpoint]]  # each holds the shards from that rank to the next one's


class Partner(Message, frozen=True, array_like=True):
    """The launcher that keeps copies of another one's shards."""

    node: str
    endpoint: Endpoint


class CommandReply(Message, frozen=True):
    """An agent's answer to the last command."""

    shards: list[ShardInfo] = []  # to KillWorkers
    files: Checksums = {}  # to FlushSnapshot: what it wrote,
    error: str = ""  # or why it could not
    stacks: dict[str, list[int]] = {}  # to DumpStacks: the ranks at each stack,
    collectives: dict[int, list[CollectiveCall]] = {}  # and each rank's flight recorder
    has_node_agent: bool = False  # to RequestHealthCheck


class AgentStatus(Message, frozen=True, kw_only=True):
    """What one agent reports with each heartbeat."""

    id: int
    node: str  # the node's name
    node_id: str  # agents with the same one get ranks together or not at all
    tasks_per_node: int = 1
    requested_rank: int | None = None  # agents get ranks in this order
    capacity: int = 1  # in workers
    gpus: int = 0  # the job's, on the whole node
    master_endpoint: Endpoint  # where it would serve the next generation's TCPStore
    snapshot_endpoint: Endpoint | None = None  # where it serves its shards
    node_store: Endpoint | None = None  # where it serves a TCPStore for its node's ranks
    switch: str = ""  # from Slurm's topology; nodes under the same one may fail together
    heartbeat: int = 0
    last_applied: int = 0  # the number of a command
    reply: CommandReply = CommandReply()
    workers: list[WorkerState] = []
    signalled: StopRequest | None = None
    drained: StopRequest | None = None
    leftovers: StopRequest | None = None  # what its killed workers still hold
    has_exited: bool = False


class RankAssignment(Message, frozen=True, array_like=True):
    """The ranks that one agent runs in one generation."""

    agent_id: int
    node_id: str
    node_rank: int
    first_rank: int
    first_local_rank: int
    local_size: int
    node_store: Endpoint | None = None  # that of the node's first agent


class Command(Message, frozen=True, kw_only=True, tag=True):
    """An entry of the command log, numbered from 1. The first write of a number wins."""

    leader: int = 0


class ClaimLeadership(Command, frozen=True):
    """Makes the agent that appended it the leader."""


class StartWorkers(Command, frozen=True):
    """Starts a generation of workers, whose Checkpointers wait for `ReleaseWorkers`."""

    restarts: int
    assignments: list[RankAssignment]
    world_size: int
    master_endpoint: Endpoint
    fallback_reporter: int | None  # records the result if the leader is lost with the store
    variables: dict[str, bytes]  # bytes, since msgspec refuses text that is not UTF-8
    resume_step: int = 0  # of the newest checkpoint under --checkpoints
    snapshot: SnapshotSource | None = None  # all others are discarded
    partners: dict[int, Partner] = {}  # by agent
    seconds_between_failures: float = 0
    attempt: Attempt | None = None  # as Slurm counts it, whatever the job has inherited
    # For a leader that takes over
    failures: int = 0  # those that --max-restarts counts
    must_resume: bool = False


class FlushSnapshot(Command, frozen=True):
    """Has each agent write its shards of a snapshot into a directory."""

    snapshot_id: SnapshotId
    directory: bytes
    holders: list[int]  # the agent that writes each rank's shard


class ReleaseWorkers(Command, frozen=True):
    """Lets the new workers restore, now that their start is recorded or a snapshot flushed."""

    must_resume: bool = False
    drop_snapshot: bool = False  # they have declined it


class SaveAndExit(Command, frozen=True):
    """Asks the workers to save and exit. A script without a Checkpointer gets the signal."""

    signal: int


class ReportProgress(Command, frozen=True):
    """Asks only for the fresh status that follows any command."""


class DumpStacks(Command, frozen=True):
    """Asks for the workers' stacks and flight recorders."""


class KillWorkers(Command, frozen=True):
    """Has each agent kill its workers, and list the shards that it holds."""


class RequestHealthCheck(Command, frozen=True):
    """Has one agent ask for a health check of its node."""

    agent_id: int


class Exit(Command, frozen=True):
    """Ends every launcher with this exit code."""

    code: int


AnyCommand = (
    ClaimLeadership | StartWorkers | FlushSnapshot | ReleaseWorkers | SaveAndExit
    | ReportProgress | DumpStacks | KillWorkers | RequestHealthCheck | Exit
)  # fmt: skip
decode_command = msgspec.json.Decoder(AnyCommand).decode
decode_status = msgspec.json.Decoder(AgentStatus).decode


class CoordinationStore(Protocol):
    """One thread's connection to the store of statuses and commands. Any call may hang."""

    def put_status(self, agent_id: int, status: bytes, *, is_urgent: bool) -> None:
        """Store an agent's status, and return once the store has it."""

    def revision(self) -> object:
        """Return a value that changes with each urgent status."""

    def get_status(self, agent_id: int) -> bytes | None:
        """Return one agent's status, if it has published one."""

    def statuses(self) -> list[bytes]:
        """Return the status of every agent."""

    def put_command(self, number: int, command: bytes) -> bool:
        """Store a command unless its number is taken, and return whether the log has it."""

    def get_command(self, number: int) -> bytes | None:
        """Return the command with that number, if it exists yet."""

    def wait_for_command(self, number: int) -> bytes:
        """Block until the command with that number exists, and return it."""

    def clear(self) -> None:
        """Delete the job's keys, if the store outlives the job."""


class SuspendAwareClock:
    """Counts seconds, but not while Slurm has suspended the job, which must cause no timeout."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, _MAX_CLOCK_STEP_SECONDS)
        self._read_at = now
        return self._seconds


class StalenessTimer:
    """Measures for how long a value, such as a heartbeat count, has not changed."""

    def __init__(self) -> None:
        self._value, self._since = object(), 0.0

    def seconds(self, value: object, now: float) -> float:
        """Take the current value, and return the seconds since it last changed."""
        if value != self._value:
            self._value, self._since = value, now
        return now - self._since


def backoff(delay: float, longest: float) -> Iterator[float]:
    """Yield growing delays for polling."""
    while True:
        yield delay
        delay = min(delay * 1.3, longest)
