"""The options of `resurge run`, which resurge/cli/run.py parses from the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

MAX_WORKERS = 1024

CommandKind = Literal["script", "module", "program"]


class Endpoint(NamedTuple):
    """A TCP address."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class NodeRange(NamedTuple):
    """How many nodes may train, as --nnodes=MIN:MAX gives it."""

    min_nodes: int
    max_nodes: int


@dataclass(frozen=True, kw_only=True)
class RendezvousOptions:
    """How the launchers find each other: torchrun's --rdzv-* and --master-* flags."""

    backend: Literal["static", "c10d", "etcd"] = "static"
    endpoints: Sequence[Endpoint] = ()
    id: str = ""
    node_rank: int | None = None
    local_addr: str = ""
    # From --rdzv-conf
    join_timeout: float = 600
    last_call_timeout: float = 10
    read_timeout: float | None = None  # ignored; --peer-timeout says when a store is lost
    is_host: bool | None = None
    protocol: Literal["http", "https"] = "http"
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """Where the workers' output goes."""

    log_dir: Path | None = None
    # By local rank, with None for all ranks. The values are masks: 1 is stdout, and 2 is stderr.
    redirects: Mapping[int | None, int] = field(default_factory=dict)
    tee: Mapping[int | None, int] = field(default_factory=dict)
    shown_ranks: frozenset[int] | None = None


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """All options. `resurge run --help` describes each."""

    command: Sequence[str]
    kind: CommandKind = "script"
    nproc_per_node: int | str | None = None
    size: NodeRange | None = None
    spares: int = 0
    standalone: bool = False
    max_restarts: int | None = None
    warm_start: bool = True
    preload: Sequence[str] = ()
    observe: bool = True
    checkpoints: str | None = None  # may hold {run}
    hang_timeout: float = 60
    is_hang_timeout_given: bool = False  # so a hang restarts even a script that is only observed
    peer_timeout: float = 15
    peer_copy_rate: float = 2e9  # in bytes a second, into each launcher; 0 for no copies
    shutdown_timeout: float | None = None
    peak_tflops: float | None = None
    numa_binding: str | None = None
    virtual_local_rank: bool = False
    role: str = "default"
    rendezvous: RendezvousOptions = RendezvousOptions()
    logs: LogOptions = LogOptions()

    @property
    def is_observed(self) -> bool:
        """Whether the workers are observed, which needs the launcher to run their Python."""
        return self.observe and self.kind != "program"

    @property
    def import_directory(self) -> Path:
        """The directory that comes first in the workers' `sys.path`."""
        return Path(self.command[0]).resolve().parent if self.kind == "script" else Path.cwd()
