"""What `resurge preflight` and its scout on each node say to each other, a line at a time."""

from enum import Enum

import msgspec

from slurm_hooks.core.findings import Finding
from slurm_hooks.health.probes import Measurement

# Starts a reply, since a site's task prolog may print too.
MARK = b"resurge-scout "


class Trial(str, Enum):
    """Each value names a check."""

    HARDWARE = "hardware"
    DIAGNOSIS = "DCGM diagnosis"
    FOLDER = "checkpoint folder"
    TORCH = "PyTorch"
    PRODUCT = "matrix product"
    ALL_REDUCE = "all-reduce"
    CHECKPOINT = "checkpoint"


class Share(msgspec.Struct, frozen=True):
    """A node's GPUs. Where Slurm does not hand them out, the job has all that it sees."""

    of_job: int | None = None
    of_node: int = 0


class Seat(msgspec.Struct, frozen=True):
    """A node's place in a process group."""

    host: str
    port: int
    first_rank: int
    size: int


class Order(msgspec.Struct, frozen=True):
    trial: Trial
    timeout: float
    share: Share
    folder: str
    seat: Seat | None = None
    bytes_per_rank: int = 0


class Storage(msgspec.Struct, frozen=True):
    """The file system that holds a folder."""

    kind: str = ""
    source: str = ""
    options: str = ""


class Surroundings(msgspec.Struct, frozen=True):
    variables: dict[str, str] = {}  # NCCL's
    interfaces: dict[str, list[str]] = {}  # those that are up, with addresses such as 10.0.0.2/16
    ports: list[int] = []  # the rate of each active one
    nvlinks: dict[str, int] = {}  # those up, by GPU
    gpus: int = 0  # that the job should be able to use
    storage: Storage = Storage()


class Reply(msgspec.Struct, frozen=True):
    findings: list[Finding] = []
    measurements: list[Measurement] = []
    surroundings: Surroundings | None = None
    # Where this node can host the next group
    host: str = ""
    port: int = 0
