"""Chooses the probes for a routine check, a failed job, preflight and a node's return."""

import shlex
from collections.abc import Collection, Sequence
from functools import partial

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Action, Finding
from slurm_hooks.health.amd import read_amd_gpus
from slurm_hooks.health.file_systems import Mount, read_mount
from slurm_hooks.health.gpus import GpuReading
from slurm_hooks.health.infiniband import read_ports
from slurm_hooks.health.probes import Probe, is_installed, judge_script, run_program, script_name

_SHORT_DIAGNOSIS_SECONDS = 60
MEDIUM_DIAGNOSIS_SECONDS = 900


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

    min_duration = config.gpus.patience
    return Probe("GPUs", "driver", read, config.node.probe_timeout, Action.REBOOT, min_duration)


def probes_after_failure(
    config: Config, bus_ids: Sequence[str], job_gpus: Collection[str]
) -> list[Probe]:
    """Return the epilog's diagnosis of a failed job's GPUs. The other GPUs may be in use."""
    level = config.dcgm.level_after_failed_job
    return _dcgm_on_job_gpus(job_gpus, config, level, bus_ids, _SHORT_DIAGNOSIS_SECONDS)


def probes_before_run(
    config: Config, bus_ids: Sequence[str], job_gpus: Collection[str]
) -> list[Probe]:
    """Return preflight's diagnosis. Level 2 is the lowest that tests memory and PCIe."""
    return _dcgm_on_job_gpus(job_gpus, config, 2, bus_ids, MEDIUM_DIAGNOSIS_SECONDS)


def deep_probes(
    config: Config, bus_ids: Sequence[str], cause: Cause = Cause.GPU_FAULT
) -> list[Probe]:
    """Return the long diagnostics, to run one after the other on a drained and empty node."""
    timeout = config.recovery.deep_timeout
    level = config.dcgm.level_before_return if bus_ids and cause is Cause.GPU_FAULT else 0
    commands = () if cause is Cause.STORAGE else config.scripts.deep
    return _dcgm(config, level, bus_ids, timeout) + [_script(config, c, timeout) for c in commands]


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
