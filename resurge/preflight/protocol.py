"""What `resurge preflight` and its scout on each node say to each other, a line at a time."""

from enum import Enum

import msgspec

from slurm_hooks.core.findings import Finding
from slurm_hooks.health.probes import Measurement

# Starts a reply, since a site's task prolog may print too.
REPLY_PREFIX = b"resurge-scout "


class Check(str, Enum):
    """Each value names a check."""

    HARDWARE = "hardware"
    DCGM = "DCGM diagnosis"
    DIRECTORY = "checkpoint folder"
    TORCH = "PyTorch"
    MATMUL = "matrix product"
    ALL_REDUCE = "all-reduce"
    CHECKPOINT = "checkpoint"


class GpuAllocation(msgspec.Struct, frozen=True):
    """A node's GPUs. Where Slurm does not hand them out, the job has all that it sees."""

    job_gpus: int | None = None
    node_gpus: int = 0


class GroupSpec(msgspec.Struct, frozen=True):
    """A node's place in a process group."""

    host: str
    port: int
    first_rank: int
    size: int


class RunnerRequest(msgspec.Struct, frozen=True):
    check: Check
    timeout: float
    allocation: GpuAllocation
    folder: str
    group: GroupSpec | None = None
    bytes_per_rank: int = 0


class MountInfo(msgspec.Struct, frozen=True):
    """The file system that holds a folder."""

    kind: str = ""
    source: str = ""
    options: str = ""


class NodeEnvironment(msgspec.Struct, frozen=True):
    variables: dict[str, str] = {}  # NCCL's
    interfaces: dict[str, list[str]] = {}  # those that are up, with addresses such as 10.0.0.2/16
    ports: list[int] = []  # the rate of each active one
    nvlinks: dict[str, int] = {}  # those up, by GPU
    gpus: int = 0  # that the job should be able to use
    storage: MountInfo = MountInfo()


class RunnerReply(msgspec.Struct, frozen=True):
    findings: list[Finding] = []
    measurements: list[Measurement] = []
    environment: NodeEnvironment | None = None
    # Where this node can host the next group
    host: str = ""
    port: int = 0
