"""The config file's schema, and how it is loaded. conf/resurge.yaml explains each key."""

import functools
import os
import socket
import stat
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from slurm_hooks.core import config_parser
from slurm_hooks.core.config_parser import Command, Duration, Price, Section
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Action
from slurm_hooks.core.log import log

DEFAULT_PATH = Path("/etc/resurge/resurge.yaml")
MAX_BYTES = 1 << 20

# The types of values. An error message asks for a type by its description.
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Percent = Annotated[int, Meta(ge=0, le=100, extra={"unit": "%"})]
Hours = Annotated[int, Meta(ge=1, extra={"unit": "h"})]
Celsius = Annotated[
    int, Meta(ge=0, extra={"unit": "C"}, description="whole degrees Celsius, such as 85 or 85C")
]
Mebibytes = Annotated[
    int, Meta(ge=0, extra={"unit": "MiB"}, description="a size, such as 512MiB or 2G")
]
Fraction = Annotated[
    float,
    Meta(gt=0, lt=1, extra={"unit": "share"}, description="between 0 and 1, such as 0.25 or 25%"),
]
Name = Annotated[str, Meta(pattern=r"^[^\s,;#$]*$", description="a single name")]
# Not two paths, and not slurm.conf's %n or a shell's $NAME, which would be taken as they stand.
AbsolutePath = Annotated[
    str,
    Meta(
        pattern=r"^(?!.*(?: /|[,;]$|%[nh]\b|\$[{A-Z]|\{(?!node\})))(?:/|$)",
        description="an absolute path",
    ),
]
AlertAction = Literal["check", "drain", "cap"]


class SlurmConfig(Section, frozen=True):
    """How to reach Slurm."""

    backend: Literal["commands", "pyslurm"] = "commands"
    bin_dir: AbsolutePath = ""
    conf: AbsolutePath = ""
    timeout: Duration = Duration(20)


class NodeConfig(Section, frozen=True):
    """This node's name, paths and check timing."""

    name: Name = ""
    address: Name = ""
    gpus: Count = 0
    kernel_log: AbsolutePath = "/dev/kmsg"
    boot_id: AbsolutePath = "/proc/sys/kernel/random/boot_id"
    sysfs: AbsolutePath = "/sys"
    run_dir: AbsolutePath = "/run/resurge"
    state_dir: AbsolutePath = "/var/lib/resurge/{node}"
    probe_timeout: Duration = Duration(10)
    check_interval: Duration = Duration(30)
    boot_grace: Duration = Duration(300)
    ignore: tuple[str, ...] = ()

    @property
    def slurm_name(self) -> str:
        """Return this node's name in Slurm."""
        return self.name or os.environ.get("SLURMD_NODENAME") or socket.gethostname().split(".")[0]

    def path(self, template: str, node: str = "") -> Path:
        """Return a path of the config, with {node} replaced by this node's name or by `node`."""
        return Path(template.replace("{node}", node or self.slurm_name))


class KernelConfig(Section, frozen=True):
    """What XIDs and SXids call for."""

    xids: dict[Annotated[int, Meta(ge=0, le=999)], Action] = field(default_factory=dict)
    sxids: dict[Count, Action] = field(default_factory=dict)
    application_users: Annotated[int, Meta(ge=2)] = 3
    application_window: Duration = Duration(86400)


class GpuConfig(Section, frozen=True):
    """Limits for a GPU's readings."""

    numbering: Literal["bus", "device_file", "either"] = "either"
    patience: Duration = Duration(120)
    max_temperature: Celsius = 85
    max_power_percent: Annotated[int, Meta(ge=0, extra={"unit": "%"})] = 110
    max_uncorrectable_errors: Count = 0
    max_corrected_errors_an_hour: Count = 1000
    max_retired_pages: Count = 59
    max_nvlink_recoveries_an_hour: Count = 10
    max_nvlink_crc_errors_an_hour: Count = 360_000
    max_pcie_replays_an_hour: Count = 5000
    max_leftover_mib: Mebibytes = 1024
    leftover_patience: Duration = Duration(30)


class InfinibandConfig(Section, frozen=True):
    """Limits for InfiniBand and RoCE ports."""

    ports: Count = 0
    patience: Duration = Duration(30)
    max_link_drops_an_hour: Count = 2
    max_errors_an_hour: Count = 1000


class FileSystemConfig(Section, frozen=True):
    """The mounts that a node must have."""

    mounts: tuple[AbsolutePath, ...] = ()
    patience: Duration = Duration(120)
    max_used_percent: Percent = 98


class DcgmConfig(Section, frozen=True):
    """When DCGM's diagnostics run."""

    command: Command = Command("dcgmi")
    level_after_failed_job: Annotated[int, Meta(ge=0, le=1)] = 1
    level_before_return: Annotated[int, Meta(ge=0, le=4)] = 3


class ScriptConfig(Section, frozen=True):
    """The site's own health checks."""

    quick: tuple[Command, ...] = ()
    periodic: tuple[Command, ...] = ()
    deep: tuple[Command, ...] = ()
    timeout: Duration = Duration(20)


class RecoveryConfig(Section, frozen=True):
    """How the agent remediates a drained node."""

    enabled: bool = True
    cap: bool = False
    cap_command: Command = Command("nvidia-smi --id={gpu} --lock-gpu-clocks=0,1200")
    reset: bool = False
    reset_command: Command = Command("nvidia-smi --id={gpu} --gpu-reset")
    reboot: bool = False
    calm: Duration = Duration(120)
    deep_timeout: Duration = Duration(3 * 3600)
    probation: Duration = Duration(86400)
    max_faults: Positive = 3


class NodeTestConfig(Section, frozen=True):
    """The tests of idle nodes, and burn-ins."""

    python: AbsolutePath = ""
    accept_cpu: bool = False
    when_idle: bool = False
    interval: Duration = Duration(3 * 86400)
    idle_for: Duration = Duration(120)
    max_share: Fraction = 0.05
    time_limit: Duration = Duration(15 * 60)
    dcgm_level: Annotated[int, Meta(ge=0, le=4)] = 2
    partition: Name = ""
    qos: Name = ""
    account: Name = ""


class BreakerConfig(Section, frozen=True):
    """Limits on drains across the cluster."""

    max_drains: Positive = 8
    window: Duration = Duration(600)
    max_share: Fraction = 0.25
    drains_to_hold_a_job: Annotated[int, Meta(ge=2)] = 3
    job_window: Duration = Duration(3600)


class ControllerConfig(Section, frozen=True):
    """Which jobs the controller resubmits, and how."""

    enabled: bool = False
    ledger: str = ""
    retention: Duration = Duration(400 * 86400)
    max_events: Positive = 5_000_000
    poll_interval: Duration = Duration(2)
    follow_interval: Duration = Duration(300)
    late_fault_window: Duration = Duration(180)
    partitions: tuple[Name, ...] = ()
    opt_in_partitions: tuple[Name, ...] = ()
    max_comebacks: Count | None = None
    max_run_time: Duration | None = None
    priority_boost: Annotated[int, Meta(ge=0, le=2_000_000_000)] = 0
    recovery_qos: Name = ""
    spare_reservation: Name = ""


class RedisConfig(Section, frozen=True):
    """The optional Redis server."""

    url: str = ""
    password_file: AbsolutePath = ""
    prefix: str = "resurge"
    lease: Duration = Duration(10)
    max_events: Positive = 100_000


class MetricsConfig(Section, frozen=True):
    """Where the daemons serve /metrics."""

    host: Name = "127.0.0.1"
    agent_port: Port = 0
    controller_port: Port = 0


class AlertConfig(Section, frozen=True):
    """The receiver for Alertmanager."""

    token_file: AbsolutePath = ""
    host: Name = "127.0.0.1"
    port: Port = 9482
    actions: dict[str, AlertAction] = field(default_factory=dict)


class NotifyConfig(Section, frozen=True):
    """Where the controller sends notifications."""

    urls_file: AbsolutePath = ""
    wait: Duration = Duration(60)


class CheckpointConfig(Section, frozen=True):
    """The failure rate that the checkpoint interval is computed from."""

    gpu_hours_between_failures: Hours = 150_000


class RetryConfig(Section, frozen=True):
    """Backoff and limits for restarts and resubmissions."""

    first_delay: Duration = Duration(1)
    max_delay: Duration = Duration(15 * 60)
    wait_in_place: Duration = Duration(5 * 60)
    give_up_after: Duration = Duration(6 * 3600)
    max_without_progress: Positive = 3
    long_attempt: Duration = Duration(20 * 60)


class ReportConfig(Section, frozen=True):
    """The objectives and prices in reports."""

    mfu_target_percent: Percent = 60
    mfu_alert_percent: Percent = 50
    unattended_target_percent: Percent = 95
    unattended_alert_percent: Percent = 85
    recovery_target: Duration = Duration(15 * 60)
    recovery_alert: Duration = Duration(60 * 60)
    price_per_gpu_hour: Price | None = None
    currency: str = "USD"
    manual_recovery: Duration = Duration(45 * 60)


class Config(Section, frozen=True):
    """The config file, with all its sections."""

    mode: Literal["enforce", "observe"] = "enforce"
    slurm: SlurmConfig = SlurmConfig()
    node: NodeConfig = NodeConfig()
    kernel: KernelConfig = KernelConfig()
    gpus: GpuConfig = GpuConfig()
    infiniband: InfinibandConfig = InfinibandConfig()
    file_systems: FileSystemConfig = FileSystemConfig()
    dcgm: DcgmConfig = DcgmConfig()
    scripts: ScriptConfig = ScriptConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    node_tests: NodeTestConfig = NodeTestConfig()
    breaker: BreakerConfig = BreakerConfig()
    controller: ControllerConfig = ControllerConfig()
    redis: RedisConfig = RedisConfig()
    metrics: MetricsConfig = MetricsConfig()
    alerts: AlertConfig = AlertConfig()
    notify: NotifyConfig = NotifyConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    retry: RetryConfig = RetryConfig()
    report: ReportConfig = ReportConfig()


def config_path() -> Path:
    """Return the absolute path of $RESURGE_CONFIG, or else the default file."""
    return Path(os.path.abspath(os.environ.get("RESURGE_CONFIG") or DEFAULT_PATH))  # noqa: PTH100


def load_config(path: str | Path | None = None) -> Config:
    """Read `path`, else $RESURGE_CONFIG, else the default file. With none, only observe.

    What the file's `nodes` sets for this host is already in the sections.
    """
    chosen = Path(path or config_path())
    try:
        with chosen.open("rb") as file:
            text, status = file.read(MAX_BYTES + 1), os.fstat(file.fileno())
    except OSError as error:
        if chosen == DEFAULT_PATH and isinstance(error, FileNotFoundError):
            return Config(mode="observe")
        raise ResurgeError(
            f"cannot read the config file {chosen}: {error.strerror}; "
            "check --config and RESURGE_CONFIG"
        ) from None
    if len(text) > MAX_BYTES:
        raise ResurgeError(f"{chosen} is over 1 MiB, too big for a config file; check the path")
    if not text.strip() and stat.S_ISREG(status.st_mode):  # /dev/null is empty on purpose
        _warn_of_empty_file(chosen, status.st_mtime_ns)
    try:
        config, overrides = config_parser.parse_config(Config(), text)
    except ValueError as error:
        raise ResurgeError(f"{chosen}, {error}") from None
    except RecursionError:
        raise ResurgeError(f"{chosen} nests without end; check its brackets and aliases") from None
    name = config.node.slurm_name
    for hosts, settings in overrides:
        if name in hosts:
            config = config_parser.with_settings(config, settings)
    return config


@functools.cache
def _warn_of_empty_file(path: Path, _modified: int) -> None:
    """Warn once for each time that it is emptied, as by a full disk or a failed copy."""
    log.error(
        "%s is EMPTY, so every setting has its default, and the mode is enforce; "
        "restore it, or write `mode: enforce` in it if you mean that",
        path,
    )
