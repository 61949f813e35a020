"""Chooses the probes for a routine check, a failed job, preflight and a node's return."""

import re
import shlex
from collections.abc import Collection, Sequence
from functools import partial

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.health.amd import read_amd_gpus
from slurm_hooks.health.file_systems import Mount, read_mount
from slurm_hooks.health.gpus import GpuReading
from slurm_hooks.health.infiniband import read_ports
from slurm_hooks.health.probes import Probe, is_installed, judge_script, run_program, script_name
from slurm_hooks.health.sysfs import read_text

_SHORT_DIAGNOSIS_SECONDS = 60
_SITE_CHECK, _SITE_CHECK_SECONDS = "HealthCheckProgram", 60  # as long as Slurm gives it
# Without persistence mode, the driver takes up to 3 s to start each GPU for every reading.
_GPU_START_SECONDS, _MAX_GPU_START_SECONDS = 4, 40


def routine_probes(config: Config, *, is_quick: bool) -> list[Probe]:
    """Return a check's probes. The quick ones omit counters, whose growth takes time to show."""
    node, scripts = config.node, config.scripts
    sysfs, timeout = node.path(node.sysfs), node.probe_timeout
    probes = [
        gpu_probe(config, with_counters=not is_quick),
        Probe("ports", "driver", lambda: [read_ports(sysfs, with_counters=not is_quick)], timeout),
    ]
    if_hung = Action.DRAIN, config.file_systems.patience, Cause.STORAGE
    for path in (str(node.path(template)) for template in config.file_systems.mounts):
        probes.append(Probe(path, "mount", partial(_read_mount, path), timeout, *if_hung))
    commands = scripts.quick if is_quick else scripts.quick + scripts.periodic
    return probes + [_script(config, command, scripts.timeout) for command in commands]


def gpu_probe(config: Config, *, with_counters: bool = False) -> Probe:
    """Return the probe that reads NVIDIA's GPUs, or AMD's if there are none."""

    def read() -> list[GpuReading]:
        from slurm_hooks.health.nvml import read_gpus  # here, to overlap with the other probes

        reading = read_gpus(with_counters=with_counters)
        amd = [] if reading.gpus else read_amd_gpus(config.node.path(config.node.sysfs))
        return [GpuReading(amd) if amd else reading]

    count = len(list(config.node.path(config.node.sysfs).glob("bus/pci/drivers/nvidia/*:*")))
    timeout = max(
        config.node.probe_timeout, min(count * _GPU_START_SECONDS, _MAX_GPU_START_SECONDS)
    )
    return Probe("GPUs", "driver", read, timeout, Action.REBOOT, config.gpus.patience)


def probes_after_failure(
    config: Config, bus_ids: Sequence[str], job_gpus: Collection[str]
) -> list[Probe]:
    """Return the epilog's diagnosis of a failed job's GPUs. The other GPUs may be in use."""
    level = config.dcgm.level_after_failed_job
    return _dcgm_on_job_gpus(job_gpus, config, level, bus_ids, _SHORT_DIAGNOSIS_SECONDS)


def probes_before_run(
    config: Config, bus_ids: Sequence[str], job_gpus: Collection[str], level: int, timeout: float
) -> list[Probe]:
    """Return the diagnosis of preflight, or of a node test."""
    return _dcgm_on_job_gpus(job_gpus, config, level, bus_ids, timeout)


def deep_probes(
    config: Config, bus_ids: Sequence[str], cause: Cause = Cause.GPU_FAULT
) -> list[Probe]:
    """Return the long diagnostics, to run one after the other on a drained and empty node."""
    timeout = config.recovery.deep_timeout
    level = config.dcgm.level_before_return if bus_ids and cause is Cause.GPU_FAULT else 0
    commands = () if cause is Cause.STORAGE else config.scripts.deep
    return _dcgm(config, level, bus_ids, timeout) + [_script(config, c, timeout) for c in commands]


def site_check_probes(config: Config) -> list[Probe]:
    """Return a probe for the site's own HealthCheckProgram, if the installed hook calls one."""
    hook = read_text(config_path().with_name("hooks") / "resurge-health-check")
    quoted = match[1] if (match := re.search(r"(?m)^SITE=(.+)", hook)) else "''"

    def run() -> list[Finding]:
        code = run_program(f"env RESURGE_IN_HOOK=1 {quoted}", config.node.slurm_name).exit_code
        reading = f"{quoted} exits with {code}"
        return [Finding(Verdict.WARNING if code else Verdict.HEALTHY, "your", _SITE_CHECK, reading)]

    is_wanted = quoted != "''" and _SITE_CHECK not in config.node.ignore
    return [Probe("your", _SITE_CHECK, run, _SITE_CHECK_SECONDS)] if is_wanted else []


def _read_mount(path: str) -> list[Mount]:
    return [read_mount(path)]


def _script(config: Config, command: str, timeout: float) -> Probe:
    def run() -> list[Finding]:
        return [judge_script(command, run_program(command, config.node.slurm_name))]

    return Probe("script", script_name(command), run, timeout, cause=Cause.NODE_FAILURE)


def _dcgm_on_job_gpus(
    job_gpus: Collection[str], config: Config, level: int, bus_ids: Sequence[str], timeout: float
) -> list[Probe]:
    indices = ",".join(str(bus_ids.index(bus_id)) for bus_id in job_gpus)
    return _dcgm(config, level if job_gpus else 0, bus_ids, timeout, "-i", indices)


def _dcgm(
    config: Config, level: int, bus_ids: Sequence[str], timeout: float, *options: str
) -> list[Probe]:
    def run() -> list[Finding]:
        from slurm_hooks.health.dcgm import judge_diagnosis

        command = f"{config.dcgm.command} diag -j -r {level} {shlex.join(options)}"
        return judge_diagnosis(run_program(command, config.node.slurm_name), bus_ids)

    is_wanted = level and is_installed(config.dcgm.command)
    return [Probe("DCGM", "diagnosis", run, timeout)] if is_wanted else []
