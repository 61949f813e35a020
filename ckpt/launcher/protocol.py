"""What the launcher's events say in numbers, for the reports. Pure.

What launchers tell each other. Each keeps a status up to date; the chair gives the orders.
"""

import signal
from collections.abc import Iterable, Sequence

import msgspec

from ckpt.diagnosis.hangs import CollectiveCall
from ckpt.diagnosis.rules import Classification
from ckpt.ipc import WorkerPhase
from ckpt.launcher.options import Endpoint
from ckpt.storage.commit import DirectoryWriter
from ckpt.storage.directory import Files, Manifest
from ckpt.storage.io import Proof
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.core.payloads import (
    Detection,
    Payload,
    Progress,
    Resources,
)


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class StopRequest(Message, frozen=True):
    """Why the workers are asked to leave, or to do without a node."""

    cause: Cause
    reason: str
    signal: int = signal.SIGUSR1.value


class WorkerFailure(Message, frozen=True):
    time: float
    error: str = ""  # empty for a worker that died without a word
    traceback: str = ""
    origin: str = ""
    is_final: bool = False
    classification: Classification | None = None  # None where the text is all that there is


class WorkerState(Message, frozen=True):
    rank: int
    exit_code: int | None = None  # negative for a signal; None while it runs, or if we killed it
    failure: WorkerFailure | None = None
    signal: int = 0
    activity: WorkerPhase = WorkerPhase.UNKNOWN
    phase: str = ""
    idle_seconds: float = 0  # seconds since its last sign of progress
    stopped_seconds: float = 0  # seconds for which a signal has kept it stopped
    step: int = 0
    saved_step: int = -1
    steps: int = 0
    seconds: float = 0
    own_seconds: float = 0
    saving: float = 0
    stepped_at: float = 0
    save_cost: float = 0
    flops_per_step: float = 0
    device: str = ""

    @property
    def has_failed(self) -> bool:
        is_clean = self.exit_code in (None, 0, EXIT_INTERRUPTED)
        return not is_clean and self.activity is not WorkerPhase.LEFT


class SnapshotId(Message, frozen=True, order=True):
    """Names one snapshot, of which each rank has a share."""

    step: int
    serial: int
    token: str
    world_size: int


class ShardInfo(Message, frozen=True):
    snapshot_id: SnapshotId
    proof: Proof
    head: tuple[Manifest, DirectoryWriter] | None = None  # with rank 0's


class CommandReply(Message, frozen=True):
    """What came of the last order."""

    shards: list[ShardInfo] = []
    files: Files = {}
    error: str = ""
    stacks: dict[str, list[int]] = {}
    collectives: dict[int, list[CollectiveCall]] = {}  # by rank, from the flight recorder
    has_node_agent: bool = False


class AgentStatus(Message, frozen=True, kw_only=True):
    id: int
    node: str
    unit: str  # launchers with the same one are seated together or not at all
    tasks_per_node: int = 1
    position: int | None = None
    capacity: int = 1  # in workers
    gpus: int = 0  # the job's, on the whole node
    venue: Endpoint  # where it would serve the next workers' store
    heartbeat: int = 0
    last_applied: int = 0  # the number of the last order that it has carried out
    reply: CommandReply = CommandReply()
    workers: list[WorkerState] = []
    signalled: StopRequest | None = None
    drained: StopRequest | None = None
    leftovers: StopRequest | None = None  # what its killed workers still hold
    has_exited: bool = False


class RankAssignment(Message, frozen=True, array_like=True):
    launcher: int
    unit: str
    node_rank: int
    first_rank: int
    first_local_rank: int
    local_size: int


class Command(Message, frozen=True, kw_only=True, tag=True):
    """Orders are numbered from 1, and the first that is posted under a number stands."""

    leader: int = 0


class ClaimLeadership(Command, frozen=True):
    """Whoever posts it takes the chair."""


class StartWorkers(Command, frozen=True):
    restarts: int
    assignments: list[RankAssignment]
    world_size: int
    venue: Endpoint
    fallback_reporter: int | None  # who gives the verdict if the chair is lost with the store
    variables: dict[str, bytes]  # since msgspec refuses text that is not UTF-8
    # For a chair that takes over
    failures: int = 0  # those that --max-restarts counts
    must_resume: bool = False


class FlushSnapshot(Command, frozen=True):
    snapshot_id: SnapshotId
    folder: bytes


class ReleaseWorkers(Command, frozen=True):
    """Whatever the last workers left in memory has been dealt with."""

    must_resume: bool = False


class SaveAndExit(Command, frozen=True):
    signal: int


class ReportProgress(Command, frozen=True):
    """Asks for nothing but the fresh status that follows any order."""


class DumpStacks(Command, frozen=True):
    pass


class KillWorkers(Command, frozen=True):
    pass


class RequestHealthCheck(Command, frozen=True):
    launcher: int


class Exit(Command, frozen=True):
    code: int


AnyCommand = (
    ClaimLeadership
    | StartWorkers
    | FlushSnapshot
    | ReleaseWorkers
    | SaveAndExit
    | ReportProgress
    | DumpStacks
    | KillWorkers
    | RequestHealthCheck
    | Exit
)
decode_command = msgspec.json.Decoder(AnyCommand).decode
decode_status = msgspec.json.Decoder(AgentStatus).decode


def resources(
    ranks: int, launchers: Iterable[AgentStatus], seats: Sequence[RankAssignment]
) -> Resources:
    held = {status.unit: status.gpus for status in launchers}
    in_use = sum(held.get(unit, 0) for unit in {seat.unit for seat in seats})
    return Resources(ranks, gpus=in_use, spare_gpus=sum(held.values()) - in_use)


def progress(worker: WorkerState) -> Progress:
    return Progress(reached=worker.step, stepped=worker.stepped_at, saving=worker.saving)


def ending(
    workers: Sequence[WorkerState], noticed: float, blamed: AgentStatus | None = None
) -> list[Payload]:
    """For a round that is over."""
    payloads: list[Payload] = [Detection(noticed, blamed.node if blamed else None)]
    if stepping := [worker for worker in workers if worker.steps]:
        payloads.append(progress(max(stepping, key=lambda worker: worker.step)))
    return payloads
