"""Defines the JSON lines that `resurge preflight` exchanges with its runner on each node."""

from enum import Enum

import msgspec

from slurm_hooks.core.findings import Finding
from slurm_hooks.health.probes import Measurement

REPLY_PREFIX = b"resurge-preflight "  # since a site's task prolog may print to stdout too
NOT_INSTALLED = "is not installed"  # how the finding on a missing DCGM ends
CALLBACK_VARIABLE = "RESURGE_PREFLIGHT_CALLBACK"  # set for the runners of a common step


class Callback(msgspec.Struct, frozen=True):
    """Tells the runners of a common step where to connect."""

    host: str  # if empty, the address at which they reach srun
    port: int
    secret: str


class RunnerHello(msgspec.Struct, frozen=True):
    """The first line on a runner's connection."""

    secret: str
    node: str
    task: int  # srun's label on its output
    gpus: int  # that Slurm has given the step on this node


class Check(str, Enum):
    """A stage of a preflight. Its value is the name that the output shows."""

    HARDWARE = "hardware"
    DCGM = "DCGM diagnosis"
    DIRECTORY = "checkpoint folder"
    TORCH = "PyTorch"
    MATMUL = "matrix product"
    HOST_COPY = "host-to-device copy"
    LOCAL_ALL_REDUCE = "all-reduce within the node"
    ALL_REDUCE = "all-reduce"
    CHECKPOINT = "checkpoint"

    @property
    def trial(self) -> str:
        """Return the name under which a node test stores it."""
        return self.name.lower()


class GpuAllocation(msgspec.Struct, frozen=True):
    """Says how many of a node's GPUs Slurm has given to the job."""

    job_gpus: int | None = None  # None if Slurm does not manage them: the job has all it sees
    node_gpus: int = 0


class GroupSpec(msgspec.Struct, frozen=True):
    """Tells a node how to join a process group: the TCPStore's address, and its ranks."""

    host: str
    port: int
    first_rank: int
    world_size: int


class RunnerRequest(msgspec.Struct, frozen=True):
    """Asks a runner for one check."""

    check: Check
    timeout: float
    allocation: GpuAllocation
    directory: str
    group: GroupSpec | None = None
    bytes_per_rank: int = 0  # of the sample checkpoint
    dcgm_level: int = 2


class MountInfo(msgspec.Struct, frozen=True):
    """Describes the file system that holds the checkpoint directory."""

    kind: str = ""
    source: str = ""
    options: str = ""


class NodeEnvironment(msgspec.Struct, frozen=True):
    """Describes what a job finds on a node."""

    variables: dict[str, str] = {}  # NCCL_* and TORCH_NCCL_*
    interfaces: dict[str, list[str]] = {}  # those that are up, with addresses such as 10.0.0.2/16
    ib_rates: list[int] = []  # in Gb/s, for each active InfiniBand port
    nvlinks: dict[str, int] = {}  # how many are up, by GPU
    gpus: int = 0  # how many the job should be able to use
    mount: MountInfo = MountInfo()
    has_efa: bool = False


class RunnerReply(msgspec.Struct, frozen=True):
    """Carries the result of one check on one node."""

    findings: list[Finding] = []
    measurements: list[Measurement] = []
    environment: NodeEnvironment | None = None  # from the hardware check only
    # Where this node can serve the next process group's TCPStore
    host: str = ""
    port: int = 0
